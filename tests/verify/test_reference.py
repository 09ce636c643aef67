"""`mmsp verify`'s reference is plain fp32 torch, whatever is installed or turned on."""

import sys
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from mmsp.commands import assembly
from mmsp.commands.verify.choices import Choices
from mmsp.commands.verify.unsharded import unsharded_step
from mmsp.config import load_config
from stock import reference
from support.data import TEXT_ROWS


class PackageCalled(Exception):
    pass


@pytest.mark.parametrize(
    ("package", "function", "stock_name"),
    [
        ("fla", "chunk_gated_delta_rule", "torch_chunk_gated_delta_rule"),
        ("causal_conv1d", "causal_conv1d_fn", "causal_conv1d_fn"),
    ],
)
def test_it_uses_neither_other_packages_nor_tf32(package, function, stock_name, tiny, dataset, monkeypatch):
    def kernel(*_, **__):
        raise PackageCalled

    def in_torch(*arguments, **options):
        tf32.append(torch.get_float32_matmul_precision() != "highest" or torch.backends.cudnn.allow_tf32)
        return stock(*arguments, **options)

    model = tiny("qwen3_5_text")
    loss, _ = reference.sft(model, TEXT_ROWS)
    # transformers binds the function as it does at import, to a package whose kernel takes the CPU for a GPU.
    tf32, stock = [], getattr(modeling_qwen3_5, stock_name)
    monkeypatch.setitem(sys.modules, package, SimpleNamespace(**{function: kernel}))
    monkeypatch.delitem(hub_kernels._KERNELS_INTERNAL_PATH_MAPPINGS, function, raising=False)
    monkeypatch.setitem(hub_kernels._PACKAGE_SUPPORTED_DEVICES, package, ("cpu",))
    bound = hub_kernels.use_kernel_func_from_hub_with_fallback(function, package)(in_torch)
    monkeypatch.setattr(modeling_qwen3_5, stock_name, bound)
    with pytest.raises(PackageCalled):
        reference.sft(model, TEXT_ROWS)

    config = load_config(
        model_name_or_path=str(model), finetuning_type="full", global_batch_size=64, **dataset(TEXT_ROWS)
    )
    policy = assembly.make_policy(config)
    records, _ = next(assembly.make_sampler(config, policy.source, 1).training_rows())
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    step, _ = unsharded_step(config, policy, records, torch.device("cpu"), torch.float32, Choices())
    assert step.loss == pytest.approx(loss, rel=1e-5)
    assert tf32 and not any(tf32)
