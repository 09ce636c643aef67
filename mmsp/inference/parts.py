"""Makes the parts of `mmsp/generation` from a config."""

from collections.abc import Sequence
from dataclasses import replace

from mmsp import assembly
from mmsp.config import Config
from mmsp.config.keys import DataKeys, GenerationKeys
from mmsp.data.batch import Batcher
from mmsp.data.datasets import Rows
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.skipping import Skips
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.errors import UserError
from mmsp.generation.answering import Answerer
from mmsp.generation.generator import Generator
from mmsp.generation.prompts import stop_tokens
from mmsp.generation.questions import Questions, find_groups, read_columns
from mmsp.generation.sampling import Sampling
from mmsp.model.building import Model
from mmsp.planning.planner import Planner
from mmsp_models.weights.source import Source
from mmsp_processors.store.reading import Store

_ROWS_PER_GROUP = 32


def load_questions(config: Config, source: Source, held_out: Rows | None) -> Questions:
    """The `held_out` rows of a run, or else all those of the config's evaluation data. It may fork."""
    if held_out is not None and not len(held_out):
        raise UserError("There are no rows to answer. Set eval_dataset or val_size.")
    preprocessor = assembly.make_preprocessor(config, source).for_questions(held_out)
    rows = preprocessor.questions()
    asked_for = len(rows) + len(rows.store.report["skipped"])
    if config.skip_rows or config.skip_media:
        skips = Skips(config.part(DataKeys), [rows.store])
        rows = replace(rows, numbers=rows.numbers[[rows[place] not in skips for place in range(len(rows))]])
        if not len(rows):
            raise UserError("skip_rows and skip_media leave no row to answer.")
    assembly.check_vocabulary(source, [rows.store])
    datasets = {name: preprocessor.dataset(name) for name in rows.datasets}
    columns = read_columns(rows, datasets, [*config.score_by, "id"])
    groups = find_groups(rows, {name: columns[name] for name in config.score_by}, config.eval_on_each_dataset)
    return Questions(rows, source.tokenizer, stop_tokens(source), groups, columns["id"], asked_for - len(rows))


def longest_prompt(config: Config, questions: Questions) -> tuple[int, str]:
    tokens, name = questions.rows.longest(share=False)
    return min(tokens, config.cutoff_len), name


def make_answerer(
    config: Config,
    model: Model,
    engine: Engine,
    planner: Planner,
    world: World,
    stores: Sequence[Store],
    cache: FeatureCache | None = None,
) -> Answerer:
    keys = config.part(GenerationKeys)
    generator = Generator(engine, world, Sampling(keys), stop_tokens(model.source), keys.max_new_tokens)
    # As for a reward model, only a prompt's last token is scored, so all before it can be shared.
    objective = replace(assembly.make_objective(config), value_head=True)
    batcher = Batcher(objective, model.rules, planner, config.shares, True, config.cutoff_len, planner.room)
    size = keys.generation_batch_size or _ROWS_PER_GROUP * world.size // (config.sp_size or 1)
    return Answerer(
        generator, batcher, assembly.make_sharder(config, model, stores, planner, world, cache), size, config.seed
    )
