"""Parameters of which a rank has only some experts, seen as the whole tensors that files and checkpoints hold."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from mmsp.distributed.world import World


class Spread:
    """Without expert parallelism it holds no parameter."""

    def __init__(self, modules: Iterable[nn.Module], world: World) -> None:
        self._parameters, self._world = {p for module in modules for p in module.parameters()}, world

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._parameters

    def whole(self, parameter: Tensor, own: Tensor) -> Tensor:
        """`own` holds this rank's experts of the parameter."""
        if parameter not in self or not (mesh := self._world.expert_mesh):
            return own
        parts = [torch.empty_like(own) for _ in range(mesh.size(0))]
        dist.all_gather(parts, own.detach().contiguous(), mesh.get_group("expert"))
        return torch.cat(parts)

    def in_whole(self, state: dict[str, Tensor], parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """An engine's state, whose tensors share their memory with the result's."""
        return {
            key: self._placed(tensor) if parameters[key.partition("/")[2]] in self else tensor
            for key, tensor in state.items()
        }

    def _placed(self, own: Tensor) -> Tensor:
        """FSDP cuts a rank's experts once more by rows, among the ranks that have the same ones."""
        mesh = self._world.expert_mesh
        assert mesh
        local, among_holders = (own.to_local(), Shard(0)) if isinstance(own, DTensor) else (own, Replicate())
        whole = torch.empty(mesh.size(0) * len(own), *own.shape[1:], device="meta")
        # On the tensor's own device, or an offloaded one would be copied to the GPU.
        groups, names = mesh.get_all_groups(), mesh.mesh_dim_names
        mesh = DeviceMesh.from_group(groups, local.device.type, mesh.mesh, mesh_dim_names=names)
        return DTensor.from_local(local, mesh, [Shard(0), among_holders], shape=whole.shape, stride=whole.stride())
