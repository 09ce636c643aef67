"""Tells a launcher's restart of a run from a new launch, and checks that a launch's nodes share the run's folder."""

import os
from pathlib import Path
from typing import Any

from mmsp.checkpoints.output_dir import holds_saved_work, read_run
from mmsp.config import Config
from mmsp.config.keys import OutputKeys
from mmsp.distributed.launch import launch_id
from mmsp.distributed.world import World
from mmsp.errors import UserError


def launch_facts(world: World) -> dict[str, Any]:
    """Returns what the run's record needs so that `is_restart` can tell a restart of this launch from a new one."""
    launches = {launch for launch in world.all_gather(launch_id()) if launch}
    return {"launches": sorted(launches), "slurm_job": os.environ.get("SLURM_JOB_ID")}


def is_restart(config: Config) -> bool:
    """Whether torchrun or Slurm has restarted a run that has saved something. It goes on, whatever the config says."""
    folder = Path(config.output_dir)
    if not holds_saved_work(folder):
        return False
    run = read_run(folder)
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    is_same_job = run.get("slurm_job") == os.environ.get("SLURM_JOB_ID")
    return (is_requeued and is_same_job) or launch_id() in run.get("launches", ())


def check_shared_folder(keys: OutputKeys, world: World) -> None:
    if world.size == world.node_size or keys.save_strategy == "no":
        return
    token = Path(keys.output_dir) / world.all_gather(f"{os.urandom(8).hex()}.partial")[0]
    with world.raising_on_all_ranks():
        if world.rank == 0:
            token.touch()
    seen = world.all_gather(token.exists())
    if world.rank == 0:
        token.unlink()
    if not all(seen):
        raise UserError("Checkpoints need an output_dir that all nodes share. Use one, or set save_strategy: no.")
