"""Changes a text config for a run's rope scaling and sliding window."""

import math
from typing import Any

from mmsp_models.errors import ModelError
from mmsp_models.families.text import windowed_layers


def scale_rope(text: Any, kind: str, length: int, model_name: str) -> None:
    """Scales the config's rope, in place, so that it covers `length` tokens.

    It follows LLaMA-Factory's rule: the factor is a whole number, and there is none if the native length is enough.
    """
    rope = text.rope_parameters
    native_length = rope.get("original_max_position_embeddings") or text.max_position_embeddings
    if rope["rope_type"] == "linear":
        native_length = round(native_length / rope["factor"])
    if length <= native_length:
        return
    if rope["rope_type"] not in ("default", kind):
        raise ModelError(f"rope_scaling is {kind}, and {model_name} has {rope['rope_type']} already.")
    factor = max(rope.get("factor") or 1, math.ceil(length / native_length))
    rope["rope_type"] = kind
    rope["factor"] = float(factor)
    if kind == "yarn":
        rope["original_max_position_embeddings"] = native_length
    rope.pop("type", None)
    text.max_position_embeddings = int(native_length * factor)


def sliding_window_keys(config: Any, size: int | None, first_layer: int | None, model_name: str) -> dict[str, Any]:
    """Returns the keys of the text config that impose a sliding window. What is None stays as the model has it."""
    text = config.get_text_config()
    has_window = windowed_layers(text) > 0
    if not hasattr(type(text), "use_sliding_window"):
        raise ModelError(
            f"{model_name} is a {config.model_type} model, whose config cannot express a sliding window, "
            "so nothing could serve it with one. Remove sliding_window and max_window_layers."
        )
    if not (size or has_window):
        raise ModelError(f"max_window_layers needs sliding_window, since {model_name} has no window of its own.")

    keys = {"use_sliding_window": True, "sliding_window": size or text.sliding_window}
    if not hasattr(type(text), "max_window_layers"):
        if first_layer:
            raise ModelError(f"{model_name} can have a window only in all its layers. Remove max_window_layers.")
        return keys | {"max_window_layers": 0}  # Servers read it all the same.
    if first_layer is None and has_window:
        return keys

    first_layer = first_layer or 0
    layers = text.num_hidden_layers
    if first_layer >= layers:
        raise ModelError(
            f"max_window_layers {first_layer} leaves none of the {layers} layers of {model_name} a window."
        )
    layer_types = ["full_attention"] * first_layer + ["sliding_attention"] * (layers - first_layer)
    return keys | {"max_window_layers": first_layer, "layer_types": layer_types}
