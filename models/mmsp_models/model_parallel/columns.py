"""Divides a model for tensor parallelism: each rank computes some heads, and some of each MLP and of the vocabulary.

The hidden states are whole on each rank, and so is any weight that is not named here.
"""

from collections.abc import Sequence

from torch import nn

from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family
from mmsp_models.layers.delta_rule import DeltaRuleLayer
from mmsp_models.layers.experts import ALIGNMENT, is_experts
from mmsp_models.layers.tensor_group import TensorGroup
from mmsp_models.model_parallel.cuts import Cut
from mmsp_models.sizes import ModelSizes

# These are divided by their outputs.
_COLUMN_PARALLEL = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "gate_up_proj"}
_COLUMN_PARALLEL |= {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "A_log", "dt_bias"}
# These are divided by their inputs, and their results are added up over the group.
_ROW_PARALLEL = {"o_proj", "out_proj", "down_proj"}
_DIVIDED_MODULES = {"self_attn", "linear_attn", "mlp"}


def check_tensor_size(family: Family, size: int) -> None:
    """Raises a `ModelError` unless `size` ranks can divide the model. No engine may hold it yet."""
    sizes = family.sizes()
    counts = [("attention heads", sizes.heads)]
    if size % sizes.kv_heads:  # Otherwise neighbouring ranks can hold copies of one KV head.
        counts.append(("KV heads", sizes.kv_heads))
    counts.append(("linear attention's key heads", sizes.delta_heads.key_heads))
    counts.append(("hidden size", sizes.hidden))
    for module in family.decoder.modules():
        if _is_mlp(module):
            counts.append(("MLP width", module.intermediate_size))
        elif is_experts(module):
            counts.append((f"experts' width in groups of {ALIGNMENT}", module.intermediate_dim // ALIGNMENT))
    for name, count in counts:
        if count % size:
            raise ModelError(f"tensor_parallel_size {size} does not divide the model's {name}, {count}.")
    for name, _ in family.decoder.layers.named_parameters():
        if name.endswith(".bias") and _ROW_PARALLEL & set(name.split(".")):
            raise ModelError(f"tensor_parallel_size does not work with the bias layers.{name}. Remove the key.")


def _is_mlp(module: nn.Module) -> bool:
    return "gate_proj" in module._modules


def _divided_dim(words: set[str], dims: int) -> int | None:
    """Returns the dimension along which a parameter is divided, or None. `words` are the parts of its name.

    Of LoRA's two matrices, one is divided as its layer is, and the other stays whole.
    """
    if words & {"embed_tokens", "lm_head"}:
        return 0
    if not words & _DIVIDED_MODULES:
        return None
    if words & _COLUMN_PARALLEL and "lora_A" not in words:
        return 1 if "gate_up_proj" in words else 0  # Stacked experts are [experts, out, in].
    if words & _ROW_PARALLEL and "lora_B" not in words and dims > 1:
        return dims - 1
    return None


def _cut(name: str, shape: Sequence[int], sizes: ModelSizes, tensor_group: TensorGroup) -> Cut | None:
    """Returns this rank's share of a parameter, or None if it stays whole."""
    words = set(name.split("."))
    dim = _divided_dim(words, len(shape))
    if dim is None:
        return None
    parts: tuple[int, ...] = (shape[dim],)
    shares = tensor_group.size
    if "gate_up_proj" in words:
        parts = shape[dim] // 2, shape[dim] // 2
    elif words & {"in_proj_qkv", "conv1d"}:
        heads = sizes.delta_heads
        parts = heads.key_width, heads.key_width, heads.value_width
    elif words & {"k_proj", "v_proj"}:
        shares = min(shares, sizes.kv_heads)
    return Cut(dim, parts, shares, share=tensor_group.place * shares // tensor_group.size)


def keep_columns(family: Family, tensor_group: TensorGroup) -> dict[nn.Parameter, Cut]:
    """Makes the modules compute this rank's share, and returns how their parameters must be cut for that."""
    sizes = family.sizes()
    tower_weights = set() if family.tower is None else set(family.tower.parameters())
    cuts = {}
    for name, weight in family.named_parameters():
        if weight in tower_weights:
            continue
        cut = _cut(name, weight.shape, sizes, tensor_group)
        if cut:
            cuts[weight] = cut

    (local_ids,) = cuts[family.decoder.embed_tokens.weight].ranges
    family.tensor_group = tensor_group
    family.first_word = local_ids.start
    for layer in family.decoder.layers:
        layer.tensor_group = tensor_group
        if isinstance(layer, DeltaRuleLayer):
            layer.heads = layer.heads.divided(tensor_group.size)
    for name, module in family.decoder.named_modules():
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.padding_idx = module.padding_idx - local_ids.start if module.padding_idx in local_ids else None
        elif _is_mlp(module):
            module.intermediate_size //= tensor_group.size
        elif name.rpartition(".")[2] in _ROW_PARALLEL:
            module.tensor_group = tensor_group  # DoRA adds up the lengths of its rows over the group.
    return cuts
