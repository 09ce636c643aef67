"""Adapters with the files that peft, LLaMA-Factory and ms-swift leave give those programs' tokens and logits."""

import json
import math
import shutil

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from mmsp.commands.assembly import make_policy, open_reference
from mmsp.commands.results.finding import find_answering, find_start
from mmsp.commands.results.own_files import base_in_files
from mmsp.errors import USER_ERRORS
from stock import published, reference
from support import commands
from support.data import chat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEW = ["<|right|>", "<|left|>"]
TABLES = ["embed_tokens", "lm_head"]
ROW = chat("Go <|left|>", "No, <|right|>")
QUESTION = ROW["messages"][:1]
CONFIG = "adapter_config.json"
SWIFT = {"model_type": "qwen3", "template": "qwen3", "system": None, "enable_thinking": None, "max_length": 300}


def make(base, folder, new=NEW, rows=None, saving=None, **options):
    """Saves an adapter, and its tokenizer beside it. Returns both as they were in training."""
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(base), reference.load(base)
    if new:
        tokenizer.add_tokens(new, special_tokens=True)
        model.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def as_swift(folder, **args):
    for file in (*folder.glob("tokenizer*"), *folder.glob("chat_template*")):
        file.unlink()
    (folder / "additional_config.json").write_text('{"lora_dtype": null, "lorap_lr_ratio": null}')
    (folder / "args.json").write_text(json.dumps(SWIFT | args))


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)


@torch.no_grad()
def logits_of(model, tokenizer, prompt=None):
    ids = tokenizer(prompt or prompt_of(tokenizer), return_tensors="pt").input_ids
    return model.eval()(input_ids=ids).logits[0]


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, atol=1e-4, rtol=1e-4)


def exported_logits(adapter):
    folder = commands.export(adapter.with_name(f"{adapter.name}-export"), adapter_name_or_path=adapter)
    return logits_of(reference.load(folder), AutoTokenizer.from_pretrained(folder))


def answering(**keys):
    return find_answering(commands.config_of(**keys), refuses_other_base=False).config


@pytest.mark.parametrize(
    ("family", "spare", "options"),
    [
        ("qwen3", 0, {}),  # peft saves the grown embedding by itself, and it stays frozen.
        ("qwen2", 384, {}),  # The embedding shrinks.
        ("qwen3", 0, {"modules_to_save": ["embed_tokens"]}),  # The head keeps the weight that they shared.
        # This is what LLaMA-Factory does without save_safetensors.
        ("qwen2", 0, {"modules_to_save": TABLES, "rows": 320, "saving": {"safe_serialization": False}}),
    ],
)
def test_new_tokens_merge_and_go_on_training(family, spare, options, tiny, dataset, tmp_path):
    base, adapter = tiny(family, vocabulary=spare), tmp_path / "adapter"
    model, tokenizer = make(base, adapter, **options)
    theirs = logits_of(model, tokenizer)
    assert_close(exported_logits(adapter), theirs)

    keys = {"adapter_name_or_path": adapter, "learning_rate": 0, "max_steps": 1, "global_batch_size": 1}
    log = commands.train(tmp_path / "out", **dataset([ROW]), **keys)
    loss = reference.sft_loss(model, [reference.model_inputs(tmp_path / "adapter-export", ROW)])
    assert log[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    resized = reference.load(base)
    resized.resize_token_embeddings(theirs.size(1), mean_resizing=False)
    assert_close(logits_of(peft.PeftModel.from_pretrained(resized, tmp_path / "out"), tokenizer), theirs)
    assert_close(exported_logits(tmp_path / "out"), theirs)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"trainable_token_indices": [268, 267]}),
        ("qwen2", {"trainable_token_indices": {"embed_tokens": [268, 267], "lm_head": [267]}}),
        ("qwen3", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("qwen3", {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_other_ways_to_train_new_tokens_merge(family, options, tiny, tmp_path):
    model, tokenizer = make(tiny(family, vocabulary=0), tmp_path / "adapter", **options)
    assert_close(exported_logits(tmp_path / "adapter"), logits_of(model, tokenizer))


def test_what_only_merges_still_answers_and_is_a_reference(tiny, dataset, tmp_path):
    adapter = tmp_path / "adapter"
    model, tokenizer = make(tiny("qwen3", vocabulary=0), adapter, trainable_token_indices=[268, 267])
    theirs = logits_of(model, tokenizer)[-1]
    assert_close(commands.chat(QUESTION[0]["content"], adapter_name_or_path=adapter), theirs)
    data = dataset([ROW])
    data["eval_dataset"] = data.pop("dataset")
    assert_close(commands.predict(tmp_path / "answers", adapter_name_or_path=adapter, **data).watched[0], theirs)

    with pytest.raises(USER_ERRORS, match=r"trainable_token_indices.*Set create_new_adapter"):
        make_policy(find_start(commands.config_of(adapter_name_or_path=adapter)).config)
    pair = {"messages": QUESTION, "chosen": "<|right|>", "rejected": "<|left|>"}
    keys = {"stage": "dpo", "create_new_adapter": True, "max_steps": 1, "global_batch_size": 1} | dataset([pair])
    log = commands.train(tmp_path / "out", adapter_name_or_path=adapter, ref_model_adapters=adapter, **keys)
    assert log[0]["loss"] == pytest.approx(math.log(2), rel=1e-4)

    keys = {"model_name_or_path": tiny("qwen3", vocabulary=0), "quantization_bit": 4, "pure_bf16": True}
    config = find_start(commands.config_of(stage="dpo", ref_model_adapters=adapter, **keys)).config
    with pytest.raises(USER_ERRORS, match="4 bits would lose most of it"):
        open_reference(config, make_policy(config))


@pytest.mark.parametrize(
    "options", [{"saving": {"save_embedding_layers": False}}, {"target_modules": ["q_proj", "lm_head"]}]
)
def test_tokens_whose_rows_were_never_saved_are_named(options, tiny, tmp_path):
    make(tiny("qwen2", vocabulary=0), tmp_path / "adapter", **options)
    with pytest.raises(USER_ERRORS, match=r"adds the token <\|right\|> .* saved no others"):
        exported_logits(tmp_path / "adapter")


def test_swifts_arguments_give_the_tokens_the_prompt_and_the_rope(tiny, tmp_path):
    base, adapter = tiny("qwen3", vocabulary=0), tmp_path / "adapter"
    native = AutoConfig.from_pretrained(base).max_position_embeddings
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": native}
    scaled = shutil.copytree(base, tmp_path / "scaled")
    published.edit(
        scaled / "config.json", rope_parameters=rope | {"rope_theta": 1e6}, max_position_embeddings=2 * native
    )
    model, tokenizer = make(scaled, adapter, rows=384, modules_to_save=TABLES, target_modules=r"^(model(?=\.).*_proj)$")
    published.edit(adapter / CONFIG, base_model_name_or_path=str(base))
    as_swift(adapter, new_special_tokens=NEW, system="Be brief.", rope_scaling=rope)
    prompt = f"<|im_start|>system\nBe brief.<|im_end|>\n{prompt_of(tokenizer)}<think>\n\n</think>\n\n"
    theirs = logits_of(model, tokenizer, prompt)
    assert_close(exported_logits(adapter), theirs)
    assert_close(commands.chat(QUESTION[0]["content"], adapter_name_or_path=adapter), theirs[-1])
    copy = commands.export(tmp_path / "copy", adapter_name_or_path=adapter, export_adapter=True)
    assert_close(exported_logits(copy), theirs)

    published.edit(adapter / "args.json", rope_scaling=rope | {"rope_type": "dynamic"})
    with pytest.raises(USER_ERRORS, match="trained with dynamic rope scaling"):
        answering(adapter_name_or_path=adapter)


def test_swifts_limits_hold_unless_the_config_states_others(tiny, tmp_path):
    make(tiny("qwen2_5_vl"), tmp_path, new=None)
    limits = {"fps_max_frames": 12, "VIDEO_MAX_TOKEN_NUM": "64", "fps": 0.5}
    as_swift(tmp_path, template="qwen2_5_vl", max_pixels=20000, model_kwargs=limits)
    wanted = {"template": "qwen2_vl", "cutoff_len": 300, "image_max_pixels": 20000, "video_max_pixels": 64 * 28 * 28}
    wanted |= {"video_maxlen": 12, "video_fps": 1.0}
    keys = {"adapter_name_or_path": tmp_path, "video_fps": 1}
    for config in (answering(**keys), find_start(commands.config_of(**keys)).config):
        assert config.model_dump(include=set(wanted)) == wanted


@pytest.mark.parametrize("is_from_the_web_interface", [False, True])
def test_llama_factorys_template_without_a_thinking_block_stays_so(is_from_the_web_interface, tiny, tmp_path):
    adapter = tmp_path / "run/checkpoint-2"
    _, tokenizer = make(tiny("qwen3_5_text"), adapter, new=None)
    keys = {"template": "qwen3_5_nothink", "default_system": "Be brief.", "cutoff_len": 300}
    if is_from_the_web_interface:
        (tmp_path / "run/training_args.yaml").write_text(yaml.safe_dump(keys | {"finetuning_type": "lora"}))
        keys = {}
    folder = commands.export(tmp_path / "export", adapter_name_or_path=adapter, **keys)
    prompt = f"<|im_start|>system\nBe brief.<|im_end|>\n{prompt_of(tokenizer)}"
    assert prompt_of(AutoTokenizer.from_pretrained(folder)) == prompt
    assert answering(model_name_or_path=folder).cutoff_len == 300


def test_a_pickled_reward_model_keeps_its_value_head_and_runs_no_code(tiny, tmp_path):
    adapter = tmp_path / "adapter"
    make(tiny("qwen3"), adapter, new=None, saving={"safe_serialization": False})
    head = {"v_head.summary.weight": torch.randn(1, 64), "v_head.summary.bias": torch.randn(1)}
    torch.save(head, adapter / "value_head.bin")
    folder = commands.export(tmp_path / "export", adapter_name_or_path=adapter)
    torch.testing.assert_close(load_file(folder / "value_head.safetensors"), head)
    given = make_policy(find_start(commands.config_of(adapter_name_or_path=adapter, stage="rm")).config).given
    torch.testing.assert_close({name: given[name] for name in head}, head)

    torch.save({"object": tmp_path}, adapter / "adapter_model.bin")
    with pytest.raises(USER_ERRORS, match="holds more than tensors"):
        commands.export(tmp_path / "refused", adapter_name_or_path=adapter)


def test_a_base_that_is_gone_is_named_or_stands_for_its_hubs_model(tiny, tmp_path):
    adapter = tmp_path / "run/checkpoint-2"
    make(tiny("qwen3"), adapter, new=None)
    published.edit(adapter / CONFIG, base_model_name_or_path="/gone/Qwen3-8B")
    with pytest.raises(USER_ERRORS, match="/gone/Qwen3-8B, which is no longer there"):
        answering(adapter_name_or_path=adapter)
    assert answering(model_name_or_path=tiny("qwen3"), adapter_name_or_path=adapter)
    with pytest.raises(USER_ERRORS, match=f"such as {adapter}"):
        answering(model_name_or_path=tiny("qwen3"), adapter_name_or_path=adapter.parent)

    as_swift(adapter, model="Qwen/Qwen3-8B")
    assert base_in_files(adapter).name == "Qwen/Qwen3-8B"
    published.edit(adapter / CONFIG, base_model_name_or_path="/gone/hub/models--Qwen--Qwen3-4B/snapshots/0a1b")
    assert (base_in_files(adapter).name, base_in_files(adapter).revision) == ("Qwen/Qwen3-4B", "0a1b")
