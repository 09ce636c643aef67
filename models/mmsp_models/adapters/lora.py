"""LoRA through peft: which layers get it, its first values, and how an adapter is named and saved."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mmsp_models.adapters import expert_lora
from mmsp_models.adapters.config import CONFIG_FILE
from mmsp_models.adapters.dora import MAGNITUDE, prepare_dora
from mmsp_models.adapters.files import (
    PICKLED_FILE,
    PICKLED_VALUE_HEAD_FILE,
    PREFIX,
    WEIGHTS_FILE,
    value_head_file,
    weights_file,
)
from mmsp_models.adapters.trainer_args import FACTORY_FILE, SWIFT_FILE
from mmsp_models.bitsandbytes import bitsandbytes
from mmsp_models.errors import ModelError
from mmsp_models.layers.decoder import DecoderLayer
from mmsp_models.layers.products import product
from mmsp_models.layers.tower import TowerBlock
from mmsp_models.weights.digests import digest_files
from mmsp_models.weights.hub import fetch
from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.saving import BASE_CONFIG_FILE, VALUE_HEAD_FILE
from mmsp_models.weights.source import SMALL_FILES, Source, read_settings
from mmsp_models.weights.stored import write_weights

_INCIDENTAL = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout")


def _adapted(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """peft's own `forward` makes three more tensors of the output's size, and recomputes the base's last matmul."""
    narrow = layer.lora_A["default"](layer.lora_dropout["default"](x)) * layer.scaling["default"]
    return product(layer.base_layer, x, narrow, layer.lora_B["default"].weight)


def _prepare_layers(model: nn.Module) -> None:
    """Only those inside a block, for which every engine gathers all weights at once."""
    for block in (module for module in model.modules() if isinstance(module, DecoderLayer | TowerBlock)):
        for layer in (module for module in block.modules() if hasattr(module, "base_layer")):
            layer.forward = partial(_adapted, layer)


@dataclass(frozen=True)
class Lora:
    config: Any  # peft's, with `target_modules` and `target_parameters` as full names.
    values: dict[str, torch.Tensor]  # A stored adapter's tensors, by `adapter_name`; none for a new one.
    frozen: tuple[str, ...] = ()  # The names of an embedding and a head in `values` that do not train.

    def inject(self, model: nn.Module) -> None:
        bitsandbytes()
        from peft import inject_adapter_in_model

        if layers := self.config.target_modules:
            patterns = {
                key: {name: value for name, value in getattr(self.config, key).items() if name in layers}
                for key in ("rank_pattern", "alpha_pattern")
            }
            inject_adapter_in_model(replace(self.config, target_parameters=None, **patterns), model)
            if not self.config.lora_bias:
                _prepare_layers(model)
            prepare_dora(model)
        elif self.config.modules_to_save:
            raise ModelError("additional_target needs LoRA on a linear layer too. Add one, such as q_proj.")
        else:
            model.requires_grad_(False)
        expert_lora.attach(model, self.config)


def _layers_within(target: str, layers: Sequence[str]) -> list[str]:
    """Returns the layers inside the modules that `target` names, or else `target` itself."""
    inside = [layer for layer in layers if f".{target}." in f".{layer}"]
    return inside or [target]


def new_lora(model: nn.Module, targets: Sequence[str], additional: Sequence[str], **options: Any) -> Lora:
    """A target names layers, or a module that holds them. Routers are targets only by their own name, not by `all`.

    Nothing that is frozen can be a target.
    """
    from peft import LoraConfig

    targets = ["all" if target == "all-linear" else target for target in targets]

    def matching(names: Iterable[str], ends: Sequence[str]) -> list[str]:
        return [name for name in names if any(f".{name}".endswith(f".{end}") for end in ends)]

    modules = dict(model.named_modules())
    whole = tuple(f"{name}." for name in matching(modules, additional))
    # The head is read as a plain weight, in chunks, so it can train only whole.
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear) and module.weight.requires_grad]
    linear = [name for name in linear if not f"{name}.".startswith(("lm_head.", *whole))]
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad and not name.startswith(whole)]
    stacked = {name: expert_lora.names_of(name) for name in expert_lora.adaptable(trained)}
    # DoRA cannot reach experts, so a module that holds some stands for its other layers.
    experts = [name.rpartition(".")[0] for name in stacked if ".experts." in name and not options.get("use_dora")]
    targets = [layer for target in targets for layer in _layers_within(target, [*linear, *experts])]
    asked = (
        ("lora_target", [*linear, *chain(*stacked.values())], set(targets) - {"all"}),
        ("additional_target", modules, additional),
    )
    for key, names, ends in asked:
        for end in ends:
            if not matching(names, [end]):
                advice = "Check it and the freeze_* keys."
                raise ModelError(f"{key}: {end} matches no layer that is unfrozen and of the right kind. {advice}")
    if options.get("use_dora"):  # peft has no form of it for these.
        if named := [end for end in targets if end != "all" and not matching(linear, [end])]:
            raise ModelError(f"use_dora cannot reach routed experts or routers. Remove {named[0]} from lora_target.")
        stacked = {}
    targets = [*targets, *["experts"] * ("all" in targets)]
    expert_lora.require_both_halves(targets, stacked)
    parameters = [name for name, names in stacked.items() if matching(names, targets)]
    if not (chosen := linear if "all" in targets else matching(linear, targets)) and not parameters:
        raise ModelError("The freeze_* keys leave no layer for LoRA.")
    options |= {"target_modules": chosen, "modules_to_save": list(additional) or None}
    options |= {"target_parameters": parameters or None}
    return Lora(LoraConfig(task_type="CAUSAL_LM", **options), {})


def fetch_adapter(name: str, cache_dir: str | None) -> Path:
    """Also fetches the files that say how the adapter expects its input."""
    weights = [WEIGHTS_FILE, PICKLED_FILE, VALUE_HEAD_FILE, PICKLED_VALUE_HEAD_FILE]
    settings = [BASE_CONFIG_FILE, SWIFT_FILE, FACTORY_FILE, *SMALL_FILES]
    return fetch(name, [CONFIG_FILE, *weights, *settings, "adapter_*"], cache_dir=cache_dir)


def identify_adapter(folder: Path) -> str:
    """A digest of all that it computes with."""
    settings = {key: value for key, value in read_settings(folder / CONFIG_FILE).items() if key not in _INCIDENTAL}
    files = [weights_file(folder)]
    head = value_head_file(folder)
    # Runs have stored digests that leave out a pickled head beside safetensors.
    if head and (head.name == VALUE_HEAD_FILE or files[0].name == PICKLED_FILE):
        files.append(head)
    return hashlib.sha256(json.dumps([digest_files(files), settings], sort_keys=True).encode()).hexdigest()[:32]


def adapter_name(name: str) -> str | None:
    """A parameter's name in an adapter's file, or None if it belongs to the base."""
    name = name.replace(f".{MAGNITUDE}.default.weight", f".{MAGNITUDE}.default")
    stored, found = re.subn(rf"(\.lora_[AB]|\.{MAGNITUDE})\.default|\.modules_to_save\.default", r"\1", name)
    return stored if found else None


def base_name(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.default)", "", name)


def first_value(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """As peft and `nn.Linear` start, but seeded by name, so that it is the same however the model is sharded."""
    if ".lora_B." in name or name.endswith(".bias"):
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[-1])
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def save_lora(
    lora: Lora, tensors: Iterable[tuple[str, torch.Tensor]], source: Source, folder: Path, pickled: bool = False
) -> None:
    """With `pickled`, the weights are also written in PyTorch's own format."""
    named = {f"{PREFIX}{adapter_name(name)}": tensor.detach().to("cpu", copy=True) for name, tensor in tensors}
    named |= {f"{PREFIX}{name}": lora.values[name].clone() for name in lora.frozen}
    stored = {name: tensor.contiguous() for name, tensor in expert_lora.to_peft(named).items()}
    for name in (WEIGHTS_FILE, *[PICKLED_FILE] * pickled):
        write_weights(stored, folder / name)
    config = replace(lora.config, base_model_name_or_path=source.name, revision=source.revision, inference_mode=True)
    if config.target_parameters:
        config.lora_dropout = 0.0  # peft would refuse to load it.
    config.save_pretrained(folder)
    if source.has_other_config:
        write_config(source, folder / BASE_CONFIG_FILE)
