"""Imported once by the server that ranks are forked from, and by pytest. It does what each rank would do again."""

import gc

import torch
from PIL import Image
from transformers import AutoConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from mmsp_models.bitsandbytes import bitsandbytes

bitsandbytes()  # Before peft can import it in its own way.
get_checkpoint_conversion_mapping("qwen2_5_vl")  # The first call compiles a thousand regular expressions.
AutoConfig.for_model("qwen2_5_vl")
torch.optim.SGD([torch.zeros(1)]).step()
Image.init()
gc.freeze()  # A rank's collections would otherwise walk, and so copy, all that it has inherited.
