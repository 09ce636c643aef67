"""`mmsp.export`, and the stored formats of earlier versions."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor

from mmsp import export
from mmsp_processors.store.reading import Store
from stock import reference
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import flags, train

VL = "qwen2_5_vl"
STEP = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 2, "save_steps": 2}
FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.mark.parametrize("what", ["checkpoint", "finished"])
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (VL, {"freeze_vision_tower": True}),
        (VL, {"finetuning_type": "lora", "use_rslora": True}),
        ("qwen3", {"finetuning_type": "lora", "additional_target": "lm_head"}),
        ("qwen3", {}),
    ],
)
def test_an_export_has_the_trained_logits_and_generates(family, keys, what, tiny, media, dataset, tmp_path):
    rows = MEDIA_ROWS if family == VL else TEXT_ROWS
    folder = train(2, tiny(family), tmp_path / "out", video_maxlen=64, **dataset(rows), **STEP, **keys).folder
    which = {"resume_from_checkpoint": folder / "checkpoint-2"} if what == "checkpoint" else {"output_dir": folder}
    assert export.main(flags(which | {"export_dir": tmp_path / "export"})) == 0
    trained = reference.load_with_adapter(tiny(family), folder) if "finetuning_type" in keys else reference.load(folder)
    inputs = reference.model_inputs(tiny(family), rows[0], media)
    del inputs["labels"]
    exported = reference.load(tmp_path / "export")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs, untrained = (
        torch.cat(m.generate(**inputs, **options).logits) for m in (exported, trained, reference.load(tiny(family)))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert (ours[0] - untrained[0]).abs().max() > 0.1
    names = load_file(tmp_path / "export/model.safetensors").keys()
    assert names - {"lm_head.weight"} == load_file(tiny(family) / "model.safetensors").keys() - {"lm_head.weight"}
    if family == VL:
        processor = AutoProcessor.from_pretrained(tmp_path / "export")
        assert (processor.video_processor.max_frames, processor.video_processor.size["longest_edge"]) == (64, 65536)
        assert processor.chat_template == AutoProcessor.from_pretrained(tiny(VL)).chat_template
    assert export.main(flags(which | {"export_dir": tmp_path / "export"})) == 2


def test_a_foreign_adapter_is_merged_in_the_dtype_of_its_base(tiny, tmp_path):
    base = shutil.copytree(tiny("qwen3"), tmp_path / "base")
    reference.load(tiny("qwen3")).bfloat16().save_pretrained(base)
    adapter = reference.make_adapter(base, tmp_path / "adapter")
    assert (
        export.main(
            flags({"model_name_or_path": base, "adapter_name_or_path": adapter, "export_dir": tmp_path / "export"})
        )
        == 0
    )
    merged = reference.load_with_adapter(base, adapter).merge_and_unload().bfloat16().state_dict()
    for name, tensor in load_file(tmp_path / "export/model.safetensors").items():
        torch.testing.assert_close(tensor, merged[name])


def test_a_store_of_format_1_opens():
    store = Store(FIXTURES / "video_store")
    (span,) = store[0].streams[0].media_spans
    assert (store.manifest["version"], len(store), len(store[0].streams[0]), store[0].streams[0].targets) == (
        1,
        1,
        53,
        8,
    )
    assert (span.start, span.media.rows, span.media.columns, span.media.seconds_per_unit) == (
        7,
        3,
        2,
        pytest.approx(1.1),
    )
    assert [frame.number for frame in span.media.frames] == [0, 6, 13, 19, 26, 32]


def test_a_checkpoint_of_format_1_resumes_and_exports(tmp_path):
    folder = shutil.copytree(FIXTURES, tmp_path / "copy")
    keys = json.loads((folder / "expected.json").read_text())
    losses, checkpoint = keys.pop("losses"), folder / "checkpoint-2"
    log = train(
        1,
        folder / "model",
        tmp_path / "out",
        tokenized_path=str(folder / "store"),
        resume_from_checkpoint=str(checkpoint),
        **keys,
    ).log
    assert [line["loss"] for line in log] == pytest.approx(losses, rel=1e-4)
    assert (
        export.main(
            flags(
                {
                    "model_name_or_path": folder / "model",
                    "resume_from_checkpoint": checkpoint,
                    "export_dir": tmp_path / "export",
                }
            )
        )
        == 0
    )
    assert reference.load(tmp_path / "export").num_parameters() == reference.load(folder / "model").num_parameters()
