"""Defines Qwen3-VL with Qwen3's mixture of experts in its decoder."""

from typing import Any

from mmsp_models.families.qwen3_moe import Qwen3Moe
from mmsp_models.families.qwen3_vl import Qwen3VL
from mmsp_models.sizes import Shape


class Qwen3VLMoe(Qwen3Moe, Qwen3VL):
    """This family's published files hold the experts transposed, which `weights/stored.py` undoes."""

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        # The published configs have this key, which vLLM needs and transformers does not read.
        return super().text_keys(shape) | {"norm_topk_prob": True}
