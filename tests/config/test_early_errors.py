"""A mistake in a config is reported before torch is imported."""

import json

import pytest

from mmsp.__main__ import COMMANDS
from mmsp.attention.modes import MODES
from mmsp.config import load_config, mistakes
from mmsp.config.paths import check_paths
from mmsp.errors import UserError
from support.runs import command

# It runs each command line as `mmsp` does, and then says whether any has imported torch.
SCRIPT = """
import contextlib, json, os, sys
from mmsp.__main__ import main
os._exit = sys.exit
for line in json.loads(sys.argv[1]):
    sys.argv = ["mmsp", *line.split()]
    with contextlib.suppress(SystemExit):
        main()
print("torch" in sys.modules)
"""
GOOD = "model_name_or_path=a/b output_dir=out export_dir=export sequence_parallel_mode=usp"
WITH_MODEL = set(COMMANDS) - {"score", "compare", "serve"}
MISTAKES = {
    **{f"{name} {GOOD} lora_rnak=1": "Unknown key lora_rnak" for name in COMMANDS},
    **{f"{name} --model ./absent": "model ./absent is not a local folder" for name in WITH_MODEL},
    **{f"{name} {GOOD} dataset=absent": "dataset absent is neither" for name in WITH_MODEL - {"chat", "export"}},
    f"train {GOOD} sequence_parallel_mode=ring-flash-attn": "wrong gradients in fp32",
    f"train {GOOD} template=llama3": "template: llama3 is not one of",
    f"train {GOOD} deepspeed=zero4": "deepspeed zero4 is neither",
    f"train {GOOD} stage=dpo ref_model=/absent": "ref_model /absent",
    f"train {GOOD} resume_from_checkpoint=absent": "resume_from_checkpoint absent",
    f"train {GOOD} eval_metrics=absent.py:f": "absent.py, which does not exist",
    f"train {GOOD} eval_metrics=iou": "Is miou meant",
    f"train {GOOD}": "lacks dataset",
    f"chat {GOOD} video=absent.mp4": "absent.mp4 is not a file",
    "chat": "lacks model_name_or_path",
    "export --adapters run/checkpoint-1": "adapters run/checkpoint-1 is not a local folder",
}


@pytest.mark.ranks
@pytest.mark.quick
def test_no_command_imports_torch_for_a_mistake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    done = command("-c", SCRIPT, json.dumps(list(MISTAKES)))
    errors = [line for line in done.stderr.splitlines() if line.startswith("mmsp: error")]
    assert [(wanted, said) for wanted, said in zip(MISTAKES.values(), errors, strict=True) if wanted not in said] == []
    assert done.stdout.split() == ["False"]


def test_what_a_command_can_do_without_need_not_exist(tmp_path, monkeypatch):
    (tmp_path / "mmsp_run.json").touch()
    run = {"dataset": "gone", "output_dir": str(tmp_path)}
    check_paths(load_config(**run), "train")
    check_paths(load_config(dataset="gone", tokenized_path=str(tmp_path)), "train")
    check_paths(load_config(model_name_or_path="/gone", deepspeed="gone.json", **run), "export")
    with pytest.raises(UserError, match="dataset gone"):
        check_paths(load_config(overwrite_output_dir=True, **run), "train")
    monkeypatch.setenv("NNODES", "2")
    check_paths(load_config(dataset="gone"), "train")


def test_a_number_of_ranks_that_does_not_divide_is_named(monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "3")
    with pytest.raises(UserError, match="sequence_parallel_size 2 does not divide"):
        check_paths(load_config(sequence_parallel_size=2), "train")


def test_the_config_knows_of_each_mode_what_its_class_says():
    for name, mode in MODES.items():
        assert mode.takes_ulysses_size == (name in mistakes.WITH_ULYSSES_SIZE)
        assert mode.exact_in_fp32 == (name not in mistakes.INEXACT_IN_FP32)
        assert mode.adapts == (name not in mistakes.OF_FIXED_SIZE)
