"""What a run offers its method while that prepares: the rows that are to come, and the frozen reference model."""

import gc
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mmsp.commands import assembly
from mmsp.commands.frozen.teacher import PlannedTeacher
from mmsp.commands.train.checking import Setup
from mmsp.config.keys import ComputeKeys
from mmsp.data.feature_cache import FeatureCache
from mmsp.distributed.device import release_cached_memory
from mmsp.distributed.world import World
from mmsp.kernel_choice.choice import choose_kernels
from mmsp.methods.base import Scored
from mmsp.sharded_model.into_engine import ModelLoader
from mmsp.sharded_model.passes import ShardedModel
from mmsp.sharded_model.sums import score_batch
from mmsp_models.adapters.lora import identify_adapter
from mmsp_processors.samples.stream import Record
from mmsp_processors.store.recipe import digest


@dataclass(frozen=True)
class Services:
    """Implements `mmsp.methods.base.Run` for a training run."""

    setup: Setup
    loader: ModelLoader
    cache: FeatureCache | None

    @property
    def world(self) -> World:
        return self.loader.world

    @property
    def folder(self) -> Path:
        return Path(self.setup.config.output_dir)

    @property
    def resumed(self) -> Path | None:
        return self.setup.checkpoint.folder if self.setup.checkpoint else None

    @property
    def teacher(self) -> PlannedTeacher | None:
        return self.setup.teacher

    def remaining_batches(self) -> Iterator[list[Record]]:
        first_step = self.setup.checkpoint.step if self.setup.checkpoint else 0
        for records, _ in self.setup.sampler.training_rows(first_step):
            yield records
        yield from self.setup.sampler.evaluation_rows()

    def identify_reference(self) -> str:
        """The digest is stored with the reference's sums, so its parts and their order must stay as they are."""
        policy = self.setup.policy
        reference = self.setup.reference
        sampler = self.setup.sampler
        source = reference.source
        rope = source.config.get_text_config().rope_parameters
        model: list[object] = [source.weights_digest, source.config_digest(), rope, policy.precision.compute]
        if source.window:
            model.append(source.window_keys)
        if source.quantisation:
            model.append(source.quantisation)
        if reference.adapter:
            model.append(identify_adapter(reference.adapter))
        media = None
        if policy.rules:  # A row's own key holds the paths of its media, and not what is in them.
            stores = sampler.training.store, sampler.evaluation.store
            media = [store.manifest.get("identities") or store.files.described for store in stores]
        return digest([model, policy.rules, media])

    def score_with_reference(self, batches: Iterable[Sequence[Record]]) -> Generator[Scored]:
        setup = self.setup
        with self.world.raising_on_all_ranks():
            shares_tower = self.cache and setup.reference.has_tower_of(setup.policy.source)
        cache = self.cache if shares_tower else None
        model = self._reference_loader().load_reference(setup.policy, setup.reference, setup.config.engine_name, cache)
        batcher = assembly.make_batcher(setup.config, setup.policy, setup.planner)
        feeder = assembly.make_feeder(
            setup.config, setup.policy, setup.sampler.stores, setup.planner, self.world, cache
        )
        with feeder.feeding(batcher.batch(records) for records in batches) as feed:
            for batch in feed:
                yield Scored(batch.records, score_batch(model, batch, feed))
        del model
        gc.collect()
        release_cached_memory(self.world.device)
        if cache:
            cache.wait()

    def load_resident_reference(self) -> ShardedModel:
        """Loads a reference that stays beside the policy, and so is sharded wherever there are several ranks."""
        engine = "fsdp" if self.world.size > 1 else "replicated"
        return self._reference_loader().load_reference(self.setup.policy, self.setup.reference, engine, cache=None)

    def _reference_loader(self) -> ModelLoader:
        """A reference of another family may need other kernels."""
        policy = self.setup.policy
        source = self.setup.reference.source
        if source.family is policy.source.family:
            return self.loader
        keys = self.setup.config.part(ComputeKeys)
        kernels = choose_kernels(keys, source, policy.precision.compute, self.world, gradients=False)
        return replace(self.loader, kernels=kernels)
