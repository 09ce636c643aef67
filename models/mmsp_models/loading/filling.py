"""Builds a model with no weights, and fills it one part at a time, so that an engine can shard as it goes."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from accelerate import init_empty_weights
from torch import nn

from mmsp_models.adapters.dora import MAGNITUDE, row_lengths
from mmsp_models.adapters.lora import adapter_name, base_name, first_value
from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family
from mmsp_models.loading.quantising import Packing, Unpacked, packable
from mmsp_models.model_parallel.cuts import Cut
from mmsp_models.weights.source import Quantisation, Source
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


def _rows_of(value: Callable[[], torch.Tensor], rows: slice | None) -> torch.Tensor:
    return value()[rows or ...]


class Filler:
    """Gives empty parameters their values in place, which keeps tied weights tied.

    A value comes from `given` (a stored adapter, value head or checkpoint), else from the source, else it is new.
    """

    def __init__(
        self, family: Family, source: Source, device: torch.device, compute: torch.dtype, given: Given, seed: int
    ) -> None:
        self._device, self._compute = device, compute
        self._rows: dict[int, slice] = {}
        self._cuts: dict[int, Cut] = {}
        self._readers: dict[int, Reader] = {}
        self._packings: dict[int, Packing] = {}
        for full_name, parameter in family.named_parameters():
            name = full_name.removeprefix("model.")
            reader: Reader
            if isinstance(value := given.get(adapter_name(name) or name), torch.Tensor):
                reader, shape = partial(_rows_of, value.detach), list(value.shape)
            elif value:
                reader, shape = partial(_rows_of, value), list(parameter.shape)
            elif MAGNITUDE in name:
                base = family.get_parameter(f"{full_name.partition(MAGNITUDE)[0]}base_layer.weight")
                reader, shape = partial(self._lengths, base), list(parameter.shape)
            elif ".lora_" in name or name.startswith("v_head."):
                reader, shape = partial(_rows_of, partial(first_value, name, parameter.shape, seed)), [*parameter.shape]
            else:
                stored = source.stored_as(base_name(name))
                reader, shape = partial(source.read, stored), source.stored(stored).shape
            if shape != list(parameter.shape):
                expected = f"{list(parameter.shape)} by {source.name}'s config"
                raise ModelError(f"{name} has the shape {shape} in the weights, but {expected}.")
            self._readers[id(parameter)] = reader

    def _lengths(self, weight: nn.Parameter, _: slice | None) -> torch.Tensor:
        """DoRA's first magnitudes, from the weight as the model will compute with it."""
        value = self._readers[id(weight)](None).to(self._device, self._compute)
        packing = self._packings.get(id(weight))
        return row_lengths(packing.unpack(packing.pack(value)) if packing else value)

    def keep_share(self, parameters: Iterable[nn.Parameter], place: int, shares: int) -> None:
        """Cuts empty parameters to one of equal shares of their rows. Only those will be read."""
        for parameter in parameters:
            rows, *others = parameter.shape
            self._rows[id(parameter)] = slice(rows // shares * place, rows // shares * (place + 1))
            share = torch.empty(rows // shares, *others, device="meta")
            torch.utils.swap_tensors(parameter, nn.Parameter(share, parameter.requires_grad))

    def keep_cuts(self, cuts: Mapping[nn.Parameter, Cut]) -> None:
        """The same along any dimension. These are cut once they are read."""
        for parameter, cut in cuts.items():
            self._cuts[id(parameter)] = cut
            torch.utils.swap_tensors(parameter, nn.Parameter(cut.take(parameter.detach()), parameter.requires_grad))

    def quantise(self, layers: Iterable[nn.Module], how: Quantisation) -> None:
        """Makes the layers' empty frozen matrices hold 4 bits a value. Each will be packed as soon as it is read."""
        unpacked = Unpacked()
        for number, layer in enumerate(layers):
            for module, name in list(packable(layer)):
                parameter = getattr(module, name)
                self._packings[id(parameter)] = packing = Packing(how, parameter.shape, self._compute)
                packed = torch.empty(packing.packed_shape, dtype=torch.uint8, device="meta")
                torch.utils.swap_tensors(parameter, nn.Parameter(packed, requires_grad=False))
                unpacked.stand_in(number, module, name, packing)

    def fill(self, parameters: Iterable[nn.Parameter], trained: torch.dtype) -> None:
        for parameter in parameters:
            if parameter.is_meta:
                dtype = trained if parameter.requires_grad else self._compute
                value = self._readers[id(parameter)](self._rows.get(id(parameter)))
                value = cut.take(value) if (cut := self._cuts.get(id(parameter))) else value
                value = value.to(self._device, dtype, copy=True)
                if packing := self._packings.get(id(parameter)):
                    value = packing.pack(value)
                torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def open_tables(family: Family, source: Source) -> None:
    def tensors_under(prefix: str) -> dict[str, torch.Tensor]:
        found = {
            name: part for name, part in source.tensors.items() if name.startswith(prefix) and isinstance(part, Stored)
        }
        return dict(zip((name.removeprefix(prefix) for name in found), read_together([*found.values()]), strict=True))

    family.open_tables(source.config.get_text_config(), tensors_under)


def set_frozen_tower_aside(family: Family, filler: Filler) -> None:
    """Loads the tower's frozen weights whole, as buffers.

    No engine shards a buffer, so a rank may run a frozen tower as often as its own frames need, or not at all.
    """
    for module in family.tower.modules() if family.tower is not None else ():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                filler.fill([parameter], parameter.dtype)
                delattr(module, name)
                module.register_buffer(name, parameter.data)
