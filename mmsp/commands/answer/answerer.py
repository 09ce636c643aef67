"""Makes the `Answerer` of a prediction, of a chat, and of an evaluation during training."""

from collections.abc import Sequence

from mmsp.commands import assembly
from mmsp.config import Config
from mmsp.data.feature_cache import FeatureCache
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.generation.answering import Answerer
from mmsp.generation.generator import Generator
from mmsp.generation.prompts import stop_tokens
from mmsp.planning.generation_planner import GenerationPlanner
from mmsp.sharded_model.building import Model
from mmsp_processors.store.reading import Store


def make_answerer(
    config: Config,
    model: Model,
    engine: Engine,
    planner: GenerationPlanner,
    world: World,
    stores: Sequence[Store],
    cache: FeatureCache | None = None,
) -> Answerer:
    generator = Generator(engine, world, model.source.tokenizer, stop_tokens(model.source))
    batcher = assembly.make_prompt_batcher(config, model, planner)
    feeder = assembly.make_feeder(config, model, stores, planner, world, cache)
    return Answerer(generator, batcher, feeder, planner.answers_at_once, config.seed, planner.holds_weights)
