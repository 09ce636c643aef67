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
from mmsp_processors.formats.readers import csv_title, data_files, folder_entries, read_file
from mmsp_processors.formats.text_files import open_text
from mmsp_processors.formats.values import parse_json

# Options of an entry that are accepted and ignored, with the reason that the user is given.
_IGNORED = {
    "om_hub_url": "mmsp does not read the Modelers hub",
    "file_sha1": "mmsp does not check the file against it",
    "name": "an entry's key is its name",
    "described": "mmsp has no such option",
    "media_options": "mmsp has no such option",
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
    "rejected_messages": ("rejected_messages",),
    "rejected_images": ("rejected_images",),
    "rejected_videos": ("rejected_videos",),
    "rejected_tools": ("rejected_tools",),
    "rejected_objects": ("rejected_objects",),
    "system": ("system",),
    "history": ("history",),
    "tools": ("tools",),
    "objects": ("objects",),
}
_SOURCE_KEYS = {"file_name", "hf_hub_url", "ms_hub_url"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Columns(_Strict):
    """The columns that an entry names. Any other is looked for under its usual names."""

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
    """A dataset's entry. The names of its fields are a part of each store's fingerprint."""

    name: str
    described: bool = True  # False for a file or folder that has no entry in dataset_info.json.
    file_name: str = ""
    hf_hub_url: str = ""
    ms_hub_url: str = ""  # Set only if the rows are read from there.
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
    _remarks: tuple[str, ...] = PrivateAttr(())  # Remarks on the entry's ignored and repeated options.
    _hub: HubCopy | None = PrivateAttr(None)

    @property
    def hub(self) -> HubCopy | None:
        return self._hub

    @cached_property
    def _column_names(self) -> set[str]:
        names = chain(*USUAL_COLUMNS.values(), self.columns.model_dump(exclude_none=True).values())
        return {name.lower() for name in names if name}

    def stamp(self) -> list[Any]:
        """Returns a value that changes whenever the dataset's entry does, or the size or time of one of its files."""
        entry = self.model_dump(exclude_unset=True, exclude={"num_samples"})
        if self.hub:
            return [entry, self.hub.stamp()]
        stamps: list[Any] = [entry]
        for file in data_files(Path(self.file_name)):
            status = file.stat()
            stamps.append([str(file), status.st_size, status.st_mtime_ns])
        return stamps

    def notices(self, kind: RowKind) -> list[str]:
        """Returns a sentence for each part of the entry, or of its folder, that has no effect."""
        remarks = list(self._remarks)
        if not self.hub:
            remarks += self._remarks_on_files()
        elif self.file_name:
            remarks.append(f"file_name is not read, since the rows come from {self.hub.repository}")
        reads_pairs = kind == "pair"
        if "ranking" in self.model_fields_set and kind != "question" and self.ranking != reads_pairs:
            remarks.append("ranking is not followed: the stages dpo and rm read pairs, and the others do not")
        return [f"In the dataset {self.name}, {remark}." for remark in remarks]

    def _remarks_on_files(self) -> Iterator[str]:
        for key in ("subset", "split", "folder"):
            if key in self.model_fields_set and getattr(self, key):
                yield f"{key} is not read, since it applies only to a hub's dataset"
        path = Path(self.file_name)
        files = data_files(path)
        unread = sorted(set(folder_entries(path)) - set(files))
        if unread:
            yield f"no rows are read from {len(unread):,} of the files in its folder, such as {unread[0]}"
        for file in files:
            if title := csv_title(file, self._column_names):
                yield f"the title above the header of {file.name} is not read: {title[0][:60]!r}"

    def rows(self) -> Iterator[Any]:
        if self.hub:
            return self.hub.rows()
        return chain.from_iterable(read_file(file, self._column_names) for file in data_files(Path(self.file_name)))

    def rows_at(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Yields the number and the row for each of `numbers`, in the order of the files."""
        wanted = set(numbers)
        numbered = islice(enumerate(self.rows()), max(wanted, default=-1) + 1)
        return ((number, row) for number, row in numbered if number in wanted)


class _Object(dict[str, Any]):
    """A JSON object that knows which of its keys were written more than once."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs)
        self.repeated = [key for key, count in counts.items() if count > 1]


def read_entries(dataset_dir: Path) -> dict[str, Any]:
    """Returns the content of the folder's `dataset_info.json`, which is empty if there is no such file."""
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


def find_dataset(
    name: str, dataset_dir: Path, cache_dir: str | None = None, streamed_rows: int | None = None
) -> Dataset:
    """Returns the dataset with an entry of that name, or else the file or folder at that path.

    `cache_dir` and `streamed_rows` apply to a hub's dataset, which has at most `streamed_rows` rows.
    """
    entries = read_entries(dataset_dir)
    if dataset_dir == Path("ONLINE") and not entries:
        hub_key = "ms_hub_url" if prefers_modelscope() else "hf_hub_url"
        entries = {name: {hub_key: name}}
    if name not in entries:
        return _without_entry(name, dataset_dir, entries)

    info_file = dataset_dir / "dataset_info.json"
    dataset, remarks = _read_entry(name, entries, info_file)
    if dataset.ms_hub_url or dataset.hf_hub_url:
        dataset._hub = HubCopy(
            repository=dataset.ms_hub_url or dataset.hf_hub_url,
            on_modelscope=bool(dataset.ms_hub_url),
            subset=dataset.subset,
            folder=dataset.folder,
            split=dataset.split,
            cache_dir=cache_dir,
            streamed_rows=streamed_rows,
        )
        if streamed_rows and dataset.num_samples:
            remarks.append("num_samples is not followed, since a stream is read from its start")
            dataset = dataset.model_copy(update={"num_samples": None})
    else:
        file = (dataset_dir / Path(dataset.file_name).expanduser()).resolve()
        if not file.exists():
            raise DataError(
                f"The file {file} of the dataset {name} does not exist. Check its file_name in {info_file}."
            )
        dataset = dataset.model_copy(update={"file_name": str(file)})
    dataset._remarks = tuple(remarks)
    return dataset


def _without_entry(name: str, dataset_dir: Path, entries: Collection[str]) -> Dataset:
    for file in (Path(name).expanduser(), dataset_dir / name):
        if file.exists():
            return Dataset(name=name, described=False, file_name=str(file.resolve()))
    problem = f"The dataset {name} is neither a file nor an entry of {dataset_dir / 'dataset_info.json'}."
    if close := difflib.get_close_matches(name, entries, n=1):
        problem += f" Did you mean {close[0]}?"
    elif not entries:
        problem += " Check dataset_dir."
    raise DataError(problem)


def _read_entry(name: str, entries: dict[str, Any], info_file: Path) -> tuple[Dataset, list[str]]:
    """Returns the dataset that an entry describes, and remarks on the entry's ignored and repeated options."""
    entry = entries[name]
    if not isinstance(entry, dict) or not entry.keys() & _SOURCE_KEYS:
        keys = f", and the entry has only {', '.join(entry)}" if entry and isinstance(entry, dict) else ""
        raise DataError(f"In {info_file}, the dataset {name} needs a file_name, an hf_hub_url or an ms_hub_url{keys}.")
    repeated = ["the entry"] if name in getattr(entries, "repeated", ()) else []
    for part in (entry, *entry.values()):
        repeated += getattr(part, "repeated", ())
    remarks = [f"{key} is written more than once in {info_file}, and only the last counts" for key in repeated]
    try:
        return Dataset.model_validate(_dataset_fields(entry, remarks) | {"name": name}), remarks
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        reason = "mmsp does not read this; remove it" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise DataError(f"{info_file}, dataset {name}: {key}: {reason}.") from None
    except RowError as error:
        raise DataError(f"{info_file}, dataset {name}: {error}.") from None


def _dataset_fields(entry: dict[str, Any], remarks: list[str]) -> dict[str, Any]:
    """Returns the fields of `Dataset` that an entry sets, and adds a remark for each option that is left out."""
    settable = [key for key in Dataset.model_fields if key not in _IGNORED]
    options = _without_unknown(entry, [*settable, *ALL_NAMES], remarks)
    for key, model in (("columns", Columns), ("tags", Tags)):
        if isinstance(options.get(key), dict):
            options[key] = _without_unknown(options[key], model.model_fields, remarks, prefix=f"{key}.")

    has_other_source = "file_name" in options or "hf_hub_url" in options
    if options.get("ms_hub_url") and (prefers_modelscope() or not has_other_source):
        options.pop("hf_hub_url", None)
    elif options.pop("ms_hub_url", None):
        remarks.append("ms_hub_url is not read, since USE_MODELSCOPE_HUB is not set")

    fields = {key: value for key, value in options.items() if key not in ALL_NAMES}
    for kind, names in NAMES.items():
        if media_options := read_options(options, names):
            fields.setdefault("media_options", {})[kind] = media_options
    return fields


def _without_unknown(
    options: dict[str, Any], known: Collection[str], remarks: list[str], prefix: str = ""
) -> dict[str, Any]:
    """Leaves out unknown options with a remark. Those in `_REFUSED` stay, so that validation refuses them."""
    remaining = {}
    for key, value in options.items():
        if key in known or (prefix + key in _REFUSED and value):
            remaining[key] = value
            continue
        close = difflib.get_close_matches(key, known, n=1)
        hint = f" (is {close[0]} meant?)" if close else ""
        reason = _IGNORED.get(prefix + key, f"mmsp has no such option{hint}")
        remarks.append(f"{prefix}{key} is not read, since {reason}")
    return remaining
