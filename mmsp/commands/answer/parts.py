"""Makes the parts of `mmsp/generation` from a config."""

from collections.abc import Sequence
from dataclasses import replace

from mmsp.commands import assembly
from mmsp.commands.results.finding import Found
from mmsp.commands.results.held_out import training_datasets, unseen_rows
from mmsp.config import Config
from mmsp.config.keys import DataKeys, GenerationKeys
from mmsp.console import say
from mmsp.data.datasets import RowNumbers, select_rows
from mmsp.data.feature_cache import FeatureCache
from mmsp.data.question_rows import count_beyond, for_questions, read_questions, without_undesirable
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
    config = found.config
    held_out = _held_out(found, source) if config.val_size else None
    return load_test_set(config, source, held_out)


def _held_out(found: Found, source: Source) -> RowNumbers:
    """Returns the rows that the model's run held out, and of other datasets those that a run of this config would."""
    config = found.config
    preprocessor = assembly.make_preprocessor(config, source)
    unseen = unseen_rows(found, preprocessor)
    held_out = {name: rows for name, rows in unseen.items() if rows}
    new = [name for name in training_datasets(preprocessor) if name not in unseen]
    if unseen and not new:
        return held_out
    say(f"{found.folder} records no training on {', '.join(new) or 'these rows'}, so val_size makes a new split.")
    if "stage" in found.inherited:  # The rows need not suit the stage that the model came from.
        preprocessor = replace(preprocessor.with_keys(tokenized_path=None), kind="question")
    stores = preprocessor.stores(trains=False, run=None, earlier=None)
    _, evaluation = select_rows(preprocessor.keys, *stores, config.seed, unseen)
    return evaluation.by_dataset() | held_out


def load_test_set(config: Config, source: Source, held_out: RowNumbers | None) -> Questions:
    """Returns the `held_out` rows, or else those of the config's evaluation data, up to a prediction's own limit."""
    limit = config.max_predict_samples or (None if config.has_separate_test_data else config.max_samples)
    questions = load_questions(config, source, held_out, limit)
    if not limit:
        return questions
    if held_out:
        beyond_limit = sum(len(rows[limit:]) for rows in held_out.values())
    else:
        beyond_limit = count_beyond(assembly.make_preprocessor(config, source), questions.rows.datasets, limit)
    return replace(questions, beyond_limit=beyond_limit)


def load_questions(config: Config, source: Source, only: RowNumbers | None, limit: int | None = None) -> Questions:
    """Returns `only` these rows, or else those of `eval_dataset` or `dataset`, up to `limit` of each. It may fork."""
    if only is not None and not only:
        raise UserError("There are no rows to answer. Set eval_dataset or val_size.")
    of_training = assembly.make_preprocessor(config, source)
    preprocessor = for_questions(of_training, only, limit)
    rows = read_questions(preprocessor)
    asked_for = len(rows) + len(rows.store.report["skipped"])
    rows = without_undesirable(rows, of_training)
    if config.skip_rows or config.skip_media:
        skips = Skips(config.part(DataKeys), [rows.store])
        is_kept = [rows[place] not in skips for place in range(len(rows))]
        rows = replace(rows, numbers=rows.numbers[is_kept])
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
