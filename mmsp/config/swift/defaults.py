"""Gives a config that is written for ms-swift those of its defaults that decide the result."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from mmsp.config.settings import Config
from mmsp.config.swift import table
from mmsp.config.swift.request import Request, Values
from mmsp.console import counted

_PRECISION_KEYS = ("bf16", "fp16", "pure_bf16")
_BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_KEYS_OF_RLHF = ("beta", "rpo_alpha", "label_smoothing", "ref_model", "ref_adapters")


def with_defaults(stated: Values, request: Request, problems: list[str]) -> Values:
    """Returns the values with ms-swift's defaults, and adds the notice that lists those, and any problems."""
    values = dict(stated)
    defaults: Values = {}
    has_precision = request.has("torch_dtype") or any(request.says(key, True) for key in _PRECISION_KEYS)
    if request.runs_the_model:
        defaults["default_limits"] = "ms-swift"
    if request.runs_the_model and not has_precision:
        defaults["bf16"] = True  # It takes the model's own type, and all of Qwen's are published in this one.
    if any(request.has(key) for key in _KEYS_OF_RLHF):
        defaults["stage"] = "dpo"  # Only `swift rlhf` takes these keys.
    draft = _draft(defaults | values)
    defaults |= _folders(draft, request.command)
    if draft.do_train and not request.uses_a_result:
        defaults |= _for_training(draft)
        defaults |= _for_evaluation(draft, values, request.notices)
        if draft.stage == "grpo":
            problems += _in_batch_of_grpo(draft, request)
        if not draft.global_batch_size:
            defaults["global_batch_size"] = _global_batch_size(draft)
            for key in _BATCH_FACTORS:
                if draft.states(key):  # A bad value stays, to be reported.
                    del values[key]
    taken = {key: value for key, value in defaults.items() if key not in values}
    request.notices.insert(0, _about(taken, request))
    return taken | values


def _draft(values: Values) -> Config:
    """Returns a config of those values that are valid by themselves. The others are reported later."""
    draft = Config()
    for key, value in values.items():
        with suppress(ValidationError):
            draft = draft.stating({key: value})
    return draft


def _folders(draft: Config, command: str) -> Values:
    model = Path(draft.adapter_name_or_path or draft.model_name_or_path)
    if command == "export":
        source = model if model.is_dir() else Path(model.name)
        return {"export_dir": f"{source}-{'peft' if draft.export_adapter else 'merged'}"}
    if command == "predict" and not draft.output_dir:
        is_checkpoint = model.name.startswith("checkpoint-")
        return {"predict_dir": str(Path("result", *model.parts[-2 if is_checkpoint else -1 :]))}
    if command == "train":
        return {"output_dir": f"output/{Path(draft.model_name_or_path).name or model.name}"}
    return {}


def _for_training(draft: Config) -> Values:
    is_lora = draft.finetuning_type == "lora"
    applies = {
        "training": True,
        "AdamW": draft.optim != "sgd",
        "full fine-tuning": not is_lora,
        "LoRA": is_lora,
        "a new adapter": is_lora and not draft.kept_adapter,
        "LoRA in SFT or pre-training": is_lora and draft.predicts_tokens,
        "pre-training": draft.stage == "pt",
        "SimPO": draft.stage == "dpo" and draft.pref_loss == "simpo",
        "GRPO": draft.stage == "grpo",
        "generating in an evaluation": draft.predict_with_generate,
    }
    defaults: Values = {}
    for kind, values in table.DEFAULTS.items():
        if applies[kind]:
            defaults |= values
    if draft.stage == "grpo" and draft.loss_type == "cispo":
        defaults["epsilon_high"] = draft.epsilon
    has_kl_term = draft.stage == "grpo" and (draft.beta or not draft.states("beta"))
    if draft.kept_adapter and (draft.stage in ("dpo", "kto") or has_kl_term) and not draft.ref_model:
        defaults["ref_model_adapters"] = []  # The reference is the model without its adapter.
    return defaults


def _for_evaluation(draft: Config, values: Values, notices: list[str]) -> Values:
    """ms-swift evaluates whenever it saves. It passes over keys that do not go together, which leave `values` here."""
    if draft.eval_strategy == "no" and draft.val_size:
        del values["val_size"]
        notices.append("split_dataset_ratio changes nothing: eval_strategy is no.")
        return {}
    if not (draft.eval_dataset or draft.val_size):
        for key in ("eval_steps", "eval_strategy"):
            if draft.states(key) and values.pop(key) not in ("no", False):
                notices.append(f"{key} changes nothing: there is no val_dataset or split_dataset_ratio.")
        return {}
    defaults: Values = {}
    if not (draft.eval_strategy or draft.eval_steps) and draft.save_strategy == "epoch":
        defaults["eval_strategy"] = "epoch"
    elif (draft.eval_strategy or draft.save_strategy) == "steps":
        defaults["eval_steps"] = int(draft.save_steps) if draft.save_steps >= 1 else draft.save_steps
    if draft.chooses and draft.predict_with_generate and draft.stage != "grpo":
        defaults["metric_for_best_model"] = "rouge-l"
    return defaults


def _global_batch_size(draft: Config) -> int:
    """Returns the rows in one of ms-swift's steps. The ranks of a sequence-parallel group share theirs."""
    if draft.stage == "grpo":
        return max(1, _completions_per_step(draft) // draft.num_generations)
    ranks = _ranks(draft)
    per_device = _per_device(draft)
    steps = math.ceil(table.ROWS_PER_STEP / per_device / ranks)
    if draft.states("gradient_accumulation_steps"):
        steps = draft.gradient_accumulation_steps
    factors = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": steps}
    return draft.stating(factors).batch_size(ranks)


def _completions_per_step(draft: Config) -> int:
    """In GRPO, ms-swift's batch sizes count completions, and sequence parallelism does not divide them."""
    if draft.global_batch_size:
        return draft.global_batch_size * draft.num_generations
    steps = draft.gradient_accumulation_steps if draft.states("gradient_accumulation_steps") else 1
    return _per_device(draft) * steps * _ranks(draft)


def _in_batch_of_grpo(draft: Config, request: Request) -> Iterator[str]:
    completions = _completions_per_step(draft)
    at_once = str(request.stated.get("generation_batch_size"))
    if at_once.isdecimal() and int(at_once) != completions:
        yield (
            f"generation_batch_size is {at_once}, and a step has {counted(completions, 'completion')}: mmsp does not "
            "support sampling for several steps at once. Remove the key, or change gradient_accumulation_steps so that "
            "the two agree."
        )
    elif completions % draft.num_generations:
        yield (
            f"per_device_train_batch_size times gradient_accumulation_steps times {counted(_ranks(draft), 'rank')} "
            f"gives a step {counted(completions, 'completion')}, which num_generations {draft.num_generations} does "
            "not divide. Change one of them, or give a step's rows as global_batch_size."
        )


def _per_device(draft: Config) -> int:
    return draft.per_device_train_batch_size if draft.states("per_device_train_batch_size") else 1


def _ranks(draft: Config) -> int:
    """Of several sizes to compare, the first gives the batch for all."""
    return draft.world_size[0] if draft.world_size else _swift_ranks() or draft.parallel_sizes.least_ranks


def _swift_ranks() -> int | None:
    """Returns how many ranks the environment asks for. Unasked, ms-swift is one process, however many GPUs it sees."""
    with suppress(KeyError, ValueError):  # Starting the ranks names a bad number.
        if "LOCAL_RANK" in os.environ:
            return max(1, int(os.environ["WORLD_SIZE"]))
        return max(1, int(os.environ["NPROC_PER_NODE"]) * int(os.environ.get("NNODES", 1)))
    return None


def _about(defaults: Values, request: Request) -> str:
    shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in defaults.items()}
    listed = ", ".join(f"{key} {value}" for key, value in shown.items() if key != "default_limits")
    notice = "The command is written for ms-swift, so it has ms-swift's defaults"
    notice += f": {listed}." if listed else "."
    if request.command == "train":
        notice += " The run gets no numbered folder: it writes into output_dir, and resumes from a checkpoint there."
    if request.command in ("predict", "chat"):
        notice += " Those of sampling and thinking stay mmsp's: see --help do_sample enable_thinking."
    return notice
