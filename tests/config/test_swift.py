"""What is written for ms-swift means what it means there, and nothing else changes."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from mmsp.config import Config, load_config, parse_arguments
from mmsp.config.compatibility import SWIFT_KEYS
from mmsp.config.keys.metrics import REWARDS
from mmsp.config.notices import training_notices
from mmsp.config.swift import table
from mmsp.config.swift.variables import VARIABLES
from mmsp.errors import UserError
from mmsp.scoring.answers import Answer
from mmsp.scoring.choosing import load_function
from mmsp.scoring.functions import TrainerState, call_metric

HERE = Path(__file__).parent
COMMANDS = yaml.safe_load((HERE / "swift_commands.yaml").read_text())
DECLARED = (HERE / "swift_keys.txt").read_text().split()  # All of sft, rlhf, infer and export in ms-swift 4.6.
GRPO = "--rlhf_type grpo --per_device_train_batch_size 8"
ZERO_2 = {"zero_optimization": {"stage": 2}}


@pytest.fixture
def read(monkeypatch):
    """`read(line)` parses a line as a shell would, with the variables that stand before its keys."""
    for name in (*VARIABLES, "NPROC_PER_NODE", "NNODES", "USE_HF"):
        monkeypatch.delenv(name, raising=False)

    def parse(line, command="train"):
        words = shlex.split(line)
        while words[0].partition("=")[0].isupper():
            monkeypatch.setenv(*words.pop(0).split("="))
        return parse_arguments(words[2:] if words[0] == "swift" else words, command)

    return parse


def assert_has(config, values):
    assert {key: getattr(config, key) for key in values} == values


EXAMPLES = {
    "video": {"video_max_pixels": 50176, "video_maxlen": 12, "val_size": 0.01, "global_batch_size": 16, "bf16": True},
    "video_full": {"finetuning_type": "full", "freeze_vision_tower": False, "freeze_multi_modal_projector": False},
    "qwen3_vl_mixed": {"image_max_token_num": 1024, "video_max_token_num": 128, "packs": True, "deepspeed": ZERO_2},
    "parallel": {"global_batch_size": 32, "cutoff_len": 65536, "learning_rate": 1e-4, "lora_alpha": 32},
    "parallel_512k": {
        "rope_scaling": "yarn",
        "cutoff_len": 512000,
        "global_batch_size": 2,
        "output_dir": "output/QwQ-32B",
    },
    "parallel_dpo": {"stage": "dpo", "pref_ftx": 0.1, "global_batch_size": 8, "sequence_parallel_size": 4},
    "parallel_qwen3_5": {"global_batch_size": 32, "lora_target": ("all",), "lora_dropout": 0.05},
    "dpo": {"stage": "dpo", "image_max_pixels": 1003520, "dataset": ("swift/RLAIF-V-Dataset#20000",)},
    "kto": {"stage": "kto", "pref_beta": 0.1, "lora_dropout": 0, "preprocessing_num_workers": 4},
    "rm": {"stage": "rm", "weight_decay": 0.1, "adam_beta2": 0.95, "lr_scheduler_type": "cosine"},
    "simpo": {"pref_loss": "simpo", "pref_beta": 2, "simpo_gamma": 1, "pref_ftx": 1},
    "qlora": {"quantization_bit": 4, "default_system": "You are a helpful assistant.", "eval_schedule": "no"},
}


@pytest.mark.parametrize("name", COMMANDS)
def test_an_example_command_keeps_its_meaning_on_the_ranks(name, read):
    config = read(COMMANDS[name])
    assert_has(config, EXAMPLES[name])
    assert config.notices[0].startswith("The command is written for ms-swift")
    on_rank = load_config(**config.stated())
    assert on_rank.model_dump() == config.model_dump()
    assert on_rank.notices == ()  # It does not call a variable idle that was used, nor any default.


# Each line follows `--model m`.
TRANSLATED = {
    "--adapters a": {"adapter_name_or_path": "a", "lora_alpha": None},
    "--torch_dtype float16": {"fp16": True, "bf16": False},
    "--torch_dtype float32 --bf16 true": {"fp16": False, "bf16": True},
    "--fp16 false": {"bf16": True},
    "--max_model_len 99": {"cutoff_len": 99},
    "--quant_bits 4 --bnb_4bit_quant_type fp4 --bnb_4bit_use_double_quant false": {
        "quantization_bit": 4,
        "quantization_type": "fp4",
        "double_quantization": False,
    },
    "--load_args false --strict true": {"inherit_settings": False, "max_skipped_ratio": 0},
    "--train_type full --freeze_vit false --freeze_llm": {"learning_rate": 1e-5, "freeze_language_model": True},
    "--tuner_type lora --freeze_aligner false": {"freeze_multi_modal_projector": False, "freeze_vision_tower": True},
    "--target_modules q_proj v_proj --modules_to_save embed_tokens lm_head": {
        "lora_target": ("q_proj", "v_proj"),
        "additional_target": ("embed_tokens", "lm_head"),
    },
    "--lorap_lr_ratio 16 --router_aux_loss_coef 1e-3": {"loraplus_lr_ratio": 16, "moe_aux_loss_coef": 1e-3},
    "--dataset a.json b.json#5 seed=1": {"dataset": ("a.json", "b.json#5"), "seed": 1},
    "--val_dataset a b --split_dataset_ratio 0.1 --save_steps 7": {"eval_dataset": ("a", "b"), "eval_steps": 7},
    "--split_dataset_ratio 0.1 --save_strategy epoch": {"val_size": 0.1, "eval_schedule": "epoch"},
    "--split_dataset_ratio 0.1 --eval_strategy no": {"val_size": 0},
    r"--system 'One.\nTwo.' --max_pixels 5000": {"default_system": "One.\nTwo.", "image_max_pixels": 5000},
    "--dataset_num_proc 3 --loss_scale all": {"preprocessing_num_workers": 3, "train_on_prompt": True},
    "--loss_scale last_round+ignore_empty_think": {"mask_history": True, "enable_thinking": None},
    "--train_dataloader_shuffle false --dataset_shuffle false": {"disable_shuffling": True},
    "--dataset a b --interleave_prob 0.3 0.7 --stopping_strategy all_exhausted": {
        "interleave_probs": (0.3, 0.7),
        "mix_strategy": "interleave_over",
    },
    "--val_dataset a --early_stop_interval 2 --predict_with_generate": {
        "early_stopping_steps": 2,
        "max_new_tokens": 64,
        "metric_for_best_model": "rouge-l",
    },
    "--safe_serialization false --swanlab_token t --swanlab_exp_name n": {
        "save_safetensors": False,
        "swanlab_api_key": "t",
        "swanlab_run_name": "n",
    },
    "--beta 0.3 --loss_type hinge --rpo_alpha 1": {"stage": "dpo", "pref_loss": "hinge", "pref_beta": 0.3},
    "--rlhf_type dpo --label_smoothing 0.1 --ref_adapters r": {
        "dpo_label_smoothing": 0.1,
        "ref_model_adapters": ("r",),
    },
    "--rlhf_type simpo --cpo_alpha 0": {"pref_ftx": 0, "pref_beta": 2},
    "--rlhf_type kto --desirable_weight 2 --undesirable_weight 3": {"kto_chosen_weight": 2, "kto_rejected_weight": 3},
    f"{GRPO} --reward_funcs accuracy format --reward_weights 1 0.5 --top_k -1 --max_new_tokens 9": {
        "stage": "grpo",
        "reward_funcs": ("solution_accuracy", "format"),
        "reward_weights": (1, 0.5),
        "top_k": 0,
        "max_completion_length": 9,
        "loss_type": "grpo",
        "beta": 0.04,
        "temperature": 0.9,
        "truncation_strategy": "shorten",
    },
    f"{GRPO} --loss_type sapo --beta 0 --tau_pos 2 --tau_neg 3 --overlong_filter true --response_length 7": {
        "loss_type": "sapo",
        "beta": 0,
        "sapo_temperature_pos": 2,
        "sapo_temperature_neg": 3,
        "mask_truncated_completions": True,
        "max_completion_length": 7,
    },
    f"{GRPO} --gradient_accumulation_steps 2 --steps_per_generation 2 --generation_batch_size 16": {
        "global_batch_size": 2,
        "generation_batch_size": None,
    },
    f"{GRPO} --deepspeed zero3_offload --use_vllm true --vllm_mode colocate --loss_type cispo --adapters a": {
        "engine_name": "fsdp",
        "fsdp_offload": True,
        "epsilon_high": 0.2,
    },
    "--max_batch_size 4 --result_path out/a.jsonl": {"generation_batch_size": 4, "predict_dir": "out/a"},
    "--merge_lora false": {"export_adapter": True},
    "--to_peft_format true --load_data_args false": {"export_adapter": True},
    "--new_special_tokens [A] [B,C]": {"add_special_tokens": ("[A]", "[B,C]")},
    "--template qwen": {"template": "qwen2_vl"},
    "--template qwen2_5": {"template": "qwen"},
    "--template qwen3_thinking": {"template": None},
    "--stage pt": {"packs": False},
    "--hub_token t": {"secrets": {"MODELSCOPE_API_TOKEN": "t"}},
    "--hub_token t --use_hf true": {"secrets": {"HF_TOKEN": "t"}},
    "--stream true --model_name a b --truncation_strategy shorten": {"streaming": False, "model_name_or_path": "m"},
}


@pytest.mark.parametrize("line", TRANSLATED)
def test_a_key_is_translated(line, read):
    assert_has(read(f"--model m {line}"), TRANSLATED[line])


def test_every_key_that_works_is_tried_above():
    working = {f"--{key}" for key, listed in SWIFT_KEYS.items() if isinstance(listed.explanation, table.Becomes)}
    assert working - set(" ".join(TRANSLATED).split()) == {"--model", "--external_plugins"}


def test_every_key_of_ms_swift_is_known_and_the_table_has_no_other():
    assert len(DECLARED) > 350
    assert load_config(**dict.fromkeys(DECLARED)).stated().keys() <= {"enable_thinking"}
    assert {key for key in SWIFT_KEYS if not key.endswith("*")} - set(DECLARED) == {"train_type"}  # It is 3.x's name.
    assert not SWIFT_KEYS.keys() & Config.model_fields.keys()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tuner_type vera", "tuner_type is 'vera': mmsp does not support that tuner"),
        ("--rlhf_type ppo", "rlhf_type is 'ppo'"),
        ("--external_plugins a.py", "external_plugins is 'a.py': mmsp does not support"),
        (f"{GRPO} --external_plugins absent.py", "The plug-in absent.py cannot be read"),
        (f"{GRPO} --reward_funcs format cosine", "does not support ms-swift's reward cosine"),
        (f"{GRPO} --steps_per_generation 4", "steps_per_generation is '4': .* several steps at once"),
        (f"{GRPO} --generation_batch_size 32", "generation_batch_size is 32, and a step has 8 completions"),
        (f"{GRPO} --num_generations 3", "8 completions, which num_generations 3 does not divide"),
        (f"{GRPO} --advantage_estimator rloo", "advantage_estimator is 'rloo': mmsp does not support"),
        (f"{GRPO} --top_entropy_quantile 0.2", "top_entropy_quantile is '0.2': mmsp does not support"),
        (f"{GRPO} --scale_rewards gdpo", "scale_rewards is 'gdpo': mmsp does not support"),
        (f"{GRPO} --reward_model_plugin judge", "reward_model_plugin is 'judge': mmsp does not support"),
        (f"{GRPO} --loss_type bnpo", "loss_type is 'bnpo': mmsp does not support"),
        ("--rlhf_type dpo --loss_type sigmoid sft", "loss_type is .* a mix of losses"),
        ("--rlhf_type kto --rpo_alpha 1", "rpo_alpha is '1': It applies only to rlhf_type dpo"),
        ("--rlhf_type dpo --packing true", "packing is 'true'"),
        ("--truncation_strategy left", "truncation_strategy is 'left': mmsp does not support"),
        ("--use_chat_template false", "use_chat_template is 'false'"),
        ("--freeze_parameters_ratio 0.5", "freeze_parameters_ratio is '0.5'"),
        ("--loss_scale hermes", "loss_scale is 'hermes'"),
        ("--freeze_vit maybe", "--freeze_vit takes only true or false"),
        ("--max_length long", "max_length is 'long'"),
        ("--quant_bits 8", "quant_bits is '8': mmsp does not support"),
        ("--split_dataset_ratio 1", "split_dataset_ratio is '1'"),
        ("--gradient_accumulation_steps 0", "gradient_accumulation_steps is '0'"),
        ("--system absent.txt", "system is 'absent.txt': .* cannot be read"),
        ("--rope_scaling yarn --max_length 8 --max_model_len 9", "max_model_len is '9'"),
        ("--adapters a b", "adapters is .* several adapters"),
        ("--template llama3", "template: llama3 is not one of"),
        ("--quant_bits 4 --tuner_type full", "quant_bits has set quantization_bit. tuner_type has set finetuning_type"),
        ("--model_kwargs fps=1", "model_kwargs must be a mapping"),
        ("""--model_kwargs '{"hf_token": "abc"}'""", "model_kwargs has hf_token. Only"),
        ("""--model_kwargs '{"fps": "fast"}'""", "fps in model_kwargs is 'fast'"),
    ],
)
def test_what_would_give_another_result_is_refused_by_its_written_name(line, message, read):
    with pytest.raises(UserError, match=message):
        read(f"--model m {line}")


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("--model m", 16),
        ("NPROC_PER_NODE=3 --model m --per_device_train_batch_size 2", 18),
        ("NPROC_PER_NODE=8 --model m --sequence_parallel_size 4", 4),
        ("NPROC_PER_NODE=2 NNODES=2 --model m --gradient_accumulation_steps 3", 12),
        ("LOCAL_RANK=0 WORLD_SIZE=4 --model m --gradient_accumulation_steps 3", 12),
        ("--model m --global_batch_size 5", 5),
        (f"NPROC_PER_NODE=4 --model m {GRPO} --sequence_parallel_size 2 --num_generations 4", 8),
    ],
)
def test_a_step_has_as_many_rows_as_in_ms_swift_however_many_gpus_there_are(line, size, read):
    assert read(line).batch_size(world_size=64) == size


def test_variables_keys_and_files_override_each_other_as_in_ms_swift(read, tmp_path):
    (path := tmp_path / "sft.yaml").write_text("model: m\nENV: {FPS: 1, FPS_MAX_FRAMES: 4, MIN_PIXELS: 5000}\n")
    config = read(f"""FPS=3 FPS_MAX_FRAMES=6 {path} --model_kwargs '{{"fps_max_frames": 8}}'""")
    assert_has(config, {"video_fps": 3, "video_maxlen": 8, "image_min_pixels": 5000})
    config = read(
        "MAX_PIXELS=9000 VIDEO_MAX_PIXELS=9000 VIDEO_MAX_TOKEN_NUM=9 --model m --max_pixels 9999 --video_fps 1"
    )
    assert_has(config, {"image_max_pixels": 9000, "video_max_token_num": 9, "video_fps": 1})
    assert not config.states("video_max_pixels")
    idle = [notice.split()[3] for notice in config.notices if notice.startswith("The environment")]
    assert idle == ["VIDEO_MAX_PIXELS", "FPS"]
    with pytest.raises(UserError, match="The environment variable FPS_MIN_FRAMES is '8': mmsp does not support"):
        read("FPS_MIN_FRAMES=8 --model m")


def test_a_config_that_is_not_for_ms_swift_gets_its_keys_and_neither_its_defaults_nor_its_variables(read, tmp_path):
    (path := tmp_path / "lf.yaml").write_text("model_name_or_path: a\ntemplate: qwen\nfreeze_vision_tower: true\n")
    config = read(f"FPS=1 FPS_MIN_FRAMES=8 {path} --model b --freeze_vit false --deepspeed zero2")
    values = {"model_name_or_path": "b", "template": "qwen", "freeze_vision_tower": False, "deepspeed": ZERO_2}
    assert config.stated() == values
    assert "freeze_vision_tower changes nothing: freeze_vit is the same key, and comes later." in config.notices
    assert "The environment variable FPS changes nothing: set video_fps." in config.notices


PLUG_IN = """
from swift.rewards import ORM, orms
from swift.utils import get_logger

class Length(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [len(text) - len(wanted) for text, wanted in zip(completions, solution)]

orms["external_length"] = Length
"""


def test_a_plug_in_gives_its_reward_without_ms_swift(read, tmp_path):
    (path := tmp_path / "plugin.py").write_text(PLUG_IN)
    config = read(f"--model m {GRPO} --external_plugins {path} --reward_funcs external_length format --sleep_level 1")
    assert config.reward_funcs == (f"{path}:Length", "format")
    on_rank = load_config(**config.stated())
    assert on_rank.model_dump() == config.model_dump() and on_rank.notices == ()
    answers = [Answer("four", "", columns={"solution": "a"})]
    assert call_metric(load_function(config.reward_funcs[0], REWARDS), answers, TrainerState()) == [3]


def test_trls_further_keys_are_accepted_at_their_defaults_and_refused_by_name_otherwise():
    keys = {"stage": "grpo", "entropy_coef": 0.0, "use_bias_correction_kl": True, "shuffle_dataset": True}
    keys |= {"top_entropy_quantile": 1.0, "multi_objective_aggregation": "sum_then_normalize", "vespo_k_pos": 2}
    config = load_config(**keys, max_prompt_length=99, generation_batch_size=5)
    assert config.stated() == {"stage": "grpo", "cutoff_len": 99, "generation_batch_size": 5}
    for key, value in {
        "entropy_coef": 0.1,
        "use_bias_correction_kl": False,
        "vllm_structured_outputs_regex": "a",
    }.items():
        with pytest.raises(UserError, match=f"{key} is .*: mmsp does not support"):
            load_config(**keys | {key: value})


@pytest.mark.parametrize("stage", ["sft", "dpo", "grpo"])
def test_all_of_a_configs_values_load_again_although_beta_and_loss_type_are_among_them(stage):
    values = load_config(stage=stage, pref_beta=0.3).model_dump()
    assert load_config(**values).model_dump() == values


def test_earlier_command_lines_keep_their_meaning(read, tmp_path):
    (path := tmp_path / "config.json").write_text('{"max_steps": 1}')
    config = read(f"--model_name m --stream --image_max 9999 --default S --dataset a {path}")
    values = {"model_name_or_path": "m", "streaming": True, "image_max_pixels": 9999, "default_system": "S"}
    assert config.stated() == values | {"dataset": ["a"], "max_steps": 1}
    with pytest.raises(UserError, match="Unexpected argument number 3"):
        read("--padding_free true lora_rank 4")
    assert read("--padding_free seed=1").seed == 1


def test_the_reference_of_an_adapter_is_its_base_and_experts_get_a_notice(read):
    assert read("--adapters a --rlhf_type dpo").stated()["ref_model_adapters"] == []
    (notice,) = training_notices(read("--model m"), sees_media=False, has_experts=True)
    assert "routed experts" in notice


def test_infer_and_export_get_their_folders_and_no_keys_for_training(read, tmp_path):
    checkpoint = tmp_path / "run/checkpoint-2"
    checkpoint.mkdir(parents=True)
    recorded = {"dataset": ["a"], "eval_dataset": [], "val_size": 0.1, "dataset_dir": "d", "media_dir": None}
    (checkpoint / "mmsp_run.json").write_text(json.dumps({"config": recorded}))
    config = read(f"FPS=1 swift infer --adapters {checkpoint} --stream true --load_data_args true", "predict")
    assert_has(config, {"dataset": ("a",), "val_size": 0.1, "predict_dir": "result/run/checkpoint-2", "video_fps": 1})
    assert not config.states("learning_rate")
    export = f"swift export --adapters {checkpoint} --merge_lora true"
    stated = {"adapter_name_or_path": str(checkpoint), "export_adapter": False, "export_dir": f"{checkpoint}-merged"}
    assert read(export, "export").stated() == stated
    assert read(f"{export} --output_dir there", "export").stated() == stated | {"export_dir": "there"}
    with pytest.raises(UserError, match="quant_bits is '4': mmsp does not support a quantised export"):
        read(f"{export} --quant_bits 4", "export")
