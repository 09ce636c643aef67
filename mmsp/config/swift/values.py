"""Translates those of ms-swift's keys whose values are written otherwise in mmsp, or that depend on another key.

Each function takes the value and the whole request. It returns values of mmsp's keys, or raises `BadValue`.
"""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mmsp.config.swift.request import BadValue, Request, Values, truth, unsupported, words

Translate = Callable[[Any, Request], Values]
_RUN_FILE = "mmsp_run.json"
_DATA_OF_A_RUN = ("dataset", "eval_dataset", "val_size", "dataset_dir", "media_dir")


def one_of(choices: Mapping[str, Values], feature: str) -> Translate:
    """Returns the translation of a key whose other values ask for `feature`, which mmsp lacks."""

    def translate(value: Any, _: Request) -> Values:
        choice = " ".join(words(value))
        if choice not in choices:
            raise unsupported(feature, f"Use one of {', '.join(choices)}")
        return dict(choices[choice])

    return translate


def switch(if_true: Values, if_false: Values) -> Translate:
    return lambda value, _: dict(if_true if truth(value) else if_false)


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise BadValue(f"A value that ends in .txt names a file, and that cannot be read: {reason}") from None


def adapters(value: Any, _: Request) -> Values:
    names = words(value)
    if len(names) > 1:
        raise unsupported("several adapters side by side", "Name one. adapter_name_or_path stacks several")
    return {"adapter_name_or_path": names[0]} if names else {}


def torch_dtype(value: Any, request: Request) -> Values:
    if value not in ("bfloat16", "float16", "float32"):
        raise BadValue("It must be bfloat16, float16 or float32")
    precision = {"bf16": value == "bfloat16", "fp16": value == "float16"}
    if not request.is_for_swift:
        return precision
    if value == "float32" and not (request.has("fp16") or request.has("bf16") or request.uses_a_result):
        request.notices.append("torch_dtype float32 computes in fp32. For ms-swift's mixed precision, add --fp16 true.")
    return {key: is_on for key, is_on in precision.items() if not request.has(key)}


def system(value: Any, _: Request) -> Values:
    if not isinstance(value, str):
        return {"default_system": value}
    text = _read_text(value) if value.endswith(".txt") else value.replace("\\n", "\n")
    return {"default_system": text}


def new_special_tokens(value: Any, _: Request) -> Values:
    tokens = []
    for word in words(value):
        tokens += _read_text(word).split() if word.endswith(".txt") else [word]
    return {"add_special_tokens": tokens}


def target_modules(value: Any, _: Request) -> Values:
    names = words(value)
    if "all-embedding" in names:
        raise unsupported("LoRA on the embedding", "Train it whole, with modules_to_save embed_tokens")
    if not isinstance(value, list):
        return {"lora_target": "all" if value == "all-linear" else value}
    return {"lora_target": ["all" if name == "all-linear" else name for name in names]}


def quant_bits(value: Any, request: Request) -> Values:
    if request.command == "export":
        raise unsupported("a quantised export", "Export in 16 bits, and quantise that with llm-compressor")
    return {"quantization_bit": value}


def hub_token(value: Any, request: Request) -> Values:
    """The token is for the hub that ms-swift would have asked, and must not be sent to the other."""
    uses_hf = request.says("use_hf", True) or os.environ.get("USE_HF", "").lower() in ("1", "true")
    return {"hf_hub_token" if uses_hf else "ms_hub_token": value}


def max_model_len(value: Any, request: Request) -> Values:
    """It is the default of `max_length`, and the length to which `rope_scaling` extends the model."""
    limit = request.stated.get("max_length") or request.stated.get("cutoff_len")
    if limit is None:
        return {"cutoff_len": value}
    if request.has("rope_scaling") and str(limit) != str(value):
        raise unsupported("scaling rope to another length than max_length", "Give both keys the same value")
    return {}


def packing(value: Any, request: Request) -> Values:
    if truth(value) and request.has("rlhf_type"):
        advice = "Remove the key, and raise gradient_accumulation_steps to keep the rows of a step"
        raise unsupported("packing in the preference stages", advice)
    return {"packing": value}


def enable_thinking(value: Any, request: Request) -> Values:
    if not request.uses_a_result:
        request.notices.append("enable_thinking also applies to the training data. See --help enable_thinking.")
    return {"enable_thinking": value}


def split_dataset_ratio(value: Any, request: Request) -> Values:
    try:
        is_fraction = 0 <= float(value) < 1
    except (TypeError, ValueError):
        is_fraction = False
    if not is_fraction:
        raise BadValue("It must be a fraction from 0 to below 1. To use all of a dataset, give it as val_dataset")
    if request.stated.get("val_dataset") and float(value):
        request.notices.append("split_dataset_ratio changes nothing: val_dataset is set.")
        return {}
    return {"val_size": value}


def dataset_shuffle(value: Any, request: Request) -> Values:
    """In ms-swift it decides which rows a split or `#N` takes, and the order of those that are not shuffled again."""
    takes_some_rows = request.has("split_dataset_ratio") or "#" in str(request.stated.get("dataset"))
    if not truth(value) and takes_some_rows:
        raise unsupported("choosing rows by their place in the file", "Write those rows into a file of their own")
    return {}


def train_dataloader_shuffle(value: Any, request: Request) -> Values:
    if not truth(value) and not request.says("dataset_shuffle", False):
        raise unsupported("one shuffled order for all epochs", "For the files' order, add --dataset_shuffle false")
    return {"disable_shuffling": not truth(value)}


def interleave_prob(value: Any, request: Request) -> Values:
    uses_all = request.stated.get("stopping_strategy") == "all_exhausted"
    return {"interleave_probs": value, "mix_strategy": "interleave_over" if uses_all else "interleave_under"}


def stopping_strategy(value: Any, _: Request) -> Values:
    """`interleave_prob` reads it."""
    if value not in ("first_exhausted", "all_exhausted"):
        raise BadValue("It must be first_exhausted or all_exhausted")
    return {}


def loss_scale(value: Any, request: Request) -> Values:
    base, *additions = str(value).split("+")
    if base == "ignore_empty_think":
        additions.append(base)
        base = "default"
    is_preference = request.has("rlhf_type")
    bases: dict[str, Values] = {"default": {}, "last_round": {"mask_history": True}, "all": {"train_on_prompt": True}}
    if is_preference:
        bases = {"last_round": {}}
    if base not in bases or set(additions) - {"ignore_empty_think"}:
        raise unsupported("that weighting of tokens", f"Use {' or '.join(bases)}, with +ignore_empty_think if you like")
    return bases[base] | ({"enable_thinking": None} if additions else {})


def weight_of_sft_loss(rlhf_type: str) -> Translate:
    """Returns the translation of a weight that ms-swift applies only with that `rlhf_type`."""

    def translate(value: Any, request: Request) -> Values:
        if request.stated.get("rlhf_type", rlhf_type) != rlhf_type:
            raise BadValue(f"It applies only to rlhf_type {rlhf_type}. Remove it, or use pref_ftx")
        return {"pref_ftx": value}

    return translate


def load_args(value: Any, request: Request) -> Values:
    if request.uses_a_result and not truth(value):
        raise unsupported("using a result without its settings", "State the keys that are to differ")
    return {"inherit_settings": value}


def load_data_args(value: Any, request: Request) -> Values:
    """Takes the datasets from the record of the run that made the model. Stated ones come first."""
    if not truth(value):
        return {}
    folder = words(request.stated.get("adapters") or request.stated.get("model") or "")[0]
    try:
        recorded = json.loads(Path(folder, _RUN_FILE).read_bytes())["config"]
        values = {key: recorded[key] for key in _DATA_OF_A_RUN if recorded[key]}
    except (OSError, ValueError, KeyError, TypeError):
        raise BadValue("It needs a run or a checkpoint of mmsp as adapters or model. Give val_dataset") from None
    if any(request.has(key) for key in ("dataset", "val_dataset", "eval_dataset")):
        values = {key: value for key, value in values.items() if key.endswith("_dir")}
    return {key: value for key, value in values.items() if not request.has(key)}


def output_dir(value: Any, request: Request) -> Values:
    is_target = request.command == "export" and not request.has("export_dir")
    return {"export_dir" if is_target else "output_dir": value}


def result_path(value: Any, request: Request) -> Values:
    if not isinstance(value, str):
        raise BadValue("It must be the name of one file")
    folder = value.removesuffix(".jsonl")
    request.notices.append(f"result_path becomes a folder, so the answers are in {folder}/generated_predictions.jsonl.")
    return {"predict_dir": folder}
