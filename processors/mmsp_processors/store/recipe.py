"""Holds the inputs of preprocessing (datasets, tokenizer and settings), and turns a chunk of rows into records."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmsp_processors.errors import RowError
from mmsp_processors.formats.dataset import Dataset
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

_TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
)
_LONGEST_REASON = 1000  # The report keeps this many characters of a bad row's error.


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Chunk:
    """The result of preprocessing some consecutive rows of one dataset."""

    batch: pa.RecordBatch
    report: Report
    consulted: set[str]  # Every path at which a media file was looked for.
    content: bytes  # A digest of the records that ignores where their media lie and what they hold.
    fits: list[RowFit]  # Empty without `group_by_media`.


@dataclass(frozen=True)
class Recipe:
    """Everything that decides which records a build holds."""

    datasets: tuple[Dataset, ...]
    tokenizer: Any
    rules: VisionRules | None
    settings: EncodingSettings
    media_dir: Path
    max_samples: int | None = None
    allow_urls: bool = False
    check: Decoding | None = None  # If given, every chosen frame is decoded.
    unwatched: frozenset[str] = frozenset()  # Media files whose changes do not outdate a store.
    only_rows: Mapping[str, Sequence[int]] | None = None  # Row numbers by dataset, in place of `max_samples`.
    read_elsewhere: frozenset[str] = frozenset()  # Columns that need no notice, in lower case.
    downloads: Path | None = None  # The folder for files from URLs, if it is not the store's own.
    group_by_media: bool = False  # It is no part of the fingerprints, so that a run from before it resumes.
    checks_choices: bool = True  # This is none either, for the same reason.
    for_teacher: bool = False  # Whether the rows are read as a teacher sees them.
    ceilings: Ceilings = field(default_factory=dict)  # What `shared_ceilings` found in a first pass.
    surveys: Surveys = field(default_factory=Surveys)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.rules, self.settings)

    @cached_property
    def _notices(self) -> dict[str, list[str]]:
        return {dataset.name: dataset.notices(self.settings.kind) for dataset in self.datasets}

    def fingerprints(self) -> dict[str, str]:
        """Returns digests of the tokenizer, the settings and the data. Existing stores hold them, so they must stay."""
        return {
            "tokenizer": digest(self._stored_tokenizer()),
            "settings": digest([asdict(self.settings), self._stored_rules()]),
            "data": digest(self._stored_data()),
        }

    def _stored_tokenizer(self) -> list[list[str]]:
        folder = Path(self.tokenizer.name_or_path)
        files = sorted(file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern))
        return [[file.name, _digest_file(file)] for file in files if file.is_file()]

    def _stored_rules(self) -> dict[str, Any] | None:
        if self.rules is None:
            return None
        rules = {key: value for key, value in asdict(self.rules).items() if value is not False}
        rules.pop("pixel_boxes", None)  # The other rules imply it, and stores from before it must still match.
        return rules

    def _stored_data(self) -> list[Any]:
        stamps = [dataset.stamp() for dataset in self.datasets]
        data: list[Any] = [stamps, self.media_dir, self.max_samples, self.allow_urls]
        if self.only_rows:
            data.append(self.only_rows)
        if self.for_teacher:
            data.append("for the teacher")
        for dataset in self.datasets:
            if dataset.hub and dataset.hub.streamed_rows:
                data.append(dataset.hub.streamed_rows)
        return data

    def is_drawn(self, dataset: Dataset) -> bool:
        """Whether `max_samples` keeps a random choice of the dataset's rows, and not its first rows."""
        return bool(dataset.num_samples and self.max_samples)

    def digest_input(self, dataset: Dataset) -> str:
        """Returns a digest of a dataset's entry and its files' content. Their times and the media do not count."""
        entry, *stamps = dataset.stamp()
        content = stamps if dataset.hub else [_digest_file(file) for file in data_files(Path(dataset.file_name))]
        return digest([entry, content, self.media_dir, self.max_samples, self.is_drawn(dataset)])

    def parser(self, dataset: Dataset, folder: Path) -> RowParser:
        """Returns a parser of the dataset's rows. `folder` takes the media that they hold as bytes or URLs."""
        roots = [self.media_dir]
        if not dataset.described or (dataset.media_folders and not dataset.hub):
            source = Path(dataset.file_name)
            roots.append(source if source.is_dir() else source.parent)
        roots.append(Path.cwd())
        locator = Locator(roots, folder, self.allow_urls, self.downloads)
        return RowParser(
            dataset,
            self.settings.kind,
            locator,
            sees_media=self.rules is not None,
            checks_choices=self.checks_choices,
            for_teacher=self.for_teacher,
        )

    def records(self, parser: RowParser, number: int, row: Any, notes: set[Note] | None = None) -> list[Record]:
        """Parses and tokenises one row, as a reader yielded it."""
        name = parser.dataset.name
        conversation = parser.parse(realise(row), notes)
        boxes = self.surveys.style(parser, conversation)
        shared = self.ceilings.get((name, number))
        records = self.encoder.encode(conversation, name, number, notes=notes, boxes=boxes, shared=shared)
        if self.check and self.rules and records:
            for media in records[0].media:
                for _ in decode_frame_pairs(media, range(media.frame_pairs), self.rules, self.check):
                    pass  # A frame that cannot be decoded raises.
        return records

    def process(self, dataset: Dataset, first: int, rows: Sequence[Any], folder: Path) -> Chunk:
        """Preprocesses consecutive rows, whose numbers start at `first`. A bad row goes into the report."""
        parser = self.parser(dataset, folder)
        steps_per_second = self.rules.steps_per_second if self.rules else None
        report = Report(notices=list(self._notices.get(dataset.name, [])))
        read_elsewhere = self.read_elsewhere | {name.lower() for name in dataset.score_by}
        records = []
        consulted: set[str] = set()
        for number, row in enumerate(rows, start=first):
            notes: set[Note] = set()
            try:
                row_records = self.records(parser, number, row, notes)
            except RowError as error:
                reason = str(error).encode(errors="backslashreplace").decode()[:_LONGEST_REASON]
                files = parser.locate.take_consulted()
                report.skipped.append(
                    {"dataset": dataset.name, "row": number, "reason": reason, "files": sorted(files)}
                )
                consulted |= files
                continue
            consulted |= parser.locate.take_consulted()
            notes = {note for note in notes if not is_unread_column(note, read_elsewhere)}
            report.keep(dataset.name, row_records, notes, steps_per_second)
            records += row_records
        report.notices += self.surveys.notices(dataset)
        fits = []
        if self.group_by_media:
            fits = [RowFit(dataset.name, record.row, record.fit) for record in records if record.fit]
        return Chunk(
            batch=to_batch(records, folder),
            report=report,
            consulted=consulted,
            content=_digest_content(records),
            fits=fits,
        )


def _digest_content(records: Sequence[Record]) -> bytes:
    content = hashlib.sha256()
    for record in records:
        for stream in record.streams:
            file_names = [os.path.basename(span.media.sources[0]) for span in stream.media_spans]
            content.update(stream.text_ids.tobytes() + stream.supervised.tobytes())
            content.update(ascii(file_names).encode())
    content.update(bytes(record.desirable for record in records))
    return content.digest()
