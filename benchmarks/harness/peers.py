"""LLaMA-Factory and ms-swift at their fastest on two cores: one process of two threads, SDPA, no gradient
checkpointing, and a worker that decodes ahead. Each has a virtual environment of its own.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.common import HEIGHT, WIDTH
from harness.race import Contender

_SHARED = (
    "--logging_steps 1 --per_device_train_batch_size 1 --save_strategy no "
    "--report_to none --use_cpu true --dataloader_num_workers 1 --include_num_input_tokens_seen true "
    "--optim adamw_torch_fused --lora_rank 8 --lora_dropout 0"
)
# ms-swift knows Qwen's media tokens by their numbers, and would take the whole video for one token of this vocabulary.
_PLUGIN = """
from swift.template.templates.qwen import Qwen2VLTemplate
Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = {image_token_id}, {video_token_id}
"""
_REWARD_PLUGIN = """
from swift.rewards import ORM, orms

class EvenShare(ORM):
    def __call__(self, completions, response_token_ids, **_):
        return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in response_token_ids]

orms["even_share"] = EvenShare
"""


def _contender(program: Path, flags: str, keys: Mapping[str, Any], **variables: object) -> Contender:
    path = f"{program.parent}:{os.environ['PATH']}"
    return Contender(
        lambda output: [program, *f"{flags} {_SHARED} --max_steps {keys['max_steps']} --output_dir {output}".split()],
        {"OMP_NUM_THREADS": 2, "HF_HUB_OFFLINE": 1, "PYTHONPATH": "", "PATH": path} | variables,
    )


def llama_factory(environment: Path, keys: Mapping[str, Any]) -> Contender:
    frozen = keys["freeze_vision_tower"]
    flags = (
        f"train --model_name_or_path {keys['model_name_or_path']} --do_train --template qwen2_vl "
        f"--finetuning_type {keys['finetuning_type']} --dataset {keys['dataset']} --dataset_dir {keys['dataset_dir']} "
        f"--gradient_accumulation_steps 1 "
        f"--cutoff_len 16384 --video_max_pixels {HEIGHT * WIDTH} --disable_shuffling true --flash_attn sdpa "
        f"--disable_gradient_checkpointing true --freeze_vision_tower {frozen} --freeze_multi_modal_projector {frozen}"
    )
    return _contender(environment / "bin/llamafactory-cli", flags, keys)


def _swift(environment: Path, command: str, keys: Mapping[str, Any], more_plugin: str = "") -> Contender:
    model = keys["model_name_or_path"]
    frozen = keys["freeze_vision_tower"]
    plugin = keys["dataset_dir"] / "plugin.py"
    plugin.write_text(_PLUGIN.format(**json.loads(Path(model, "config.json").read_text())) + more_plugin)
    flags = (
        f"{command} --model {model} --model_type qwen2_5_vl --template qwen2_5_vl "
        f"--tuner_type {keys['finetuning_type']} --torch_dtype float32 --fp16 false --bf16 false "
        f"--dataset {keys['dataset_dir']}/rows.json --max_length 16384 "
        f"--dataset_shuffle false --train_dataloader_shuffle false --attn_impl sdpa --use_logits_to_keep true "
        f"--gradient_checkpointing false --vit_gradient_checkpointing false --check_model false "
        f"--freeze_vit {frozen} --freeze_aligner {frozen} --external_plugins {plugin}"
    )
    frames = {"VIDEO_MAX_PIXELS": HEIGHT * WIDTH, "VIDEO_MIN_PIXELS": 256, "FPS_MAX_FRAMES": 128}
    return _contender(environment / "bin/swift", flags, keys, **frames)


def ms_swift(environment: Path, keys: Mapping[str, Any]) -> Contender:
    return _swift(environment, "sft --gradient_accumulation_steps 1", keys)


def ms_swift_grpo(environment: Path, keys: Mapping[str, Any]) -> Contender:
    """A step is one row's rollouts, which it samples with `transformers`. It has no reference."""
    rollouts = keys["num_generations"]
    command = (
        f"rlhf --rlhf_type grpo --use_vllm false --reward_funcs even_share --beta 0 --loss_type dapo "
        f"--num_generations {rollouts} --gradient_accumulation_steps {rollouts} "
        f"--max_completion_length {keys['max_completion_length']} --learning_rate {keys['learning_rate']}"
    )
    return _swift(environment, command, keys, _REWARD_PLUGIN)
