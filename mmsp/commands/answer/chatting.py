"""One rank's part in `mmsp chat`. All ranks form one group, and the first reads the terminal."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TextStreamer

from mmsp.commands import assembly
from mmsp.commands.answer.loading import AnsweringModel
from mmsp.commands.answer.parts import make_answerer
from mmsp.commands.results.finding import about_inheritance, find_answering
from mmsp.config import Config
from mmsp.config.keys import MediaKeys
from mmsp.config.notices import answering_notices
from mmsp.console import counted, printable, say
from mmsp.distributed.watchdog import Watchdog
from mmsp.distributed.world import World, join_world
from mmsp.errors import UserError
from mmsp.generation.prompts import make_prompt
from mmsp.generation.scores import without_thinking
from mmsp.progress import working
from mmsp.reporting.frame_rate import about_frame_rate, videos_of_record
from mmsp_models.weights.source import Source
from mmsp_processors.conversation import NO_ANSWER, Conversation, MediaFile, Turn
from mmsp_processors.errors import RowError
from mmsp_processors.samples.stream import Record
from mmsp_processors.text.encoder import Encoder

_WAIT_SECONDS = 14 * 24 * 3600  # The other ranks wait for the user in a collective.


class _Streamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        lines = (printable(line.expandtabs(4)) for line in text.split("\n"))
        print("\n".join(lines), end="\n" * stream_end, flush=True)


class _Dialogue:
    """The video opens the first question. All up to the video's end is the same in every prompt, and is cached."""

    def __init__(self, config: Config, source: Source) -> None:
        preprocessor = replace(assembly.make_preprocessor(config, source), kind="question")
        settings, rules = preprocessor.settings(), preprocessor.rules
        if config.video and not Path(config.video).is_file():
            raise UserError(f"The video {config.video} is not a file.")
        self._media = (MediaFile("video", str(Path(config.video).resolve())),) if config.video else ()
        self.texts: list[str] = []  # Questions and answers in turn.
        try:
            record = self._encode(Encoder(source.tokenizer, rules, settings), "?")
        except RowError as error:
            raise UserError(f"Cannot ask about {config.video}: {error}.") from None
        (stream,) = record.streams
        self.cached = replace(record, streams=(stream.first(stream.media_spans[-1].stop if self._media else 1),))
        # `cutoff_len` has chosen the frames. What follows them is the same for any choice, and is never cut.
        self._encoder = Encoder(source.tokenizer, rules, replace(settings, cutoff_len=2**31))

    def _encode(self, encoder: Encoder, question: str) -> Record:
        turns = [Turn("assistant" if n % 2 else "user", (text,)) for n, text in enumerate([*self.texts, question])]
        turns[0] = replace(turns[0], parts=(*self._media, *turns[0].parts))
        return encoder.encode(Conversation(((*turns, NO_ANSWER),)), "chat", 0)[0]

    def ask(self, question: str) -> Record:
        """The cached tokens, and then all that follows them."""
        (whole,), (cached,) = self._encode(self._encoder, question).streams, self.cached.streams
        after = len(whole) - (whole.media_spans[-1].stop if self._media else 1)
        ids = np.concatenate([cached.text_ids, whole.text_ids[-after:]])
        return replace(self.cached, streams=(replace(cached, text_ids=ids, supervised=np.zeros(len(ids), dtype=bool)),))


def _typed(world: World) -> str:
    line = "exit"
    if world.rank == 0:
        try:
            line = input("\nUser: ").strip()
        except EOFError:
            print()
    return world.all_gather(line)[0]


def run(stated: Config) -> None:
    sizes = stated.undivided_sizes._replace(sequence=None)
    with join_world(_WAIT_SECONDS, sizes) as world, Watchdog(world, stated.rank_timeout):
        with world.raising_on_all_ranks():
            trained = find_answering(
                stated.with_values({"sequence_parallel_size": world.size}), refuses_other_base=False
            )
            assembly.check_installed(trained.config)
            dialogue = _Dialogue(trained.config, assembly.open_source(trained.config))
        for notice in (*stated.foreign_notices, *answering_notices(stated, is_chat=True), *about_inheritance(trained)):
            say(notice)
        say(f"Loading {trained}.")
        loading = AnsweringModel.of(trained, world, len(dialogue.cached.streams[0]))
        _chat(loading, dialogue)


def _chat(loading: AnsweringModel, dialogue: _Dialogue) -> None:
    config, world, model, (cached,) = loading.config, loading.world, loading.model, dialogue.cached.streams
    answerer, started = make_answerer(config, model, loading.load(), loading.planner, world, []), time.monotonic()
    batches = [answerer.batcher.batch([dialogue.cached])]
    with answerer.feeder.feeding(batches) as feed, working("Reading the video"):
        batch = next(iter(feed))
        ((cache, rows),) = [answerer.generator.read(work) for work in feed.micro_batches(batch)]
    for media in dialogue.cached.media:
        size = f"{counted(len(media.frames), 'frame')}, {counted(len(cached), 'token')}"
        say(f"Read the video in {time.monotonic() - started:.1f} s: {size}, on {counted(world.size, 'rank')}.")
    if dialogue.cached.shortened:
        say(f"To fit cutoff_len {config.cutoff_len}, it has {dialogue.cached.shortened}.")
    for line in about_frame_rate(videos_of_record(dialogue.cached), config.part(MediaKeys)):
        say(line)
    say("Type a question. Type clear to forget the earlier questions, and exit to end.")
    tokenizer: Any = model.source.tokenizer
    while (question := _typed(world)) != "exit":
        if question == "clear":
            dialogue.texts.clear()
            say("The earlier questions are forgotten.")
        if question in ("", "clear"):
            continue
        try:
            record = dialogue.ask(question)
        except RowError as error:
            say(f"Cannot ask that: {error}.")
            continue
        prompt, answer = make_prompt(record, cached, model.rules, config.seed), []
        streamer = _Streamer(tokenizer, skip_special_tokens=config.skip_special_tokens) if world.rank == 0 else None
        if streamer:
            print("Assistant: ", end="", flush=True)
        for chosen in answerer.generator.tokens(cache, rows, {0: prompt}):
            answer.append(chosen[0])
            if streamer:
                streamer.put(torch.tensor(answer[-1:]))
        if streamer:
            streamer.end()
        texts = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt.rest, answer))
        dialogue.texts += [question, without_thinking(*texts)]
