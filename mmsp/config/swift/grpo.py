"""Translates those of ms-swift's keys for GRPO that are written otherwise in mmsp, as `values.py` does the others."""

import ast
from pathlib import Path
from typing import Any

from mmsp.config.keys.fields import split_commas
from mmsp.config.swift.request import BadValue, Request, Values, unsupported, words

_OTHER_REWARDS = ("math", "toolbench", "react_format", "cosine", "repetition", "soft_overlong")
_SHARDED = {"engine": "fsdp"}
_OFFLOADED = {"engine": "fsdp", "fsdp_offload": True}
_IN_PLACE_OF_DEEPSPEED: dict[str, Values] = {
    "zero0": {},
    "zero1": {},
    "zero2": {},
    "zero3": _SHARDED,
    "zero2_offload": _OFFLOADED,
    "zero3_offload": _OFFLOADED,
}


def _registered(file: str) -> dict[str, str]:
    """Returns the classes that a plug-in enters as `orms["name"] = Class`, by those names. It runs none of its code."""
    try:
        module = ast.parse(Path(file).expanduser().read_bytes())
    except OSError as error:
        raise BadValue(f"The plug-in {file} cannot be read: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise BadValue(f"The plug-in {file} is not valid Python: {error}") from None
    classes = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Subscript(ast.Name("orms"), ast.Constant(str(name)))], ast.Name(class_name)):
                classes[name] = f"{file}:{class_name}"
    return classes


def _of_plug_ins(request: Request) -> dict[str, str]:
    classes: dict[str, str] = {}
    for file in words(request.stated.get("external_plugins") or []):
        classes |= _registered(file)
    return classes


def external_plugins(value: Any, request: Request) -> Values:
    """`reward_funcs` reads it."""
    if not value:
        return {}
    if not request.is_grpo:
        advice = "Remove the key. To score answers with a reward's class, list it in eval_metrics"
        raise unsupported("ms-swift's plug-ins, apart from the rewards of GRPO", advice)
    if not _of_plug_ins(request):
        raise BadValue('It has no line like orms["name"] = Class. Remove it, and write FILE.py:Class in reward_funcs')
    request.notices.append("Of external_plugins, only the classes that reward_funcs names are used.")
    return {}


def reward_funcs(value: Any, request: Request) -> Values:
    listed = split_commas(value)
    if not isinstance(listed, list | tuple):
        listed = [listed]
    of_plug_ins = _of_plug_ins(request)
    return {"reward_funcs": [_reward(reward, of_plug_ins, request) for reward in listed]}


def _reward(reward: Any, of_plug_ins: dict[str, str], request: Request) -> Any:
    if not isinstance(reward, str):
        return reward
    if reward in of_plug_ins:
        return of_plug_ins[reward]
    if reward in _OTHER_REWARDS:
        raise unsupported(f"ms-swift's reward {reward}", "Write it as a function, and list that as FILE.py:function")
    if reward == "accuracy":
        request.notices.append(
            "The reward accuracy runs as solution_accuracy, which compares options, numbers and texts. Unlike "
            "ms-swift's, it does not know that two formulas are equal."
        )
        return "solution_accuracy"
    return reward


def top_k(value: Any, _: Request) -> Values:
    return {"top_k": 0 if str(value) == "-1" else value}


def deepspeed(value: Any, request: Request) -> Values:
    """A file may hold an optimiser or a schedule, and so stays to be refused."""
    if str(value) not in _IN_PLACE_OF_DEEPSPEED:
        return {"deepspeed": value}
    values = _IN_PLACE_OF_DEEPSPEED[str(value)]
    engine = "FSDP" if values else "its default engine"
    request.notices.append(f"stage {request.stage} runs without DeepSpeed, so {engine} takes the place of {value}.")
    return dict(values)


def steps_per_generation(value: Any, request: Request) -> Values:
    if str(value) != str(request.stated.get("gradient_accumulation_steps") or 1):
        advice = "Remove the key, or make it gradient_accumulation_steps. num_iterations repeats a step's completions"
        raise unsupported("sampling for several steps at once", advice)
    return {}


def generation_batch_size(value: Any, _: Request) -> Values:
    """`defaults.py` holds it against the completions of a step."""
    if not str(value).isdecimal():
        raise BadValue("It must be a whole number")
    return {}
