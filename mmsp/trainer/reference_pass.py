"""Runs the reference model over all that the run will score, and frees it before the policy loads."""

import gc
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.reference_sums import ReferenceSums
from mmsp.console import say
from mmsp.data.batch import mismatch
from mmsp.data.loader import DataLoader, Prefetcher
from mmsp.data.sampler import Sampler
from mmsp.distributed.device import release_cached_memory
from mmsp.engines.base import Engine
from mmsp.errors import UserError
from mmsp.model.building import Model, Reference
from mmsp.progress import working
from mmsp.trainer.step import score
from mmsp_models.adapters.lora import identify_adapter
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.recipe import digest

_SECONDS_BETWEEN_SAVES = 60


def _unscored(loader: DataLoader, sums: ReferenceSums, first_step: int) -> Iterator[list[Record]]:
    """In the run's own batches, so that the first step's policy repeats the reference's arithmetic bit for bit."""
    sampler, batcher, taken = loader.sampler, loader.batcher, set()
    for records in chain((records for records, _ in sampler.training_rows(first_step)), sampler.evaluation_rows()):
        for rows in [records, mismatch(records, batcher.cutoff)] if batcher.objective.kind == "verdict" else [records]:
            keys = [b"".join(stream.key for stream in record.streams) for record in rows]
            if new := [row for row, key in zip(rows, keys, strict=True) if key not in taken and not sums.has(row)]:
                taken.update(keys)
                yield new


def empty_sums(reference: Reference, policy: Model, sampler: Sampler) -> ReferenceSums:
    """Named after all that they depend on. A row's own key holds the paths of its media, and not what is in them."""
    source = reference.source
    rope = source.config.get_text_config().rope_parameters
    model: tuple[object, ...] = source.weights_digest, source.config_digest(), rope, policy.precision.compute
    model += (source.window_keys,) if source.window else ()
    model += (source.quantisation,) if source.quantisation else ()
    model += (identify_adapter(reference.adapter),) if reference.adapter else ()
    stores = sampler.training.store, sampler.evaluation.store
    media = [store.manifest.get("identities") or store.files.described for store in stores] if policy.rules else None
    return ReferenceSums(digest([model, policy.rules, media]))


def fill_sums(
    sums: ReferenceSums, load: Callable[[], Engine], loader: DataLoader, folder: Path, resumed: Checkpoint | None
) -> ReferenceSums:
    """From what `folder` and the checkpoint hold. The model is loaded only if that leaves any row unscored."""
    world, first_step = loader.sharder.world, resumed.manifest["step"] if resumed else 0
    for place in (folder, *([resumed.folder] if resumed else [])) if world.rank == 0 else ():
        sums.load(place)
    sums = world.all_gather(sums)[0]
    with working("Looking for rows that the reference model has not scored"):
        rows = sum(map(len, _unscored(loader, sums, first_step)))
    if not rows:
        return sums
    say("Scoring the data with the reference model.")
    engine = load()
    saved = time.monotonic()
    batches = map(loader.batcher.for_scores, _unscored(loader, sums, first_step))
    with Prefetcher(batches, loader.sharder) as prefetcher, working("Scoring", rows, "rows") as progress:
        for batch in prefetcher:
            values = score(batch, prefetcher, engine, world)
            if bad := [row.name for row, own in zip(batch.records, values, strict=True) if not own.isfinite().all()]:
                raise UserError(f"The reference model's scores of {', '.join(bad)} are not finite.")
            sums.add(batch.records, values)
            progress.advance(len(batch.records))
            if world.rank == 0 and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                sums.save(folder)
                saved = time.monotonic()
    with world.raising_on_all_ranks():
        if world.rank == 0:
            sums.save(folder)
    del engine
    gc.collect()
    release_cached_memory(world.device)
    return sums
