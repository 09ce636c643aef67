"""Which kernels a run takes, on simulated GPUs that are made slow, wrong or unlike each other."""

import os
import subprocess
import sys
import sysconfig
from functools import partial

import pytest
import torch

import simulated
from mmsp.attention.kernels.cudnn import CudnnKernel
from mmsp.attention.kernels.tiling import SHORT_TILES
from mmsp.config import load_config
from mmsp.distributed.device import local_device
from mmsp.distributed.sizes import ParallelSizes
from mmsp.distributed.world import join_world
from mmsp.errors import RankFailure, UserError
from mmsp.kernel_choice import attention, choice, triton_probe
from mmsp.kernel_choice.measuring import Rejected
from mmsp_models.layers import operators
from mmsp_models.weights.source import Source
from simulated.attention import OPERATORS, aten
from stock import reference
from support import fla_stand_in, watchers
from support.data import MEDIA_ROWS, chat
from support.fla_stand_in import Call
from support.ranks import on_ranks
from support.runs import assert_exact, train

pytestmark = pytest.mark.ranks

VL = "qwen2_5_vl"
MANY_TOKENS = 1e13  # A long run even for a tiny model.


def said_of_kernels():
    return watchers._calls(choice, "say", str)


def _choose(folder, dtype, keys, fault, tokens):
    lines = said_of_kernels()
    if fault:
        fault()
    with join_world(60) as world:
        try:
            choice.choose_kernels(load_config(**keys), Source(folder), dtype, world, training_tokens=tokens)
        except (UserError, RankFailure) as error:
            lines.append(f"error: {error}")
    return "\n".join(lines[1:])


@pytest.fixture
def choose(tiny):
    """What the ranks say, which must be the same on all."""

    def said(fault=None, world=1, dtype=torch.bfloat16, family=VL, tokens=0, **keys):
        keys = {"enable_liger_kernel": False} | keys
        (text,) = set(on_ranks(world, _choose, str(tiny(family)), dtype, keys, fault, tokens, device="simulated"))
        return text

    return said


def slow_cudnn(rank=0):
    if os.environ["RANK"] == str(rank):
        simulated.STATE.flops["cudnn"] = 100e12


def wrong_flash(rank=0):
    """Its backward pass takes each block for the whole of the softmax."""

    def backward(grad, q, k, v, out, lse, *rest, scale):
        out, lse, *_ = OPERATORS[aten._flash_attention_forward](q, k, v, *rest[:6], False, scale)
        return right(grad, q, k, v, out, lse, *rest, scale=scale)

    if os.environ["RANK"] == str(rank):
        right, OPERATORS[aten._flash_attention_backward] = OPERATORS[aten._flash_attention_backward], backward


def no_cudnn():
    def fail(*_, **__):
        raise RuntimeError("cuDNN Frontend error:\nno execution plan")

    OPERATORS[aten._scaled_dot_product_cudnn_attention] = fail


def cudnn_fails_once():
    def fail(*_, **__):
        OPERATORS[aten._scaled_dot_product_cudnn_attention] = right
        raise OSError("Stale file handle")

    right = OPERATORS[aten._scaled_dot_product_cudnn_attention]
    OPERATORS[aten._scaled_dot_product_cudnn_attention] = fail


def cudnn_breaks_the_second_gpu():
    def fail(*_, **__):
        torch.get_device_module(local_device(0)).synchronize = fail
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    if os.environ["RANK"] == "1":
        OPERATORS[aten._scaled_dot_product_cudnn_attention] = fail


def only_efficient():
    wrong_flash()
    no_cudnn()


def turing():
    simulated.STATE.major = 7


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fault": partial(slow_cudnn, 1), "world": 2}, ["kernel: flash.", "cudnn. It took 3."]),
        (
            {"fault": partial(wrong_flash, 1), "world": 2},
            ["and efficient for the rest", "flash. It failed the self-check on blocks of odd sizes", "(on rank 1)"],
        ),
        ({"fault": no_cudnn}, ["kernel: flash.", "failed with RuntimeError: cuDNN Frontend error: no execution plan."]),
        ({"fault": cudnn_fails_once}, ["cudnn for long blocks"]),
        (
            {"fault": cudnn_breaks_the_second_gpu, "world": 2},
            ["error: The GPU of rank 1 stopped working when the attention kernel cudnn failed", "illegal memory"],
        ),
        ({"fault": only_efficient, "tokens": MANY_TOKENS}, ["error: Attention", "set attention_kernel: efficient."]),
        (
            {"fault": turing, "dtype": torch.float16, "tokens": MANY_TOKENS},
            ["kernel: efficient.", "compute capability 8.0", "Fused operators"],
        ),
        ({"fault": slow_cudnn, "attention_kernel": "cudnn"}, ["cudnn for long blocks (0.", "(attention_kernel)"]),
        ({"attention_kernel": "efficient"}, ["kernel: efficient (attention_kernel).", "none (enable_liger_kernel)"]),
        ({"attention_kernel": "fa3", "world": 2}, ["error: attention_kernel is fa3, but fa3 is not installed."]),
        (
            {"attention_kernel": "cudnn", "dtype": torch.float32},
            ["error: attention_kernel is cudnn, but cudnn needs bf16"],
        ),
    ],
)
def test_all_ranks_take_the_fastest_attention_that_works_or_the_one_asked_for(options, expected, choose):
    said = choose(**options)
    assert all(part in said for part in expected), said


def no_fla():
    sys.modules["fla"] = None


def triton_fails():
    def fail(device):
        raise subprocess.CalledProcessError(1, "gcc")

    fla_stand_in.install()
    triton_probe.launch = fail


def no_compiler():
    triton_fails()
    os.environ["CC"] = "absent-cc"


def no_headers():
    triton_fails()
    os.environ["CC"] = sys.executable
    sysconfig.get_path = lambda name: "/absent"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fault": fla_stand_in.install, "tokens": MANY_TOKENS}, ["Linear attention kernel: flash-linear-attention."]),
        ({"fault": partial(fla_stand_in.install, error=0.2)}, ["MUCH SLOWER. flash-linear-attention failed the self"]),
        (
            {"fault": no_fla, "tokens": MANY_TOKENS},
            ["error: This run's linear attention", 'pip install ".[fla]"', "set linear_attention_kernel: torch"],
        ),
        (
            {"fault": no_fla, "tokens": MANY_TOKENS, "linear_attention_kernel": "torch"},
            ["plain torch (linear_attention_kernel)", "Fused operators"],
        ),
        (
            {"fault": no_compiler, "linear_attention_kernel": "fla"},
            ["error: linear_attention_kernel is fla, but", "no C compiler (absent-cc)"],
        ),
        (
            {"fault": no_headers, "enable_liger_kernel": None},
            ["MUCH SLOWER", "Fused operators: none. torch.compile needs Triton", "/absent/Python.h is missing"],
        ),
        (
            {
                "fault": no_compiler,
                "family": "qwen4_exp_text",
                "tokens": MANY_TOKENS,
                "linear_attention_kernel": "torch",
            },
            ["error: This run's sparse attention", "set sparse_attention_kernel: torch"],
        ),
        (
            {
                "fault": no_compiler,
                "family": "qwen4_exp_text",
                "tokens": MANY_TOKENS,
                "linear_attention_kernel": "torch",
                "sparse_attention_kernel": "torch",
            },
            ["Sparse attention kernel: plain torch (sparse_attention_kernel)"],
        ),
    ],
)
def test_plain_torch_replaces_a_kernel_only_in_a_short_run_or_if_asked(options, expected, choose):
    said = choose(**{"family": "qwen3_5_text", "attention_kernel": "flash"} | options)
    assert all(part in said for part in expected), said


def _calls_of_fla(folder, sizes, needs):
    calls = fla_stand_in.install()
    keys = load_config(attention_kernel="flash", enable_liger_kernel=False)
    with join_world(60, sizes) as world:
        choice.choose_kernels(keys, Source(folder), torch.bfloat16, world, **needs)
    return calls


def test_a_nodes_first_rank_tunes_fla_on_a_full_tile_and_only_as_the_run_will_call_it(tiny):
    folder = str(tiny("qwen3_5_text", divides=True))
    first, second = on_ranks(2, _calls_of_fla, folder, ParallelSizes(tensor=2), {}, device="simulated")
    tile = 2 * SHORT_TILES.causal[0]
    tuned = [Call(tile, sequences, 2, width, width == 16) for sequences in (1, 2) for width in (16, 32)]
    assert first == tuned + second
    assert len(second) == 4 and all(call.tokens < tile for call in second)

    needs = {"gradients": False, "shares_prefixes": False}
    (calls,) = on_ranks(1, _calls_of_fla, folder, ParallelSizes(), needs, device="simulated")
    assert {(call.width, call.has_gradients) for call in calls} == {(16, False)}


def test_the_operators_of_qwen3_5_can_be_fused(choose):
    said = choose(family="qwen3_5", enable_liger_kernel=True)
    assert "Not used: fused" not in said and all(name in said for name in ("convolution", "gated RMSNorm", "rope"))


def _cudnn_on_any_shape():
    with pytest.raises(Rejected, match=r"192 keys .* low logits: a gradient is not finite"):
        attention.check(CudnnKernel(), attention._SHORT_CASES, (4, 2, 16), local_device(0), torch.bfloat16)


def test_the_self_check_finds_the_nan_of_cudnn_on_192_keys():
    on_ranks(1, _cudnn_on_any_shape, device="simulated")


def a_wrong_and_a_slow_operator():
    def slow(x, cos, sin, rope=operators._rope.plain):
        simulated.STATE.seconds += 1
        return rope(x, cos, sin)

    operators.swiglu.forward.plain = lambda gate, up, constants: gate.relu() * up
    operators._rope.plain = slow


@pytest.mark.parametrize("forced", [None, True])
def test_an_operator_is_fused_if_it_is_right_and_faster_or_asked_for(forced, choose):
    said = choose(a_wrong_and_a_slow_operator, enable_liger_kernel=forced).splitlines()
    (fused,) = (line for line in said if line.startswith("Fused"))
    assert "RMSNorm" in fused and "loss" in fused and "SwiGLU" not in fused and ("rope" in fused) == bool(forced)
    assert any("fused SwiGLU. It failed the self-check" in line for line in said)
    assert any("fused rope. It took" in line for line in said) != bool(forced)


def with_dynamo():
    """Returns, for each step, the number of graphs that had been compiled before it."""
    from torch._dynamo.testing import CompileCounter

    from mmsp.trainer.step import Step

    simulated.STATE.compiler = counter = CompileCounter()
    watchers.small_chunks_and_offloads()
    return watchers._calls(Step, "train", lambda *_: (counter.frame_count, simulated.STATE.compiled_calls.copy()))


def test_changing_lengths_compile_nothing_after_start_up(tiny, dataset, tmp_path):
    rows = [*MEDIA_ROWS, chat("<video>", "a" * 200, videos=["one.mp4"]), chat("a" * 93, "b")]
    keys = dataset(rows) | {"bf16": True, "global_batch_size": 1, "max_steps": len(rows) + 1, "learning_rate": 0}
    (steps,) = train(1, tiny(VL), tmp_path, with_dynamo, "simulated", enable_liger_kernel=True, **keys).watched
    graphs, calls = zip(*steps, strict=True)
    assert len(set(graphs)) == 1 and 9 <= graphs[0] <= 30
    assert set(calls[-1] - calls[0]) == set(calls[0])  # Training called every compiled function.


def recorded():
    from mmsp.trainer.step import Step

    state = simulated.STATE
    watchers._calls(Step, "train", lambda *_: (state.pairs.clear(), state.unaligned_widths.clear()))
    return state


def test_a_step_uses_what_was_chosen_and_pads_the_towers_mlp(tiny, mixed, tmp_path):
    keys = mixed("sft") | {"bf16": True, "watch": recorded, "device": "simulated"}
    (fused,), (plain,) = (
        train(1, tiny(VL), tmp_path / name, **keys, **options).watched
        for name, options in {"fused": {}, "plain": {"enable_liger_kernel": False, "attention_kernel": "flash"}}.items()
    )
    assert fused.pairs["cudnn"] and fused.pairs["flash"] and not plain.pairs["cudnn"]
    assert plain.unaligned_widths[44] and not fused.unaligned_widths[44]
    assert not plain.compiled_calls


def test_on_the_cpu_the_keys_get_a_notice(tiny, media, dataset, tmp_path):
    keys = dataset(MEDIA_ROWS[3:]) | {"attention_kernel": "cudnn", "enable_liger_kernel": True}
    result = train(1, tiny(VL), tmp_path, said_of_kernels, **keys)
    assert result.watched[0][1:] == [
        "attention_kernel applies only to GPUs.",
        "enable_liger_kernel applies only to GPUs.",
    ]
    assert_exact(result, tiny(VL), reference.sft(tiny(VL), MEDIA_ROWS[3:], media))
