"""Downloads some files of a model or an adapter, from the Hugging Face Hub or from ModelScope."""

import os
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from importlib import import_module
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_tree, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from mmsp_models.errors import ModelError


def fetch(name: str, patterns: list[str], revision: str | None = None, cache_dir: str | None = None) -> Path:
    """Returns the folder `name`, or else a copy of the matching files of the hub's repository of that name.

    The first pattern is the name of a file that the repository must have. A mirror that lists no files can match no
    wildcard, so `patterns` also spell out every file that matters.
    """
    if Path(name).is_dir():
        return Path(name)
    on_modelscope = os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("true", "y", "1")
    try:
        if on_modelscope:
            return _from_modelscope(name, patterns, revision, cache_dir)
        if _listing_is_missing(name, revision):
            return _one_by_one(name, patterns, revision, cache_dir)
        return Path(snapshot_download(name, revision=revision, cache_dir=cache_dir, allow_patterns=patterns))
    except Exception as error:  # The hubs' clients raise errors of many kinds.
        hub = 'ModelScope, which needs mmsp\'s extra "modelscope"' if on_modelscope else "the Hugging Face Hub"
        reason = str(error).strip().partition("\n")[0]
        problem = f"{name} is not a local folder, and could not be downloaded from {hub}"
        raise ModelError(f"{problem}. Check the name and your access. ({reason})") from None


def local_copy(name: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """Returns the folder `name`, or else the cached copy of that repository of the Hugging Face Hub, if any."""
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    with suppress(HFValidationError):
        config = try_to_load_from_cache(name, "config.json", cache_dir=cache_dir, revision=revision)
        if isinstance(config, str):
            return Path(config).parent
    return None


def _from_modelscope(name: str, patterns: list[str], revision: str | None, cache_dir: str | None) -> Path:
    if revision == "main":
        revision = "master"
    download = import_module("modelscope").snapshot_download
    return Path(download(name, revision=revision, cache_dir=cache_dir, allow_patterns=patterns))


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND


@cache
def _listing_is_missing(name: str, revision: str | None) -> bool:
    """Returns whether the hub is a mirror that serves files but no list of them.

    `snapshot_download` would then return whatever happens to be cached.
    """
    try:
        next(iter(list_repo_tree(name, revision=revision)), None)
    except Exception as error:  # Without a network, `snapshot_download` finds the cached copy.
        return _is_not_found(error)
    return False


def _one_by_one(name: str, patterns: list[str], revision: str | None, cache_dir: str | None) -> Path:
    """Asks for each file by its name, as `from_pretrained` does."""
    required, *optional = [pattern for pattern in patterns if "*" not in pattern]
    folder = Path(hf_hub_download(name, required, revision=revision, cache_dir=cache_dir)).parent
    for file in optional:
        try:
            hf_hub_download(name, file, revision=revision, cache_dir=cache_dir)
        except EntryNotFoundError as error:
            # A lost connection must not pass for a model that has no chat template.
            if not (_is_not_found(error) or _is_not_found(error.__cause__)):
                raise
    return folder
