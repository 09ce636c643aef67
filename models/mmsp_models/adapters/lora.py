"""Applies LoRA through peft, gives it its first values, and names and saves an adapter's tensors."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from mmsp_models.adapters.targets import find_targets
from mmsp_models.adapters.trainer_args import FACTORY_FILE, SWIFT_FILE
from mmsp_models.bitsandbytes import bitsandbytes
from mmsp_models.errors import ModelError
from mmsp_models.layers.decoder import DecoderLayer
from mmsp_models.layers.products import product, shared_input
from mmsp_models.layers.tower import TowerBlock
from mmsp_models.weights.digests import digest_files
from mmsp_models.weights.hub import fetch
from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.saving import BASE_CONFIG_FILE, VALUE_HEAD_FILE
from mmsp_models.weights.source import SMALL_FILES, Source, read_settings
from mmsp_models.weights.stored import write_weights

# These fields of an adapter's config say nothing of what it computes.
_INCIDENTAL = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout")


def _lora_forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Replaces peft's `forward`, which makes three more tensors of the output's size and recomputes the last matmul."""
    x = shared_input(x)
    low_rank = product(layer.lora_A["default"], layer.lora_dropout["default"](x)) * layer.scaling["default"]
    return product(layer.base_layer, x, low_rank, layer.lora_B["default"].weight)


def _prepare_layers(model: nn.Module) -> None:
    """Gives `_lora_forward` to the LoRA layers inside a block, for which every engine gathers all weights at once."""
    blocks = [module for module in model.modules() if isinstance(module, DecoderLayer | TowerBlock)]
    for block in blocks:
        for module in block.modules():
            if hasattr(module, "base_layer"):
                module.forward = partial(_lora_forward, module)


@dataclass(frozen=True)
class Lora:
    config: Any  # peft's config, with `target_modules` and `target_parameters` as full names.
    values: dict[str, torch.Tensor]  # A stored adapter's tensors, by `adapter_name`. A new adapter has none.
    frozen: tuple[str, ...] = ()  # The names of an embedding and a head in `values` that do not train.

    def inject(self, model: nn.Module) -> None:
        """Adds the adapter's empty matrices to the model, and freezes the base."""
        bitsandbytes()
        from peft import inject_adapter_in_model

        layers = self.config.target_modules
        if layers:
            # peft gets only the linear layers. `expert_lora` sees to the rest.
            layer_config = replace(
                self.config,
                target_parameters=None,
                rank_pattern={name: rank for name, rank in self.config.rank_pattern.items() if name in layers},
                alpha_pattern={name: alpha for name, alpha in self.config.alpha_pattern.items() if name in layers},
            )
            inject_adapter_in_model(layer_config, model)
            if not self.config.lora_bias:
                _prepare_layers(model)
            prepare_dora(model)
        elif self.config.modules_to_save:
            raise ModelError("additional_target needs LoRA on a linear layer too. Add one, such as q_proj.")
        else:
            model.requires_grad_(False)
        expert_lora.attach(model, self.config)


def new_lora(model: nn.Module, targets: Sequence[str], additional: Sequence[str], **options: Any) -> Lora:
    """Returns a new adapter on the `targets`, which trains the `additional` modules whole. `options` are peft's."""
    from peft import LoraConfig

    layers, parameters = find_targets(model, targets, additional, use_dora=bool(options.get("use_dora")))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=layers,
        target_parameters=parameters or None,
        modules_to_save=list(additional) or None,
        **options,
    )
    return Lora(config, values={})


def fetch_adapter(name: str, cache_dir: str | None) -> Path:
    """Returns the folder of an adapter, with the files that say how it expects its input. It may download them."""
    weights = [WEIGHTS_FILE, PICKLED_FILE, VALUE_HEAD_FILE, PICKLED_VALUE_HEAD_FILE]
    settings = [BASE_CONFIG_FILE, SWIFT_FILE, FACTORY_FILE, *SMALL_FILES]
    return fetch(name, [CONFIG_FILE, *weights, *settings, "adapter_*"], cache_dir=cache_dir)


def identify_adapter(folder: Path) -> str:
    """Returns a digest of all that an adapter computes with."""
    settings = {key: value for key, value in read_settings(folder / CONFIG_FILE).items() if key not in _INCIDENTAL}
    files = [weights_file(folder)]
    head = value_head_file(folder)
    # Runs have stored digests that leave out a pickled head beside safetensors.
    if head and (head.name == VALUE_HEAD_FILE or files[0].name == PICKLED_FILE):
        files.append(head)
    return hashlib.sha256(json.dumps([digest_files(files), settings], sort_keys=True).encode()).hexdigest()[:32]


def adapter_name(name: str) -> str | None:
    """Returns a parameter's name in an adapter's file, or None if the parameter belongs to the base."""
    name = name.replace(f".{MAGNITUDE}.default.weight", f".{MAGNITUDE}.default")
    stored_name, replacements = re.subn(
        rf"(\.lora_[AB]|\.{MAGNITUDE})\.default|\.modules_to_save\.default", r"\1", name
    )
    return stored_name if replacements else None


def base_name(name: str) -> str:
    """Returns a parameter's name without peft's wrappers."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.default)", "", name)


def first_value(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Returns a new parameter's value as peft and `nn.Linear` would.

    It is seeded by name, so that it is the same however the model is sharded.
    """
    if ".lora_B." in name or name.endswith(".bias"):
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[-1])
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def save_lora(
    lora: Lora, tensors: Iterable[tuple[str, torch.Tensor]], source: Source, folder: Path, pickled: bool = False
) -> None:
    """Writes the adapter into `folder` as peft would. With `pickled`, it also writes PyTorch's own format."""
    named = {f"{PREFIX}{adapter_name(name)}": tensor.detach().to("cpu", copy=True) for name, tensor in tensors}
    named |= {f"{PREFIX}{name}": lora.values[name].clone() for name in lora.frozen}
    stored = {name: tensor.contiguous() for name, tensor in expert_lora.to_peft(named).items()}
    write_weights(stored, folder / WEIGHTS_FILE)
    if pickled:
        write_weights(stored, folder / PICKLED_FILE)
    config = replace(lora.config, base_model_name_or_path=source.name, revision=source.revision, inference_mode=True)
    if config.target_parameters:
        config.lora_dropout = 0.0  # peft would refuse to load it.
    config.save_pretrained(folder)
    if source.has_other_config:
        write_config(source, folder / BASE_CONFIG_FILE)
