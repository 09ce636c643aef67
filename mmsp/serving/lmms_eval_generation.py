"""Turns a task's `generation_kwargs` into the keys of generation that its rows state."""

from collections.abc import Mapping
from typing import Any

from mmsp.config.keys import GenerationKeys
from mmsp.errors import UserError
from mmsp.generation.settings import ROW_KEYS, with_row_keys

# Where a task says nothing, lmms-eval's qwen2_5_vl decodes like this.
_DEFAULTS = {"max_new_tokens": 128, "temperature": 0.0, "top_p": 1.0, "top_k": 0}
_FOLLOWED = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty")
# lmms-eval gives this stop string to every task that names none, and its Qwen classes never stop at it.
_FEW_SHOT_DELIMITER = "\n\n"
# mmsp has none of these ways of decoding. Each has the value that turns it off.
_UNSUPPORTED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "min_new_tokens": 0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def generation_keys(task: str, generation_kwargs: Mapping[str, Any], of_model: GenerationKeys) -> dict[str, Any]:
    """Returns the keys for a request of the task. Those in `--model_args` fill in what the task leaves open.

    As in lmms-eval's Qwen classes, a temperature above 0 samples, whatever the task's `do_sample` says.
    """
    stated = {name: value for name, value in generation_kwargs.items() if value is not None}
    for name, neutral in _UNSUPPORTED.items():
        if stated.get(name, neutral) != neutral:
            raise UserError(
                f"The task {task} asks for {name} {stated[name]}, which mmsp does not have. To answer without it, add "
                f"--gen_kwargs {name}={neutral}."
            )
    keys: dict[str, Any] = _DEFAULTS | of_model.model_dump(include=set(_FOLLOWED), exclude_unset=True)
    keys["temperature"] = of_model.temperature if of_model.samples else 0.0
    keys |= {name: stated[name] for name in _FOLLOWED if name in stated}
    if keys["top_p"] == 0:  # `transformers` then keeps only the likeliest token.
        keys |= {"top_p": 1.0, "top_k": 1}
    keys["stop_strings"] = [*of_model.stop_strings, *_stop_strings(stated.get("until", []))]
    checked = with_row_keys(GenerationKeys(do_sample=True), keys, f"The task {task}")
    return checked.model_dump(mode="json", include=set(ROW_KEYS))


def unread_kwargs(generation_kwargs: Mapping[str, Any]) -> list[str]:
    """Returns the names that mean nothing to mmsp. lmms-eval's Qwen classes pass over them too."""
    known = {*_FOLLOWED, *_UNSUPPORTED, "until", "do_sample"}
    return [name for name in generation_kwargs if name not in known]


def _stop_strings(until: Any) -> list[str]:
    listed = until if isinstance(until, list | tuple) else [until]
    return [str(stop) for stop in listed if stop not in (None, "", _FEW_SHOT_DELIMITER)]
