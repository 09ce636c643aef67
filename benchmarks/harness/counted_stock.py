"""Counts a step of unmodified `transformers` on one whole sample, with FlashAttention, fla and checkpointing."""

import sys
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForImageTextToText

from harness.counted_rank import BACKWARD_MATMULS, FORWARD_MATMULS, attention_flops
from harness.counting import Count
from harness.hollow import META
from mmsp_processors.samples.sample import NO_TARGET, Sample

_LORA_RANK = 8


class _Attention(torch.autograd.Function):
    """Its tensors are [tokens, heads, head size]."""

    @staticmethod
    def forward(ctx: Any, count: Count, pairs: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.count = count
        ctx.pairs = pairs
        ctx.save_for_backward(q, k, v)
        count.add("FlashAttention", attention_flops(FORWARD_MATMULS, pairs, q))
        return q.new_empty(q.shape)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        q, k, v = ctx.saved_tensors
        ctx.count.add("FlashAttention", attention_flops(BACKWARD_MATMULS, ctx.pairs, q))
        return None, None, *(tensor.new_empty(tensor.shape) for tensor in (q, k, v))


class _OnDevice(torch.overrides.TorchFunctionMode):
    """The stock model works out indices from values, which only the host has here. They join the others for free."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if any(isinstance(value, Tensor) and value.is_meta for value in arguments):
            arguments = [value.to(META) if isinstance(value, Tensor) and value.dim() else value for value in arguments]
        return function(*arguments, **keywords or {})


def _build(folder: str, has_lora: bool) -> Any:
    with META:
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    model.train()
    model.model.visual.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    if has_lora:
        from peft import LoraConfig, inject_adapter_in_model

        decoder = model.model.language_model
        modules = [name for name, module in decoder.named_modules() if isinstance(module, torch.nn.Linear)]
        experts = [name for name, weight in decoder.named_parameters() if ".experts." in name]
        model.requires_grad_(False)
        inject_adapter_in_model(LoraConfig(r=_LORA_RANK, target_modules=modules, target_parameters=experts), decoder)
        decoder.to(torch.bfloat16)
    for config in (model.config.text_config, model.config.vision_config):
        config._attn_implementation_internal = "flash_attention_2"
    return model


def count_stock(folder: str, sample: Sample, patch_values: int, has_lora: bool) -> Count:
    """It leaves out the optimiser, and computes logits at supervised tokens only."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    count = Count()
    model = _build(folder, has_lora)

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, cu_seq_lens_q: Any = None, **__: Any) -> Any:
        in_tower = cu_seq_lens_q is not None
        pairs = cu_seq_lens_q.diff().double().square().sum().item() if in_tower else q.size(2) ** 2 / 2
        by_token = (tensor.squeeze(0).transpose(0, 1) for tensor in (q, k, v))
        return _Attention.apply(count, pairs, *by_token).unsqueeze(0), None

    def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
        return chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)

    media = sample.media_spans[0].media
    grid = torch.tensor([[media.frame_pairs, 2 * media.rows, 2 * media.columns]])
    pixels = torch.empty(int(grid.prod()), patch_values, dtype=torch.bfloat16, device=META)
    scored = int((sample.targets != NO_TARGET).sum())
    decoder = model.model.language_model
    layer_types = getattr(decoder.config, "layer_types", ["full_attention"])
    with (
        patch.dict(AttentionInterface._global_mapping, flash_attention_2=attend),
        patch.object(sys.modules[type(model).__module__], "torch_chunk_gated_delta_rule", delta_rule, create=True),
        patch.object(torch, "autocast", lambda *_, **__: nullcontext()),  # It does not know these tensors' device.
        count.with_triton(),
        count,
    ):
        with _OnDevice():
            model.model.visual(pixels, grid)
        embeddings = decoder.embed_tokens(torch.empty(1, len(sample), dtype=torch.long, device=META))
        positions = torch.empty(3, 1, len(sample), dtype=torch.long, device=META)
        no_masks = dict.fromkeys(layer_types)
        hidden = decoder(inputs_embeds=embeddings, position_ids=positions, attention_mask=no_masks, use_cache=False)[0]
        model.lm_head(hidden[0, -scored:]).float().log_softmax(1).sum().backward()
    return count
