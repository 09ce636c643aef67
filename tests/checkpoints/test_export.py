"""`mmsp.export`, and the stored formats of earlier versions."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoProcessor

from mmsp import export
from mmsp.checkpoints import export_dir
from mmsp.checkpoints.model_files.editing import ModelFiles
from mmsp_processors.store.reading import Store
from stock import reference
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.ranks import CONTEXT
from support.runs import flags, train

VL = "qwen2_5_vl"
STEP = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 2, "save_steps": 2}
FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.mark.ranks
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


@pytest.fixture(scope="module")
def merging(tiny, tmp_path_factory):
    """The arguments that merge an adapter, without `export_dir`."""
    adapter = reference.make_adapter(tiny("qwen3"), tmp_path_factory.mktemp("adapter"))
    return flags({"model_name_or_path": tiny("qwen3"), "adapter_name_or_path": adapter})


def test_an_empty_folder_is_filled_in_place(merging, tmp_path):
    """A mount point cannot be replaced, and a link must not be."""
    volume = tmp_path / "volume"
    (volume / "lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to(volume)
    inode = volume.stat().st_ino
    assert export.main([*merging, f"export_dir={tmp_path}/link"]) == 0
    assert (tmp_path / "link").is_symlink() and volume.stat().st_ino == inode
    assert reference.load(volume).num_parameters() and not list(volume.glob(".*"))


def test_a_destination_that_cannot_work_is_refused_before_anything_is_read(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    with export_dir.filling_export_dir(tmp_path / "busy"):
        for name, message in (
            ("file", "is not empty"),
            ("file/below", "Not a directory"),
            ("loop", "Cannot write to"),
            ("busy", "Another export is writing"),
        ):
            assert export.main(["model_name_or_path=never/read", f"export_dir={tmp_path / name}"]) == 2
            assert message in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["file", "loop"]


def _export_with_fault(arguments, fault, errors):
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    if fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    elif fault == "killed while moving":
        replace = Path.replace
        Path.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
    else:
        ModelFiles.write = lambda *_: os.kill(os.getpid(), fault)
    os._exit(export.main(arguments))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("fault", "pickled", "status"),
    [
        ("full", False, 2),
        ("full", True, 2),
        (signal.SIGTERM, False, 143),
        (signal.SIGINT, False, 130),
        (signal.SIGKILL, False, -9),
        ("killed while moving", False, -9),
    ],
)
def test_a_failed_export_leaves_nothing_in_the_way(fault, pickled, status, merging, tmp_path):
    target = tmp_path / "new/export"
    arguments = [*merging, f"export_dir={target}", f"export_legacy_format={pickled}"]
    process = CONTEXT.Process(target=_export_with_fault, args=(arguments, fault, tmp_path / "errors"))
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == status
    if fault == "full":
        (message,) = [line for line in (tmp_path / "errors").read_text().splitlines() if "so far." not in line]
        assert message.startswith(f"mmsp: error: Cannot write export_dir {target}: File too large.")
    if status > 0:
        assert os.listdir(tmp_path) == ["errors"]
    else:
        assert os.listdir(target) and not (target / "config.json").exists()
        assert export.main(arguments) == 0
        assert reference.load(target).num_parameters() and not list(target.glob(".*"))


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


@pytest.mark.ranks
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
    keys = {"model_name_or_path": folder / "model", "resume_from_checkpoint": checkpoint}
    assert export.main(flags(keys | {"export_dir": tmp_path / "export"})) == 0
    dcp_to_torch_save(checkpoint, tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt")
    untrained = dict(reference.load(folder / "model").named_parameters())
    for name, weight in reference.load(tmp_path / "export").named_parameters():
        assert torch.equal(weight, state[f"weights/adapter.model.{name}"]) and not torch.equal(weight, untrained[name])
