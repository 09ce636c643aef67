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
from mmsp_models.weights.stored import Stored, read_together, take_rows

Reader = Callable[[slice | None], torch.Tensor]  # It returns some rows of a tensor, or all of it.
Given = Mapping[str, torch.Tensor | Callable[[], torch.Tensor]]  # Values, or functions that read them when it is time.


def build_empty(source: Source, recompute: bool) -> Family:
    """Returns the model with its parameters on the meta device. Buffers, such as the rope frequencies, are real."""
    config = copy.deepcopy(source.config)
    source.family.empty_config(config.get_text_config())
    with init_empty_weights(include_buffers=False):
        model = source.family.auto_class.from_config(config, dtype=torch.float32)
    model.tie_weights()
    # mmsp's layers bring their own attention. Under a name that it does not know, the stock decoder builds no mask.
    for module in model.modules():
        if getattr(module, "config", None) is not None:
            module.config._attn_implementation = "mmsp"
    return source.family(model, recompute).train()


def _rows_of(read: Callable[[], torch.Tensor], rows: slice | None) -> torch.Tensor:
    return take_rows(read(), rows)


def _replace_in_place(parameter: nn.Parameter, value: torch.Tensor, requires_grad: bool) -> None:
    torch.utils.swap_tensors(parameter, nn.Parameter(value, requires_grad))


class Filler:
    """Gives empty parameters their values in place, which keeps tied weights tied.

    A value comes from `given` (a stored adapter, value head or checkpoint), else from the source, else it is new.
    """

    def __init__(
        self, family: Family, source: Source, device: torch.device, compute: torch.dtype, given: Given, seed: int
    ) -> None:
        self._device = device
        self._compute = compute
        # The keys of these four are the ids of the parameters.
        self._readers: dict[int, Reader] = {}
        self._rows: dict[int, slice] = {}
        self._cuts: dict[int, Cut] = {}
        self._packings: dict[int, Packing] = {}

        for full_name, parameter in family.named_parameters():
            name = full_name.removeprefix("model.")
            value = given.get(adapter_name(name) or name)
            shape = list(parameter.shape)
            reader: Reader
            if isinstance(value, torch.Tensor):
                reader = partial(_rows_of, value.detach)
                shape = list(value.shape)
            elif value:
                reader = partial(_rows_of, value)
            elif MAGNITUDE in name:
                layer, _, _ = full_name.partition(f".{MAGNITUDE}")
                reader = partial(self._first_magnitudes, family.get_parameter(f"{layer}.base_layer.weight"))
            elif ".lora_" in name or name.startswith("v_head."):
                reader = partial(_rows_of, partial(first_value, name, parameter.shape, seed))
            else:
                stored_name = source.stored_as(base_name(name))
                reader = partial(source.read, stored_name)
                shape = source.stored(stored_name).shape
            if shape != list(parameter.shape):
                expected = f"{list(parameter.shape)} by {source.name}'s config"
                raise ModelError(f"{name} has the shape {shape} in the weights, but {expected}.")
            self._readers[id(parameter)] = reader

    def _first_magnitudes(self, weight: nn.Parameter, _: slice | None) -> torch.Tensor:
        """Returns DoRA's first magnitudes, from the weight as the model will compute with it."""
        value = self._readers[id(weight)](None).to(self._device, self._compute)
        packing = self._packings.get(id(weight))
        if packing:
            value = packing.unpack(packing.pack(value))
        return row_lengths(value)

    def keep_share(self, parameters: Iterable[nn.Parameter], place: int, shares: int) -> None:
        """Cuts empty parameters to one of equal shares of their rows. Only those will be read."""
        for parameter in parameters:
            rows, *other_sizes = parameter.shape
            local_rows = rows // shares
            self._rows[id(parameter)] = slice(local_rows * place, local_rows * (place + 1))
            _replace_in_place(parameter, torch.empty(local_rows, *other_sizes, device="meta"), parameter.requires_grad)

    def keep_cuts(self, cuts: Mapping[nn.Parameter, Cut]) -> None:
        """Cuts empty parameters along any dimension. Their values are read whole, and then cut."""
        for parameter, cut in cuts.items():
            self._cuts[id(parameter)] = cut
            _replace_in_place(parameter, cut.take(parameter.detach()), parameter.requires_grad)

    def quantise(self, layers: Iterable[nn.Module], quantisation: Quantisation) -> None:
        """Makes the layers' empty frozen matrices hold 4 bits a value. Each will be packed as soon as it is read."""
        unpacked = Unpacked()
        for number, layer in enumerate(layers):
            for module, name in list(packable(layer)):
                parameter = getattr(module, name)
                packing = Packing(quantisation, parameter.shape, self._compute)
                self._packings[id(parameter)] = packing
                packed = torch.empty(packing.packed_shape, dtype=torch.uint8, device="meta")
                _replace_in_place(parameter, packed, requires_grad=False)
                unpacked.stand_in(number, module, name, packing)

    def fill(self, parameters: Iterable[nn.Parameter], trained: torch.dtype) -> None:
        """Gives the parameters that are still empty their values. The ones that train get the type `trained`."""
        for parameter in parameters:
            if not parameter.is_meta:
                continue
            key = id(parameter)
            value = self._readers[key](self._rows.get(key))
            if key in self._cuts:
                value = self._cuts[key].take(value)
            value = value.to(self._device, trained if parameter.requires_grad else self._compute, copy=True)
            if key in self._packings:
                value = self._packings[key].pack(value)
            _replace_in_place(parameter, value, parameter.requires_grad)


def open_tables(family: Family, source: Source) -> None:
    """Connects the model to the weights that stay in the source's files."""

    def tensors_under(prefix: str) -> dict[str, torch.Tensor]:
        parts = {}
        for name, part in source.tensors.items():
            if name.startswith(prefix) and isinstance(part, Stored):
                parts[name.removeprefix(prefix)] = part
        return dict(zip(parts, read_together(list(parts.values())), strict=True))

    family.open_tables(source.config.get_text_config(), tensors_under)


def set_frozen_tower_aside(family: Family, filler: Filler) -> None:
    """Loads the tower's frozen weights whole, as buffers.

    No engine shards a buffer, so a rank may run a frozen tower as often as its own frames need, or not at all.
    """
    if family.tower is None:
        return
    for module in family.tower.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                filler.fill([parameter], parameter.dtype)
                delattr(module, name)
                module.register_buffer(name, parameter.data)
