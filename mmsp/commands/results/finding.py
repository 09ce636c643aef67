"""Finds the model that a command is to use. Every command and every reference model goes through `_find`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmsp.checkpoints.format import MANIFEST
from mmsp.checkpoints.model_record import ModelRecord, read_record
from mmsp.checkpoints.sharded import is_sharded
from mmsp.checkpoints.stacking import is_whole_model, must_merge
from mmsp.commands import assembly
from mmsp.commands.results.limits import with_default_limits, with_limits_in_pixels
from mmsp.commands.results.locating import Stack, check_bases, locate, named_model, sits_on_a_base
from mmsp.commands.results.own_files import is_trained_elsewhere, settings_in_files
from mmsp.commands.results.own_run import run_of
from mmsp.config import Config
from mmsp.config.effects import INPUT_SETTINGS, MODEL_EDITS, QUANTISATION_SETTINGS, find_changes
from mmsp.console import say
from mmsp.distributed.rendezvous import launched_ranks
from mmsp.errors import UserError
from mmsp_models.weights.source import Source
from mmsp_processors.text.templates import WITHOUT_BLOCK


@dataclass(frozen=True)
class Found:
    config: Config  # It names a whole model and every adapter on it, and has the trained settings.
    stack: Stack
    folder: Path  # The topmost adapter, or else the model.
    record: ModelRecord | None  # It belongs to the topmost folder that has one.
    settings: dict[str, Any]  # What that record, or else the model's files, say about the keys.
    inherited: tuple[str, ...]  # The keys whose values in `config` come from there, and not from the defaults.
    thinking_from_data: bool = False  # Whether `enable_thinking` was `auto` before it got its value in `config`.
    reference: Stack | None = None  # The reference model that the user has named, if any.

    def __str__(self) -> str:
        base = self.stack.base.name + (" in 4 bits" if self.config.quantization_bit else "")
        if not self.stack.adapters:
            return base
        *below, top = self.stack.adapters
        return f"{top}, on top of {' and '.join([base, *below])}"


def _find(config: Config, stack: Stack, merges_all: bool, keys: list[str]) -> Found:
    """Gives the config the model in `stack`, and its trained values for those of `keys` that are not stated."""
    folders = [stack.base.folder, *stack.folders]
    record, settings = _trained_settings(folders, stack.base)
    if not keys:
        settings = {}
    config = with_limits_in_pixels(config, stack.base)
    merges_an_adapter = len(stack.adapters) > (0 if merges_all else 1)
    if merges_an_adapter:  # An adapter cannot be merged into 4 bits.
        keys = [key for key in keys if key not in QUANTISATION_SETTINGS]
    unstated = [key for key in keys if key in settings and not config.states(key)]
    inherited = {key: settings[key] for key in unstated if settings[key] != getattr(config, key)}
    places = {
        "model_name_or_path": stack.base.name,
        "model_revision": stack.base.revision,
        "adapter_name_or_path": ",".join(stack.adapters) or None,
        "create_new_adapter": merges_all if stack.adapters else config.create_new_adapter,
    }
    config = config.with_values(places | inherited)
    config = with_default_limits(config, stack.base, inherited=unstated)
    # LLaMA-Factory's template of this name writes no thinking block, so its models have never seen one.
    plain = WITHOUT_BLOCK.get(config.template or "") if keys else None
    if plain and (settings.get("template") == plain or is_trained_elsewhere(folders[-1])):
        config = config.with_values({"template": plain})
    return Found(config, stack, folders[-1], record, settings, tuple(inherited))


def _trained_settings(folders: list[Path], base: Source) -> tuple[ModelRecord | None, dict[str, Any]]:
    for folder in reversed(folders):
        if record := read_record(folder):
            return record, record.settings
        if settings := settings_in_files(folder, base):
            return None, settings
    return None, {}


def find_start(config: Config) -> Found:
    """Finds the model that a run starts from, and its reference. It reads no weights of the base."""
    if not config.adapters:
        config.require("model_name_or_path")
    stack = locate(named_model(config), config.adapters if config.inherit_settings else ())
    if not config.inherit_settings:
        config.require("model_name_or_path")
        stack = replace(stack, adapters=(*stack.adapters, *config.adapters))
    if _ends_sharded(stack) and config.finetuning_type == "lora" and config.do_train:
        raise _needs_export(stack.adapters[-1])
    keys = list(INPUT_SETTINGS) if config.inherit_settings else []
    if keys and _can_quantise(config):
        keys += QUANTISATION_SETTINGS
    found = _find(config, stack, _merges_last_adapter(config, stack), keys)
    if found.record and found.record.thinking_from_data and config.do_train and "enable_thinking" in found.inherited:
        # The earlier run's data chose that value, and this run's data chooses again.
        inherited = tuple(key for key in found.inherited if key != "enable_thinking")
        found = replace(found, config=found.config.with_values({"enable_thinking": "auto"}), inherited=inherited)
    _check_quantisation(found)
    return _with_reference(found)


def with_settled_thinking(found: Found, source: Source) -> Found:
    if found.config.enable_thinking != "auto":
        return found
    return replace(found, config=assembly.settle_thinking(found.config, source), thinking_from_data=True)


def _can_quantise(config: Config) -> bool:
    return config.finetuning_type == "lora" and not config.deepspeed and config.tensor_parallel_size == 1


def _merges_last_adapter(config: Config, stack: Stack) -> bool:
    """Returns whether a run merges all of the stack, and does not go on with its topmost adapter."""
    if config.create_new_adapter or _ends_sharded(stack):
        return True
    if not config.do_train and _must_merge_all(stack):
        return True
    if config.adapters:
        return False
    # An adapter that is given as the model is one with its base, unless merging into 16 bits would change it.
    return not (_can_quantise(config) and _is_on_4_bits(stack, config))


def _is_on_4_bits(stack: Stack, config: Config) -> bool:
    """Returns whether the stack is one adapter that this config runs on 4-bit weights."""
    if len(stack.adapters) != 1 or _must_merge_all(stack):
        return False
    if config.states("quantization_bit") or not config.inherit_settings:
        return bool(config.quantization_bit)
    _, settings = _trained_settings(stack.folders, stack.base)
    return bool(settings.get("quantization_bit"))


def _ends_sharded(stack: Stack) -> bool:
    return bool(stack.adapters) and is_sharded(Path(stack.adapters[-1]))


def _must_merge_all(stack: Stack) -> bool:
    return bool(stack.adapters) and must_merge(stack.folders[-1], stack.base)


def _needs_export(checkpoint: str) -> UserError:
    export = f"mmsp export resume_from_checkpoint={checkpoint} export_dir=FOLDER"
    return UserError(
        f"{checkpoint} is a sharded checkpoint, on which no other program could load an adapter. "
        f"Export it first: {export}"
    )


def _check_quantisation(found: Found) -> None:
    merged = [name for name in found.config.merged_adapters if not is_sharded(Path(name))]
    if found.config.quantization_bit and merged:
        raise UserError(
            f"With quantization_bit, {merged[0]} cannot be merged, since 4 bits would lose most of it. Name one "
            "adapter in adapter_name_or_path, or remove quantization_bit."
        )


def _with_reference(start: Found) -> Found:
    """By default the reference is the model that the policy starts as, with the adapter that goes on training."""
    config = start.config
    if not assembly.make_method(config).needs_reference:
        return start
    if not (config.ref_model or config.ref_model_adapters):
        if config.kept_adapter and not config.states("ref_model_adapters"):
            config = config.with_values({"ref_model_adapters": tuple(config.adapters)})
        return replace(start, config=config)
    if not config.inherit_settings:
        return start
    is_other = bool(config.ref_model) and config.ref_model != config.model_name_or_path
    model = Source(config.ref_model or "", None, config.cache_dir) if is_other else named_model(config)
    stack = locate(model, config.ref_model_adapters, hints=config.adapters, base_hint=config.model_name_or_path)
    values: dict[str, Any] = {"ref_model_adapters": stack.adapters}
    if config.ref_model:
        values["ref_model"] = stack.base.name
        if not config.states("ref_model_quantization_bit") and config.tensor_parallel_size == 1:
            values["ref_model_quantization_bit"] = _bits_of_reference(stack, start)
    return replace(start, config=config.with_values(values), reference=stack)


def _bits_of_reference(stack: Stack, start: Found) -> int | None:
    """Returns the reference's quantisation, which is the policy's if both start from one adapter."""
    of_reference = [folder.resolve() for folder in stack.folders]
    of_policy = [folder.resolve() for folder in start.stack.folders]
    if of_reference and of_reference == of_policy:
        return start.config.quantization_bit
    return _find(Config(), stack, _must_merge_all(stack), QUANTISATION_SETTINGS).config.quantization_bit


def find_result(config: Config, refuses_other_base: bool) -> Found:
    """Finds the model to answer with or to export, and checks that it sits on what it was trained on.

    If `output_dir` holds a run on one base and the config names another, `refuses_other_base` says that this is a
    mistake. Otherwise that other model is taken.
    """
    folder = _chosen_checkpoint(config) or run_of(config, refuses_other_base)
    if folder is None:
        if not (config.adapters or config.model_name_or_path) and config.output_dir:
            raise UserError(
                f"output_dir {config.output_dir} holds no trained model. Check it, or set model_name_or_path."
            )
        if not config.adapters:
            config.require("model_name_or_path")
        stack = locate(named_model(config), config.adapters)
    elif is_whole_model(folder):
        stack = Stack(Source(str(folder), None, config.cache_dir))
    elif sits_on_a_base(Path(config.model_name_or_path)):
        unnamed = Source("", None, config.cache_dir)
        stack = locate(unnamed, [str(folder)], hints=[config.model_name_or_path, *config.adapters])
    else:
        stack = locate(named_model(config), [str(folder)], hints=config.adapters)
    if folder:  # The config need not be the one that this model was trained with.
        stack = replace(stack, is_named=False)
    check_bases(stack)
    config = config.with_values({"inherit_settings": True})
    return _find(config, stack, _must_merge_all(stack), ["stage", *INPUT_SETTINGS, *QUANTISATION_SETTINGS])


def find_answering(config: Config, refuses_other_base: bool, takes_reward_model: bool = False) -> Found:
    """Finds the model for `mmsp predict` and `mmsp chat`. A key in the config overrides what it was trained with."""
    found = find_result(config, refuses_other_base)
    _check_quantisation(found)
    divides_tensors = config.answering_sizes(launched_ranks()).tensor > 1
    if divides_tensors and found.config.quantization_bit:
        raise UserError(
            f"{found.folder} was trained on 4-bit weights, which tensor_parallel_size cannot divide. Remove that key."
        )
    stage = found.config.stage
    if not (found.config.answers or (takes_reward_model and found.config.needs.has_value_head)):
        raise UserError(f"A model of stage {stage} does not answer questions. To try all the same, set stage=sft.")
    for change in changed_settings(found, [*INPUT_SETTINGS, *QUANTISATION_SETTINGS, *MODEL_EDITS]):
        say(f"{change} since the run. The model answers with the new value.")
    config = found.config.with_values(found.config.undivided_sizes.as_keys() | {"do_train": False})
    source = assembly.open_source(config)
    if found.settings and "cutoff_len" not in found.settings and not config.states("cutoff_len"):
        # Its files set no limit on a prompt, so only its own length does.
        config = config.with_values({"cutoff_len": source.config.get_text_config().max_position_embeddings})
    return replace(found, config=assembly.settle_thinking(config, source))


def about_inheritance(found: Found) -> Iterator[str]:
    values = {key: getattr(found.config, key) for key in found.inherited if key != "stage"}
    if values.get("enable_thinking"):  # Models that never think have this value too.
        del values["enable_thinking"]
    if values:
        listed = ", ".join(f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
        yield f"Using the settings that the model was trained with: {listed}."


def changed_settings(found: Found, keys: list[str]) -> list[str]:
    """Describes those of `keys` for which the config states another value than the model was trained with."""
    stated = [key for key in keys if key in found.settings and found.config.states(key)]
    # A run that states no edit may have had it from the model that it started with.
    compared = [key for key in stated if key not in MODEL_EDITS or found.settings[key]]
    before = Config.model_construct(**found.settings).model_dump(mode="json")
    return [str(change) for change in find_changes(before, found.config, compared)]


def _chosen_checkpoint(config: Config) -> Path | None:
    if not isinstance(config.resume_from_checkpoint, str):
        return None
    folder = Path(config.resume_from_checkpoint)
    if not (folder / MANIFEST).exists():
        raise UserError(f"resume_from_checkpoint {folder} is not a checkpoint of mmsp.")
    return folder
