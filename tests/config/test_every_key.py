"""Each key does what it is declared to do: it changes a run's result, or it is free and changes none."""

import json
import re
import shutil
from functools import cache
from itertools import count
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from mmsp.config import Config
from mmsp.config.keys.fields import OnResuming
from stock import preferences
from support import commands
from support.data import TEXT_ROWS, chat, write_dataset

pytestmark = pytest.mark.slow

BASE = {"model_name_or_path": "text", "dataset_dir": "data", "dataset": "rows", "max_steps": 2, "learning_rate": 0.01}
BASE |= {"per_device_train_batch_size": 2, "lora_target": "q_proj,v_proj", "save_strategy": "no"}
VL = {"model_name_or_path": "vl", "dataset": "media", "max_steps": 1}
VL_FULL = VL | {"finetuning_type": "full"}
TOWER = VL_FULL | {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
FREEZE = {"finetuning_type": "freeze"}
ADAPTER = {"adapter_name_or_path": "adapter"}
QLORA = {"quantization_bit": 4}
DPO = {"stage": "dpo", "dataset": "pairs"}
KTO = {"stage": "kto", "dataset": "labelled", "per_device_train_batch_size": 3}
MIXED = {"dataset": "rows,others", "disable_shuffling": True}
EPOCH = {"max_steps": -1, "num_train_epochs": 1}
# The high rate makes the later evaluations worse than the first.
BEST = {"eval_dataset": "others", "eval_steps": 1, "max_steps": 3, "learning_rate": 30, "save_strategy": "steps"}
BEST |= {"lr_scheduler_type": "constant", "optim": "sgd", "finetuning_type": "full"}
TAKES_BEST = BEST | {"load_best_model_at_end": True}

# Each key has the other keys with which it matters, and a value.
CHANGE_THE_RESULT = {
    "model_name_or_path": ({}, "other"),
    "rope_scaling": ({"cutoff_len": 100_000}, "yarn"),
    "sliding_window": ({}, 4),
    "max_window_layers": ({"sliding_window": 4}, 1),
    "adapter_name_or_path": ({}, "adapter"),
    "create_new_adapter": (ADAPTER, True),
    "inherit_settings": (ADAPTER, False),
    "ref_model": (DPO, "other"),
    "ref_model_adapters": (DPO, "adapter"),
    "ref_model_quantization_bit": (DPO | {"ref_model": "other"}, 4),
    "quantization_bit": ({}, 4),
    "quantization_type": (QLORA, "fp4"),
    "double_quantization": (QLORA, False),
    "add_tokens": ({}, "rivers"),
    "add_special_tokens": ({}, "<river>"),
    "resize_vocab": ({"model_name_or_path": "wordy", "dataset": "others"}, True),
    "stage": ({"dataset": "pairs", "stage": "dpo"}, "rm"),
    "finetuning_type": ({}, "full"),
    "freeze_trainable_layers": (FREEZE, 1),
    "freeze_trainable_modules": (FREEZE, "mlp"),
    "freeze_extra_modules": (FREEZE, "embed_tokens"),
    "lora_rank": ({}, 2),
    "lora_alpha": ({}, 3),
    "lora_dropout": ({}, 0.5),
    "lora_target": ({}, "all"),
    "use_rslora": ({}, True),
    "use_dora": ({}, True),
    "additional_target": ({}, "embed_tokens"),
    "freeze_vision_tower": (VL_FULL, False),
    "freeze_multi_modal_projector": (VL_FULL, False),
    "train_mm_proj_only": (VL_FULL, True),
    "freeze_language_model": (TOWER, True),
    "moe_aux_loss_coef": ({"model_name_or_path": "experts"}, 0.1),
    "dataset": ({}, "others"),
    "dataset_dir": ({}, "other_data"),
    "media_dir": (VL, "other_media"),
    "val_size": ({}, 1),
    "val_by_media": ({"dataset": "repeated", "val_size": 1}, False),
    "template": ({}, "qwen"),
    "default_system": ({}, "Be brief."),
    "enable_thinking": ({"template": "qwen3"}, True),
    "cutoff_len": ({}, 40),
    "max_samples": ({}, 1),
    "train_on_prompt": ({}, True),
    "mask_history": ({}, True),
    "mix_strategy": (MIXED, "interleave_over"),
    "interleave_probs": (MIXED | {"mix_strategy": "interleave_over"}, "0.01,0.99"),
    "skip_media": (VL, "large.png"),
    "skip_rows": ({}, "rows:0"),
    "image_max_pixels": (VL, 4096),
    "image_min_pixels": (VL, 50_000),
    "video_max_pixels": (VL, 1600),
    "video_min_pixels": (VL, 10_000),
    "video_fps": (VL, 3),
    "video_maxlen": (VL, 4),
    "global_batch_size": ({}, 1),
    "per_device_train_batch_size": ({}, 1),
    "gradient_accumulation_steps": ({}, 2),
    "num_train_epochs": (EPOCH, 2),
    "max_steps": ({}, 1),
    "seed": ({}, 1),
    "data_seed": ({}, 1),
    "disable_shuffling": ({"seed": 1}, True),
    "dataloader_drop_last": (EPOCH, True),
    "packing": ({}, True),
    "neat_packing": ({}, True),
    "group_by_media": (VL | {"dataset": "questions", "disable_shuffling": True}, True),
    "learning_rate": ({}, 0.02),
    "vit_lr": (TOWER, 0.1),
    "aligner_lr": (TOWER, 0.1),
    "loraplus_lr_ratio": ({}, 4),
    "lr_scheduler_type": ({}, "constant"),
    "lr_scheduler_kwargs": ({"lr_scheduler_type": "polynomial"}, {"power": 2}),
    "warmup_ratio": ({}, 0.5),
    "warmup_steps": ({}, 1),
    "optim": ({}, "sgd"),
    "weight_decay": ({}, 0.5),
    "adam_beta1": ({}, 0.5),
    "adam_beta2": ({}, 0.5),
    "adam_epsilon": ({}, 0.1),
    "max_grad_norm": ({"optim": "sgd"}, 0.001),
    "pref_loss": (DPO, "hinge"),
    "pref_beta": (DPO, 0.5),
    "pref_ftx": (DPO, 0.5),
    "dpo_label_smoothing": (DPO, 0.2),
    "simpo_gamma": (DPO | {"pref_loss": "simpo"}, 2),
    "kto_chosen_weight": (KTO, 2),
    "kto_rejected_weight": (KTO, 2),
    "bf16": ({}, True),
    "pure_bf16": ({}, True),
    "load_best_model_at_end": (BEST, True),
    "metric_for_best_model": (TAKES_BEST | {"greater_is_better": True, "compute_accuracy": True}, "accuracy"),
    "greater_is_better": (TAKES_BEST, True),
    "early_stopping_steps": (BEST, 1),
}
CHANGE_NO_RESULT = {
    "overwrite_cache": ({}, True),
    "preprocessing_num_workers": ({}, 2),
    "tokenized_path": ({}, "store"),
    "video_backend": (VL, "decord"),
    "check_media": (VL, True),
    "dataloader_num_workers": (VL, 3),
    "feature_cache_gb": (VL | {"max_steps": 2}, 0),
    "share_prefix": (DPO, False),
    "engine": ({}, "fsdp"),
    "max_tokens_per_rank": ({}, 300),
    "gradient_checkpointing": ({}, False),
    "disable_gradient_checkpointing": ({}, True),
    "full_recomputation": ({}, True),
    "offload_activations": ({}, True),
    "save_memory": ({}, True),
}


@pytest.fixture(scope="module")
def outcome(tiny, media, tmp_path_factory):
    """`outcome(keys)` trains, and returns the log's numbers and those of the saved weights."""
    home = tmp_path_factory.mktemp("keys")
    models = {"text": tiny("qwen3"), "other": tiny("qwen3", seed=1), "wordy": tiny("qwen3")}
    for name, folder in (models | {"vl": tiny("qwen2_5_vl"), "experts": tiny("qwen3_moe")}).items():
        shutil.copytree(folder, home / name)
    tokenizer = AutoTokenizer.from_pretrained(home / "wordy")
    tokenizer.add_tokens([f"unused{number}" for number in range(100)])
    tokenizer.save_pretrained(home / "wordy")
    write_data(home, media)
    runs = count()

    @cache
    def train(keys):
        folder = home / f"run{next(runs)}"
        log = commands.train(folder, **BASE | json.loads(keys))
        numbers = [line[name] for line in log for name in ("loss", "lr", "eval_loss") if name in line]
        weights = load_file(min(folder.glob("*model.safetensors")))
        return numbers + [tensor.float().abs().sum().item() for _, tensor in sorted(weights.items())]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        commands.train("adapter", **BASE | {"default_system": "Be kind."})
        yield lambda keys: train(json.dumps(keys, sort_keys=True))


def write_data(home, media):
    data = shutil.copytree(media, home / "data")
    other_media = shutil.copytree(media, home / "other_media")
    shutil.copy(other_media / "long.mp4", other_media / "short.mkv")
    others = [chat("Why?", "So."), chat("How?", "Thus.")]
    picture = chat("<image>What?", "Noise.", images=["large.png"])
    clip = chat("<video>What?", "Noise.", videos=["short.mkv"])
    labelled = [row | {"label": number != 1} for number, row in enumerate(TEXT_ROWS)]
    write_dataset(home / "other_data", others)
    write_dataset(data, TEXT_ROWS)
    write_dataset(data, others, "others")
    write_dataset(data, others * 2, "repeated")
    write_dataset(data, [picture, clip], "media")
    write_dataset(data, [picture, clip, picture], "questions")
    write_dataset(data, preferences.TEXT_PAIRS, "pairs", **preferences.PAIR_COLUMNS)
    write_dataset(data, labelled, "labelled", columns={"kto_tag": "label"})


@pytest.mark.parametrize("key", CHANGE_THE_RESULT)
def test_it_changes_the_result(key, outcome):
    others, value = CHANGE_THE_RESULT[key]
    assert Config.on_resuming(key) is not OnResuming.FREE
    assert outcome(others | {key: value}) != pytest.approx(outcome(others), rel=1e-6)


@pytest.mark.parametrize("key", CHANGE_NO_RESULT)
def test_it_changes_no_result(key, outcome):
    others, value = CHANGE_NO_RESULT[key]
    assert Config.on_resuming(key) in (OnResuming.FREE, OnResuming.LOCATION)
    assert outcome(others | {key: value}) == pytest.approx(outcome(others), rel=1e-4)


def test_every_other_key_is_set_by_a_test_that_runs_it():
    """These need ranks, a GPU, a hub, a tracker or another command, or show in other files than the weights."""
    tests = Path(__file__).parents[1]
    running = "".join(path.read_text() for path in tests.rglob("*.py") if path.parent.name != "config")
    others = Config.model_fields.keys() - CHANGE_THE_RESULT.keys() - CHANGE_NO_RESULT.keys()
    assert sorted(key for key in others if not re.search(rf"""\b{key}(=|":|"\])""", running)) == []
