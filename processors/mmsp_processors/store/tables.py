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
        # JSON: the record's media, and for each stream its spans as [start, stop, media number, offset].
        # A question may also have its `BoxScale`.
        "media": pa.large_string(),
    }
)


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


def _medium(item: dict[str, Any]) -> Medium:
    sources, frames = tuple(item["sources"]), len(item["frames"])
    return Medium(item["kind"], sources, item["rows"], item["columns"], frames, item["seconds_per_unit"])


def media_by_record(table: pa.Table) -> Iterator[list[Medium]]:
    for chunk in table["media"].chunks:
        for text in chunk.to_pylist():
            yield [_medium(item) for item in json.loads(text)["media"]] if text else []


def sources_by_record(table: pa.Table) -> Iterator[list[str]]:
    return ([path for medium in media for path in medium.sources] for media in media_by_record(table))


def _describe_media(record: Record, folder: Path) -> str:
    if not (media := record.media):
        return ""
    numbers = {item.key: number for number, item in enumerate(media)}
    # The store's own files get relative paths, so that its folder can be moved.
    inside = f"{folder}{os.sep}"
    listed = [replace(item, sources=tuple(path.removeprefix(inside) for path in item.sources)) for item in media]
    by_stream = (stream.media_spans for stream in record.streams)
    spans = [[[span.start, span.stop, numbers[span.media.key], span.offset] for span in each] for each in by_stream]
    described: dict[str, Any] = {"media": [vars(item) for item in listed], "spans": spans}
    if record.box_scale:
        described["box_scale"] = record.box_scale
    return json.dumps(described, separators=(",", ":"))


def to_batch(records: Sequence[Record], folder: Path) -> pa.RecordBatch:
    names = ("dataset", "row", "shortened", "desirable")
    columns = {name: [getattr(record, name) for record in records] for name in names}
    columns["opening"] = [record.prefix_key for record in records]
    columns["length"] = [sum(map(len, record.streams)) for record in records]
    columns["text_ids"] = [[stream.text_ids for stream in record.streams] for record in records]
    # Arrow copies an array of bytes at once, but converts one of booleans item by item.
    flags = [[stream.supervised.view(np.uint8) for stream in record.streams] for record in records]
    columns["supervised"] = pa.array(flags, pa.list_(pa.list_(pa.uint8()))).cast(SCHEMA.field("supervised").type)
    columns["media"] = [_describe_media(record, folder) for record in records]
    return pa.RecordBatch.from_pydict(columns, SCHEMA)


def from_batch(batch: pa.RecordBatch, row: int, folder: Path) -> Record:
    cells = {name: batch[name][row] for name in SCHEMA.names}
    described = json.loads(cells["media"].as_py() or "null") or {"media": [], "spans": [[]] * len(cells["text_ids"])}
    for item in described["media"]:
        item["sources"] = tuple(os.path.join(folder, path) for path in item["sources"])
        item["frames"] = tuple(Frame(*frame) for frame in item["frames"])
        item["view"] = View(*item["view"]) if item.get("view") else None
    media = [Media(**item) for item in described["media"]]
    streams = tuple(
        Stream(
            ids.values.to_numpy(),
            supervised.values.to_numpy(zero_copy_only=False),
            tuple(MediaSpan(start, stop, media[number], offset) for start, stop, number, offset in spans),
        )
        for ids, supervised, spans in zip(cells["text_ids"], cells["supervised"], described["spans"], strict=True)
    )
    plain = {name: cells[name].as_py() for name in ("dataset", "row", "shortened", "desirable")}
    box_scale = BoxScale(*described["box_scale"]) if "box_scale" in described else None
    return Record(streams=streams, box_scale=box_scale, **plain)
