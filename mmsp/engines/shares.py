"""Handles parameters of which a rank has only some experts, heads or columns, and those that other ranks hold too."""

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
    chunks = [chunk for gradient in gradients for chunk in gradient.flatten().split(2**20)]
    norms = torch._foreach_norm(chunks, 2, dtype=torch.float32)
    return torch.stack(norms).square().sum()


def _uncut(share: Tensor, cut: Cut, mesh: DeviceMesh) -> Tensor:
    """Gathers the whole tensor from the ranks' shares. Of a share that several ranks hold, the first copy is taken."""
    copies = mesh.size() // cut.shares
    # Matrices that lie side by side are each a DTensor of their own.
    local_parts = share.split([len(indices) for indices in cut.ranges], cut.dim)
    gathered_parts = []
    for local_part, whole_length in zip(local_parts, cut.parts, strict=True):
        gathered_parts.append(joined(local_part, mesh, cut.dim, copies * whole_length))
    if copies == 1 and len(gathered_parts) == 1:
        return gathered_parts[0]
    distinct_shares: list[Tensor] = []
    for gathered in gathered_parts:
        distinct_shares += gathered.chunk(mesh.size(), cut.dim)[::copies]
    return torch.cat(distinct_shares, cut.dim)


def _along(mesh: DeviceMesh, axis: str) -> DeviceMesh:
    return DeviceMesh.from_group(mesh.get_group(axis), mesh.device_type)


class Shares:
    """Knows where a rank's parameters lie in the whole model.

    Create it after the engine has replaced the root module's parameters.
    """

    def __init__(self, blueprint: Blueprint, world: World) -> None:
        self._world = world
        parameters = dict(blueprint.root.named_parameters())
        self._tensor_cuts: dict[Tensor, Cut] = {parameters[name]: cut for name, cut in blueprint.cuts.items()}
        self._tied = {parameters[name] for name in blueprint.tied}
        self.experts: dict[Tensor, Cut] = {}
        for module in blueprint.spread:
            assert world.expert_mesh
            ep_size = world.expert_mesh.size(0)
            place = world.expert_mesh.get_local_rank("expert")
            for parameter in module.parameters():
                self.experts[parameter] = Cut(dim=0, parts=(ep_size * len(parameter),), shares=ep_size, share=place)

    def _tensor_shares(self, parameter: Tensor) -> int:
        """Returns the number of different shares of a parameter within a tensor group."""
        cut = self._tensor_cuts.get(parameter)
        return cut.shares if cut else 1

    def add_up(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Completes, in place, the gradients of which other ranks of the tensor group, or another stage, have terms."""
        self._add_up_in_tensor_group(gradients)
        self._add_up_tied(gradients)

    def _add_up_in_tensor_group(self, gradients: Mapping[Tensor, Tensor]) -> None:
        tensor_group = self._world.tensor_group
        repeated_by_shares: dict[int, list[Tensor]] = defaultdict(list)
        for parameter, gradient in gradients.items():
            shares = self._tensor_shares(parameter)
            if shares < tensor_group.size:
                repeated_by_shares[shares].append(gradient)

        # One all-reduce serves all parameters with that many shares. Each rank fills the row of its own share.
        for shares, repeated in repeated_by_shares.items():
            sizes = [gradient.numel() for gradient in repeated]
            terms = repeated[0].new_zeros(shares, sum(sizes))
            share = tensor_group.place * shares // tensor_group.size
            torch.cat([gradient.flatten() for gradient in repeated], out=terms[share])
            totals = tensor_group.sum(terms)[share].split(sizes)
            for gradient, total in zip(repeated, totals, strict=True):
                gradient.copy_(total.view_as(gradient))

    def _add_up_tied(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Exchanges the gradient of a tied embedding between the first and the last stage."""
        world = self._world
        for parameter in self._tied & gradients.keys():
            gradient = gradients[parameter]
            peer = world.in_stage(world.stages - 1 - world.stage)
            transfer = world.exchange([(peer, gradient)], [(peer, torch.empty_like(gradient))], axis="pipeline")
            (peer_gradient,) = transfer.wait()
            gradient += peer_gradient

    def _copies(self, parameter: Tensor, is_sharded: bool) -> int:
        """Returns how many ranks hold each value of a parameter's gradient."""
        copies = self._world.tensor_group.size // self._tensor_shares(parameter)
        if parameter in self._tied:
            copies *= 2
        if not is_sharded:
            expert_shares = self.experts[parameter].shares if parameter in self.experts else 1
            copies *= len(self._world.ranks) // expert_shares
        return copies

    def norm(self, gradients: Mapping[Tensor, Tensor], are_sharded: bool) -> Tensor:
        """Returns the norm of the whole model's gradient, in which each value counts once. All ranks must call it."""
        by_copies = defaultdict(list)
        for parameter, gradient in gradients.items():
            by_copies[self._copies(parameter, are_sharded)].append(gradient)
        device = self._world.device
        local_square = torch.zeros((), device=device)
        for copies, equally_repeated in by_copies.items():
            local_square += _squared_norm(equally_repeated).to(device) / copies
        return self._world.sum_over_ranks(local_square).sqrt()

    def whole(self, parameter: Tensor, share: Tensor) -> Tensor:
        """Gathers the whole value of a parameter, of which `share` is this rank's part."""
        if parameter in self._tensor_cuts:
            share = _uncut(share, self._tensor_cuts[parameter], _along(self._world.mesh, "tensor"))
        if self._world.expert_mesh and parameter in self.experts:
            share = _uncut(share, self.experts[parameter], _along(self._world.expert_mesh, "expert"))
        return share

    def in_whole(self, state: dict[str, Tensor], parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns an engine's state as a checkpoint sees it. The result shares the state's memory."""
        placed = {}
        for key, share in state.items():
            _, _, name = key.partition("/")
            parameter = parameters[name]
            cuts = [axis[parameter] for axis in (self.experts, self._tensor_cuts) if parameter in axis]
            placed[key] = Pieces(share, cuts) if cuts else share
        return placed
