"""What a run is: digests of its model, adapter and data, which notice a change of content and not a move."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from mmsp.assembly import Job
from mmsp_models.weights.digests import digest_files
from mmsp_models.weights.lora import WEIGHTS_FILE, fetch_adapter
from mmsp_models.weights.saving import VALUE_HEAD_FILE
from mmsp_models.weights.source import Source
from mmsp_processors.store.recipe import digest

DATASET, ORDER = "the dataset or its media", "the order of the rows"
# A checkpoint of format version 1 has only the first of each pair, which is a coarser digest.
_SUPERSEDED = {"the model": "the model's weights", "ref_model": "ref_model's weights", "the dataset": DATASET}
_NOT_THE_ADAPTER = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout")


def _adapter(job: Job) -> str | None:
    if not job.config.adapter_name_or_path:
        return None
    folder = fetch_adapter(job.config.adapter_name_or_path, job.config.cache_dir)
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    files = [path for name in (WEIGHTS_FILE, VALUE_HEAD_FILE) if (path := folder / name).exists()]
    return digest([digest_files(files), {key: value for key, value in settings.items() if key not in _NOT_THE_ADAPTER}])


def identify_model(source: Source) -> dict[str, str]:
    return {"the model's weights": source.weights_digest(), "the model's config.json": source.config_digest()}


def identify(job: Job) -> dict[str, Any]:
    """By the names that a message gives them. No engine may hold the model yet."""
    config, rows, reference = job.config, job.training, job.reference if job.reference is not job.source else None
    order = rows.numbers.astype("<i8").tobytes() + (rows.lengths.astype("<i8").tobytes() if config.packs else b"")
    trained = [(name, list(p.shape)) for name, p in job.policy.adapter.named_parameters() if p.requires_grad]
    value_head = job.source.folder / VALUE_HEAD_FILE
    identity = {
        "the model": job.source.sampled_digest(),
        **identify_model(job.source),
        "the model's image normalisation": job.rules and [list(job.rules.mean), list(job.rules.std)],
        "the model's value head": digest_files([value_head]) if config.stage == "rm" and value_head.exists() else None,
        "ref_model": reference and reference.sampled_digest(),
        "ref_model's weights": reference and reference.weights_digest(),
        "ref_model's config.json": reference and reference.config_digest(),
        "the adapter": _adapter(job),
        "the choice of trained weights": hashlib.sha256(repr(trained).encode()).hexdigest(),
        "LoRA's scale": job.policy.lora and [job.policy.lora.config.lora_alpha, job.policy.lora.config.use_rslora],
        "the optimiser": config.optim == "sgd",
        "the dataset": hashlib.sha256(rows.store.manifest["content"].encode() + order).hexdigest(),
        ORDER: hashlib.sha256(order).hexdigest(),
    }
    identities = rows.store.manifest.get("identities")
    return identity | ({DATASET: _dataset_digest(job, identities)} if identities else {})


def _dataset_digest(job: Job, identities: dict[str, str]) -> str:
    return digest([identities[name] for name in job.training.datasets])


def differences(stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    known = stored.keys() & identity.keys()
    names = [name for name in identity if name in known and _SUPERSEDED.get(name) not in known]
    return [name for name in names if stored[name] != identity[name]]


def replaced_files(job: Job, stored: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
    """If the data differs from a stored identity's only in replaced media files: each, with the records that use it."""
    history = job.training.store.manifest.get("mended", [])
    since = [n for n, entry in enumerate(history) if _dataset_digest(job, entry["identities"]) == stored.get(DATASET)]
    for entry in history[since[-1] :] if since else ():
        yield from entry["records"].items()
