"""Reads the runs and checkpoints of earlier releases as today's code expects them.

Format version 1 of the checkpoint came before release 0.1, which wrote version 2. The store's migrations are in
`mmsp_processors.store.migrations`.
"""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsp.config.effects import default_values
from mmsp.config.keys import DataKeys, ModelKeys
from mmsp.engines.state_kinds import MOMENTS, WEIGHTS

if TYPE_CHECKING:  # Reading a run's record needs no torch.
    from mmsp_models.weights.source import Source

Run = dict[str, Any]  # The content of `mmsp_run.json`.

# A record that lacks one of these entries was written before it existed, and the value says what such a run did.
_BEFORE_THE_ENTRIES = {"began_with_format_1": True, "holds_out_by_path": True, "finished": True, "ended": True}
_BEFORE_THE_KEYS = {"inherit_settings": False, "val_by_media": False, "recognize_datasets": False}
_CHANGED_DEFAULTS = ("inherit_settings", "val_by_media", "do_sample", "recognize_datasets")
# A checkpoint of format version 1 has only these coarser digests. Each is ignored where both sides have the finer one.
FINER_DIGESTS = {
    "the model": "the model's weights",
    "ref_model": "ref_model's weights",
    "the dataset": "the dataset or its media",
}


def upgrade_run(run: Run) -> Run:
    """Adds the entries and the keys that did not exist when the run was recorded."""
    config = default_values() | _BEFORE_THE_KEYS | run["config"]
    # An earlier record may hold a URL with its password.
    config["skip_media"] = list(DataKeys(skip_media=config["skip_media"]).skip_media)
    return _BEFORE_THE_ENTRIES | run | {"config": config}


def has_model_record(run: Run) -> bool:
    """Returns whether the run describes its model, which those of release 0.1 and before do not."""
    return "model" in run


def model_record_of(run: Run) -> dict[str, Any]:
    """Returns the fields of a `ModelRecord`. For an earlier run they are made from its config."""
    if has_model_record(run):
        return run["model"]
    config = run["config"]
    base = {
        "name": config["model_name_or_path"],
        "revision": config["model_revision"],
        "adapters": ModelKeys.model_construct(**config).merged_adapters,
        "digests": run.get("base", {}),
    }
    started_from = run.get("identity", {}).get("the adapter")
    return {
        "settings": config,
        "thinking_from_data": config["enable_thinking"] is True,  # That was its default.
        "base": base,
        "includes": [started_from] if started_from else [],
    }


def listed_held_out(run: Run, listing: Path) -> dict[str, list[int]]:
    """Returns the held-out rows of each training dataset of an earlier run, from its `held_out_rows.jsonl`."""
    config = run["config"]
    held_out: dict[str, list[int]] = {name: [] for name in config["dataset"]}
    if config["val_size"] and listing.is_file():
        for line in listing.read_text().splitlines():
            entry = json.loads(line)
            held_out.setdefault(entry["dataset"], []).append(entry["row"])
    return held_out


def defaults_of(run: Run) -> dict[str, Any]:
    """Returns the run's values of the keys whose default has changed, so that it can go on as it began."""
    config = run["config"]
    values = {key: config[key] for key in _CHANGED_DEFAULTS}
    if not config["ref_model_adapters"]:  # The reference did not include the policy's adapter by default.
        values["ref_model_adapters"] = ()
    return values


def is_sound_format_1(manifest: dict[str, Any], folder: Path) -> bool:
    """Holds a manifest of format version 1, which has no checksum of its own, against what else its folder says."""
    named = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    if named and manifest["step"] != int(named[1]):
        return False
    has_known_kinds = tuple(manifest["kinds"]) in (WEIGHTS, WEIGHTS + MOMENTS)
    return has_known_kinds and 0 <= manifest["updates"] <= manifest["step"] and isinstance(manifest["identity"], dict)


def coarse_digests(stored: dict[str, Any], policy: "Source", reference: "Source | None") -> dict[str, Any]:
    """Returns the models' digests as format version 1 made them, if the `stored` identity has no better ones."""
    if FINER_DIGESTS["the model"] in stored:
        return {}
    return {"the model": policy.sampled_digest(), "ref_model": reference and reference.sampled_digest()}
