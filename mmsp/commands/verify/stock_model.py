"""Loads a run's starting model, as unmodified `transformers`, peft and bitsandbytes give it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers.integrations import hub_kernels

from mmsp.distributed.device import keep_fp32_exact
from mmsp_models.bitsandbytes import bitsandbytes
from mmsp_models.loading.edited import EditedSource
from mmsp_models.loading.quantising import packable
from mmsp_models.weights.source import Quantisation


@contextmanager
def in_plain_torch() -> Iterator[None]:
    """Keeps stock models from computing in TF32, as torch may and as the kernels of other packages do.

    Whatever `use_kernels` says, transformers binds its delta rule to fla and its convolution to causal_conv1d when a
    model's module is imported. Its only later switch is that it takes its own torch code while a model is exported.
    """
    keep_fp32_exact()
    with mock.patch.object(hub_kernels, "is_torchdynamo_exporting", return_value=True):
        yield


@torch.no_grad()
def load_plain(source: EditedSource, adapter: Path | None = None, dtype: torch.dtype = torch.float32) -> Any:
    """Returns the stock model, with the source's adapters merged into it and a trainable `adapter` on top.

    It takes from mmsp only new tokens' random rows, and the weights of a checkpoint that only mmsp can read.
    """
    model = source.family.auto_class.from_pretrained(
        source.files[0].parent,
        config=source.plain.config,
        dtype=dtype,
        use_kernels=False,  # Otherwise it would download kernels on a GPU, and no longer be plain torch.
    )
    unmerged = source.unmerged
    if unmerged.new_rows or unmerged.carried.rows:
        model.resize_token_embeddings(unmerged.config.get_text_config().vocab_size, mean_resizing=False)
        model.get_input_embeddings().weight.copy_(unmerged.read(unmerged.embedding))
        model.lm_head.weight.copy_(unmerged.read(unmerged.stored_as("lm_head.weight")))
    for folder in source.adapters:
        model = _with_adapter(model, folder, is_trainable=False).merge_and_unload()
    if source.trained:
        model.load_state_dict({name: source.read(name) for name in source.tensors}, strict=False)
    model.requires_grad_(False)
    layers = model.get_decoder().layers
    if adapter:
        model = _with_adapter(model, adapter, is_trainable=True).base_model.model
    if source.quantisation:
        _round_to_4_bits(layers, source.quantisation)
    return model.eval()


def _with_adapter(model: Any, folder: Path, is_trainable: bool) -> Any:
    bitsandbytes()  # Otherwise peft would import it, in a way that may download a kernel.
    from peft import PeftModel

    return PeftModel.from_pretrained(model, str(folder), is_trainable=is_trainable, torch_device="cpu")


def _round_to_4_bits(layers: Any, quantisation: Quantisation) -> None:
    """Rounds the layers' frozen matrices in place, each expert's by itself. They keep their dtype."""
    functional = bitsandbytes().functional
    for module, name in packable(layers):
        weight = getattr(module, name)
        for matrix in weight.view(-1, *weight.shape[-2:]):
            packed = functional.quantize_4bit(
                matrix, compress_statistics=quantisation.is_double, quant_type=quantisation.kind
            )
            matrix.copy_(functional.dequantize_4bit(*packed).view_as(matrix))
