"""`dataset_info.json`: which file a dataset's name stands for, and how its rows are laid out."""

import difflib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from mmsp_processors.errors import DataError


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
    described: bool = True  # False for a bare file.
    file_name: str
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool = False
    columns: Columns = Columns()
    tags: Tags = Tags()


def find_dataset(name: str, dataset_dir: Path) -> Dataset:
    """The entry for `name`, with `file_name` made absolute."""
    path = dataset_dir / "dataset_info.json"
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Set dataset_dir to the folder that holds it.") from None
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(entries, dict) or not isinstance(entries.get(name, {}), dict):
        raise DataError(f"{path} must map each dataset's name to an object.")
    if name not in entries:
        close = difflib.get_close_matches(name, entries, n=1)
        raise DataError(f"The dataset {name} is not in {path}." + (f" Did you mean {close[0]}?" if close else ""))
    try:
        dataset = Dataset.model_validate({**entries[name], "name": name})
    except ValidationError as error:
        problem = error.errors()[0]
        raise DataError(f"{path}, dataset {name}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    file = (dataset_dir / dataset.file_name).resolve()
    if not file.exists():
        raise DataError(f"The file {file} of the dataset {name} does not exist.")
    return dataset.model_copy(update={"file_name": str(file)})
