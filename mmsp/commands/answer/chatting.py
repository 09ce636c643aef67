"""Does one rank's part in `mmsp chat`. All ranks form one group, and the first reads the terminal."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TextStreamer

from mmsp.commands import assembly
from mmsp.commands.answer.answerer import make_answerer
from mmsp.commands.answer.loading import AnsweringModel, answering_sizes
from mmsp.commands.joining import joining
from mmsp.commands.results.finding import about_inheritance, find_answering
from mmsp.config import Config
from mmsp.config.keys import GenerationKeys, MediaKeys, ParallelKeys
from mmsp.config.notices import answering_notices
from mmsp.console import counted, printable, say
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.generation.prompts import make_prompts
from mmsp.generation.settings import AnswerSettings, before_stop_string
from mmsp.planning.generation_planner import Demand
from mmsp.progress import working
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_record
from mmsp.scoring.answers import without_thinking
from mmsp_models.weights.source import Source
from mmsp_processors.conversation import NO_ANSWER, Conversation, MediaFile, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.samples.stream import Record, Stream
from mmsp_processors.text.encoder import Encoder

_WAIT_SECONDS = 14 * 24 * 3600  # The other ranks wait for the user in a collective.


class _Streamer(TextStreamer):
    """Prints an answer up to its stop string. It holds back as much text as could be the start of one."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool, stop_strings: Sequence[str]) -> None:
        super().__init__(tokenizer, skip_special_tokens=skip_special_tokens)
        self._stop_strings = stop_strings
        self._most_held = max(map(len, stop_strings), default=0)
        self._held = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._held += text
        text = before_stop_string(self._held, self._stop_strings)
        if not stream_end:
            text = text[: max(0, len(self._held) - self._most_held)]
        self._held = self._held[len(text) :]
        lines = (printable(line.expandtabs(4)) for line in text.split("\n"))
        print("\n".join(lines), end="\n" if stream_end else "", flush=True)


class _Dialogue:
    """The video opens the first question. All up to the video's end is the same in every prompt, and is cached."""

    def __init__(self, config: Config, source: Source) -> None:
        preprocessor = replace(assembly.make_preprocessor(config, source), kind="question")
        settings = preprocessor.settings()
        rules = preprocessor.rules
        self._media: tuple[MediaFile, ...] = ()
        if config.video:
            if not Path(config.video).is_file():
                raise UserError(f"The video {config.video} is not a file.")
            self._media = (MediaFile("video", str(Path(config.video).resolve())),)
        self.turns: list[Turn] = []  # The earlier questions and their answers.
        try:
            record = self._encode(Encoder(source.tokenizer, rules, settings), "?")
        except RowError as error:
            question = f"about {config.video}" if config.video else "a question"
            raise UserError(f"Cannot ask {question}: {error}.") from None
        (stream,) = record.streams
        self.opening = stream.first(self._opening_length(stream))
        self.cached = replace(record, streams=(self.opening,))
        # `cutoff_len` has chosen the frames. What follows them is the same for any choice, and is never cut.
        self._encoder = Encoder(source.tokenizer, rules, replace(settings, cutoff_len=2**31))

    def _opening_length(self, stream: Stream) -> int:
        return stream.media_spans[-1].stop if self._media else 1

    def _encode(self, encoder: Encoder, question: str) -> Record:
        first, *later = [*self.turns, Turn("user", (question,))]
        first = replace(first, parts=(*self._media, *first.parts))
        conversation = Conversation(((first, *later, NO_ANSWER),))
        return encoder.encode(conversation, "chat", 0)[0]

    def ask(self, question: str) -> Record:
        """Returns a prompt of the cached tokens, and then all that follows them."""
        (whole,) = self._encode(self._encoder, question).streams
        new_tokens = len(whole) - self._opening_length(whole)
        ids = np.concatenate([self.opening.text_ids, whole.text_ids[-new_tokens:]])
        stream = replace(self.opening, text_ids=ids, supervised=np.zeros(len(ids), dtype=bool))
        return replace(self.cached, streams=(stream,))


def _typed(world: World) -> str:
    line = "exit"
    if world.rank == 0:
        try:
            line = input("\nUser: ").strip()
        except EOFError:
            print()
    return world.all_gather(line)[0]


def run(stated: Config) -> None:
    keys = stated.part(ParallelKeys).with_values({"ddp_timeout": _WAIT_SECONDS})
    sizes = answering_sizes(stated)._replace(sequence=None)
    with joining(keys, sizes) as (world, _):
        with world.raising_on_all_ranks():
            as_one_group = stated.with_values({"sequence_parallel_size": len(world.ranks)})
            trained = find_answering(as_one_group, refuses_other_base=False)
            assembly.check_installed(trained.config)
            dialogue = _Dialogue(trained.config, assembly.open_source(trained.config))
        for notice in (*stated.foreign_notices, *answering_notices(stated, is_chat=True), *about_inheritance(trained)):
            say(notice)
        say(f"Loading {trained}.")
        demand = Demand(len(dialogue.opening), "The video", trained.config.max_new_tokens, answers_at_once=1)
        _chat(AnsweringModel.of(trained, world, demand), dialogue)


def _chat(answering: AnsweringModel, dialogue: _Dialogue) -> None:
    config = answering.config
    world = answering.world
    model = answering.model
    tokenizer: Any = model.source.tokenizer
    settings = AnswerSettings.of(config.part(GenerationKeys))
    answerer = make_answerer(config, model, answering.load(), answering.planner, world, stores=[])
    started = time.monotonic()
    batches = [answerer.batcher.batch([dialogue.cached])]
    with answerer.feeder.feeding(batches) as feed, working("Reading the video"):
        batch = next(iter(feed))
        (cache,) = [answerer.generator.read(work) for work in feed.micro_batches(batch)]
    _introduce(dialogue, config, world, seconds=time.monotonic() - started)

    while (question := _typed(world)) != "exit":
        if question == "clear":
            dialogue.turns.clear()
            say("The earlier questions are forgotten.")
        if question in ("", "clear"):
            continue
        try:
            record = dialogue.ask(question)
        except RowError as error:
            say(f"Cannot ask that: {error}.")
            continue
        (prompt,) = make_prompts(record, 0, dialogue.opening, model.rules, config.seed, settings, samples=[0])
        tokens = (new.token for chosen in answerer.generator.tokens(cache, [prompt], at_once=1) for new in chosen)
        streamer = _Streamer(tokenizer, config.skip_special_tokens, settings.stop_strings)
        with answerer.holding_weights():
            answer = _printed(tokens, streamer) if world.rank == 0 else list(tokens)
        prompt_text = tokenizer.decode(prompt.rest, skip_special_tokens=True)
        written = before_stop_string(tokenizer.decode(answer, skip_special_tokens=True), settings.stop_strings)
        answer_text = without_thinking(written, prompt_text)
        dialogue.turns += [Turn("user", (question,)), Turn("assistant", (answer_text,))]


def _introduce(dialogue: _Dialogue, config: Config, world: World, seconds: float) -> None:
    record = dialogue.cached
    for media in record.media:
        size = f"{counted(len(media.frames), 'frame')}, {counted(len(dialogue.opening), 'token')}"
        say(f"Read the video in {seconds:.1f} s: {size}, on {counted(world.size, 'rank')}.")
    if record.shortened:
        say(f"To fit cutoff_len {config.cutoff_len}, it has {record.shortened}.")
    for line in about_frame_rate(videos_of_record(record), config.part(MediaKeys)):
        say(line)
    say("Type a question. Type clear to forget the earlier questions, and exit to end.")


def _printed(tokens: Iterable[int], streamer: _Streamer) -> list[int]:
    """Prints an answer while it is generated, and returns its tokens."""
    print("Assistant: ", end="", flush=True)
    answer = []
    for token in tokens:
        answer.append(token)
        streamer.put(torch.tensor([token]))
    streamer.end()
    return answer
