"""Converts records to and from Arrow rows. A change to the schema needs a new format version of the store."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mmsp_processors.media.description import Media
from mmsp_processors.media.video import Frame
from mmsp_processors.media.view import View
from mmsp_processors.samples.stream import BoxScale, MediaSpan, Record, Stream

RECORDS = "records.arrow"
SCHEMA = pa.schema(
    {
        "dataset": pa.string(),
        "row": pa.int64(),
        "shortened": pa.string(),
        "desirable": pa.bool_(),
        "length": pa.int64(),  # The tokens of all streams together.
        "opening": pa.string(),  # `Record.prefix_key`. The column keeps this name because it is stored.
        "text_ids": pa.list_(pa.list_(pa.int32())),
        "supervised": pa.list_(pa.list_(pa.bool_())),
        # This JSON holds the record's media, and for each stream its spans as [start, stop, media number, offset].
        # A question may also have its `BoxScale`.
        "media": pa.large_string(),
    }
)
_PLAIN_COLUMNS = ("dataset", "row", "shortened", "desirable")  # They hold the record's fields of the same names.


def read_table(folder: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(folder / RECORDS))).read_all()


class Medium(NamedTuple):
    """An image or a video of a stored record, without the list of its frames."""

    kind: str
    sources: tuple[str, ...]  # Files that the store holds itself are relative to its media folder.
    rows: int
    columns: int
    frames: int  # An image has none.
    seconds_per_pair: float


def media_by_record(table: pa.Table) -> Iterator[list[Medium]]:
    for chunk in table["media"].chunks:
        for text in chunk.to_pylist():
            yield [_medium(fields) for fields in json.loads(text)["media"]] if text else []


def sources_by_record(table: pa.Table) -> Iterator[list[str]]:
    for media in media_by_record(table):
        yield [path for medium in media for path in medium.sources]


def _medium(fields: dict[str, Any]) -> Medium:
    return Medium(
        kind=fields["kind"],
        sources=tuple(fields["sources"]),
        rows=fields["rows"],
        columns=fields["columns"],
        frames=len(fields["frames"]),
        seconds_per_pair=fields["seconds_per_unit"],
    )


def to_batch(records: Sequence[Record], folder: Path) -> pa.RecordBatch:
    """Converts records to Arrow. `folder` is the store's media folder."""
    columns = {name: [getattr(record, name) for record in records] for name in _PLAIN_COLUMNS}
    columns["opening"] = [record.prefix_key for record in records]
    columns["length"] = [sum(map(len, record.streams)) for record in records]
    columns["text_ids"] = [[stream.text_ids for stream in record.streams] for record in records]
    # Arrow copies an array of bytes at once, but converts one of booleans item by item.
    flags = [[stream.supervised.view(np.uint8) for stream in record.streams] for record in records]
    columns["supervised"] = pa.array(flags, pa.list_(pa.list_(pa.uint8()))).cast(SCHEMA.field("supervised").type)
    columns["media"] = [_media_cell(record, folder) for record in records]
    return pa.RecordBatch.from_pydict(columns, SCHEMA)


def _media_cell(record: Record, folder: Path) -> str:
    media = record.media
    if not media:
        return ""
    numbers = {item.key: number for number, item in enumerate(media)}
    spans_by_stream = []
    for stream in record.streams:
        spans = [[span.start, span.stop, numbers[span.media.key], span.offset] for span in stream.media_spans]
        spans_by_stream.append(spans)
    cell: dict[str, Any] = {"media": [_media_fields(item, folder) for item in media], "spans": spans_by_stream}
    if record.box_scale:
        cell["box_scale"] = record.box_scale
    return json.dumps(cell, separators=(",", ":"))


def _media_fields(media: Media, folder: Path) -> dict[str, Any]:
    # The store's own files get relative paths, so that its folder can be moved.
    prefix = f"{folder}{os.sep}"
    sources = tuple(path.removeprefix(prefix) for path in media.sources)
    return vars(replace(media, sources=sources))


def from_batch(batch: pa.RecordBatch, row: int, folder: Path) -> Record:
    """Reads one record back. `folder` is the store's media folder."""
    cells = {name: batch[name][row] for name in SCHEMA.names}
    media_text = cells["media"].as_py()
    media_cell = json.loads(media_text) if media_text else {"media": [], "spans": [[] for _ in cells["text_ids"]]}
    media = [_read_media(fields, folder) for fields in media_cell["media"]]
    streams = []
    for ids, supervised, spans in zip(cells["text_ids"], cells["supervised"], media_cell["spans"], strict=True):
        media_spans = tuple(MediaSpan(start, stop, media[number], offset) for start, stop, number, offset in spans)
        streams.append(Stream(ids.values.to_numpy(), supervised.values.to_numpy(zero_copy_only=False), media_spans))
    box_scale = BoxScale(*media_cell["box_scale"]) if "box_scale" in media_cell else None
    plain_fields = {name: cells[name].as_py() for name in _PLAIN_COLUMNS}
    return Record(streams=tuple(streams), box_scale=box_scale, **plain_fields)


def _read_media(fields: dict[str, Any], folder: Path) -> Media:
    restored: dict[str, Any] = {
        "sources": tuple(os.path.join(folder, path) for path in fields["sources"]),
        "frames": tuple(Frame(*frame) for frame in fields["frames"]),
        "view": View(*fields["view"]) if fields.get("view") else None,
    }
    return Media(**fields | restored)
