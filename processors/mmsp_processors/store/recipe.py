"""The inputs of preprocessing (datasets, tokenizer and settings), and how they turn a chunk of rows into records."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.readers import data_files, realise
from mmsp_processors.formats.rows import RowParser
from mmsp_processors.media.pixels import Decoding, decode_frame_pairs
from mmsp_processors.media.rules import VisionRules
from mmsp_processors.notes import Note, is_unread_column
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.report import Report
from mmsp_processors.store.sharing import Ceilings, RowFit
from mmsp_processors.store.survey import Surveys
from mmsp_processors.store.tables import to_batch
from mmsp_processors.text.encoder import Encoder, EncodingSettings

_TOKENIZER_FILES = ["tokenizer*", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"]
_TOKENIZER_FILES += ["chat_template.*"]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Chunk:
    batch: pa.RecordBatch
    report: Report
    consulted: set[str]
    content: bytes  # A digest of the records that ignores where their media lie and what they hold.
    fits: list[RowFit]  # Empty without `group_by_media`.


@dataclass(frozen=True)
class Recipe:
    datasets: tuple[Dataset, ...]
    tokenizer: Any
    rules: VisionRules | None
    settings: EncodingSettings
    media_dir: Path
    max_samples: int | None = None
    allow_urls: bool = False
    check: Decoding | None = None  # If given, every chosen frame is decoded.
    unwatched: frozenset[str] = frozenset()  # Media files whose changes do not outdate a store.
    only_rows: Mapping[str, Sequence[int]] | None = None  # By dataset. They take the place of `max_samples`.
    read_elsewhere: frozenset[str] = frozenset()  # Columns that need no notice, in lower case.
    downloads: Path | None = None  # The folder for files from URLs, if it is not the store's own.
    group_by_media: bool = False  # It is no part of the fingerprints, so that a run from before it resumes.
    ceilings: Ceilings = field(default_factory=dict)  # What `shared_ceilings` found in a first pass.
    surveys: Surveys = field(default_factory=Surveys)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.rules, self.settings)

    @cached_property
    def _notices(self) -> dict[str, list[str]]:
        return {dataset.name: dataset.notices(self.settings.kind) for dataset in self.datasets}

    def fingerprints(self) -> dict[str, str]:
        files = sorted(file for pattern in _TOKENIZER_FILES for file in Path(self.tokenizer.name_or_path).glob(pattern))
        tokenizer = [[file.name, _digest_file(file)] for file in files if file.is_file()]
        rules = self.rules and {key: value for key, value in asdict(self.rules).items() if value is not False}
        if rules:
            rules.pop("pixel_boxes", None)  # The other rules imply it, and stores from before it must still match.
        settings = [asdict(self.settings), rules]
        data = [[dataset.stamp() for dataset in self.datasets], self.media_dir, self.max_samples, self.allow_urls]
        data += [self.only_rows] if self.only_rows else []
        data += [hub.streamed_rows for dataset in self.datasets if (hub := dataset.hub) and hub.streamed_rows]
        return {"tokenizer": digest(tokenizer), "settings": digest(settings), "data": digest(data)}

    def is_drawn(self, dataset: Dataset) -> bool:
        """Whether `max_samples` keeps a random choice of the dataset's rows, and not its first rows."""
        return bool(dataset.num_samples and self.max_samples)

    def digest_input(self, dataset: Dataset) -> str:
        """A digest of a dataset's entry and the content of its files. Their times and the media do not count."""
        entry, *stamps = dataset.stamp()
        content = stamps if dataset.hub else list(map(_digest_file, data_files(Path(dataset.file_name))))
        return digest([entry, content, self.media_dir, self.max_samples, self.is_drawn(dataset)])

    def parser(self, dataset: Dataset, folder: Path) -> RowParser:
        source = Path(dataset.file_name)
        beside = [] if dataset.described else [source if source.is_dir() else source.parent]
        locator = Locator([self.media_dir, *beside, Path.cwd()], folder, self.allow_urls, self.downloads)
        return RowParser(dataset, self.settings.kind, locator, self.rules is not None)

    def records(self, parser: RowParser, number: int, row: Any, notes: set[Note] | None = None) -> list[Record]:
        """Parses and tokenises one row, as a reader yielded it."""
        name, conversation = parser.dataset.name, parser.parse(realise(row), notes)
        boxes = self.surveys.style(parser, conversation)
        records = self.encoder.encode(conversation, name, number, notes, boxes, self.ceilings.get((name, number)))
        if self.check and self.rules and records:
            for media in records[0].media:
                deque(decode_frame_pairs(media, range(media.frame_pairs), self.rules, self.check), maxlen=0)
        return records

    def process(self, dataset: Dataset, first: int, rows: Sequence[Any], folder: Path) -> Chunk:
        parser, report, records = self.parser(dataset, folder), Report(), []
        report.notices += self._notices.get(dataset.name, [])
        for number, row in enumerate(rows, start=first):
            notes: set[Note] = set()
            try:
                made = self.records(parser, number, row, notes)
            except RowError as error:
                reason = str(error).encode(errors="backslashreplace").decode()[:1000]
                report.skipped.append({"dataset": dataset.name, "row": number, "reason": reason})
            else:
                notes = {note for note in notes if not is_unread_column(note, self.read_elsewhere)}
                report.keep(dataset.name, made, notes, self.rules.steps_per_second if self.rules else None)
                records += made
        content = hashlib.sha256()
        for stream in (stream for record in records for stream in record.streams):
            content.update(stream.text_ids.tobytes() + stream.supervised.tobytes())
            content.update(ascii([os.path.basename(span.media.sources[0]) for span in stream.media_spans]).encode())
        content.update(bytes(record.desirable for record in records))
        fits = [
            RowFit(dataset.name, record.row, record.fit) for record in records if record.fit and self.group_by_media
        ]
        report.notices += self.surveys.notices(dataset)
        return Chunk(to_batch(records, folder), report, parser.locate.consulted, content.digest(), fits)
