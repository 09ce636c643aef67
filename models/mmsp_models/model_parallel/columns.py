"""Tensor parallelism: each of a group's ranks computes some heads, some of each MLP, and some of the vocabulary.

The hidden states are whole on each rank, and so is any weight that is not named here.
"""

from torch import nn

from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family
from mmsp_models.layers.delta_rule import DeltaRuleLayer
from mmsp_models.layers.experts import ALIGNMENT, is_experts
from mmsp_models.layers.tensor_group import TensorGroup
from mmsp_models.model_parallel.cuts import Cut
from mmsp_models.sizes import ModelSizes

_BY_OUTPUTS = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "gate_up_proj"}
_BY_OUTPUTS |= {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "A_log", "dt_bias"}
_BY_INPUTS = {"o_proj", "out_proj", "down_proj"}  # Their results are added up over the group.
_DIVIDED = {"self_attn", "linear_attn", "mlp"}


def check_tensor_size(family: Family, size: int) -> None:
    """No engine may hold the model yet."""
    sizes = family.sizes()
    counts = [("attention heads", sizes.heads), ("KV heads", sizes.kv_heads if size % sizes.kv_heads else 0)]
    counts += [("linear attention's key heads", sizes.delta_heads.key_heads), ("hidden size", sizes.hidden)]
    for module in family.decoder.modules():
        if "gate_proj" in module._modules:
            counts.append(("MLP width", module.intermediate_size))
        elif is_experts(module):
            counts.append((f"experts' width in groups of {ALIGNMENT}", module.intermediate_dim // ALIGNMENT))
    for name, count in counts:
        if count % size:
            raise ModelError(f"tensor_parallel_size {size} does not divide the model's {name}, {count}.")
    for name, _ in family.decoder.layers.named_parameters():
        if name.endswith(".bias") and _BY_INPUTS & set(name.split(".")):
            raise ModelError(f"tensor_parallel_size does not work with the bias layers.{name}. Remove the key.")


def _cut(words: set[str], shape: list[int], sizes: ModelSizes, tensor_group: TensorGroup) -> Cut | None:
    """`words` are those of a parameter's name. Of LoRA's two matrices, one is cut as its layer is."""
    delta, shares = sizes.delta_heads, tensor_group.size
    if words & {"embed_tokens", "lm_head"}:
        dim = 0
    elif words & _DIVIDED and words & _BY_OUTPUTS and "lora_A" not in words:
        dim = int("gate_up_proj" in words)
    elif words & _DIVIDED and words & _BY_INPUTS and "lora_B" not in words and len(shape) > 1:
        dim = len(shape) - 1
    else:
        return None
    parts: tuple[int, ...] = (shape[dim],)
    if "gate_up_proj" in words:
        parts = (shape[dim] // 2,) * 2
    elif words & {"in_proj_qkv", "conv1d"}:
        parts = delta.key_width, delta.key_width, delta.value_width
    elif words & {"k_proj", "v_proj"}:
        shares = min(shares, sizes.kv_heads)
    return Cut(dim, parts, shares, tensor_group.place * shares // tensor_group.size)


def keep_columns(family: Family, tensor_group: TensorGroup) -> dict[nn.Parameter, Cut]:
    """Makes the modules compute this rank's share, and returns how their parameters must be cut for that."""
    sizes, tower = family.sizes(), set(family.tower.parameters() if family.tower is not None else ())
    named = [(set(name.split(".")), weight) for name, weight in family.named_parameters() if weight not in tower]
    cuts = {weight: cut for words, weight in named if (cut := _cut(words, list(weight.shape), sizes, tensor_group))}
    family.tensor_group, (words,) = tensor_group, cuts[family.decoder.embed_tokens.weight].ranges
    family.first_word = words.start
    for layer in family.decoder.layers:
        layer.tensor_group = tensor_group
        if isinstance(layer, DeltaRuleLayer):
            layer.heads = layer.heads.divided(tensor_group.size)
    for name, module in family.decoder.named_modules():
        if isinstance(module, nn.Embedding) and (padding := module.padding_idx) is not None:
            module.padding_idx = padding - words.start if padding in words else None
        elif "gate_proj" in module._modules:
            module.intermediate_size //= tensor_group.size
        elif name.rpartition(".")[2] in _BY_INPUTS:
            module.tensor_group = tensor_group  # For DoRA.
    return cuts
