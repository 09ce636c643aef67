"""Predict a run's memory and time, and recommend the keys to run it with. It needs no GPU and no weights.

usage: python -m mmsp.plan CONFIG.yaml [key=value | --key value ...]

  world_size=64 node_size=8   the number of GPUs in all, and in one node
  cost_profile=h100           the hardware: rtx4090, l40s, a100, h100, h200, b200, cpu, or a profile's file
  gpu_memory_gib=40           the memory of one GPU, if it is not the profile's
  host_memory_gib=1024        the host memory of one node
  dataset=null                read no data, and assume that every row has cutoff_len tokens
  plan_dir=.                  the folder for plan.json and plan.png
  calibrate=true              measure this cluster instead; start it as you would start training

example: python -m mmsp.plan examples/qwen3_5_sft.yaml world_size=64
"""

import json
import sys
from pathlib import Path

from mmsp.commands.entry import importing, leave, on_ranks, run_command
from mmsp.config import Config
from mmsp.distributed.environment import prepare_environment
from mmsp.progress import working


def _calibrate(config: Config) -> None:
    with importing():
        from mmsp.commands.plan.calibration import calibrate
        from mmsp.commands.results.finding import find_start

    calibrate(find_start(config).config)


def _plan(config: Config) -> int:
    if not config.adapters:
        config.require("model_name_or_path")
    if config.calibrate:
        return on_ranks(config, "plan", _calibrate)
    with importing():
        from mmsp.commands.plan.describing import describe
        from mmsp.commands.plan.estimate import forecast
        from mmsp.commands.plan.picture import draw_plan
        from mmsp.commands.results.finding import find_start

    result = forecast(find_start(config).config)
    folder = Path(config.plan_dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(result.facts, indent=1))
    with working("Drawing the plan"):
        draw_plan(result).savefig(folder / "plan.png", dpi=120)
    print(describe(result.facts))
    print(f"\nWrote plan.json and plan.png to {folder.resolve()}")
    return 0


def main(arguments: list[str]) -> int:
    prepare_environment()
    return run_command(_plan, __doc__, arguments)


if __name__ == "__main__":
    leave(main(sys.argv[1:]))
