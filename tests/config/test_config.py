from pathlib import Path

import pytest

from mmsp.config import load_config, parse_arguments
from mmsp.config.notices import training_notices
from mmsp.errors import UserError


def test_overrides_in_every_spelling(tmp_path):
    path = tmp_path / "lr=1.yaml"
    path.write_text("learning_rate: 1e-5\ntemplate: null\ndataset: a, b\nseed: 1\nimage_resolution: 4096\n")
    arguments = ["seed=2", "--bf16", "--cutoff_len", "99", "--plot_loss", "False", "--local_rank=3", "output_dir=007"]
    config = parse_arguments([str(path), *arguments, "lr_scheduler_kwargs={min_lr: 0.1}"])
    assert (config.learning_rate, config.template, config.dataset, config.seed) == (1e-5, None, ("a", "b"), 2)
    assert (config.bf16, config.cutoff_len, config.plot_loss, config.output_dir) == (True, 99, False, "007")
    assert (config.image_max_pixels, config.lr_scheduler_kwargs) == (4096, {"min_lr": 0.1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learning_rat=1"], "Unknown key learning_rat. Did you mean learning_rate?"),
        (["cutoff_len=long"], "cutoff_len is 'long'"),
        (["learning_rate=nan"], "learning_rate is 'nan'"),
        (["sequence_parallel_size=0"], "sequence_parallel_size is '0'"),
        (["quantization_bit=8"], "quantization_bit is '8': mmsp does not support any quantisation but 4"),
        (["stage=ppo"], "stage is 'ppo'"),
        (["video_min_pixels=900", "video_max_pixels=800"], "video_min_pixels"),
        (["image_resolution=980"], "image_resolution is 980.* a side.* image_max_pixels: 960400"),
        (["video_resolution=128"], "video_max_pixels: 16384"),
        (["dataset=" + "[" * 700 + "]" * 700], "dataset on the command line is nested more than 64 levels"),
        (["absent.yaml"], "Cannot read the config absent.yaml"),
        (["a.yaml", "b.yaml"], r"Unexpected argument number 2 \(b.yaml\)"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        parse_arguments(arguments)


@pytest.mark.parametrize(
    "text",
    [
        "a: [",
        "- a list",
        "",
        "run_name: 2024-13-45",
        "lr_scheduler_kwargs: &a {a: *a}",
        *("lr_scheduler_kwargs: " + "{a: " * depth + "}" * depth for depth in (100, 700)),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_config_is_named(text, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad\.yaml"):
        load_config(tmp_path / "bad.yaml")


def test_a_key_that_changes_nothing_gets_a_notice():
    (notice,) = load_config(flash_attn="fa2", use_galore=False).notices
    assert notice.startswith("flash_attn")


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("finetuning_type=full lora_rank=8 lora_target=all", "lora_rank and lora_target change nothing"),
        ("adapter_name_or_path=a lora_rank=4 lora_dropout=0.1", "lora_rank changes nothing: the adapter"),
        ("stage=dpo lora_dropout=0.1", "lora_dropout"),
        ("pref_beta=0.1", "pref_beta changes nothing: stage is sft"),
        ("stage=kto pref_beta=0.2 pref_loss=ipo", "pref_loss changes"),
        ("stage=dpo simpo_gamma=1", "simpo_gamma"),
        ("stage=dpo pref_loss=orpo ref_model=a", "ref_model"),
        ("stage=dpo kto_chosen_weight=2", "kto_chosen_weight"),
        ("train_mm_proj_only=true freeze_vision_tower=false", "freeze_vision_tower"),
        ("model_name_or_path=. model_revision=v2", "model_revision"),
        ("stage=pt default_system=S", "default_system"),
        ("stage=dpo mask_history=true", "mask_history"),
        ("template=qwen2_vl enable_thinking=false", "enable_thinking"),
        ("template=qwen3_5_nothink", "With the template qwen3_5_nothink, each prompt ends in an empty"),
        ("stage=rm packing=true", "packing"),
        ("packing=false neat_packing=true", "packing"),
        ("tokenized_path=a max_samples=3", "max_samples"),
        ("global_batch_size=8 gradient_accumulation_steps=2", "gradient_accumulation_steps"),
        ("max_steps=5 num_train_epochs=1", "num_train_epochs"),
        ("warmup_steps=5 warmup_ratio=0.1", "warmup_ratio"),
        ("lr_scheduler_type=constant warmup_steps=5", "warmup_steps"),
        ("lr_scheduler_type=constant lr_scheduler_kwargs={}", "lr_scheduler_kwargs"),
        ("optim=sgd adam_beta2=0.9", "adam_beta2"),
        ("do_train=false val_size=1 learning_rate=1", "learning_rate"),
        ("sequence_parallel_size=2 sequence_parallel_ring_degree=2", "sequence_parallel_ring_degree"),
        ("sequence_parallel_mode=ulysses", "sequence_parallel_mode"),
        ("plan_solver=milp", "plan_solver"),
        ("save_memory=true gradient_checkpointing=false", "gradient_checkpointing"),
        ("val_size=1 eval_strategy=epoch eval_steps=5", "eval_steps"),
        ("save_strategy=epoch save_steps=5", "save_steps"),
        ("run_name=a", "run_name"),
        ("image_dir=a media_dir=b", "image_dir changes nothing: media_dir"),
        ("seed=1 --seed 2", "The command line has seed more than once"),
        ("image_resolution=4096", "image_resolution is read as an area"),
        ("image_max_pixels=1280", "image_max_pixels is an area"),
        ("max_grad_norm=null", "max_grad_norm is null, so it has its default"),
    ],
)
def test_a_key_without_effect_in_its_config_gets_a_notice(line, start):
    (notice,) = parse_arguments(line.split()).notices
    assert notice.startswith(start)


def test_a_key_written_twice_gets_a_notice_and_an_override_wins_over_both_names(tmp_path):
    (path := tmp_path / "twice.yaml").write_text("seed: 1\nmedia_dir: a\nimage_dir: b\nseed: 2\n")
    config = load_config(path, media_dir="c")
    assert (config.seed, config.media_dir) == (2, "c")
    assert config.notices[0] == f"The config {path} has seed more than once, and only the last counts."


def test_notices_about_the_environment_the_model_and_other_commands(monkeypatch):
    monkeypatch.setenv("VIDEO_MAX_PIXELS", "50176")
    config = load_config(video_fps=1, world_size=8)
    assert [notice.split()[3] for notice in config.notices] == ["VIDEO_MAX_PIXELS"]
    for sees_media, keys in ((True, ["world_size"]), (False, ["video_fps", "world_size"])):
        assert [notice.split()[0] for notice in training_notices(config, sees_media)] == keys


def test_a_null_enable_thinking_is_kept_and_reaches_the_ranks():
    assert load_config().enable_thinking == "auto"
    assert load_config(**parse_arguments(["enable_thinking=null"]).stated()).enable_thinking is None


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/*.yaml")), ids=lambda path: path.name)
def test_examples_load(path):
    config = load_config(path)
    assert config.model_name_or_path and config.dataset and config.output_dir
    assert not config.notices
