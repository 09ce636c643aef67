"""Encodes a conversation as token streams with supervision and media spans, within `cutoff_len`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, groupby, islice, pairwise
from typing import Any

from mmsp_processors.conversation import NO_ANSWER, Answer, Conversation, MediaFile, Objects, RowKind, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.media.description import MediaLimits, Probe, probe
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.notes import Note
from mmsp_processors.samples.stream import Record
from mmsp_processors.text.chat import Exchange, open_chat
from mmsp_processors.text.cutting import Cutter, Piece, count_tokens
from mmsp_processors.text.fields import Message
from mmsp_processors.text.fitting import Marks, MediaRow, Tokenise, fit_media
from mmsp_processors.text.grounding import BoxStyle, Branch, with_names
from mmsp_processors.text.streams import text_stream
from mmsp_processors.text.tokenizer import Tokenizer

# A dialogue is tokenised whole before it is cut, so this bounds the memory that one takes.
MAX_DIALOGUE_CHARACTERS = 2**24
_CHARACTERS_PER_TOKEN = 16  # A long `cutoff_len` raises that limit by this much for each token.


@dataclass(frozen=True)
class EncodingSettings:
    """The keys that decide a row's tokens. The names of its fields are a part of each store's fingerprint."""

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
    def __init__(
        self,
        tokenizer: Any,
        rules: VisionRules | None,
        settings: EncodingSettings,
        read_headers: Callable[[MediaFile], Probe] | None = None,
    ) -> None:
        self._rules = rules
        self._settings = settings
        self._tokenizer = Tokenizer(tokenizer)
        if settings.kind == "text":
            self._bos = [tokenizer.bos_token_id] if getattr(tokenizer, "add_bos_token", False) else []
            self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        else:
            self._chat = open_chat(tokenizer, settings.template, settings.default_system, settings.enable_thinking)
        self._cutter = Cutter(tokenizer, self._tokenizer.control_ids, settings.cutoff_len)
        # Many questions on one clip usually stand together.
        self._probe = read_headers or lru_cache(maxsize=64)(probe)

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
        is_plain_document = bool(conversation.document) and not has_media
        if not is_plain_document:
            self._check_size(conversation)
        tools = [self._tokenizer.escape(tool, notes) for tool in conversation.tools]
        branches = self._branches(conversation, boxes, notes)
        if is_plain_document:
            (turn,) = branches[0].placed(pictures={})
            return self._split_document("".join(turn.texts), dataset, row)

        tokenise: Tokenise = partial(self._tokenise_dialogue, tools, notes)
        if conversation.document:
            tokenise = self._tokenise_illustrated_document
        record = Record(dataset, row, streams=(), desirable=conversation.desirable)
        if has_media:
            media_row = self._media_row(branches, tokenise, notes)
            record = fit_media(record, media_row, self._settings.cutoff_len, shared, notes)
        else:
            record = self._fit_text(record, [tokenise(branch.placed(pictures={}), {}) for branch in branches])
        if self._settings.kind != "question" and not all(stream.targets for stream in record.streams):
            raise RowError("an answer has no supervised token")
        return [record]

    def _check_size(self, conversation: Conversation) -> None:
        limit = max(MAX_DIALOGUE_CHARACTERS, _CHARACTERS_PER_TOKEN * self._settings.cutoff_len)
        tools_size = sum(map(len, conversation.tools))
        for turns in conversation.dialogues:
            size = tools_size + sum(len(text) for turn in turns for text in turn.texts)
            if size > limit:
                raise RowError(f"its text has {size:,} characters, and the limit is {limit:,}; shorten it or split it")

    def _branches(self, conversation: Conversation, boxes: BoxStyle | None, notes: set[Note]) -> list[Branch]:
        """Fills in the objects' names and escapes the text. The boxes wait until the pictures' sizes are chosen."""
        branches = []
        for index, turns in enumerate(conversation.dialogues):
            objects = conversation.objects[index] if conversation.objects else Objects()
            named = with_names(turns, objects, boxes.format) if boxes else turns
            escaped = [self._escaped(turn, notes) for turn in named]
            is_good_answer = index == 0 and conversation.desirable
            branches.append(Branch(escaped, objects, boxes, is_strict=is_good_answer))
        return branches

    def _escaped(self, turn: Turn, notes: set[Note]) -> Turn:
        escape = self._tokenizer.escape
        if turn.answer:
            answer = Answer(
                text=escape(turn.answer.text, notes),
                thought=escape(turn.answer.thought, notes),
                calls=tuple(escape(call, notes) for call in turn.answer.calls),
            )
            turn = replace(turn, answer=answer)
        if len(turn.parts) == 1 and isinstance(turn.parts[0], str):  # Most turns are one text that needs no copy.
            escaped = escape(turn.parts[0], notes)
            return turn if escaped is turn.parts[0] else replace(turn, parts=(escaped,))
        parts: list[str | MediaFile] = []
        for is_text, run in groupby(turn.parts, key=lambda part: isinstance(part, str)):
            if is_text:
                # Neighbouring texts are escaped as one, or their ends could join into a control token.
                parts.append(escape("".join(map(str, run)), notes))
            else:
                parts += run
        return replace(turn, parts=tuple(parts))

    def _split_document(self, text: str, dataset: str, row: int) -> list[Record]:
        """Splits or cuts a text at `cutoff_len`. Ids that are cut off are counted, but never held in memory at once."""
        cutoff = self._settings.cutoff_len
        ids = chain(self._bos, chain.from_iterable(self._tokenizer.encode_blocks(text)), self._eos)
        records: list[Record] = []
        while True:
            piece = list(islice(ids, cutoff))
            if len(piece) < 2:  # A last piece of one token would predict nothing.
                return records
            lost = 0 if self._settings.split_documents else sum(1 for _ in ids)
            shortened = f"text cut from {cutoff + lost} tokens" if lost else ""
            stream = text_stream([Piece(piece, supervised=True)])
            records.append(Record(dataset, row, (stream,), shortened))

    def _tokenise_illustrated_document(self, turns: Sequence[Turn], marks: Marks) -> list[Piece]:
        """Tokenises a pre-training document with media. Its text is supervised, and the media's markers are not."""
        encode = self._tokenizer.encode
        pieces = [Piece(self._bos, supervised=True)]
        text = ""
        for part in turns[0].parts:
            if isinstance(part, str):
                text += part
                continue
            mark = marks[part]
            if mark.startswith("<|"):
                text_ids = encode(text)
                mark_ids = encode(mark)
            else:  # The bracket that opens a frame's time can share a token with the text before it.
                *text_ids, bracket_id = encode(text + mark[0])
                mark_ids = [bracket_id, *encode(mark[1:])]
            pieces += [Piece(text_ids, supervised=True), Piece(mark_ids, supervised=False)]
            text = ""
        return [*pieces, Piece(encode(text) + self._eos, supervised=True)]

    def _tokenise_dialogue(
        self, tools: Sequence[str], notes: set[Note], turns: Sequence[Turn], marks: Marks
    ) -> list[Piece]:
        """Returns prompts and answers in turn. They are tokenised separately, as they are at inference."""
        settings = self._settings
        is_sft = settings.kind == "dialogue"
        last_only = settings.mask_history or not is_sft
        trains_prompt = settings.train_on_prompt and is_sft
        messages = [Message(turn.role, _text(turn, marks), turn.answer, turn.is_result) for turn in turns]
        exchanges = self._chat.render(messages, tools, last_only, notes)
        if settings.kind == "question":
            _, label = exchanges[-1]
            exchanges = self._question_exchanges(messages, tools, label if turns[-1].trained else "")

        # Each answer comes with the turn before it, which says whether its prompt is a tool's result.
        answers = [(before, turn) for before, turn in pairwise(turns) if turn.role == "assistant"]
        encode = self._tokenizer.encode
        pieces: list[Piece] = []
        for number, ((prompt, answer), (before, turn)) in enumerate(zip(exchanges, answers, strict=True), start=1):
            is_masked = last_only and number < len(answers)
            pieces.append(Piece(encode(prompt), supervised=trains_prompt, is_result=before.is_result))
            pieces.append(Piece(encode(answer), supervised=turn.trained and not is_masked))
        return pieces

    def _question_exchanges(self, messages: Sequence[Message], tools: Sequence[str], label: str) -> list[Exchange]:
        """Renders a question without its label, whose thoughts could change how the template ends the prompt."""
        unlabelled = [*messages[:-1], Message(NO_ANSWER.role, "".join(NO_ANSWER.texts))]
        *history, (prompt, _) = self._chat.render(unlabelled, tools, last_only=True, notes=set())
        return [*history, (prompt, label)]

    def _fit_text(self, record: Record, branches: list[list[Piece]]) -> Record:
        """Returns the record with a stream for each branch, cut to `cutoff_len`."""
        cutoff = self._settings.cutoff_len
        shortened = ""
        if self._settings.kind == "question":
            *prompt, label = branches[0]
            prompt_length = count_tokens(prompt)
            if prompt_length > cutoff:
                prompt = self._cutter.cut_question(prompt)
                branches = [[*prompt, label]]
                shortened = f"{prompt_length - count_tokens(prompt)} tokens cut from the middle of its prompt"
            if count_tokens(prompt) < 2:  # Generation caches all but the last, and a cache cannot be empty.
                raise RowError("its prompt has fewer than two tokens; use a chat template that adds some")
        else:
            longest = max(map(count_tokens, branches))
            if longest > cutoff:
                branches = self._cutter.cut(branches)
                shortened = f"text cut from {longest} tokens"
        return Record(record.dataset, record.row, tuple(map(text_stream, branches)), shortened, record.desirable)

    def _media_row(self, branches: Sequence[Branch], tokenise: Tokenise, notes: set[Note]) -> MediaRow:
        if self._rules is None:
            raise RowError("it has images or videos, and the model reads only text; use a Qwen-VL model")
        probes = {}
        for branch in branches:
            for file in branch.files:
                # Without the file's options, all ranges of a video share one reading of its packets.
                probes[file] = replace(self._probe(MediaFile(file.kind, file.source)), file=file)
        return MediaRow(
            branches=branches,
            tokenise=tokenise,
            escape=partial(self._tokenizer.escape, notes=notes),
            probes=probes,
            rules=self._rules,
            limits=self._settings.limits,
            is_question=self._settings.kind == "question",
        )


def _text(turn: Turn, marks: Marks) -> str:
    return "".join([part if isinstance(part, str) else marks[part] for part in turn.parts])
