"""Resolves a dataset's name to an entry of `dataset_info.json`, or else to a file or folder."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from mmsp_processors.conversation import RowKind
from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.readers import data_files, folder_entries, open_text, parse_json, read_file

_HUB_ONLY = "mmsp reads only local files and the Hugging Face Hub"
# Options of an entry that are accepted and ignored, with the reason that the user is given.
_IDLE = {
    "ms_hub_url": _HUB_ONLY,
    "om_hub_url": _HUB_ONLY,
    "file_sha1": "mmsp does not check the file against it",
    "name": "an entry's key is its name",
    "described": "mmsp has no such option",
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


class Tags(_Strict):
    role_tag: str = "from"
    content_tag: str = "value"
    user_tag: str = "human"
    assistant_tag: str = "gpt"
    observation_tag: str = "observation"
    function_tag: str = "function_call"
    system_tag: str = "system"


class Dataset(_Strict):
    name: str
    described: bool = True  # False for a file or folder that has no entry in dataset_info.json.
    file_name: str = ""
    hf_hub_url: str = ""
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: int | None = Field(default=None, ge=1)
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool = False
    columns: Columns = Columns()
    tags: Tags = Tags()
    _remarks: tuple[str, ...] = PrivateAttr(())  # About the entry's ignored and repeated options.

    @cached_property
    def _hub_copy(self) -> Any:
        try:
            from datasets import load_dataset
        except ImportError:
            raise DataError(f'The dataset {self.name} needs the package datasets: pip install ".[hub]"') from None
        try:
            return load_dataset(self.hf_hub_url, self.subset, self.folder, split=self.split)
        except Exception as error:  # It raises its own errors, those of its HTTP library, and Arrow's.
            raise DataError(f"Cannot load the dataset {self.hf_hub_url} from the Hugging Face Hub: {error}") from None

    def stamp(self) -> list[Any]:
        """A value that changes whenever the dataset's entry does, or the size or time of one of its files."""
        entry = self.model_dump(exclude_unset=True, exclude={"num_samples"})
        if self.hf_hub_url:
            return [entry, self._hub_copy._fingerprint]
        files = data_files(Path(self.file_name))
        return [entry, *([str(file), file.stat().st_size, file.stat().st_mtime_ns] for file in files)]

    def notices(self, kind: RowKind) -> list[str]:
        """A sentence for each part of the entry, or of its folder, that has no effect."""
        remarks, stated = list(self._remarks), self.model_fields_set
        if self.hf_hub_url:
            remarks += ["file_name is not read, since hf_hub_url is set"] * bool(self.file_name)
            remarks.append("downloads go to the cache that HF_HOME names, whatever cache_dir says")
        else:
            idle = [key for key in ("subset", "split", "folder") if key in stated and getattr(self, key)]
            remarks += [f"{key} is not read, since it applies only to hf_hub_url" for key in idle]
            path = Path(self.file_name)
            if others := sorted(set(folder_entries(path)) - set(data_files(path))):
                remarks.append(f"no rows are read from {len(others):,} of the files in its folder, such as {others[0]}")
        if "ranking" in stated and kind != "question" and self.ranking != (kind == "pair"):
            remarks.append("ranking is not followed: the stages dpo and rm read pairs, and the others do not")
        return [f"In the dataset {self.name}, {remark}." for remark in remarks]

    def rows(self) -> Iterator[Any]:
        if self.hf_hub_url:
            return chain.from_iterable(table.to_pylist() for table in self._hub_copy.with_format("arrow").iter(64))
        return chain.from_iterable(map(read_file, data_files(Path(self.file_name))))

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


def find_dataset(name: str, dataset_dir: Path) -> Dataset:
    entries, path = read_entries(dataset_dir), dataset_dir / "dataset_info.json"
    if name not in entries:
        for file in (Path(name).expanduser(), dataset_dir / name):
            if file.exists():
                return Dataset(name=name, described=False, file_name=str(file.resolve()))
        close = difflib.get_close_matches(name, entries, n=1)
        hint = f" Did you mean {close[0]}?" if close else "" if entries else " Check dataset_dir."
        raise DataError(f"The dataset {name} is neither a file nor an entry of {path}.{hint}")
    if not isinstance(entry := entries[name], dict) or not entry.keys() & {"file_name", "hf_hub_url"}:
        found = f", and the entry has only {', '.join(entry)}" if entry and isinstance(entry, dict) else ""
        raise DataError(f"In {path}, the dataset {name} needs a file_name or an hf_hub_url{found}.")
    options = {key: value for key, value in entry.items() if key not in _IDLE}
    try:
        dataset = Dataset.model_validate(options | {"name": name})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "mmsp does not read this; remove it" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise DataError(f"{path}, dataset {name}: {'.'.join(map(str, problem['loc']))}: {reason}.") from None
    repeated = ["the entry"] * (name in getattr(entries, "repeated", ()))
    repeated += [key for part in (entry, *entry.values()) for key in getattr(part, "repeated", ())]
    dataset._remarks = (
        *(f"{key} is not read, since {reason}" for key, reason in _IDLE.items() if key in entry),
        *(f"{key} is written more than once in {path}, and only the last counts" for key in repeated),
    )
    if dataset.hf_hub_url:
        return dataset
    if not (file := (dataset_dir / Path(dataset.file_name).expanduser()).resolve()).exists():
        raise DataError(f"The file {file} of the dataset {name} does not exist. Check its file_name in {path}.")
    return dataset.model_copy(update={"file_name": str(file)})
