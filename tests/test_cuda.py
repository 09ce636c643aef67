"""The promise on GPUs, at every degree that the machine has GPUs for."""

import pytest
import torch

from support import reference
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import assert_promise, train

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[1, 2, 4])
def degree(request):
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return request.param


def _exact_convolutions():
    torch.backends.cudnn.allow_tf32 = False


@pytest.mark.parametrize(
    ("family", "rows"), [("qwen2_vl", MEDIA_ROWS), ("qwen2_5_vl", MEDIA_ROWS), ("qwen3", TEXT_ROWS)]
)
def test_fp32(family, rows, degree, tiny, media, dataset, tmp_path):
    keys = dataset(rows) | {"sequence_parallel_size": degree}
    result = train(degree, tiny(family), tmp_path / "out", watch=_exact_convolutions, cuda=True, **keys)
    assert_promise(result, tiny(family), reference.sft(tiny(family), rows, media))


def test_bf16(degree, tiny, media, dataset, tmp_path):
    keys = dataset(MEDIA_ROWS) | {"sequence_parallel_size": degree, "bf16": True}
    (line,) = train(degree, tiny("qwen2_5_vl"), tmp_path / "out", cuda=True, **keys).log
    loss, gradients = reference.sft(tiny("qwen2_5_vl"), MEDIA_ROWS, media)
    assert line["loss"] == pytest.approx(loss, rel=5e-3)
    assert line["grad_norm"] == pytest.approx(torch.stack([g.norm() for g in gradients.values()]).norm(), rel=0.05)
