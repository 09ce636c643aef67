"""Tells an adapter that mmsp can only merge from one that it can also run beside its base, and so train."""

from pathlib import Path

from mmsp_models.adapters.config import CONFIG_FILE, read_lora_config, trains_whole
from mmsp_models.adapters.files import PREFIX, listed_tensors
from mmsp_models.adapters.folding import TRAINED_ROWS, adapted_layer, is_table, needs_folding, plain_name
from mmsp_models.weights.source import Source, read_settings


def why_only_merges(folder: Path, base: Source) -> str | None:
    """Returns why an adapter cannot run beside its base, as the rest of a sentence about it, or None.

    It reads no tensor.
    """
    shapes = {name.removeprefix(PREFIX): shape for name, shape in listed_tensors(folder).items()}
    config = read_lora_config(folder)
    stated = read_settings(folder / CONFIG_FILE)
    if stated.get("init_lora_weights") == "mica":
        return "has init_lora_weights mica, which keeps B frozen"
    if stated.get("bias", "none") != "none":
        return f"has bias {stated['bias']}, which trains the model's own biases"
    if config.trainable_token_indices or any(name.endswith(TRAINED_ROWS) for name in shapes):
        return "has trainable_token_indices, which trains single rows of the embedding"
    trains_a_table = any(is_table(name) and trains_whole(config, name) for name in shapes)
    if config.ensure_weight_tying and trains_a_table and base.config.tie_word_embeddings:
        return "has ensure_weight_tying, which keeps a trained embedding tied"
    for name, shape in shapes.items():
        if needs_folding(name, shape):
            return f"has LoRA on {adapted_layer(name)}, which is not a linear layer below the head"
        if ".indexer." in name:
            return "changes the attention's indexer, which gets no gradient"
        is_trained = ".lora_" in name or name.startswith("v_head.") or trains_whole(config, name)
        if not (is_trained or is_table(name)):
            return f"replaces {plain_name(name)}, which its modules_to_save does not name"
    layers = [layer for layer in map(adapted_layer, shapes) if layer]
    if config.modules_to_save and all(".experts" in layer or layer.endswith("mlp.gate") for layer in layers):
        return "has modules_to_save, and LoRA on no linear layer beside it"
    return None
