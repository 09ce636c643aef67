"""From a model's shape to the numbers that layouts and plans are made with."""

from typing import Any

from mmsp.config import Config
from mmsp.parallel.modes import Scheme


def make_scheme(config: Config, text: Any, node_size: int) -> Scheme:
    return Scheme(config.sequence_parallel_mode, config.team_size or node_size, _token_cost(text))


def _token_cost(text: Any) -> float:
    """A token's work in a layer's matrices, in query-key pairs."""
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    width, key_width = text.num_attention_heads * head_size, text.num_key_value_heads * head_size
    return text.hidden_size * (2 * width + 2 * key_width + 3 * text.intermediate_size) / (2 * width)
