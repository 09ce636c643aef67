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
import os
import sys
from functools import partial
from pathlib import Path

from mmsp.command import run_command
from mmsp.config import Config


def _calibrate(arguments: list[str], config: Config) -> int:
    from mmsp.trainer.launch import launch, ranks_to_start

    if "RANK" not in os.environ and (nodes := ranks_to_start(config)).world_size > 1:
        return launch(nodes, ["-m", "mmsp.plan", *arguments])
    from mmsp.prediction.calibration import calibrate

    calibrate(config)
    return 0


def _plan(arguments: list[str], config: Config) -> int:
    config.require("model_name_or_path")
    if config.calibrate:
        return _calibrate(arguments, config)
    from mmsp.prediction.forecast import describe, forecast
    from mmsp.prediction.picture import draw_plan

    result, folder = forecast(config), Path(config.plan_dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(result.facts, indent=1))
    draw_plan(result).savefig(folder / "plan.png", dpi=120)
    print(describe(result.facts), f"\nWrote plan.json and plan.png to {folder.resolve()}", sep="\n")
    return 0


def main(arguments: list[str]) -> int:
    return run_command(partial(_plan, arguments), __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
