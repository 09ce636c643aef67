"""Opens a base model with the adapters or the checkpoint that sit on it, and with all that those bring along."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmsp.checkpoints.model_record import read_record
from mmsp.checkpoints.sharded import ShardedWeights, is_sharded
from mmsp_models.adapters.files import listed_tensors
from mmsp_models.adapters.lora import identify_adapter
from mmsp_models.adapters.merging_only import why_only_merges
from mmsp_models.loading.carried import Carried, carried_by, with_trainers_scaling
from mmsp_models.loading.edited import EditedSource
from mmsp_models.loading.new_tokens import NewTokens
from mmsp_models.weights.saving import BASE_CONFIG_FILE
from mmsp_models.weights.source import RopeScaling, Source, Window


def is_whole_model(folder: Path) -> bool:
    return (folder / "config.json").exists()


def identify_weights(folder: Path) -> str:
    """Returns a digest of an adapter or of a sharded checkpoint."""
    return ShardedWeights(folder).digest if is_sharded(folder) else identify_adapter(folder)


def must_merge(folder: Path, base: Source) -> bool:
    """Whether an adapter or a checkpoint can run only merged into its base."""
    return is_sharded(folder) or why_only_merges(folder, base) is not None


def stated_positions(keys: dict[str, Any]) -> tuple[RopeScaling | None, Window | None]:
    """Returns the rope scaling and the window that the keys of a config or a record ask for."""
    scaling = RopeScaling(keys["rope_scaling"], keys["cutoff_len"]) if keys["rope_scaling"] else None
    window = Window(keys["sliding_window"], keys["max_window_layers"])
    return scaling, None if window == (None, None) else window


def read_carried(base: Source, folders: Sequence[Path]) -> Carried:
    """Returns what the trained models in `folders`, of which each sits on the one before, have changed in `base`."""
    carried = Carried()
    for folder in folders:
        record = read_record(folder)
        if record and is_sharded(folder):
            carried = carried_by(folder, ShardedWeights(folder).shapes, base, carried)
            carried = _with_recorded(carried, record.settings, base)
            continue
        if is_whole_model(folder):
            shapes = {name: stored.shape for name, stored in Source(str(folder)).tensors.items()}
        else:
            shapes = listed_tensors(folder)
        if record and not (folder / BASE_CONFIG_FILE).exists():  # mmsp would have written that file.
            carried = replace(carried, scaling=None, window=None)
        carried = carried_by(folder, shapes, base, carried)
        if not record:
            carried = with_trainers_scaling(carried, folder, base)
    return carried


def _with_recorded(carried: Carried, settings: dict[str, Any], base: Source) -> Carried:
    """A sharded checkpoint has no tokenizer and no config of its own, so its run's keys stand in for them."""
    added = NewTokens(settings["add_tokens"], settings["add_special_tokens"]).in_order
    known = {*base.tokenizer.get_vocab(), *(token.content for token in carried.tokens)} if added else set()
    tokens = (*carried.tokens, *(token for token in added if token.content not in known))
    return replace(carried, tokens=tokens).with_positions(*stated_positions(settings))


def stack(base: Source, merged: Sequence[Path], carried: Carried) -> EditedSource:
    """Lays the `merged` adapters over `base`. The last ones may be sharded checkpoints."""
    adapters = tuple(folder for folder in merged if not is_sharded(folder))
    checkpoints = tuple(ShardedWeights(folder) for folder in merged if is_sharded(folder))
    return EditedSource(
        base.name,
        base.revision,
        base.cache_dir,
        scaling=carried.scaling,
        window=carried.window,
        adapters=adapters,
        carried=carried,
        checkpoints=checkpoints,
    )
