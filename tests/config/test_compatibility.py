"""What LLaMA-Factory's parser takes, mmsp takes."""

import dataclasses
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from transformers import Seq2SeqTrainingArguments

from mmsp.commands.entry import run_command
from mmsp.config import load_config, parse_arguments
from mmsp.errors import UserError
from mmsp_models.errors import ModelError
from mmsp_models.weights.source import Source
from support.runs import flags

DECLARED = yaml.safe_load((Path(__file__).parents[1] / "fixtures/declared_keys.yaml").read_text())
DECLARED |= {
    field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
    for field in dataclasses.fields(Seq2SeqTrainingArguments)
    if field.init
}
WEB_UI = """
stage: sft, do_train: true, model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct, preprocessing_num_workers: 16,
finetuning_type: lora, template: qwen2_vl, flash_attn: auto, dataset_dir: data, dataset: mllm_demo, cutoff_len: 2048,
learning_rate: 5.0e-05, num_train_epochs: 3.0, max_samples: 100000, per_device_train_batch_size: 2, packing: false,
gradient_accumulation_steps: 8, lr_scheduler_type: cosine, max_grad_norm: 1.0, logging_steps: 5, save_steps: 100,
warmup_steps: 0, enable_thinking: true, report_to: none, output_dir: saves/a, fp16: true, plot_loss: true,
trust_remote_code: true, ddp_timeout: 180000000, include_num_input_tokens_seen: true, optim: adamw_torch,
adapter_name_or_path: saves/b, quantization_bit: 4, quantization_method: bnb, double_quantization: true, lora_rank: 8,
lora_alpha: 16, lora_dropout: 0, lora_target: all, loraplus_lr_ratio: 16, use_dora: true, use_unsloth: true,
pissa_init: false, use_swanlab: true, swanlab_project: llamafactory, swanlab_run_name: '', swanlab_mode: cloud,
freeze_vision_tower: true, image_max_pixels: 589824, val_size: 0.1, eval_strategy: steps, per_device_eval_batch_size: 2
"""


def test_every_declared_key_loads_at_its_default_alone_together_and_as_text():
    assert len(DECLARED) > 400
    for key, value in DECLARED.items():
        load_config(**{key: value})
    assert load_config(**DECLARED).stated() == parse_arguments(flags(DECLARED)).stated()


def test_a_config_of_the_web_ui(tmp_path):
    (tmp_path / "ui.yaml").write_text(f"{{{WEB_UI}}}")
    config = load_config(tmp_path / "ui.yaml")
    assert (config.quantization_bit, config.trackers, config.engine_name) == (4, ["swanlab"], "replicated")
    assert any(notice.startswith("use_unsloth changes nothing") for notice in config.notices)


def test_the_spellings_of_hf_argument_parser_and_omegaconf(tmp_path):
    stated = {"lr_scheduler_kwargs": '{"num_cycles": 2}', "deepspeed": {"zero_optimization": {"stage": 2}}}
    (path := tmp_path / "config.json").write_text(json.dumps(stated, indent="\t"))
    line = "--report_to wandb tensorboard --no_freeze_vision_tower --no-do-sample --bf16 t --lora_alph 4 --max_step=-1"
    config = parse_arguments(
        [str(path), *line.split(), "--include_num_input_tokens_seen", "all", "--optim", "adamw_hf"]
    )
    assert config.stated() == stated | {
        "lr_scheduler_kwargs": {"num_cycles": 2},
        "report_to": ["wandb", "tensorboard"],
        **{"freeze_vision_tower": False, "do_sample": False, "bf16": True, "lora_alpha": 4, "max_steps": -1},
        **{"include_num_input_tokens_seen": "all", "optim": "adamw_torch"},
    }
    (path := tmp_path / "config.yaml").write_text("lr_scheduler_kwargs: {min_lr: 1e-6}\nnew_special_tokens: '[A],[B]'")
    config = parse_arguments([str(path), "lr_scheduler_kwargs.num_cycles=1.5", "add_tokens=[C]"])
    assert config.lr_scheduler_kwargs == {"min_lr": 1e-6, "num_cycles": 1.5}
    assert (config.add_special_tokens, config.add_tokens) == (("[A]", "[B]"), ("[C]",))


def test_all_problems_are_reported_at_once_each_on_its_line(capsys):
    line = "use_galore=true lora_rnak=4 num_beams=4 stage=ppo cutoff_len=long optim=lion_8bit bf16=true fp16=true"
    assert run_command(print, "", [*line.split(), "finetuning_type=full", "quantization_bit=4"]) == 2
    lines = capsys.readouterr().err.splitlines()
    starts = ["use_galore", "Unknown", "num_beams", "stage", "cutoff_len", "optim", "Set", "quantization_bit"]
    assert [line.split()[2] for line in lines] == starts
    assert "Did you mean lora_rank?" in lines[1] and lines[3].endswith("support PPO. Use stage grpo, dpo or kto.")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optim=adamw_8bit engine=fsdp", "needs engine: replicated"),
        ("quantization_bit=4 adapter_name_or_path=a,b", "cannot be merged"),
        ("quantization_bit=4 deepspeed=z2.json", "Remove deepspeed"),
        ("quantization_bit=4 quantization_method=hqq", "but that of bitsandbytes"),
        ("template=qwen3_5 tool_format=qwen", "tool_format"),
        ("streaming=true", "needs max_steps"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(UserError, match=message):
        parse_arguments(line.split())


def test_a_token_reaches_its_library_and_no_record(monkeypatch):
    from huggingface_hub import get_token

    monkeypatch.setenv("HF_TOKEN", "earlier")
    seen = []
    run_command(
        lambda config: seen.extend([config, get_token()]), "", ["hf_hub_token=hf_secret", "hub_token=hf_secret"]
    )
    config, token = seen
    assert token == "hf_secret" and "hf_secret" not in str([config, config.model_dump(), config.notices])


def test_a_model_comes_from_modelscope_if_asked(tiny, monkeypatch):
    monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(ModelError, match="downloaded from ModelScope, which needs"):
        Source("Qwen/Qwen3-8B").folder  # noqa: B018
    calls = []

    def download(name, revision, cache_dir, allow_patterns):
        calls.append((name, revision, cache_dir))
        return str(tiny("qwen3"))

    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=download))
    assert Source("Qwen/Qwen3-8B", "main", "cache").files == [tiny("qwen3") / "model.safetensors"]
    assert set(calls) == {("Qwen/Qwen3-8B", "master", "cache")}
