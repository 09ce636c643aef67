"""Says which models vLLM cannot serve, so that a user learns it before training one."""

from collections.abc import Iterator

from mmsp.config.stages import STAGES
from mmsp_models.families.vision_language import VisionLanguageFamily
from mmsp_models.weights.source import Source
from mmsp_models.weights.stored import Stored

VLLM_RELEASE = "0.36"  # What follows was found in this release, and the plug-in is written for it.
_UNKNOWN_TO_VLLM = ("qwen4", "qwen4_text", "qwen4_moe_text")
# vLLM runs these through `transformers`' own classes, which give each layer its own window.
_WINDOWS_BY_LAYER = ("qwen2", "llama")


def obstacles_to_serving(source: Source, stage: str) -> Iterator[str]:
    """Yields a clause for each thing about the model that vLLM would refuse, or compute wrongly."""
    config = source.config
    text = config.get_text_config()
    if STAGES[stage].has_value_head:
        yield "it is a reward model, whose value head vLLM does not load"
    if config.model_type in _UNKNOWN_TO_VLLM:
        yield f"vLLM has no class for the model type {config.model_type}"
    layer_types = set(getattr(text, "layer_types", None) or ())
    if {"sliding_attention", "full_attention"} <= layer_types and config.model_type not in _WINDOWS_BY_LAYER:
        yield "only some of its layers have a sliding window (max_window_layers)"
    if issubclass(source.family, VisionLanguageFamily) and text.rope_parameters["rope_type"] == "linear":
        yield "vLLM has no linear rope scaling for a model with images and videos (use rope_scaling yarn)"
    if config.model_type == "qwen3_vl_moe" and _has_untransposed_experts(source):
        yield "its experts are stored as transformers 5 saves them, and vLLM reads only the layout of Qwen's own files"


def _has_untransposed_experts(source: Source) -> bool:
    """A result keeps the layout of its base."""
    stacked = [stored for name, stored in source.tensors.items() if name.endswith("experts.down_proj")]
    return any(isinstance(stored, Stored) and not stored.is_transposed for stored in stacked)


def about_serving(source: Source, stage: str) -> Iterator[str]:
    if obstacles := list(obstacles_to_serving(source, stage)):
        yield f"vLLM {VLLM_RELEASE} cannot serve this model, since {', and '.join(obstacles)}."
