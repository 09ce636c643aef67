"""Defines Qwen3-VL with Qwen3's mixture of experts in its decoder."""

from mmsp_models.families.qwen3_moe import Qwen3Moe
from mmsp_models.families.qwen3_vl import Qwen3VL


class Qwen3VLMoe(Qwen3Moe, Qwen3VL):
    """This family's published files hold the experts transposed, which `weights/stored.py` undoes."""
