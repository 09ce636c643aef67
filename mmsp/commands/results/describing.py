"""Makes the record that a run's model, or an export, carries."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from mmsp.checkpoints.identity import identify_source
from mmsp.checkpoints.model_files.budget import Budget, find_budget
from mmsp.checkpoints.model_record import Base, HeldOut, ModelRecord, read_record
from mmsp.checkpoints.output_dir import SAMPLES_FOLDER, read_run
from mmsp.checkpoints.stacking import identify_weights
from mmsp.commands.results.finding import Found
from mmsp.commands.results.held_out import recorded_held_out
from mmsp.config import Config
from mmsp.config.effects import MODEL_SETTINGS
from mmsp.config.keys import MediaKeys
from mmsp.data.datasets import Rows
from mmsp.data.encoding import media_limits, vision_rules
from mmsp_models.weights.source import Source
from mmsp_processors.store.reading import EARLIER, Store
from mmsp_processors.text.chat import TOOLS_PHRASE


def absolute(name: str) -> str:
    """Returns a folder's absolute path. A name on a hub stays as it is."""
    return os.path.abspath(name) if Path(name).is_dir() else name


def _includes(found: Found) -> list[str]:
    digests = [identify_weights(folder) for folder in found.stack.folders]
    for folder in (found.stack.base.folder, *found.stack.folders):
        if record := read_record(folder):
            digests += record.includes
    return sorted(set(digests))


def _budget(config: Config, source: Source, rows: Rows) -> Budget | None:
    rules = vision_rules(source)
    limits = media_limits(config.part(MediaKeys))
    return find_budget(rows, limits, config.cutoff_len, rules.token_side) if rules else None


def _has_tools(source: Source, store: Store) -> bool:
    ids = np.array(source.tokenizer.encode(TOOLS_PHRASE, add_special_tokens=False), dtype=np.int32).tobytes()
    return any(ids in batch.flatten().flatten().to_numpy().tobytes() for batch in store.table["text_ids"].chunks)


def _base(config: Config, source: Source) -> Base:
    adapters = [absolute(name) for name in config.merged_adapters]
    digests = identify_source(source)
    return Base(name=absolute(source.name), revision=source.revision, adapters=adapters, digests=digests)


def describe_run(start: Found, source: Source, training: Rows, held_out: list[HeldOut]) -> ModelRecord:
    config = start.config
    return ModelRecord(
        settings=config.model_dump(include=set(MODEL_SETTINGS)),
        thinking_from_data=start.thinking_from_data,
        has_tools=_has_tools(source, training.store),
        budget=_budget(config, source, training),
        base=_base(config, source),
        includes=_includes(start),
        held_out=held_out,
    )


def describe_export(found: Found, source: Source, keeps_adapter: bool) -> ModelRecord:
    """Returns the record of what is exported, or one made from the config if that has none."""
    config = found.config
    if found.record:
        record = found.record.model_copy()
    else:
        known = {key for key in MODEL_SETTINGS if config.states(key) or key in found.settings}
        record = ModelRecord(settings=config.model_dump(include=known))
    record.settings = record.settings | config.model_dump(include={key for key in MODEL_SETTINGS if config.states(key)})
    if found.record and found.record.budget is None and (rows := _stored_rows(found.folder)):
        record.budget = _budget(config, source, rows)
    record.includes = _includes(found)
    record.held_out = recorded_held_out(found)
    if keeps_adapter:
        record.base = _base(config, source)
    else:
        record.base = None
        record.settings = {key: value for key, value in record.settings.items() if "quantization" not in key}
    return record


def _stored_rows(folder: Path) -> Rows | None:
    """Returns the samples of a run of release 0.1, which recorded no budget, if they are still there."""
    store = read_run(folder).get("store")
    if not store:
        return None
    opened = find_build(folder / SAMPLES_FOLDER / store["build"], store["build"])
    if opened is None:
        opened = find_build(Path(store["folder"]), store["build"])
    return None if opened is None else Rows.whole(opened)


def find_build(home: Path, build: str) -> Store | None:
    """Opens a build of the store in `home`, if that still has it."""
    for place in (home / EARLIER / build, home):
        with suppress(OSError):
            store = Store(place)
            if store.manifest["build"] == build:
                return store
    return None
