"""Identifies a run by digests of its model, adapter and data, which notice a change of content and not a move."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmsp.checkpoints.migrations import FINER_DIGESTS
from mmsp.data.datasets import Rows
from mmsp.progress import working
from mmsp.sharded_model.building import Model, Reference
from mmsp_models.adapters.lora import identify_adapter
from mmsp_models.weights.digests import digest_files
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_models.weights.source import Source
from mmsp_processors.store.recipe import digest

WEIGHTS = "the model's weights"
DATASET = "the dataset or its media"
ORDER = "the order of the rows"


def _digest_weights(source: Source) -> str:
    with working(f"Fetching the weights of {source.name}"):
        gigabytes = sum(file.stat().st_size for file in source.files) / 1e9
    with working(f"Hashing the {gigabytes:,.1f} GB of {source.name}, which happens once for each file"):
        return source.weights_digest


def identify_source(source: Source) -> dict[str, str]:
    return {WEIGHTS: _digest_weights(source), "the model's config.json": source.config_digest()}


def identify_frozen(model: Model, adapter: Path | None) -> dict[str, Any]:
    """Returns all that a frozen model's logits depend on, apart from its input."""
    source = model.source
    return identify_source(source) | {
        "the adapter": adapter and identify_adapter(adapter),
        "rope_scaling": source.config.get_text_config().rope_parameters,
        "sliding_window": source.window_keys,
        "quantization_bit": source.quantisation,
        "the precision": str(model.precision.compute),
    }


def identify_models(policy: Model, adapter: Path | None, reference: Reference) -> dict[str, Any]:
    """Returns digests under the names that a message gives them, which are also stored."""
    source = policy.source
    rules = policy.rules
    lora = policy.lora
    other = reference.other_than(source)
    value_head = source.folder / VALUE_HEAD_FILE
    has_value_head = policy.family.v_head and value_head.exists()
    return {
        **identify_source(source),
        "the model's image normalisation": rules and [list(rules.mean), list(rules.std)],
        "the model's value head": digest_files([value_head]) if has_value_head else None,
        "ref_model's weights": other and _digest_weights(other),
        "ref_model's config.json": other and other.config_digest(),
        "ref_model_adapters": reference.adapter and identify_adapter(reference.adapter),
        "the adapter": adapter and identify_adapter(adapter),
        "the choice of trained weights": hashlib.sha256(repr(policy.trained_shapes).encode()).hexdigest(),
        "LoRA's scale": lora and [lora.config.lora_alpha, lora.config.use_rslora],
    }


def identify_data(rows: Rows, packs: bool) -> dict[str, Any]:
    manifest = rows.store.manifest
    order = rows.numbers.astype("<i8").tobytes()
    if packs:  # The lengths then decide which rows share a step.
        order += rows.lengths.astype("<i8").tobytes()
    identity = {
        "the dataset": hashlib.sha256(manifest["content"].encode() + order).hexdigest(),
        ORDER: hashlib.sha256(order).hexdigest(),
    }
    if manifest.get("identities"):
        identity[DATASET] = _dataset_digest(rows, manifest["identities"])
    return identity


def _dataset_digest(rows: Rows, identities: dict[str, str]) -> str:
    return digest([identities[name] for name in rows.datasets])


def differences(stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """Returns the names of the digests that both sides have, and that differ."""
    shared = stored.keys() & identity.keys()
    compared = [name for name in identity if name in shared and FINER_DIGESTS.get(name) not in shared]
    return [name for name in compared if stored[name] != identity[name]]


def replaced_files(rows: Rows, stored: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
    """Yields each media file that was replaced since the stored identity, with the records that use it.

    It yields none if the data differs in any other way.
    """
    mends = rows.store.manifest.get("mended", [])
    for place in reversed(range(len(mends))):
        if _dataset_digest(rows, mends[place]["identities"]) == stored.get(DATASET):
            for mend in mends[place:]:
                yield from mend["records"].items()
            return
