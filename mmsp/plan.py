"""Predict a run's memory and time, and recommend the keys to run it with. It needs no GPU and no weights.

usage: mmsp plan CONFIG.yaml [key=value | --key value ...]
       mmsp plan predict CONFIG.yaml [key=value | --key value ...]

The second form plans `mmsp predict` with the same arguments. So does the first, for a config that only predicts.

  world_size=64 node_size=8   the number of GPUs in all, and in one node
  cost_profile=h100           the hardware: rtx4090, l40s, a100, h20, h800, h100, h200, b200, cpu, or a profile's file
  cost_profile=a100,h100 world_size=8,16   lists give one table for all their combinations
  gpu_memory_gib=40           the memory of one GPU, if it is not the profile's
  host_memory_gib=1024        the host memory of one node
  dataset=null                read no data, and assume that every row has cutoff_len tokens
  plan_dir=.                  the folder for plan.json and plan.png
  calibrate=true              measure this cluster instead; start it as you would start training

example: mmsp plan examples/qwen3_5_sft.yaml world_size=64
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmsp.commands.entry import importing, leave, on_ranks, run_command
from mmsp.commands.plan.hardware_table import compares_hardware, describe_hardware, forecast_each
from mmsp.config import Config
from mmsp.console import say
from mmsp.distributed.environment import prepare_environment
from mmsp.progress import working


def _calibrate(config: Config) -> None:
    with importing():
        from mmsp.commands.plan.calibration import calibrate
        from mmsp.commands.results.finding import find_start

    calibrate(find_start(config).config)


def _write_facts(config: Config, facts: dict[str, Any]) -> Path:
    """Writes `plan.json`, and returns its folder."""
    folder = Path(config.plan_dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(facts, indent=1))
    return folder


def _compare_hardware(config: Config, forecast: Callable[[Config], dict[str, Any]]) -> int:
    facts = forecast_each(config, forecast)
    folder = _write_facts(config, facts)
    print(describe_hardware(facts))
    print(f"\nWrote plan.json to {folder.resolve()}")
    return 0


def _plan_prediction(config: Config) -> int:
    if config.calibrate:
        return _plan(config)
    for notice in config.foreign_notices:
        say(notice)
    with importing():
        from mmsp.commands.plan.describing_prediction import describe_prediction
        from mmsp.commands.plan.prediction import forecast_prediction

    if compares_hardware(config):
        return _compare_hardware(config, forecast_prediction)
    facts = forecast_prediction(config)
    folder = _write_facts(config, facts)
    print(describe_prediction(facts))
    print(f"\nWrote plan.json to {folder.resolve()}")
    return 0


def _plan(config: Config) -> int:
    if config.only_predicts and not config.calibrate:
        return _plan_prediction(config)
    if not config.adapters:
        config.require("model_name_or_path")
    if config.calibrate:
        return on_ranks(config, "plan", _calibrate)
    for notice in config.foreign_notices:
        say(notice)
    with importing():
        from mmsp.commands.plan.describing import describe
        from mmsp.commands.plan.estimate import forecast
        from mmsp.commands.plan.picture import draw_plan
        from mmsp.commands.results.finding import find_start

    started = find_start(config).config
    if compares_hardware(started):
        return _compare_hardware(started, lambda single: forecast(single).facts)
    result = forecast(started)
    folder = _write_facts(config, result.facts)
    with working("Drawing the plan"):
        draw_plan(result).savefig(folder / "plan.png", dpi=120)
    print(describe(result.facts))
    if config.do_predict:
        print("\nThis leaves out do_predict. For that, run mmsp plan predict with the same arguments.")
    print(f"\nWrote plan.json and plan.png to {folder.resolve()}")
    return 0


def main(arguments: list[str]) -> int:
    prepare_environment()
    if arguments[:1] == ["predict"]:
        return run_command(_plan_prediction, __doc__, arguments[1:], command="predict")
    return run_command(_plan, __doc__, arguments, command="plan")


if __name__ == "__main__":
    leave(main(sys.argv[1:]))
