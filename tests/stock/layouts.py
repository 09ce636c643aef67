"""Copies of a model whose files hold the experts in another layout, such as that of Qwen's own."""

import shutil

from safetensors.torch import save_file

from stock import reference


def rewritten(folder, copy, change):
    shutil.copytree(folder, copy)
    tensors = {name: change(name, tensor).contiguous() for name, tensor in reference.load(folder).state_dict().items()}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def transposed(folder, copy):
    return rewritten(folder, copy, lambda name, tensor: tensor.mT if ".experts." in name else tensor)
