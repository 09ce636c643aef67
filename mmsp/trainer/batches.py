"""The batches of a run's steps and of its evaluations."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from mmsp.data.batch import Batch, Batcher, workload
from mmsp.data.sampler import Sampler
from mmsp.methods.base import Method
from mmsp.planning.milp_thread import SolverAhead
from mmsp.planning.planner import Planner
from mmsp.planning.types import Workload
from mmsp.sharded_model.feed import Feed, Feeder
from mmsp.sharded_model.memory_budget import MemoryBudget


@dataclass(frozen=True)
class Batches:
    sampler: Sampler
    method: Method
    batcher: Batcher
    feeder: Feeder
    budget: MemoryBudget  # That of the passes with gradients.
    milp_planner: Planner | None = None  # Set where the integer program is to improve on the usual plans.

    @contextmanager
    def training(self, first_step: int) -> Iterator[Feed]:
        batcher = self.batcher
        world = self.feeder.sharder.world
        with ExitStack() as stack:
            if self.milp_planner:
                solver = SolverAhead(self.milp_planner, self._workloads(first_step), world.store, world.rank)
                batcher = replace(batcher, planner=stack.enter_context(solver))
            yield stack.enter_context(self.feeder.feeding(self._of_steps(first_step, batcher)))

    def _of_steps(self, first_step: int, batcher: Batcher) -> Iterator[Batch]:
        for step, (records, epoch) in enumerate(self.sampler.training_rows(first_step), start=first_step):
            if step % self.method.steps_per_batch:  # The method still has what it collected for these rows.
                batch = batcher.batch(records, only=())
            else:
                batch = self.method.batch(records, batcher)
            yield replace(batch, epoch=epoch)

    @contextmanager
    def evaluation(self) -> Iterator[Feed]:
        batches = (self.method.batch(records, self.batcher) for records in self.sampler.evaluation_rows())
        with self.feeder.feeding(batches) as feed:
            yield feed

    def _workloads(self, first_step: int) -> Iterator[list[Workload]]:
        for records, _ in self.sampler.training_rows(first_step):
            if records:
                yield [workload(sample) for sample in self.batcher.samples(records)]
