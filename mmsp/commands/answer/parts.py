"""Makes the parts of `mmsp/generation` from a config."""

from collections.abc import Sequence
from dataclasses import replace

from mmsp.commands import assembly
from mmsp.commands.results.finding import Found
from mmsp.commands.results.held_out import rows_to_score
from mmsp.config import Config
from mmsp.config.keys import DataKeys, GenerationKeys
from mmsp.data.datasets import RowNumbers, select_rows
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
from mmsp.planning.planner import Planner
from mmsp.sharded_model.building import Model
from mmsp_models.weights.source import Source
from mmsp_processors.store.reading import Store

_ROWS_PER_GROUP = 32


def questions_to_predict(found: Found, source: Source) -> Questions:
    """Returns the rows that a prediction with this model answers. It may fork."""
    config, held_out = found.config, None
    if config.val_size:
        held_out = rows_to_score(found, assembly.make_preprocessor(config, source))
        held_out = held_out or _new_split(found, source)
    return load_test_set(config, source, held_out)


def _new_split(found: Found, source: Source) -> RowNumbers:
    """Returns the rows that a run of this config would hold out."""
    config = found.config
    preprocessor = assembly.make_preprocessor(config, source)
    if "stage" in found.inherited:  # The rows need not suit the stage that the model came from.
        keys = preprocessor.keys.model_copy(update={"tokenized_path": None})
        preprocessor = replace(preprocessor, keys=keys, kind="question")
    _, held_out = select_rows(preprocessor.keys, *preprocessor.stores(False, None, None), config.seed)
    return held_out.by_dataset()


def load_test_set(config: Config, source: Source, held_out: RowNumbers | None) -> Questions:
    """Returns the `held_out` rows, or else those of the config's evaluation data, up to a prediction's own limit."""
    limits_training = config.dataset and (config.eval_dataset or config.val_size)
    limit = config.max_predict_samples or (None if limits_training else config.max_samples)
    questions = load_questions(config, source, held_out, limit)
    if not limit:
        return questions
    if held_out:
        sizes = [len(rows) for rows in held_out.values()]
    else:
        preprocessor = assembly.make_preprocessor(config, source)
        sizes = [sum(1 for _ in preprocessor.dataset(name).rows()) for name in questions.rows.datasets]
    return replace(questions, beyond_limit=sum(max(0, size - limit) for size in sizes))


def load_questions(config: Config, source: Source, only: RowNumbers | None, limit: int | None = None) -> Questions:
    """Returns `only` these rows, or else those of `eval_dataset` or `dataset`, up to `limit` of each. It may fork."""
    if only is not None and not only:
        raise UserError("There are no rows to answer. Set eval_dataset or val_size.")
    preprocessor = assembly.make_preprocessor(config, source).for_questions(only, limit)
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
    # Only a prompt's last token matters, so all before it can be shared.
    batcher = replace(assembly.make_batcher(config, model, planner), last_token_only=True, group_by_media=True)
    size = keys.generation_batch_size or _ROWS_PER_GROUP * world.size // (config.sp_size or 1)
    feeder = assembly.make_feeder(config, model, stores, planner, world, cache)
    return Answerer(generator, batcher, feeder, size, config.seed)
