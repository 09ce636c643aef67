"""Resolves a dataset's name to an entry of `dataset_info.json`, or else to a file or folder."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from mmsp_processors.conversation import BoxFormat, BoxUnits, RowKind
from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.hub import HubCopy, prefers_modelscope
from mmsp_processors.formats.options import ALL_NAMES, NAMES, read_options
from mmsp_processors.formats.readers import csv_title, data_files, folder_entries, open_text, parse_json, read_file

# Options of an entry that are accepted and ignored, with the reason that the user is given.
_IDLE = {
    "om_hub_url": "mmsp does not read the Modelers hub",
    "file_sha1": "mmsp does not check the file against it",
    "name": "an entry's key is its name",
    **dict.fromkeys(("described", "media_options"), "mmsp has no such option"),
}
# LLaMA-Factory acts on these, so without them the data would be other data. It ignores any key that it does not know.
_REFUSED = ("script_url", "cloud_file_name", "columns.audios")
# The usual names of each column, tried where `dataset_info.json` names none.
USUAL_COLUMNS = {
    "messages": ("conversations", "messages"),
    "prompt": ("instruction", "prompt", "query", "question", "text"),
    "query": ("input",),
    "response": ("output", "response", "completion", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected", "rejected_response"),
    "kto_tag": ("kto_tag", "label"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    **{f"rejected_{name}": (f"rejected_{name}",) for name in ("messages", "images", "videos", "tools", "objects")},
    **{name: (name,) for name in ("system", "history", "tools", "objects")},
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Columns(_Strict):
    """A column that is not named here is looked for under its usual names."""

    prompt: str | None = None
    query: str | None = None
    response: str | None = None
    messages: str | None = None
    history: str | None = None
    system: str | None = None
    tools: str | None = None
    images: str | None = None
    videos: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    kto_tag: str | None = None
    objects: str | None = None
    video_start: str | None = None
    video_end: str | None = None
    fps: str | None = None
    nframes: str | None = None


class Tags(_Strict):
    role_tag: str | None = "from"
    content_tag: str | None = "value"
    user_tag: str | None = "human"
    assistant_tag: str | None = "gpt"
    observation_tag: str | None = "observation"
    function_tag: str | None = "function_call"
    system_tag: str | None = "system"


class Dataset(_Strict):
    name: str
    described: bool = True  # False for a file or folder that has no entry in dataset_info.json.
    file_name: str = ""
    hf_hub_url: str = ""
    ms_hub_url: str = ""  # Set only if it is the one to read.
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: int | None = Field(default=None, ge=1)
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool = False
    boxes: BoxUnits | None = None
    bbox_format: BoxFormat | None = None
    columns: Columns = Columns()
    tags: Tags = Tags()
    media_options: dict[str, dict[str, Any]] = {}  # For each kind of media.
    _remarks: tuple[str, ...] = PrivateAttr(())  # About the entry's ignored and repeated options.
    _hub: HubCopy | None = PrivateAttr(None)

    @property
    def hub(self) -> HubCopy | None:
        return self._hub

    @cached_property
    def _column_names(self) -> set[str]:
        names = chain(*USUAL_COLUMNS.values(), self.columns.model_dump(exclude_none=True).values())
        return {name.lower() for name in names if name}

    def stamp(self) -> list[Any]:
        """A value that changes whenever the dataset's entry does, or the size or time of one of its files."""
        entry = self.model_dump(exclude_unset=True, exclude={"num_samples"})
        if self.hub:
            return [entry, self.hub.stamp()]
        files = data_files(Path(self.file_name))
        return [entry, *([str(file), file.stat().st_size, file.stat().st_mtime_ns] for file in files)]

    def notices(self, kind: RowKind) -> list[str]:
        """A sentence for each part of the entry, or of its folder, that has no effect."""
        remarks, stated = list(self._remarks), self.model_fields_set
        if self.hub:
            remarks += [f"file_name is not read, since the rows come from {self.hub.repository}"] * bool(self.file_name)
        else:
            idle = [key for key in ("subset", "split", "folder") if key in stated and getattr(self, key)]
            remarks += [f"{key} is not read, since it applies only to a hub's dataset" for key in idle]
            path = Path(self.file_name)
            if others := sorted(set(folder_entries(path)) - set(data_files(path))):
                remarks.append(f"no rows are read from {len(others):,} of the files in its folder, such as {others[0]}")
            for file in data_files(path):
                if title := csv_title(file, self._column_names):
                    remarks.append(f"the title above the header of {file.name} is not read: {title[0][:60]!r}")
        if "ranking" in stated and kind != "question" and self.ranking != (kind == "pair"):
            remarks.append("ranking is not followed: the stages dpo and rm read pairs, and the others do not")
        return [f"In the dataset {self.name}, {remark}." for remark in remarks]

    def rows(self) -> Iterator[Any]:
        if self.hub:
            return self.hub.rows()
        return chain.from_iterable(read_file(file, self._column_names) for file in data_files(Path(self.file_name)))

    def rows_at(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Those rows with their numbers, in the order of the files."""
        wanted = set(numbers)
        numbered = islice(enumerate(self.rows()), max(wanted, default=-1) + 1)
        return ((number, row) for number, row in numbered if number in wanted)


class _Object(dict[str, Any]):
    """A JSON object that knows which of its keys were written more than once."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def read_entries(dataset_dir: Path) -> dict[str, Any]:
    path = dataset_dir / "dataset_info.json"
    try:
        with open_text(path) as file:
            entries = parse_json(file.read(), str(path), object_pairs_hook=_Object)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise DataError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    except RowError as error:
        raise DataError(f"{error}.") from None
    if not isinstance(entries, dict):
        raise DataError(f"{path} must map each dataset's name to an object, as LLaMA-Factory's does.")
    return entries


def _known(values: dict[str, Any], names: Collection[str], prefix: str, remarks: list[str]) -> dict[str, Any]:
    """Leaves out unknown keys with a remark, except those that are to be refused."""
    unknown = [key for key, value in values.items() if key not in names and not (prefix + key in _REFUSED and value)]
    for key in unknown:
        close = difflib.get_close_matches(key, names, n=1)
        reason = _IDLE.get(prefix + key) or f"mmsp has no such option{f' (is {close[0]} meant?)' if close else ''}"
        remarks.append(f"{prefix}{key} is not read, since {reason}")
    return {key: value for key, value in values.items() if key not in unknown}


def _options(entry: dict[str, Any], remarks: list[str]) -> dict[str, Any]:
    """The fields of `Dataset` that an entry sets."""
    options = _known(entry, [*(key for key in Dataset.model_fields if key not in _IDLE), *ALL_NAMES], "", remarks)
    for key, part in (("columns", Columns), ("tags", Tags)):
        if isinstance(options.get(key), dict):
            options[key] = _known(options[key], part.model_fields, f"{key}.", remarks)
    if options.get("ms_hub_url") and (prefers_modelscope() or not options.keys() & {"file_name", "hf_hub_url"}):
        options.pop("hf_hub_url", None)
    elif options.pop("ms_hub_url", None):
        remarks.append("ms_hub_url is not read, since USE_MODELSCOPE_HUB is not set")
    media = {kind: found for kind, names in NAMES.items() if (found := read_options(options, names))}
    options = {key: value for key, value in options.items() if key not in ALL_NAMES}
    return options | ({"media_options": media} if media else {})


def find_dataset(
    name: str, dataset_dir: Path, cache_dir: str | None = None, streamed_rows: int | None = None
) -> Dataset:
    """The last two arguments apply to a hub's dataset. With `streamed_rows` it has at most that many rows."""
    entries, path = read_entries(dataset_dir), dataset_dir / "dataset_info.json"
    if dataset_dir == Path("ONLINE") and not entries:
        entries = {name: {"ms_hub_url" if prefers_modelscope() else "hf_hub_url": name}}
    if name not in entries:
        for file in (Path(name).expanduser(), dataset_dir / name):
            if file.exists():
                return Dataset(name=name, described=False, file_name=str(file.resolve()))
        close = difflib.get_close_matches(name, entries, n=1)
        hint = f" Did you mean {close[0]}?" if close else "" if entries else " Check dataset_dir."
        raise DataError(f"The dataset {name} is neither a file nor an entry of {path}.{hint}")
    if not isinstance(entry := entries[name], dict) or not entry.keys() & {"file_name", "hf_hub_url", "ms_hub_url"}:
        found = f", and the entry has only {', '.join(entry)}" if entry and isinstance(entry, dict) else ""
        raise DataError(f"In {path}, the dataset {name} needs a file_name, an hf_hub_url or an ms_hub_url{found}.")
    repeated = ["the entry"] * (name in getattr(entries, "repeated", ()))
    repeated += [key for part in (entry, *entry.values()) for key in getattr(part, "repeated", ())]
    remarks = [f"{key} is written more than once in {path}, and only the last counts" for key in repeated]
    try:
        dataset = Dataset.model_validate(_options(entry, remarks) | {"name": name})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "mmsp does not read this; remove it" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise DataError(f"{path}, dataset {name}: {'.'.join(map(str, problem['loc']))}: {reason}.") from None
    except RowError as error:
        raise DataError(f"{path}, dataset {name}: {error}.") from None
    if repository := dataset.ms_hub_url or dataset.hf_hub_url:
        where = repository, bool(dataset.ms_hub_url), dataset.subset, dataset.folder, dataset.split
        dataset._hub = HubCopy(*where, cache_dir, streamed_rows)
        if streamed_rows and dataset.num_samples:
            remarks.append("num_samples is not followed, since a stream is read from its start")
            dataset = dataset.model_copy(update={"num_samples": None})
    elif (file := (dataset_dir / Path(dataset.file_name).expanduser()).resolve()).exists():
        dataset = dataset.model_copy(update={"file_name": str(file)})
    else:
        raise DataError(f"The file {file} of the dataset {name} does not exist. Check its file_name in {path}.")
    dataset._remarks = tuple(remarks)
    return dataset
