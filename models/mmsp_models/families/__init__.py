"""Lists the model families that mmsp trains, by `model_type`. A new one needs a file here, and a line in the list."""

from mmsp_models.families.qwen2_5_vl import Qwen25VL
from mmsp_models.families.qwen2_vl import Qwen2VL
from mmsp_models.families.qwen3_5 import Qwen35, Qwen35Text
from mmsp_models.families.qwen3_5_moe import Qwen35Moe, Qwen35MoeText
from mmsp_models.families.qwen3_moe import Qwen3Moe
from mmsp_models.families.qwen3_vl import Qwen3VL
from mmsp_models.families.qwen3_vl_moe import Qwen3VLMoe
from mmsp_models.families.qwen4 import Qwen4, Qwen4Moe, Qwen4MoeText, Qwen4Text
from mmsp_models.families.text import Family

FAMILIES: dict[str, type[Family]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35Text,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35MoeText,
    "qwen4": Qwen4,
    "qwen4_text": Qwen4Text,
    "qwen4_moe": Qwen4Moe,
    "qwen4_moe_text": Qwen4MoeText,
    "qwen4_exp": Qwen4Moe,
    "qwen4_exp_text": Qwen4MoeText,
    "qwen3": Family,
    "qwen3_moe": Qwen3Moe,
    "qwen2": Family,
    "llama": Family,
}
