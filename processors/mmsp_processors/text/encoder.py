"""Encodes a conversation as token streams with supervision and media spans, within `cutoff_len`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, groupby, islice, pairwise
from typing import Any

import numpy as np

from mmsp_processors.conversation import NO_ANSWER, Answer, Conversation, MediaFile, Objects, RowKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.media.description import Media, MediaLimits, Probe, file_limits, lay_out, notes_on, probe
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.notes import Note
from mmsp_processors.samples.stream import Fit, MediaSpan, Record, Stream
from mmsp_processors.text.chat import open_chat
from mmsp_processors.text.cutting import Cutter, Piece
from mmsp_processors.text.fields import Message
from mmsp_processors.text.grounding import THOUSAND, BoxStyle, Branch, Picture, Size, with_names
from mmsp_processors.text.tokenizer import Tokenizer
from mmsp_processors.text.truncation import fit_limits, narrowest, widest

_Marks = Mapping[MediaFile, str]  # The text that stands for each file.
# A dialogue is tokenised whole before it is cut, so this bounds the memory that one takes.
MAX_DIALOGUE_CHARACTERS = 2**24


@dataclass(frozen=True)
class EncodingSettings:
    kind: RowKind = "dialogue"
    template: str | None = None
    default_system: str | None = None
    enable_thinking: bool | None = True
    cutoff_len: int = 2048
    train_on_prompt: bool = False
    mask_history: bool = False
    split_documents: bool = True  # Otherwise a document loses what passes `cutoff_len`.
    limits: MediaLimits = field(default_factory=MediaLimits)


class Encoder:
    def __init__(self, tokenizer: Any, rules: VisionRules | None, settings: EncodingSettings) -> None:
        self._rules, self._settings = rules, settings
        self._tokenizer = Tokenizer(tokenizer)
        if settings.kind == "text":
            self._start = [tokenizer.bos_token_id] if getattr(tokenizer, "add_bos_token", False) else []
            self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        else:
            self._chat = open_chat(tokenizer, settings.template, settings.default_system, settings.enable_thinking)
        self._cutter = Cutter(tokenizer, self._tokenizer.control_ids, settings.cutoff_len)
        self._probe = lru_cache(maxsize=64)(probe)  # Many questions on one clip usually stand together.

    def encode(
        self,
        conversation: Conversation,
        dataset: str,
        row: int,
        notes: set[Note] | None = None,
        boxes: BoxStyle | None = None,
        shared: MediaLimits | None = None,
    ) -> list[Record]:
        """Returns one record, or several for a long document. Adds to `notes` what is not trained as written.

        Without `boxes`, coordinates stay as they are typed. `shared` limits the row's first image or video.
        """
        notes = set() if notes is None else notes
        has_media = conversation.has_media
        if has_media or not conversation.document:
            self._check_size(conversation.dialogues, conversation.tools)
        tools = [self._tokenizer.escape(tool, notes) for tool in conversation.tools]
        branches = self._branches(conversation, boxes, notes)
        if has_media:
            record = Record(dataset, row, (), desirable=conversation.desirable)
            pieces = self._illustrated if conversation.document else partial(self._pieces, tools, notes)
            record = self._fit_media(record, branches, pieces, shared, notes)
        elif conversation.document:
            return self._document(_text(branches[0].placed({})[0], {}), dataset, row)
        else:
            streams, shortened = self._fit_text([self._pieces(tools, notes, each.placed({}), {}) for each in branches])
            record = Record(dataset, row, streams, shortened, conversation.desirable)
        if self._settings.kind != "question" and not all(stream.targets for stream in record.streams):
            raise RowError("an answer has no supervised token")
        return [record]

    def _branches(self, conversation: Conversation, boxes: BoxStyle | None, notes: set[Note]) -> list[Branch]:
        branches = []
        for place, turns in enumerate(conversation.dialogues):
            objects = conversation.objects[place] if conversation.objects else Objects()
            named = with_names(turns, objects, boxes.format) if boxes else turns
            escaped = [self._escaped(turn, notes) for turn in named]
            is_wanted = place == 0 and conversation.desirable
            branches.append(Branch(escaped, objects, boxes, is_strict=is_wanted))
        return branches

    def _check_size(self, branches: Sequence[Sequence[Turn]], tools: Sequence[str]) -> None:
        most = max(MAX_DIALOGUE_CHARACTERS, 16 * self._settings.cutoff_len)
        for branch in branches:
            size = sum([len(part) for turn in branch for part in turn.parts if isinstance(part, str)])
            if (size := size + sum(map(len, tools))) > most:
                raise RowError(f"its text has {size:,} characters, and the limit is {most:,}; shorten it or split it")

    def _escaped(self, turn: Turn, notes: set[Note]) -> Turn:
        if answer := turn.answer:
            said, thought, *calls = (
                self._tokenizer.escape(text, notes) for text in (answer.text, answer.thought, *answer.calls)
            )
            turn = replace(turn, answer=Answer(said, thought, tuple(calls)))
        if len(turn.parts) == 1 and isinstance(text := turn.parts[0], str):
            escaped = self._tokenizer.escape(text, notes)
            return turn if escaped is text else replace(turn, parts=(escaped,))
        parts: list[str | MediaFile] = []
        # Neighbouring texts are escaped as one, or their ends could join into a control token.
        for is_text, group in groupby(turn.parts, key=lambda part: isinstance(part, str)):
            run = list(group)
            parts += [self._tokenizer.escape("".join(map(str, run)), notes)] if is_text else run
        return replace(turn, parts=tuple(parts))

    def _document(self, text: str, dataset: str, row: int) -> list[Record]:
        """Splits or cuts a text at `cutoff_len`. Ids that are cut off are counted, but never held in memory at once."""
        ids = chain(self._start, chain.from_iterable(self._tokenizer.encode_blocks(text)), self._end)
        cutoff, records = self._settings.cutoff_len, []
        while len(piece := list(islice(ids, cutoff))) > 1:  # A last piece of one token would predict nothing.
            lost = 0 if self._settings.split_documents else sum(1 for _ in ids)
            shortened = f"text cut from {cutoff + lost} tokens" if lost else ""
            records.append(Record(dataset, row, (self._stream([Piece(piece, True)]),), shortened))
        return records

    def _illustrated(self, turns: Sequence[Turn], marks: _Marks) -> list[Piece]:
        """Tokenises a pre-training document with media. Its text is supervised, and the media's markers are not."""
        pieces, text, encode = [Piece(self._start, True)], "", self._tokenizer.encode
        for part in turns[0].parts:
            if isinstance(part, str):
                text += part
                continue
            # The bracket that opens a frame's time can share a token with the text before it.
            shared = 0 if marks[part].startswith("<|") else 1
            before, mark = encode(text + marks[part][:shared]), encode(marks[part][shared:])
            pieces += [Piece(before[: len(before) - shared], True), Piece(before[len(before) - shared :] + mark, False)]
            text = ""
        return [*pieces, Piece(encode(text) + self._end, True)]

    def _pieces(self, tools: Sequence[str], notes: set[Note], turns: Sequence[Turn], marks: _Marks) -> list[Piece]:
        """Returns prompts and answers in turn. They are tokenised separately, as they are at inference."""
        settings, encode = self._settings, self._tokenizer.encode
        last_only = settings.kind != "dialogue"
        messages = [Message(turn.role, _text(turn, marks), turn.answer, turn.is_result) for turn in turns]
        exchanges = self._chat.render(messages, tools, last_only or settings.mask_history, notes)
        trained = [turn.trained for turn in turns if turn.role == "assistant"]
        if settings.kind == "question":
            label = exchanges[-1][1] if trained[-1] else ""
            # Whether a label has thoughts can change how a template ends the prompt, so the prompt never sees it.
            unlabelled = [*messages[:-1], Message(NO_ANSWER.role, _text(NO_ANSWER, marks))]
            exchanges = self._chat.render(unlabelled, tools, True, set())
            exchanges[-1] = exchanges[-1][0], label
        if last_only or settings.mask_history:
            trained[:-1] = [False] * (len(trained) - 1)
        trains_prompt = settings.train_on_prompt and not last_only
        after_result = [before.is_result for before, turn in pairwise(turns) if turn.role == "assistant"]
        pieces: list[Piece] = []
        for (prompt, answer), is_trained, is_result in zip(exchanges, trained, after_result, strict=True):
            pieces += [Piece(encode(prompt), trains_prompt, is_result), Piece(encode(answer), is_trained)]
        return pieces

    def _fit_text(self, branches: list[list[Piece]]) -> tuple[tuple[Stream, ...], str]:
        longest = max(map(_length, branches))
        if longest <= self._settings.cutoff_len:
            return tuple(map(self._stream, branches)), ""
        if self._settings.kind != "question":
            return tuple(map(self._stream, self._cutter.cut(branches))), f"text cut from {longest} tokens"
        *prompt, label = branches[0]
        kept = self._cutter.cut_question(prompt) if _length(prompt) > self._settings.cutoff_len else prompt
        lost = _length(prompt) - _length(kept)
        return (self._stream([*kept, label]),), f"{lost} tokens cut from the middle of its prompt" if lost else ""

    def _fit_media(
        self,
        record: Record,
        branches: Sequence[Branch],
        pieces: Callable[[Sequence[Turn], _Marks], list[Piece]],
        shared: MediaLimits | None,
        notes: set[Note],
    ) -> Record:
        """Gives the record its streams."""
        rules, cutoff, limits = self._rules, self._settings.cutoff_len, self._settings.limits
        if rules is None:
            raise RowError("it has images or videos, and the model reads only text; use a Qwen-VL model")
        files = [file for branch in branches for file in _files(branch.turns)]
        # Without its options, so that all ranges of a video share one reading of its packets.
        probes = {file: replace(self._probe(MediaFile(file.kind, file.source)), file=file) for file in files}
        widest_limits = widest([file_limits(found.shown, limits) for found in probes.values()])
        is_question = self._settings.kind == "question"

        def laid_out(ceiling: MediaLimits, first: MediaLimits | None) -> dict[MediaFile, Media]:
            ceilings = {files[0]: narrowest([ceiling, first])} if first else {}
            return {file: lay_out(found, limits, rules, ceilings.get(file, ceiling)) for file, found in probes.items()}

        def pictures(media: Mapping[MediaFile, Media]) -> dict[MediaFile, Picture]:
            return {file: _picture(probes[file], item, rules) for file, item in media.items()}

        def streams(media: Mapping[MediaFile, Media]) -> tuple[Stream, ...]:
            spelt = {file: _spell(item, rules) for file, item in media.items()}
            marks = {file: text for file, (text, _) in spelt.items()}
            made = []
            for branch in branches:
                spans = [span for file in _files(branch.turns) for span in spelt[file][1]]
                made.append(self._stream(pieces(branch.placed(pictures(media)), marks), spans))
            return tuple(made)

        def length(found: Sequence[Stream]) -> int:
            """A question's label is hidden from the model, so it takes no room from the frames."""
            return max(len(stream) - stream.targets if is_question else len(stream) for stream in found)

        whole = laid_out(widest_limits, None)
        notes.update(note for file, found in probes.items() for note in notes_on(found, whole[file]))
        record = replace(record, streams=streams(whole))
        asked, group, fitting = length(record.streams), record.prefix_key, None
        if asked > cutoff:
            fitting = fit_limits(widest_limits, lambda ceiling: length(streams(laid_out(ceiling, shared))) <= cutoff)
            if fitting is None:
                problem = f"it exceeds cutoff_len {cutoff} even with its media at their smallest"
                raise RowError(f"{problem}; raise cutoff_len")
        media = laid_out(fitting or widest_limits, shared) if fitting or shared else whole
        if media != whole:
            is_smaller = any(item.frame_pair_tokens < whole[file].frame_pair_tokens for file, item in media.items())
            how = f"{'smaller pictures' if is_smaller else 'fewer frames'}, from {asked} tokens"
            if shared:
                how += f", as for the other rows on its {media[files[0]].kind}"
            record = replace(record, streams=streams(media), shortened=how)
        first = media[files[0]]
        if first.frames and first.frame_pair_tokens < whole[files[0]].frame_pair_tokens:
            group += " at its least"  # A row with room for only one small frame pair must not take that from others.
        box_scale = branches[0].way_back(pictures(media), rules.pixel_boxes) if is_question else None
        return replace(record, box_scale=box_scale, fit=Fit(group, first.key, fitting))

    def _stream(self, pieces: list[Piece], media: Sequence[MediaSpan] = ()) -> Stream:
        ids = np.fromiter(chain.from_iterable(piece.ids for piece in pieces), dtype=np.int32)
        supervised = np.frombuffer(b"".join(bytes([piece.supervised]) * len(piece.ids) for piece in pieces), dtype=bool)
        if not media or self._rules is None:
            return Stream(ids, supervised)
        is_media = (ids == self._rules.image_token_id) | (ids == self._rules.video_token_id)
        if is_media.sum() != len(media):
            raise RowError("the chat template drops or repeats one of its images or videos")
        spans, added = [], 0
        for place, span in zip(np.flatnonzero(is_media).tolist(), media, strict=True):
            spans.append(span.moved(place + added))
            added += span.stop - 1
        return Stream(ids[~is_media], supervised[~is_media], tuple(spans))


def _picture(found: Probe, media: Media, rules: VisionRules) -> Picture:
    resized = Size(media.columns * rules.token_side, media.rows * rules.token_side)
    return Picture(Size(found.width, found.height), resized if rules.pixel_boxes else THOUSAND)


def _spell(media: Media, rules: VisionRules) -> tuple[str, list[MediaSpan]]:
    """Returns the text that marks the media in a prompt, and a span from 0 for each pad token in that text."""
    mark = f"<|vision_start|><|{media.kind}_pad|><|vision_end|>"
    if not (rules.timestamps and media.frames):
        return mark, [MediaSpan(0, media.tokens, media)]
    pairs = zip(media.frames[::2], media.frames[1::2], strict=True)
    text = "".join(f"<{(first.seconds + second.seconds) / 2:.1f} seconds>{mark}" for first, second in pairs)
    size = media.frame_pair_tokens
    return text, [MediaSpan(0, size, media, number * size) for number in range(media.frame_pairs)]


def _text(turn: Turn, marks: _Marks) -> str:
    return "".join([part if isinstance(part, str) else marks[part] for part in turn.parts])


def _files(turns: Sequence[Turn]) -> list[MediaFile]:
    return [part for turn in turns for part in turn.parts if isinstance(part, MediaFile)]


def _length(pieces: Sequence[Piece]) -> int:
    return sum(len(piece.ids) for piece in pieces)
