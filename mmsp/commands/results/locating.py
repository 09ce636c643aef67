"""Finds all the folders that make up a model, from the names that the user has given."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations, repeat
from pathlib import Path

from mmsp.checkpoints.format import newest_whole
from mmsp.checkpoints.identity import WEIGHTS, differences, identify_source
from mmsp.checkpoints.model_record import Base, read_record
from mmsp.checkpoints.output_dir import checkpoints_in, is_finished, read_run
from mmsp.checkpoints.sharded import is_sharded
from mmsp.checkpoints.stacking import identify_weights, is_whole_model, read_carried, stack
from mmsp.commands.results.own_files import base_in_files
from mmsp.config.keys import ModelKeys
from mmsp.console import say
from mmsp.errors import UserError
from mmsp_models.adapters.config import CONFIG_FILE
from mmsp_models.adapters.lora import fetch_adapter
from mmsp_models.errors import ModelError
from mmsp_models.weights.hub import local_copy
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import Changed

_SEARCHED_LEVELS = 3


def is_same_place(first: str | Path, second: str | Path) -> bool:
    return Path(first).resolve() == Path(second).resolve()


@dataclass(frozen=True)
class Stack:
    """A whole model, and the adapters on it from the lowest up. The last may be a sharded checkpoint instead."""

    base: Source
    adapters: tuple[str, ...] = ()
    is_named: bool = True  # Whether the user has named the base and each adapter, so that mmsp has found none.

    @property
    def folders(self) -> list[Path]:
        return [fetch_adapter(name, self.base.cache_dir) for name in self.adapters]

    def differences_from(self, digests: dict[str, str], trained: Path) -> list[str]:
        """Names what differs from the model that `trained` began with, whose digests are given."""
        folders = self.folders
        source = stack(self.base, folders, read_carried(self.base, [*folders, trained]))
        return differences(digests, identify_source(source))


def named_model(keys: ModelKeys) -> Source:
    return Source(keys.model_name_or_path, keys.model_revision, keys.cache_dir)


def saved_model(run_folder: Path) -> Path:
    """Returns a run's finished model, or else its newest complete checkpoint."""
    checkpoints = checkpoints_in(run_folder)
    if checkpoints and not is_finished(run_folder):
        return newest_whole(list(checkpoints.values())).folder
    if not read_run(run_folder)["files"]:
        raise UserError(f"{run_folder} holds neither a finished model nor a checkpoint.")
    return run_folder


def _with_weights(name: str) -> str:
    """A run that has not finished stands for its newest checkpoint."""
    folder = Path(name)
    if not name or not read_run(folder) or is_whole_model(folder) or sits_on_a_base(folder):
        return name
    checkpoint = saved_model(folder)
    say(f"The run in {folder} has not finished, so {checkpoint.name} stands for it.")
    return str(checkpoint)


def sits_on_a_base(folder: Path) -> bool:
    """Whether the folder holds an adapter or a sharded checkpoint."""
    return not is_whole_model(folder) and ((folder / CONFIG_FILE).exists() or is_sharded(folder))


def locate(model: Source, adapters: Sequence[str], hints: Sequence[str] = (), base_hint: str = "") -> Stack:
    """Completes what the user has named with what it sits on. `model` may be an adapter, or have an empty name.

    `hints` says where each of the adapters below may be, if it is no longer where it was, and `base_hint` says that
    of the base.
    """
    name = _with_weights(model.name)
    named = [_with_weights(adapter) for adapter in adapters]
    if name and sits_on_a_base(Path(name)):
        named.insert(0, name)
        name = ""
    for adapter in named:
        if is_whole_model(Path(adapter)) and not (Path(adapter) / CONFIG_FILE).exists():
            raise UserError(f"{adapter} holds a whole model, and no adapter. Give it as model_name_or_path.")
    base = Source(name, model.revision if name == model.name else None, model.cache_dir)
    if not named:
        return Stack(base)
    lowest = fetch_adapter(named[0], model.cache_dir)
    recorded = _recorded_base(lowest)
    if not name:
        base = Source(_where(recorded.name, lowest, base_hint), recorded.revision, model.cache_dir)
    hinted = zip(recorded.adapters, chain(hints, repeat("")), strict=False)
    below = [_where(adapter, lowest, hint) for adapter, hint in hinted]
    _refuse_repeats(named, model.cache_dir)
    return _without_included(Stack(base, (*below, *named), is_named=bool(name) and not below))


def _refuse_repeats(adapters: Sequence[str], cache_dir: str | None) -> None:
    """An adapter that went on training from another one holds all of that one."""
    for lower, upper in combinations(adapters, 2):
        record = read_record(fetch_adapter(upper, cache_dir))
        is_on_the_base_alone = record and record.base and not record.base.adapters
        if record and is_on_the_base_alone and identify_weights(fetch_adapter(lower, cache_dir)) in record.includes:
            raise UserError(f"{upper} was trained further from {lower}, and so includes it. Name only {upper}.")


def _recorded_base(folder: Path) -> Base:
    record = read_record(folder)
    if record and record.base:
        return record.base
    return base_in_files(folder)


def _where(recorded: str, result: Path, hint: str = "") -> str:
    """Finds a model or an adapter that `result` sits on. It may have moved, and its digest is checked later."""
    if not recorded:
        raise UserError(f"{result} does not say which model it was trained on. Set model_name_or_path.")
    if Path(recorded).is_dir() or not Path(recorded).is_absolute():  # The second may be a name on a hub.
        return recorded
    places = [Path(hint)] if hint else []
    places += _moved_with(Path(recorded), result.resolve())
    for folder in places:
        if (is_whole_model(folder) or sits_on_a_base(folder)) and not is_same_place(folder, result):
            return str(folder)
    quoted = shlex.quote(str(result))
    advice = f"list any adapters as adapter_name_or_path=FIRST,{quoted}"
    if is_sharded(result):
        advice = f"make a whole model of both with mmsp export resume_from_checkpoint={quoted}"
    raise UserError(
        f"{result} was trained on top of {recorded}, which is no longer there. Give the model's new place as "
        f"model_name_or_path, and {advice}."
    )


def _moved_with(recorded: Path, result: Path) -> Iterator[Path]:
    """Yields where `recorded` would be if a folder that holds both had been moved or copied."""
    for levels in range(_SEARCHED_LEVELS, 0, -1):
        tail = recorded.parts[1:][-levels:]
        for parent in result.parents[:_SEARCHED_LEVELS]:
            yield parent.joinpath(*tail)


def _without_included(found: Stack) -> Stack:
    """Leaves out the adapters that were merged into the base, which would otherwise count twice."""
    record = read_record(found.base.folder)
    kept = []
    for name, folder in zip(found.adapters, found.folders, strict=True):
        is_included = identify_weights(folder) in record.includes if record else _has_merged(found.base, folder)
        if is_included:
            say(f"{found.base.name} already includes {name}, so that is not applied again.")
        else:
            kept.append(name)
    return replace(found, adapters=tuple(kept))


def _has_merged(model: Source, adapter: Path) -> bool:
    """Returns whether a model without a record is the adapter's export, which one of its matrices shows.

    That can be told only if the adapter's own base is at hand.
    """
    if is_sharded(adapter) or not Path(model.name).is_dir():
        return False
    recorded = _recorded_base(adapter)
    try:
        folder = local_copy(_where(recorded.name, adapter), recorded.revision, model.cache_dir)
    except UserError:
        return False
    if recorded.adapters or not folder or not is_whole_model(folder) or is_same_place(folder, model.name):
        return False
    with suppress(ModelError, KeyError):  # They are different models.
        base = Source(str(folder))
        merged = stack(base, [adapter], read_carried(base, [adapter]))
        for name, stored in merged.tensors.items():
            if isinstance(stored, Changed) and stored.shape == base.tensors[name].shape == model.tensors[name].shape:
                with_adapter = merged.read(name).float()
                change = (with_adapter - base.read(name)).norm()
                if change > 0:
                    return bool((with_adapter - model.read(name)).norm() < change / 2)
    return False


def check_bases(found: Stack) -> None:
    """Checks that each adapter sits on what it was trained on.

    Another base that the user has named is taken to be their choice, unless it has replaced the weights in the same
    place.
    """
    base_record = read_record(found.base.folder)
    for place, folder in reversed(list(enumerate(found.folders))):
        record = read_record(folder)
        if not (record and record.base and record.base.digests):
            continue
        if len(record.base.adapters) > place and base_record and base_record.includes:
            continue  # The base is an export of what it was trained on, and has other files.
        below = Stack(found.base, found.adapters[:place])
        changed = below.differences_from(record.base.digests, folder)
        if not changed:
            return  # Its digests cover all that lies below it.
        names = [found.base.name, *below.adapters]
        recorded = [record.base.name, *record.base.adapters]
        is_in_place = len(names) == len(recorded) and all(map(is_same_place, names, recorded))
        is_replaced = is_in_place and WEIGHTS in changed and found.base.revision == record.base.revision
        message = (
            f"{folder} was not trained on what is now {' and '.join(names)}: {' and '.join(changed)} changed since."
        )
        if is_replaced or not found.is_named:
            raise UserError(f"{message} Set model_name_or_path to the model that it was trained on.")
        say(f"Warning: {message}")
