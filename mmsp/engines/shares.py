"""Parameters of which a rank has only some experts, heads or columns, and those that other ranks hold too."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mmsp.distributed.tensor_group import joined
from mmsp.distributed.world import World
from mmsp.engines.base import Blueprint
from mmsp.engines.pieces import Pieces
from mmsp_models.model_parallel.cuts import Cut


def _squared_norm(gradients: list[Tensor]) -> Tensor:
    parts = [part for gradient in gradients for part in gradient.flatten().split(2**20)]
    return torch.stack(torch._foreach_norm(parts, 2, dtype=torch.float32)).square().sum()


def _uncut(own: Tensor, cut: Cut, mesh: DeviceMesh) -> Tensor:
    """Matrices that lie side by side are each a DTensor of their own. Of a repeated share, the first copy is taken."""
    copies, parts = mesh.size() // cut.shares, own.split(list(map(len, cut.ranges)), cut.dim)
    wholes = [joined(part, mesh, cut.dim, copies * length) for part, length in zip(parts, cut.parts, strict=True)]
    if copies == len(wholes) == 1:
        return wholes[0]
    return torch.cat([share for whole in wholes for share in whole.chunk(mesh.size(), cut.dim)[::copies]], cut.dim)


class Shares:
    """Made once an engine has put its own parameters into the blueprint's root."""

    def __init__(self, blueprint: Blueprint, world: World) -> None:
        named, self._world = dict(blueprint.root.named_parameters()), world
        self._columns: dict[Tensor, Cut] = {named[name]: cut for name, cut in blueprint.cuts.items()}
        self._tied = {named[name] for name in blueprint.tied}
        self.experts: dict[Tensor, Cut] = {}
        for parameter in (parameter for module in blueprint.spread for parameter in module.parameters()):
            assert world.expert_mesh
            size, place = world.expert_mesh.size(0), world.expert_mesh.get_local_rank("expert")
            self.experts[parameter] = Cut(0, (size * len(parameter),), size, place)

    def _distinct(self, parameter: Tensor) -> int:
        """The different shares of it within a tensor group."""
        return cut.shares if (cut := self._columns.get(parameter)) else 1

    def add_up(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """In place, where other ranks of the tensor group, or another stage, have terms of a parameter's gradient."""
        world, tensor_group = self._world, self._world.tensor_group
        repeated: dict[int, list[Tensor]] = defaultdict(list)
        for parameter, gradient in gradients.items():
            if (shares := self._distinct(parameter)) < tensor_group.size:
                repeated[shares].append(gradient)
        for shares, listed in repeated.items():
            sizes = [gradient.numel() for gradient in listed]
            totals = listed[0].new_zeros(shares, sum(sizes))
            share = tensor_group.place * shares // tensor_group.size
            torch.cat([gradient.flatten() for gradient in listed], out=totals[share])
            for gradient, total in zip(listed, tensor_group.sum(totals)[share].split(sizes), strict=True):
                gradient.copy_(total.view_as(gradient))
        for own in (gradients[parameter] for parameter in self._tied & gradients.keys()):
            other = world.in_stage(world.stages - 1 - world.stage)
            own += world.exchange([(other, own)], [(other, torch.empty_like(own))], "pipeline").wait()[0]

    def norm(self, gradients: Mapping[Tensor, Tensor], are_sharded: bool) -> Tensor:
        """Of the whole model's gradient, in which each value counts once. All ranks call it."""
        world, by_copies = self._world, defaultdict(list)
        for parameter, gradient in gradients.items():
            holders = len(world.ranks) // (cut.shares if (cut := self.experts.get(parameter)) else 1)
            copies = world.tensor_group.size // self._distinct(parameter) * (1 + (parameter in self._tied))
            by_copies[copies * (1 if are_sharded else holders)].append(gradient)
        square = torch.zeros((), device=world.device)
        for copies, listed in by_copies.items():
            square += _squared_norm(listed).to(world.device) / copies
        return world.sum_over_ranks(square).sqrt()

    def whole(self, parameter: Tensor, own: Tensor) -> Tensor:
        """`own` holds this rank's share of the parameter."""
        axes = (self._columns, self._world.mesh, "tensor"), (self.experts, self._world.expert_mesh, "expert")
        for cuts, mesh, axis in axes:
            if mesh and (cut := cuts.get(parameter)):
                own = _uncut(own, cut, DeviceMesh.from_group(mesh.get_group(axis), mesh.device_type))
        return own

    def in_whole(self, state: dict[str, Tensor], parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """An engine's state as a checkpoint sees it. The result shares its memory."""

        def placed(key: str, own: Tensor) -> Tensor:
            parameter = parameters[key.partition("/")[2]]
            cuts = [cuts[parameter] for cuts in (self.experts, self._columns) if parameter in cuts]
            return Pieces(own, cuts) if cuts else own

        return {key: placed(key, own) for key, own in state.items()}
