"""Predict a run's memory and step time, and compare degrees. It needs no GPU and no weights.

usage: python -m mmsp.plan CONFIG.yaml [key=value | --key value ...]

  world_size=64 node_size=8   the cluster
  cost_profile=h100           or a100, cpu, or a calibration's file
  dataset=null                assume that every row has cutoff_len tokens
  plan_dir=.                  where plan.json and plan.png go
  calibrate=true              instead measure this cluster, started as training would be

example: python -m mmsp.plan examples/qwen2_5_vl_sft.yaml world_size=64
"""

import json
import sys
from pathlib import Path

from mmsp.command import leave, run_command
from mmsp.config import Config
from mmsp.distributed.environment import prepare_environment
from mmsp.distributed.launch import on_ranks


def _calibrate(config: Config) -> None:
    from mmsp.forecast.calibration import calibrate

    calibrate(config)


def _plan(config: Config) -> int:
    config.require("model_name_or_path")
    if config.calibrate:
        prepare_environment()
        return on_ranks(config, "plan", _calibrate)
    from mmsp.forecast.estimate import describe, forecast
    from mmsp.forecast.picture import draw_plan

    result, folder = forecast(config), Path(config.plan_dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(result.facts, indent=1))
    draw_plan(result).savefig(folder / "plan.png", dpi=120)
    print(describe(result.facts), f"\nWrote plan.json and plan.png to {folder.resolve()}", sep="\n")
    return 0


def main(arguments: list[str]) -> int:
    return run_command(_plan, __doc__, arguments)


if __name__ == "__main__":
    leave(main(sys.argv[1:]))
