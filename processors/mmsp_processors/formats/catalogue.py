"""Resolves a dataset's name to an entry of `dataset_info.json`, or else to a file or folder."""

import difflib
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mmsp_processors.conversation import SubtitleMode
from mmsp_processors.errors import DataError, RowError
from mmsp_processors.formats.dataset import Columns, Dataset, Tags
from mmsp_processors.formats.hub import HubCopy, prefers_modelscope
from mmsp_processors.formats.options import ALL_NAMES, NAMES, combine, read_options
from mmsp_processors.formats.presets import Preset, find_preset, recognise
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
_SOURCE_KEYS = {"file_name", "hf_hub_url", "ms_hub_url"}
# An entry with one of these says how its rows are read, so its file's columns choose no preset.
_READING_KEYS = {"preset", "layout", "templates", "columns", "tags", "formatting", "ranking"}
_WITH_COUNT = re.compile(r"(.+)#(\d+)")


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
    name: str,
    dataset_dir: Path,
    cache_dir: str | None = None,
    streamed_rows: int | None = None,
    subtitles: SubtitleMode | None = None,
    recognises: bool = True,
) -> Dataset:
    """Returns the dataset with an entry of that name, or else the file or folder at that path.

    As in ms-swift, NAME#500 stands for 500 rows of NAME. `cache_dir` and `streamed_rows` apply to a hub's dataset,
    which has at most `streamed_rows` rows. `subtitles` overrides a preset, and an entry overrides both. A file's
    columns choose a preset only if `recognises`.
    """
    entries = read_entries(dataset_dir)
    source_name, count = _without_count(name, dataset_dir, entries)
    if dataset_dir == Path("ONLINE") and not entries:
        hub_key = "ms_hub_url" if prefers_modelscope() else "hf_hub_url"
        entries = {source_name: {hub_key: source_name}}

    remarks: list[str] = []
    info_file = dataset_dir / "dataset_info.json"
    is_described = source_name in entries
    if is_described:
        entry = _read_entry(source_name, entries, info_file, remarks)
        where = f"{info_file}, dataset {source_name}"
    else:
        entry = {"file_name": str(_find_file(source_name, dataset_dir, entries))}
        where = f"The dataset {name}"
    if subtitles:
        entry = {"subtitles": subtitles} | entry
    if count:
        entry = entry | {"num_samples": count}
    identity = {"name": name} if is_described else {"name": name, "described": False}

    dataset = _validated(entry, identity, where, remarks)
    if dataset.ms_hub_url or dataset.hf_hub_url:
        if streamed_rows and dataset.num_samples:
            remarks.append("num_samples is not followed, since a stream is read from its start")
            dataset = dataset.model_copy(update={"num_samples": None})
        dataset._hub = _hub_copy(dataset, cache_dir, streamed_rows)
    else:
        file = Path(dataset.file_name)
        if is_described:
            file = (dataset_dir / file.expanduser()).resolve()
        if not file.exists():
            raise DataError(
                f"The file {file} of the dataset {name} does not exist. Check its file_name in {info_file}."
            )
        dataset = dataset.model_copy(update={"file_name": str(file)})

    if dataset.preset:
        dataset = _with_preset(dataset, find_preset(dataset.preset, dataset_dir, where), remarks)
    elif not dataset.hub and not entry.keys() & _READING_KEYS and (preset := recognise(Path(dataset.file_name))):
        finding = f"The dataset {name} has the columns of {preset.title}"
        if recognises:
            dataset = _with_preset(dataset, preset, remarks)
            dataset._recognition = f"{finding}, so it is read with the preset {dataset.preset} ({preset.path})."
        else:
            dataset._recognition = f"{finding}, and is read without that preset, since recognize_datasets is false."
    dataset._remarks = tuple(remarks)
    return dataset


def _without_count(name: str, dataset_dir: Path, entries: Collection[str]) -> tuple[str, int | None]:
    """Splits NAME#500 into the name and the number, unless an entry or a file has that whole name."""
    match = _WITH_COUNT.fullmatch(name)
    if not match or name in entries or _existing_file(name, dataset_dir):
        return name, None
    count = int(match[2])
    if not count:
        raise DataError(f"The dataset {name} asks for no rows. After # comes the number of rows to draw.")
    return match[1], count


def _existing_file(name: str, dataset_dir: Path) -> Path | None:
    return next((file for file in (Path(name).expanduser(), dataset_dir / name) if file.exists()), None)


def _find_file(name: str, dataset_dir: Path, entries: Collection[str]) -> Path:
    if file := _existing_file(name, dataset_dir):
        return file.resolve()
    problem = f"The dataset {name} is neither a file nor an entry of {dataset_dir / 'dataset_info.json'}."
    if "#" in name:
        problem += " After # comes a whole number of rows, as in NAME#500."
    elif close := difflib.get_close_matches(name, entries, n=1):
        problem += f" Did you mean {close[0]}?"
    elif not entries:
        problem += " Check dataset_dir."
    raise DataError(problem)


def _hub_copy(dataset: Dataset, cache_dir: str | None, streamed_rows: int | None) -> HubCopy:
    return HubCopy(
        repository=dataset.ms_hub_url or dataset.hf_hub_url,
        on_modelscope=bool(dataset.ms_hub_url),
        subset=dataset.subset,
        folder=dataset.folder,
        split=dataset.split,
        cache_dir=cache_dir,
        streamed_rows=streamed_rows,
    )


def _read_entry(name: str, entries: dict[str, Any], info_file: Path, remarks: list[str]) -> dict[str, Any]:
    """Returns a dataset's entry, and adds a remark for each option that is written twice."""
    entry = entries[name]
    if not isinstance(entry, dict) or not entry.keys() & _SOURCE_KEYS:
        keys = f", and the entry has only {', '.join(entry)}" if entry and isinstance(entry, dict) else ""
        raise DataError(f"In {info_file}, the dataset {name} needs a file_name, an hf_hub_url or an ms_hub_url{keys}.")
    repeated = ["the entry"] if name in getattr(entries, "repeated", ()) else []
    for part in (entry, *entry.values()):
        repeated += getattr(part, "repeated", ())
    remarks += [f"{key} is written more than once in {info_file}, and only the last counts" for key in repeated]
    return entry


def _validated(options: dict[str, Any], identity: dict[str, Any], where: str, remarks: list[str]) -> Dataset:
    """Returns the dataset with the options of an entry or of a preset. `where` names their place in an error."""
    try:
        dataset = Dataset.model_validate(_dataset_fields(options, remarks) | identity)
        _check_templates(dataset)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        reason = "mmsp does not read this; remove it" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise DataError(f"{where}: {key}: {reason}.") from None
    except DataError as error:
        raise DataError(f"{where}: {error}.") from None
    return dataset


def _check_templates(dataset: Dataset) -> None:
    for column in dataset.templates:
        if column not in Columns.model_fields:
            raise DataError(f"templates.{column} is for none of the columns {', '.join(Columns.model_fields)}")
        if getattr(dataset.columns, column):
            raise DataError(f"both columns.{column} and templates.{column} are set; keep one of them")
    dataset.column_templates()
    dataset.folder_templates()


def _with_preset(dataset: Dataset, preset: Preset, remarks: list[str]) -> Dataset:
    """Gives a dataset each option of the preset that it does not set itself. Each column counts as one option."""
    if misplaced := preset.options.keys() & {*_SOURCE_KEYS, "preset"}:
        raise DataError(f"{preset.path}: {min(misplaced)} belongs in the dataset's entry, and not in a preset.")
    base = _validated(preset.options, {"name": dataset.name}, str(preset.path), remarks)
    update = {field: getattr(base, field) for field in base.model_fields_set - dataset.model_fields_set}
    update["preset"] = dataset.preset or preset.path.stem

    own_columns = dataset.columns.model_dump(exclude_unset=True)
    overridden = {*own_columns, *dataset.templates}
    if base.templates:
        inherited = {column: text for column, text in base.templates.items() if column not in overridden}
        update["templates"] = inherited | dataset.templates
    if base.columns.model_fields_set:
        update["columns"] = Columns(**base.columns.model_dump(exclude_unset=True, exclude=overridden), **own_columns)
    if base.tags.model_fields_set:
        update["tags"] = base.tags.model_copy(update=dataset.tags.model_dump(exclude_unset=True))
    if base.media_options:
        update["media_options"] = _joined_media_options(base, dataset)
    return dataset.model_copy(update=update)


def _joined_media_options(base: Dataset, dataset: Dataset) -> dict[str, dict[str, Any]]:
    joined: dict[str, dict[str, Any]] = {}
    for kind in NAMES:
        options = combine(base.media_options.get(kind, {}), dataset.media_options.get(kind, {}))
        joined[kind] = {name: value for name, value in vars(options).items() if value is not None}
    return joined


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
