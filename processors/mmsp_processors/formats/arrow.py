"""Reads Parquet and Arrow files, and turns their tables back into the rows that they were made from."""

import datetime
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mmsp_processors.formats.values import NOT_JSON, is_compact, read_datasets_cell, read_json_cell, try_json

Field = tuple[str, ...]  # A column's name, and those of the struct fields that lead to a value in it.
_Restore = Callable[[Any], Any]
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray)
# Within these fields, 12 is a number and not a text.
_HOLD_JSON = {"arguments", "tools", "rejected_tools", "objects", "rejected_objects"}
_PANDAS_INDEX = "__index_level_"
_BATCH_ROWS = 64


def read_parquet(path: Path) -> Iterator[Any]:
    with pq.ParquetFile(path) as file:
        by_datasets = _is_by_datasets(file.schema_arrow)
        json_fields = _lost_json_fields(file)
        for batch in file.iter_batches(batch_size=_BATCH_ROWS):
            yield from table_rows(batch, by_datasets, json_fields)


def read_arrow(path: Path) -> Iterator[Any]:
    """Reads Arrow's file format, or its stream format, which `datasets` writes."""
    with pa.memory_map(str(path)) as file:
        has_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if has_file_format else pa.ipc.open_stream(file)
        table = reader.read_all()
        for batch in table.to_batches(_BATCH_ROWS):
            yield from table_rows(batch, _is_by_datasets(table.schema))


def table_rows(
    table: pa.Table | pa.RecordBatch, by_datasets: bool, json_fields: Collection[Field] = ()
) -> list[dict[str, Any]]:
    """Returns the table's rows.

    `by_datasets` says whether that library wrote the table. `json_fields` hold JSON although their type is text.
    """
    rows: list[dict[str, Any]] = [{} for _ in range(table.num_rows)]
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if name.startswith(_PANDAS_INDEX):
            continue
        array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        restore = _restorer(array, (name,), by_datasets, json_fields)
        for row, value in zip(rows, array.to_pylist(), strict=True):
            row[name] = _apply(restore, value)
    return rows


def _is_by_datasets(schema: pa.Schema) -> bool:
    return b"huggingface" in (schema.metadata or {})


def _apply(restore: _Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _restorer(array: pa.Array, field: Field, by_datasets: bool, json_fields: Collection[Field]) -> _Restore | None:
    """Returns the function that restores one of the array's values, or None if they are right as they are."""
    has_json_type = getattr(array.type, "extension_name", "") == "arrow.json"
    has_lost_json_type = field in json_fields and not pa.types.is_nested(array.type)
    if has_json_type or has_lost_json_type:
        may_be_text = (by_datasets or has_lost_json_type) and not _HOLD_JSON.intersection(field)
        return read_datasets_cell if may_be_text else read_json_cell
    if isinstance(array, pa.MapArray):
        inner = _restorer(array.items, field, by_datasets, json_fields)
        return lambda pairs: {key: _apply(inner, item) for key, item in pairs}
    if isinstance(array, _LISTS):
        inner = _restorer(array.flatten(), field, by_datasets, json_fields)
        if inner is None:
            return None
        return lambda items: [_apply(inner, item) for item in items]
    if isinstance(array, pa.StructArray):
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        inners = {name: _restorer(child, (*field, name), by_datasets, json_fields) for name, child in children.items()}
        if not any(inners.values()) and not any(child.null_count for child in children.values()):
            return None
        # A struct has the fields of all rows, with null in those that this row never had.
        return lambda value: {name: _apply(inners[name], item) for name, item in value.items() if item is not None}
    if pa.types.is_temporal(array.type):
        return _time_as_text
    if pa.types.is_decimal(array.type):
        return float
    return None


def _time_as_text(value: Any) -> str:
    """Turns a time back into text, since Arrow's JSON reader takes a text such as 2024-05-01 for a timestamp."""
    if not isinstance(value, datetime.datetime):
        return str(value)
    return value.date().isoformat() if value.time() == datetime.time() else value.isoformat()


def _lost_json_fields(file: pq.ParquetFile) -> set[Field]:
    """Finds the fields that had the JSON type until pandas read them and wrote them again, as text."""
    if b"pandas" not in (file.schema_arrow.metadata or {}):
        return set()
    fields = set()
    for column in file.schema:
        if column.logical_type.type == "STRING" and _were_json_cells(_texts(file, column.path)):
            path = column.path.replace(".list.element", "").replace(".list.item", "")
            fields.add(tuple(path.split(".")))
    return fields


def _texts(file: pq.ParquetFile, path: str) -> Iterator[str]:
    """Yields the texts of one leaf column, however deeply it is nested. A leaf within a map yields none."""
    for batch in file.iter_batches(batch_size=_BATCH_ROWS, columns=[path]):
        array = batch.column(0)
        while pa.types.is_nested(array.type):
            if isinstance(array, pa.MapArray):
                return
            array = array.flatten()[0] if isinstance(array, pa.StructArray) else array.flatten()
        yield from array.drop_null().to_pylist()


def _were_json_cells(texts: Iterator[str]) -> bool:
    """Whether the texts are all JSON, and either hold a compact list or object, or mix strings with other values."""
    has_nested = has_quoted = has_other = False
    for text in texts:
        value = try_json(text)
        if value is NOT_JSON:
            return False
        if isinstance(value, str):
            has_quoted = True
        else:
            has_other = True
            has_nested = has_nested or (isinstance(value, list | dict) and is_compact(text))
    return has_nested or (has_quoted and has_other)
