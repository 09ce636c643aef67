"""The batches of a run's steps and of its evaluations."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from mmsp.data.batch import Batch, Batcher, workload
from mmsp.data.sampler import Sampler
from mmsp.methods.base import Method
from mmsp.planning.milp_thread import SolverAhead
from mmsp.planning.planner import Planner
from mmsp.planning.types import Workload
from mmsp.sharded_model.feed import Feed, Feeder
from mmsp_processors.samples.stream import Record


@dataclass(frozen=True)
class Batches:
    sampler: Sampler
    method: Method
    batcher: Batcher
    feeder: Feeder
    milp_planner: Planner | None = None  # It is set where the integer program is to improve on the usual plans.

    @contextmanager
    def training(self, first_step: int) -> Iterator[Feed]:
        batcher = self.batcher
        world = self.feeder.sharder.world
        with ExitStack() as stack:
            if self.milp_planner:
                solver = SolverAhead(self.milp_planner, self._workloads(first_step), world.store, world.rank)
                batcher = replace(batcher, planner=stack.enter_context(solver))
            steps = self.sampler.training_rows(first_step)
            batches = (self._batch(batcher, records, epoch) for records, epoch in steps)
            yield stack.enter_context(self.feeder.feeding(batches))

    @contextmanager
    def evaluation(self) -> Iterator[Feed]:
        batches = (self._batch(self.batcher, records) for records in self.sampler.evaluation_rows())
        with self.feeder.feeding(batches) as feed:
            yield feed

    def _batch(self, batcher: Batcher, records: Sequence[Record], epoch: float = 0.0) -> Batch:
        side_rows = self.method.side_rows(records)
        side = batcher.batch(side_rows) if side_rows else None
        return replace(batcher.batch(records), side=side, epoch=epoch)

    def _workloads(self, first_step: int) -> Iterator[list[Workload]]:
        for records, _ in self.sampler.training_rows(first_step):
            if records:
                yield [workload(sample) for sample in self.batcher.samples(records)]
