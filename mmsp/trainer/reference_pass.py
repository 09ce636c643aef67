"""Runs the reference model over all that the run will score, and frees it before the policy loads."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from mmsp.assembly import Job
from mmsp.checkpoints.format import Checkpoint
from mmsp.checkpoints.reference_sums import ReferenceSums
from mmsp.command import say
from mmsp.data.batch import mismatch
from mmsp.data.loader import Feed
from mmsp.data.shard import Sharder
from mmsp.distributed.device import release_cached_memory
from mmsp.errors import UserError
from mmsp.model.loading import load_reference
from mmsp.selfcheck.choice import Kernels
from mmsp.trainer.step import score
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.recipe import digest

_SECONDS_BETWEEN_SAVES = 60


def _unscored(job: Job, sums: ReferenceSums, first_step: int) -> Iterator[list[Record]]:
    """In the run's own batches, so that the first step's policy repeats the reference's arithmetic bit for bit."""
    taken: set[bytes] = set()
    for records in chain((records for records, _ in job.training_rows(first_step)), job.evaluation_rows()):
        for rows in (
            [records, mismatch(records, job.config.cutoff_len)] if job.objective.kind == "verdict" else [records]
        ):
            keys = [b"".join(stream.key for stream in record.streams) for record in rows]
            if new := [
                record for record, key in zip(rows, keys, strict=True) if key not in taken and not sums.has(record)
            ]:
                taken.update(keys)
                yield new


def reference_sums(job: Job, kernels: Kernels, sharder: Sharder, resumed: Checkpoint | None) -> ReferenceSums:
    if not job.objective.needs_reference:
        return ReferenceSums()
    world, folder = sharder.world, Path(job.config.output_dir)
    with world.raising_on_all_ranks():
        rope = job.reference.config.get_text_config().rope_parameters
        model = job.reference.weights_digest(), job.reference.config_digest(), rope, job.precision.compute
        # A row's key holds the paths of its media, and not what is in them.
        stores = (rows.store for rows in (job.training, job.evaluation))
        media = [store.manifest.get("identities") or store.files.described for store in stores] if job.rules else None
        sums = ReferenceSums(digest([model, job.rules, media]))
        if sharder.features and not job.reference.has_tower_of(job.source):
            sharder = replace(sharder, features=None)
        if world.rank == 0:
            for place in (folder, *([resumed.folder] if resumed else [])):
                sums.load(place)
    sums, first_step = world.all_gather(sums)[0], resumed.manifest["step"] if resumed else 0
    if next(_unscored(job, sums, first_step), None) is None:
        return sums
    say("Scoring the data with the reference model.")
    engine, saved, done = load_reference(job, kernels, world), time.monotonic(), 0
    with Feed(map(job.batcher.for_scores, _unscored(job, sums, first_step)), sharder) as feed:
        for batch in feed:
            values = score(batch, feed, engine, world)
            if bad := [
                record.name for record, row in zip(batch.records, values, strict=True) if not row.isfinite().all()
            ]:
                raise UserError(f"The reference model's scores of {', '.join(bad)} are not finite.")
            sums.add(batch.records, values)
            done += len(batch.records)
            if world.rank == 0 and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                say(f"The reference model has scored {done} rows.")
                sums.save(folder)
                saved = time.monotonic()
    with world.raising_on_all_ranks():
        if world.rank == 0:
            sums.save(folder)
    del engine
    gc.collect()
    release_cached_memory(world.device)
    return sums
