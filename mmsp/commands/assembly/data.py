"""Makes a config's preprocessor, its rows and its sampler."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmsp.checkpoints.model_files.chat_template import thinks_by_default
from mmsp.checkpoints.model_record import read_record
from mmsp.commands.assembly.methods import make_method
from mmsp.config import Config, keys
from mmsp.data.datasets import RowNumbers, Rows, select_rows
from mmsp.data.encoding import vision_rules
from mmsp.data.sampler import Sampler
from mmsp.data.stores import Preprocessor
from mmsp.data.teacher_rows import TeacherRows
from mmsp.data.thinking import data_has_thoughts, stored_thinking
from mmsp.errors import UserError
from mmsp_models.loading.edited import EditedSource
from mmsp_models.weights.source import Source
from mmsp_processors.formats.dataset import TEACHER_COLUMNS
from mmsp_processors.store.reading import Store
from mmsp_processors.text.templates import can_think


def settle_thinking(config: Config, source: Source) -> Config:
    """Returns the config with a value in place of `enable_thinking: auto`."""
    if config.enable_thinking != "auto":
        return config
    thinking = config.with_values({"enable_thinking": True})
    if config.reads_plain_text or not can_think(source.tokenizer, config.template):
        return thinking
    learns_from_answers = config.do_train and make_method(config).sampled_share < 1
    if learns_from_answers and config.dataset:
        thinks = data_has_thoughts(make_preprocessor(thinking, source).recipe(), config.dataset)
    elif learns_from_answers and config.tokenized_path:
        thinks = stored_thinking(make_preprocessor(thinking, source).recipe(), Path(config.tokenized_path))
    else:
        thinks = bool(config.template) or thinks_by_default(source.tokenizer)
    return config.with_values({"enable_thinking": thinks})


def _with_base_template(config: Config, source: Source) -> Source | None:
    """Returns the source with its base's chat template, if its own differs only by what mmsp's runs have added."""
    if not (isinstance(source, EditedSource) and source.carried.chat_template):
        return None
    if not all(read_record(Path(adapter)) for adapter in config.adapters):
        return None
    return replace(source, carried=replace(source.carried, chat_template=None))


def make_preprocessor(config: Config, source: Source) -> Preprocessor:
    preprocessor = _preprocessor_as_stated(settle_thinking(config, source), source)
    if not config.states("recognize_datasets") and preprocessor.is_stored_unrecognised():
        return preprocessor.with_keys(recognize_datasets=False)
    return preprocessor


def _preprocessor_as_stated(config: Config, source: Source) -> Preprocessor:
    # The rows are read before the ranks meet.
    ranks = int(os.environ.get("WORLD_SIZE", 0)) or config.planned_ranks or config.sp_size or 1
    return Preprocessor(
        keys=config.part(keys.DataKeys),
        media=config.part(keys.MediaKeys),
        source=source,
        rules=vision_rules(source),
        kind=config.needs.row_kind,
        packs=config.packs,
        read_elsewhere=(*config.score_by, *TEACHER_COLUMNS) if config.has_teacher else config.score_by,
        streamed_rows=config.streamed_rows(ranks),
        group_by_media=config.group_by_media,
        unedited=_with_base_template(config, source),
    )


def load_rows(
    config: Config,
    source: Source,
    run: Path | None = None,
    earlier: dict[str, Any] | None = None,
    home: Path | None = None,
    held_out: RowNumbers | None = None,
) -> tuple[Rows, Rows]:
    """Returns the rows to train on, and those to evaluate on. `Preprocessor` explains `run`, `earlier` and `home`.

    `held_out` takes the place of the rows that `val_size` would choose.
    """
    stores = replace(make_preprocessor(config, source), home=home).stores(config.do_train, run, earlier)
    by_path = bool(earlier and earlier.get("holds_out_by_path"))
    training, evaluation = select_rows(config.part(keys.DataKeys), *stores, config.seed, held_out, by_path)
    if config.do_train and not len(training):
        if training.datasets and config.val_by_media and len(evaluation) > max(1, config.val_size):
            raise UserError(
                "val_size leaves no rows to train on, since they all belong to one video, image or document, and are "
                "held out together. Set eval_dataset instead, or val_by_media: false to divide them all the same."
            )
        if training.datasets:
            raise UserError(f"val_size {config.val_size} leaves no rows to train on. Lower it.")
        raise UserError(f"{training.store.home} holds only evaluation data, and no rows to train on. Set dataset.")
    if config.truncation_strategy == "delete":
        return _fitting(training, config), _fitting(evaluation, config)
    return training, evaluation


def _fitting(rows: Rows, config: Config) -> Rows:
    """Leaves out the rows that had to be shortened."""
    fitting = rows.without_shortened()
    if len(rows) and not len(fitting):
        raise UserError(
            f"No row of {', '.join(rows.datasets)} that the run would use fits {config.name_of('cutoff_len')} "
            f"{config.cutoff_len}, and truncation_strategy is delete. Raise that limit, lower those of the media, or "
            "set truncation_strategy shorten."
        )
    return fitting


def make_sampler(
    config: Config,
    source: Source,
    ranks: int,
    rows: tuple[Rows, Rows] | None = None,
    teacher: TeacherRows | None = None,
) -> Sampler:
    rows = rows or load_rows(config, source)
    batch_keys = config.part(keys.BatchKeys)
    repeats = make_method(config).steps_per_batch
    sampler = Sampler(
        rows, batch_keys, config.part(keys.DataKeys), config.batch_size(ranks), config.packs, repeats, teacher
    )
    if not config.do_train:
        sampler.steps = 0
    check_vocabulary(source, sampler.stores)
    return sampler


def check_vocabulary(source: Source, stores: Sequence[Store]) -> None:
    """A token may have been added to the tokenizer alone."""
    size = source.config.get_text_config().vocab_size
    if len(source.tokenizer) <= size:
        return
    highest = max(store.highest_token for store in stores)
    if highest >= size:
        raise UserError(
            f"The data holds the token {source.tokenizer.convert_ids_to_tokens(highest)}, whose id is {highest}, and "
            f"{source.name} has embeddings for only {size} tokens. Set resize_vocab."
        )
