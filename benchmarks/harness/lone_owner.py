"""One rank's true work when a larger group answers one row, on tensors that have no values."""

from typing import Any

from harness.hollow import hollow_out
from mmsp.commands import assembly
from mmsp.commands.answer.loading import build_frozen
from mmsp.commands.answer.parts import demand_of, load_questions
from mmsp.config import load_config
from mmsp.config.keys import ComputeKeys
from mmsp.data.shard import Shard
from mmsp.distributed.world import World
from mmsp.generation.generator import Generator
from mmsp.generation.prompts import Prompt, cached_part, make_prompts
from mmsp.kernel_choice.choice import Kernels
from mmsp.planning.hardware import PROFILES
from mmsp.planning.types import Cluster
from mmsp.sharded_model.feed import Work
from mmsp.sharded_model.scorer import Scorer
from mmsp_models.sizes import Recomputation


class LoneOwner:
    """A rank of a world that is one group. The first rank owns the prompt, and so runs the model on its answers."""

    def __init__(self, keys: dict[str, Any], world: World) -> None:
        config = load_config(**{key: str(value) for key, value in keys.items()}, sequence_parallel_size=world.size)
        self._config = assembly.settle_thinking(config, assembly.open_source(config))
        self._world = world
        self.model = build_frozen(self._config)
        self._questions = load_questions(self._config, self.model.source, only=None)
        demand = demand_of(self._config, self._questions)
        cluster = Cluster(world.size, world.size)
        self.planner = assembly.plan_generation(self._config, self.model, cluster, PROFILES["h100"], demand)
        batcher = assembly.make_prompt_batcher(self._config, self.model, self.planner)
        self.batch = batcher.batch([cached_part(self._questions.rows[0])])

    def hollow_generator(self, kernels: Kernels) -> Generator:
        """The root module stands for the replicated engine, which only calls it. No token ends an answer."""
        hollow_out(self.model.family)
        mode = assembly.make_mode(self._config, self.model.source, self._world.size)
        scorer = Scorer(self.model, mode, kernels, self._world, self._config.part(ComputeKeys), None)
        return Generator(scorer, self._world, self.model.source.tokenizer, stops=frozenset())

    def work(self) -> Work:
        stores = [self._questions.rows.store]
        feeder = assembly.make_feeder(self._config, self.model, stores, self.planner, self._world, None)
        host = feeder.sharder.decode(self.batch.samples, self.batch.plan[0])
        return Work([0], Shard(host, 1, self._world.device), Recomputation(), host)

    def prompts(self) -> list[Prompt]:
        questions = self._questions
        (cached,) = self.batch.records[0].streams
        samples = range(questions.samples_per_row)
        return make_prompts(questions.rows[0], 0, cached, self.model.rules, 0, questions.settings[0], samples)
