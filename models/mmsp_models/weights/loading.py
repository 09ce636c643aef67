"""Builds a model with no weights, and fills it one part at a time, so that an engine can shard as it goes."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from accelerate import init_empty_weights
from torch import nn

from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.lora import adapter_name, base_name, first_value
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import Stored, read_together

Reader = Callable[[slice | None], torch.Tensor]  # Of a tensor's rows, or of all of it.
Given = Mapping[str, torch.Tensor | Callable[[], torch.Tensor]]  # Values, or functions that read them when it is time.


def build_empty(source: Source, recompute: bool) -> Family:
    """Parameters are on the meta device; buffers, such as the rope frequencies, are real."""
    source.family.empty_config((own := copy.deepcopy(source.config)).get_text_config())
    with init_empty_weights(include_buffers=False):
        model = source.family.auto_class.from_config(own, dtype=torch.float32)
    model.tie_weights()
    # mmsp's layers bring their own attention. Under a name that it does not know, the stock decoder builds no mask.
    for module in model.modules():
        if (config := getattr(module, "config", None)) is not None:
            config._attn_implementation = "mmsp"
    return source.family(model, recompute).train()


def freeze(family: Family, *, tower: bool, projector: bool, language_model: bool) -> None:
    """As in LLaMA-Factory, the switches apply to vision-language models only."""
    if isinstance(family, VisionLanguageFamily):
        family.requires_grad_(not language_model)
        family.tower.requires_grad_(not tower)
        family.projector.requires_grad_(not projector)
    for module in family.never_trained():
        module.requires_grad_(False)


def _rows_of(value: Callable[[], torch.Tensor], rows: slice | None) -> torch.Tensor:
    return value()[rows or ...]


class Filler:
    """Gives empty parameters their values in place, which keeps tied weights tied.

    A value comes from `given` (a stored adapter, value head or checkpoint), else from the source, else it is new.
    """

    def __init__(self, family: Family, source: Source, device: torch.device, given: Given, seed: int) -> None:
        self._device = device
        self._rows: dict[int, slice] = {}
        self._readers: dict[int, Reader] = {}
        for full_name, parameter in family.named_parameters():
            name = full_name.removeprefix("model.")
            reader: Reader
            if isinstance(value := given.get(adapter_name(name) or name), torch.Tensor):
                reader, shape = partial(_rows_of, value.detach), list(value.shape)
            elif value:
                reader, shape = partial(_rows_of, value), list(parameter.shape)
            elif ".lora_" in name or name.startswith("v_head."):
                reader, shape = partial(_rows_of, partial(first_value, name, parameter.shape, seed)), [*parameter.shape]
            else:
                stored = source.stored_as(base_name(name))
                reader, shape = partial(source.read, stored), source.stored(stored).shape
            if shape != list(parameter.shape):
                expected = f"{list(parameter.shape)} by {source.name}'s config"
                raise ModelError(f"{name} has the shape {shape} in the weights, but {expected}.")
            self._readers[id(parameter)] = reader

    def keep_share(self, parameters: Iterable[nn.Parameter], place: int, shares: int) -> None:
        """Cuts empty parameters to one of equal shares of their rows. Only those will be read."""
        for parameter in parameters:
            rows, *others = parameter.shape
            self._rows[id(parameter)] = slice(rows // shares * place, rows // shares * (place + 1))
            share = torch.empty(rows // shares, *others, device="meta")
            torch.utils.swap_tensors(parameter, nn.Parameter(share, parameter.requires_grad))

    def fill(self, parameters: Iterable[nn.Parameter], trained: torch.dtype, frozen: torch.dtype) -> None:
        for parameter in parameters:
            if parameter.is_meta:
                dtype = trained if parameter.requires_grad else frozen
                value = self._readers[id(parameter)](self._rows.get(id(parameter))).to(self._device, dtype, copy=True)
                torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def open_tables(family: Family, source: Source) -> None:
    def tensors_under(prefix: str) -> dict[str, torch.Tensor]:
        found = {
            name: part for name, part in source.tensors.items() if name.startswith(prefix) and isinstance(part, Stored)
        }
        return dict(zip((name.removeprefix(prefix) for name in found), read_together([*found.values()]), strict=True))

    family.open_tables(source.config.get_text_config(), tensors_under)


def set_frozen_tower_aside(family: Family, filler: Filler, dtype: torch.dtype) -> None:
    """Loads the tower's frozen weights whole, as buffers.

    No engine shards a buffer, so a rank may run a frozen tower as often as its own frames need, or not at all.
    """
    for module in family.tower.modules() if family.tower is not None else ():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                filler.fill([parameter], dtype, dtype)
                delattr(module, name)
                module.register_buffer(name, parameter.data)
