"""Stock models whose decoder's matrices have been through bitsandbytes' 4 bits, and back."""

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from stock import reference


@torch.no_grad()
def save_dequantised(folder, target, kind="nf4", double=True):
    model = reference.load(folder)
    for name, weight in model.get_decoder().layers.named_parameters():
        module = model.get_decoder().layers.get_submodule(name.rpartition(".")[0])
        if (isinstance(module, torch.nn.Linear) and weight.dim() == 2) or ".experts." in name:
            for matrix in weight if weight.dim() == 3 else [weight]:
                packed = quantize_4bit(matrix, compress_statistics=double, quant_type=kind)
                matrix.copy_(dequantize_4bit(*packed).view_as(matrix))
    model.save_pretrained(target)
    return target
