"""LLaMA-Factory's keys and command lines, the examples, and the public surface."""

import re
from pathlib import Path

import numpy as np
import pytest

from keys_page import render
from mmsp import api
from mmsp.__main__ import COMMANDS
from mmsp.commands.plan.job import Trial
from mmsp.commands.plan.reading import read_job
from mmsp.config import load_config, parse_arguments
from mmsp.errors import UserError
from mmsp_models.tiny import REAL_SHAPES, make_config, make_tokenizer
from stock import reference
from support.data import MEDIA_ROWS, TEXT_ROWS
from support.runs import assert_exact, command, family_of, read_log, train

ROOT = Path(__file__).parents[1]
RENAMED = {
    "image_resolution": ("image_max_pixels", 4096),
    "video_resolution": ("video_max_pixels", 4096),
    "image_dir": ("media_dir", "pictures"),
    "evaluation_strategy": ("eval_strategy", "no"),
    "use_unsloth_gc": ("offload_activations", True),
}
NOTICED = "flash_attn use_reentrant_gc gradient_checkpointing_kwargs trust_remote_code"
REFUSED = "quantization_bit quantization_method fp8 use_galore use_audio_in_video"


def test_a_foreign_key_is_renamed_noticed_or_refused():
    for old, (new, value) in RENAMED.items():
        assert load_config(**{old: value}).stated() == {new: value}
    for key in (*NOTICED.split(), "per_device_eval_batch_size"):
        assert [notice.split()[0] for notice in load_config(**{key: 1}).notices] == [key]
    for key in REFUSED.split():
        with pytest.raises(UserError, match=f"{key} is 8: mmsp does not support"):
            load_config(**{key: 8})


def test_the_reference_of_keys_is_current():
    assert (ROOT / "docs/keys.md").read_text() == render()


def test_every_link_in_the_docs_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("mmsp/*/README.md")]
    pages += [ROOT / folder / "README.md" for folder in ("benchmarks", "models", "processors")]
    broken = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


FACTORY_CONFIG = """
image_max_pixels: 262144
video_max_pixels: 16384
trust_remote_code: true
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: all
template: qwen2_vl
cutoff_len: 2048
max_samples: 1000
overwrite_cache: true
preprocessing_num_workers: 16
dataloader_num_workers: 4
logging_steps: 10
save_steps: 500
plot_loss: true
overwrite_output_dir: true
save_only_model: false
report_to: none
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
num_train_epochs: 3.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
bf16: true
ddp_timeout: 180000000
resume_from_checkpoint: null
"""


@pytest.mark.ranks
def test_a_llama_factory_config_through_the_api(tiny, dataset, tmp_path):
    (tmp_path / "config.yaml").write_text(FACTORY_CONFIG)
    keys = dataset(MEDIA_ROWS) | {"model_name_or_path": str(tiny("qwen2_5_vl")), "output_dir": str(tmp_path / "out")}
    api.train(api.load_config(tmp_path / "config.yaml", sequence_parallel_size=2, **keys))
    assert [line["current_steps"] for line in read_log(tmp_path / "out")] == [3]
    assert reference.load_with_adapter(tiny("qwen2_5_vl"), tmp_path / "out").peft_config["default"].r == 8


@pytest.mark.ranks
def test_a_command_line_of_flags_alone(tiny, dataset, tmp_path):
    line = """
    --local_rank=0 --stage sft --do_train --template qwen --finetuning_type full --overwrite_cache --cutoff_len 300
    --packing False --per_device_train_batch_size 1 --gradient_accumulation_steps 2 --lr_scheduler_type
    cosine_with_min_lr --lr_scheduler_kwargs {"min_lr_rate":0.1} --learning_rate 5e-6 --save_strategy epoch
    --save_only_model True --bf16 True --flash_attn fa2 --gradient_checkpointing True --dataloader_drop_last
    --plot_loss --report_to none --max_steps -1 --num_train_epochs 2 --sequence_parallel_size 2
    --sequence_parallel_mode zigzag-ring
    """
    keys = parse_arguments(line.split()).stated() | dataset(TEXT_ROWS) | {"global_batch_size": None}
    result = train(2, tiny("qwen2"), tmp_path / "out", **keys)
    assert [line["lr"] for line in result.log] == pytest.approx([5e-6, 2.75e-6])
    assert (result.folder / "checkpoint-1").is_dir()


@pytest.mark.ranks
def test_training_the_projector_alone(tiny, mixed, truth, tmp_path):
    loss, gradients = truth("sft")
    result = train(1, tiny("qwen2_5_vl"), tmp_path / "out", train_mm_proj_only=True, **mixed("sft"))
    assert_exact(result, tiny("qwen2_5_vl"), (loss, {name: g * (".merger." in name) for name, g in gradients.items()}))


def test_sharding_one_sample(tiny, media, dataset):
    config = api.load_config(
        model_name_or_path=str(tiny("qwen2_5_vl")), sequence_parallel_size=3, **dataset(MEDIA_ROWS)
    )
    shares, wanted = api.shard_sample(config, row=2), reference.model_inputs(tiny("qwen2_5_vl"), MEDIA_ROWS[2], media)
    order = np.argsort(np.concatenate([share.places for share in shares]))
    assert np.concatenate([share.ids for share in shares])[order].tolist() == wanted["input_ids"][0].tolist()
    assert len(shares) == 3 and {
        frame_pair for share in shares for _, frame_pairs in share.media for frame_pair in frame_pairs
    } == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(set(ROOT.glob("examples/*.yaml")) - set(ROOT.glob("examples/demo*"))), ids=lambda p: p.name
)
def test_each_example_is_predicted_to_fit(path, tmp_path):
    example = load_config(path)
    models = {key: getattr(example, key) for key in ("model_name_or_path", "teacher_model") if getattr(example, key)}
    for key, name in models.items():
        named = name.replace("Qwen4-35B-A3B", "-Qwen4")
        shape = next(shape for size, shape in REAL_SHAPES.items() if f"-{size}" in named)
        make_config(family_of(name), shape, make_tokenizer()).save_pretrained(tmp_path / key)
        make_tokenizer().save_pretrained(tmp_path / key)
    world = example.parallel_sizes.least_ranks if example.sp_size and not example.teacher_model else 8
    config = load_config(path, **{key: str(tmp_path / key) for key in models}, dataset=None, world_size=world)
    trial = Trial.of(read_job(config), config)
    samples_answers = example.stage in ("grpo", "gkd")
    completions = example.num_generations * (example.max_completion_length + 1) if samples_answers else 0
    assert trial.fits and trial.held_tokens <= trial.most_tokens
    assert trial.job.longest == example.cutoff_len + completions


@pytest.mark.ranks
@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_shows_an_example_without_loading_torch(name):
    done = command("-X", "importtime", "-m", "mmsp", *name.split(), "--help")
    assert done.returncode == 0 and "example: " in done.stdout and " torch\n" not in done.stderr
