"""Which model answers, and with which of its run's settings."""

from dataclasses import dataclass, replace
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

from mmsp import assembly
from mmsp.checkpoints.format import MANIFEST, Checkpoint, read_on_all_ranks
from mmsp.checkpoints.identity import identify_source
from mmsp.checkpoints.merging import check_base, find_trained
from mmsp.checkpoints.output_dir import read_run
from mmsp.config import Config
from mmsp.config.effects import LOCATIONS, OF_THE_MODEL, adapters_below, completed, find_changes, of_the_model
from mmsp.config.keys import ComputeKeys, EngineKeys, MethodKeys, ModelKeys, OutputKeys
from mmsp.console import say
from mmsp.distributed.device import is_gpu
from mmsp.distributed.world import World
from mmsp.engines.base import Engine
from mmsp.engines.choice import choose_precision
from mmsp.errors import UserError
from mmsp.model.building import Model, build_policy
from mmsp.planning.planner import Planner
from mmsp.planning.types import Cluster
from mmsp.selfcheck.choice import choose_kernels
from mmsp_models.adapters.lora import WEIGHTS_FILE, adapter_name, identify_adapter

_MOST_FOR_WEIGHTS = 0.6  # Of a device's memory, if each rank is to hold them all.


def _is_same(first: str | None, second: str | None) -> bool:
    return first == second or bool(first and second and Path(first).resolve() == Path(second).resolve())


def _find_folder(config: Config) -> Path | None:
    """The checkpoint, adapter or model that has the trained weights, if it is not simply the config's model."""
    model, adapters = config.model_name_or_path, config.adapters
    if isinstance(config.resume_from_checkpoint, str):
        if not (Path(config.resume_from_checkpoint) / MANIFEST).exists():
            raise UserError(f"resume_from_checkpoint {config.resume_from_checkpoint} is not a checkpoint of mmsp.")
        return Path(config.resume_from_checkpoint)
    run = read_run(Path(config.output_dir)).get("config", {}) if config.output_dir else {}
    pairs = zip_longest(adapters, ModelKeys.model_construct(**run).adapters)
    is_its_run = (not model or _is_same(model, run.get("model_name_or_path"))) and all(starmap(_is_same, pairs))
    if run.get("do_train") and is_its_run:
        return find_trained(config.part(OutputKeys), config.part(ModelKeys))
    if adapters and Path(adapters[-1]).is_dir():
        return Path(adapters[-1])
    return Path(model) if model and not adapters and read_run(Path(model)) else None


@dataclass(frozen=True)
class Trained:
    config: Config  # With the base model and any adapter, and the run's values for the keys that it does not state.
    folder: Path | None
    method: MethodKeys  # How the run's model was built, if only a checkpoint's sharded files hold its weights.
    is_sharded: bool

    def __str__(self) -> str:
        base, own = self.config.model_name_or_path, self.folder or self.config.kept_adapter
        below = " and ".join([base + " in 4 bits" * bool(self.config.quantization_bit), *self.config.merged_adapters])
        return f"{own}, on top of {below}" if own and not _is_same(str(own), base) else below


def find_model(config: Config) -> Trained:
    folder, method = _find_folder(config), MethodKeys(finetuning_type="full")
    run = completed(read_run(folder).get("config", {})) if folder else {}
    stated = [key for key in OF_THE_MODEL if key in config.model_fields_set and key not in LOCATIONS]
    for change in find_changes(run, config, stated):
        say(f"{change} since the run. The model answers with the new value.")
    keys = of_the_model(run, leave_out=config.model_fields_set) | {"create_new_adapter": False}
    keys |= config.undivided_sizes.as_keys()
    is_sharded, is_named = False, bool(config.adapters) and _is_same(config.adapters[-1], str(folder))
    if folder and (folder / "config.json").exists():
        keys |= {"model_name_or_path": str(folder), "model_revision": None, "adapter_name_or_path": None}
    elif folder:
        is_sharded = (folder / MANIFEST).exists() and not (folder / WEIGHTS_FILE).exists()
        below = config.adapters[:-1] if is_named and config.adapters[1:] else adapters_below(run)
        keys["adapter_name_or_path"] = run["adapter_name_or_path"] if is_sharded else ",".join([*below, str(folder)])
        if _is_same(config.model_name_or_path, str(folder)):
            keys["model_name_or_path"] = run["model_name_or_path"]
        if is_sharded:
            method = MethodKeys(**{key: run[key] for key in MethodKeys.model_fields if key in run})
    own = config.model_copy(update=keys)
    own.require("model_name_or_path")
    if not own.answers:
        raise UserError(f"A model of stage {own.stage} does not answer questions. To try all the same, set stage=sft.")
    if folder and own.model_name_or_path != str(folder):
        check_base(assembly.open_source(own), folder, is_named)
    return Trained(own, folder, method, is_sharded)


@dataclass(frozen=True)
class Loading:
    """A frozen model that has no weights yet. All ranks make it together."""

    config: Config
    model: Model
    planner: Planner
    identity: dict[str, Any]  # Of all that the logits depend on.
    world: World

    @classmethod
    def of(cls, trained: Trained, world: World, longest: int) -> "Loading":
        config, checkpoint = trained.config, None
        if trained.folder and (trained.folder / MANIFEST).exists():
            found = read_on_all_ranks(trained.folder, world)
            if not isinstance(found, Checkpoint):
                raise UserError(f"{trained.folder} is damaged ({found}).")
            checkpoint = found
        profile = assembly.local_profile(config.cost_profile, world)
        with world.raising_on_all_ranks():
            source, adapter = assembly.open_source(config), assembly.find_adapter(config)
            assembly.check_experts(config, source)
            model = build_policy(source, trained.method, adapter, choose_precision(config.part(EngineKeys)), False)
            model.family.requires_grad_(False)
            stored = checkpoint.weights() if checkpoint and trained.is_sharded else {}
            given = {**model.given, **{adapter_name(name) or name: read for name, read in stored.items()}}
            model = replace(model, balance=None, given=given)
            config = config.model_copy(update={"deepspeed": None})
            config = config.model_copy(update={"engine": _engine(config, model, profile.memory_bytes)})
            planner = assembly.make_planner(config, model, Cluster(world.size, world.node_size), profile, longest)
            identity = identify_source(source) | {
                "the adapter": adapter and identify_adapter(adapter),
                "the checkpoint": checkpoint.manifest["files"] if checkpoint and stored else None,
                "rope_scaling": source.config.get_text_config().rope_parameters,
                "sliding_window": source.window_keys,
                "quantization_bit": source.quantisation,
                "the precision": str(model.precision.compute),
            }
        return cls(config, model, planner, identity, world)

    def load(self) -> Engine:
        config, model, world = self.config, self.model, self.world
        kernels = choose_kernels(
            config.part(ComputeKeys), model.source, model.precision.compute, world, gradients=False
        )
        if config.engine == "fsdp" and world.size > 1:
            say("The weights are sharded by FSDP, so the ranks gather them for every new token, which is slow.")
        if is_gpu(world.device):
            world.connect()
        return assembly.make_model_loader(config, model.source, world, kernels).load(model, config.engine_name, None)


def _engine(config: Config, model: Model, memory_bytes: float) -> str:
    if config.fsdp_offload or config.engine in ("fsdp", "replicated"):
        return config.engine or "fsdp"
    sizes = assembly.measure(config, model)
    outside = (sizes.outer_weights + sizes.tower_weights) * sizes.value_bytes
    weights = outside + sizes.layers * sizes.own_layer_weights * sizes.layer_bytes
    return "replicated" if weights <= _MOST_FOR_WEIGHTS * memory_bytes else "fsdp"
