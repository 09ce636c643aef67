"""What a run is: digests of its model, adapter and data, which notice a change of content and not a move."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmsp.data.datasets import Rows
from mmsp.progress import working
from mmsp.sharded_model.building import Model, Reference
from mmsp_models.adapters.lora import identify_adapter
from mmsp_models.weights.digests import digest_files
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_models.weights.source import Source
from mmsp_processors.store.recipe import digest

WEIGHTS = "the model's weights"
DATASET, ORDER = "the dataset or its media", "the order of the rows"
# A checkpoint of format version 1 has only the first of each pair, which is a coarser digest.
_SUPERSEDED = {"the model": WEIGHTS, "ref_model": "ref_model's weights", "the dataset": DATASET}


def _digest_weights(source: Source) -> str:
    with working(f"Fetching the weights of {source.name}"):
        gigabytes = sum(file.stat().st_size for file in source.files) / 1e9
    with working(f"Hashing the {gigabytes:,.1f} GB of {source.name}, which happens once for each file"):
        return source.weights_digest


def identify_source(source: Source) -> dict[str, str]:
    return {WEIGHTS: _digest_weights(source), "the model's config.json": source.config_digest()}


def identify_models(policy: Model, adapter: Path | None, reference: Reference) -> dict[str, Any]:
    """By the names that a message gives them, which are also stored. No engine may hold the policy yet."""
    source, rules, lora = policy.source, policy.rules, policy.lora
    other, value_head = None if reference.source is source else reference.source, source.folder / VALUE_HEAD_FILE
    has_value_head = policy.family.v_head and value_head.exists()
    trained = [(name, list(p.shape)) for name, p in policy.family.named_parameters() if p.requires_grad]
    return {
        **identify_source(source),
        "the model": source.sampled_digest(),
        "the model's image normalisation": rules and [list(rules.mean), list(rules.std)],
        "the model's value head": digest_files([value_head]) if has_value_head else None,
        "ref_model's weights": other and _digest_weights(other),
        "ref_model": other and other.sampled_digest(),
        "ref_model's config.json": other and other.config_digest(),
        "ref_model_adapters": reference.adapter and identify_adapter(reference.adapter),
        "the adapter": adapter and identify_adapter(adapter),
        "the choice of trained weights": hashlib.sha256(repr(trained).encode()).hexdigest(),
        "LoRA's scale": lora and [lora.config.lora_alpha, lora.config.use_rslora],
    }


def identify_data(rows: Rows, packs: bool) -> dict[str, Any]:
    order = rows.numbers.astype("<i8").tobytes() + (rows.lengths.astype("<i8").tobytes() if packs else b"")
    content = rows.store.manifest["content"].encode()
    identity = {"the dataset": hashlib.sha256(content + order).hexdigest(), ORDER: hashlib.sha256(order).hexdigest()}
    identities = rows.store.manifest.get("identities")
    return identity | ({DATASET: _dataset_digest(rows, identities)} if identities else {})


def _dataset_digest(rows: Rows, identities: dict[str, str]) -> str:
    return digest([identities[name] for name in rows.datasets])


def differences(stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    known = stored.keys() & identity.keys()
    names = [name for name in identity if name in known and _SUPERSEDED.get(name) not in known]
    return [name for name in names if stored[name] != identity[name]]


def replaced_files(rows: Rows, stored: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
    """If the data differs from a stored identity's only in replaced media files: each, with the records that use it."""
    history = rows.store.manifest.get("mended", [])
    since = [n for n, entry in enumerate(history) if _dataset_digest(rows, entry["identities"]) == stored.get(DATASET)]
    for entry in history[since[-1] :] if since else ():
        yield from entry["records"].items()
