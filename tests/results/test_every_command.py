"""Each kind of result, given by its name alone, gives each command the tokens and the logits of its training."""

import math
import shutil
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoConfig, AutoProcessor

from mmsp.commands.train.startup import run
from mmsp.commands.verify.check import check
from mmsp.commands.verify.trial import EveryPath
from stock import reference
from support import commands
from support.data import chat, write_dataset

QUESTION = "Where is <mark>zq?"
ROWS = [chat(QUESTION, "Here, zq."), chat(f"<video>{QUESTION}", "There.", videos=["long.mp4"])]
PAIRS = [
    chat(QUESTION)
    | {"chosen": {"role": "assistant", "content": "zq"}, "rejected": {"role": "assistant", "content": "No"}}
]
TRAINED_WITH = {
    "template": "qwen3_vl",
    "enable_thinking": False,
    "default_system": "Be brief.",
    "video_fps": 0.6,
    "video_max_pixels": 28 * 84,
    "cutoff_len": 200_000,
    "rope_scaling": "yarn",
    "sliding_window": 24,
    "max_window_layers": 1,
    "add_tokens": "zq",
    "add_special_tokens": "<mark>",
}
KINDS = {
    "lora": ["run", "checkpoint", "adapter", "export", "adapter without a record", "export without a record"],
    "full": ["run", "checkpoint", "export"],
}


def stock_model(base, folder):
    """Loads a run's folder as docs/serving.md says."""
    if not (folder / "adapter_config.json").exists():
        return reference.load(folder)
    config = AutoConfig.from_pretrained(folder / "base_config.json")
    size = config.get_text_config().vocab_size
    config.get_text_config().vocab_size = AutoConfig.from_pretrained(base).get_text_config().vocab_size
    model = reference.load(base, config=config)
    model.resize_token_embeddings(size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder)


@torch.no_grad()
def stock_logits(model, folder):
    processor = AutoProcessor.from_pretrained(folder)
    prompt = processor.apply_chat_template(ROWS[0]["messages"][:1], add_generation_prompt=True, tokenize=False)
    assert "Be brief." in prompt and prompt.endswith("</think>\n\n")
    return model.eval()(input_ids=torch.tensor([processor.tokenizer.encode(prompt)])).logits[0, -1].numpy()


def assert_close(ours, theirs):
    assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


@pytest.fixture(scope="module")
def results(tiny, media, tmp_path_factory):
    """For each method: its folders, and what the run's own config gives on them."""
    home, base = tmp_path_factory.mktemp("results"), tiny("qwen2_5_vl")
    pair_columns = {"chosen": "chosen", "rejected": "rejected"}
    write_dataset(home / "data", PAIRS, "pairs", ranking=True, columns=pair_columns)
    data = write_dataset(home / "data", ROWS) | {"media_dir": media}
    found = {}
    for method, kinds in KINDS.items():
        folder = home / method / "run"
        keys = {"model_name_or_path": base, "finetuning_type": method, "learning_rate": 0.01, "max_steps": 1}
        log = commands.train(folder, eval_dataset="rows", **keys, **data, **TRAINED_WITH)
        folders = {"run": folder, "checkpoint": folder / "checkpoint-1"}
        folders["export"] = commands.export(home / method / "export", output_dir=folder)
        if "adapter" in kinds:
            folders["adapter"] = commands.export(home / method / "adapter", output_dir=folder, export_adapter=True)
            for kind in ("adapter", "export"):
                folders[f"{kind} without a record"] = copy = home / method / f"earlier {kind}"
                shutil.copytree(folders[kind], copy, ignore=shutil.ignore_patterns("mmsp_*"))
        own = commands.predict(home / method / "own", output_dir=folder, **keys, **data, **TRAINED_WITH)
        logits = stock_logits(stock_model(base, folder), folder)
        found[method] = SimpleNamespace(folders=folders, data=data, log=log, own=own, logits=logits)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kind"), [(method, kind) for method in KINDS for kind in KINDS[method]])
def test_every_command_takes_the_same_model(method, kind, results, media, tmp_path):
    result = results[method]
    folder = result.folders[kind]
    is_adapter = (folder / "adapter_config.json").exists()
    named = {"adapter_name_or_path" if is_adapter else "model_name_or_path": folder}

    answered = commands.predict(tmp_path / "answers", **named, **result.data)
    assert_close(answered.watched[0], result.logits)
    assert_close(answered.watched[1], result.own.watched[1])
    assert answered.lines == result.own.lines
    assert_close(commands.chat(QUESTION, video=media / "long.mp4", **named), result.own.watched[1])

    still = {"learning_rate": 0, "max_steps": 1, "save_strategy": "no"}
    line = commands.train(tmp_path / "next", finetuning_type=method, **named, **result.data, **still)[0]
    assert line["tokens"] == result.log[0]["tokens"]
    assert line["loss"] == pytest.approx(result.log[-1]["eval_loss"], rel=1e-4)
    # What that run leaves has been through training and an export, and is still the same model.
    exported = commands.export(tmp_path / "export", output_dir=tmp_path / "next")
    assert_close(stock_logits(reference.load(exported), exported), result.logits)

    policy = {"model_name_or_path": result.folders["export"], "stage": "dpo", "dataset": "pairs", "pref_beta": 1}
    line = commands.train(tmp_path / "dpo", ref_model=folder, **result.data | policy, **still)[0]
    assert line["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert line["rewards/chosen"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("method", "kind"), [("lora", "adapter"), ("full", "checkpoint")])
def test_verify_takes_it_too(method, kind, results):
    result, tokens = results[method], []

    def train(config, _):
        run(config, EveryPath())
        tokens.append(commands.read_log(config.output_dir)[0]["tokens"])

    key = "adapter_name_or_path" if method == "lora" else "model_name_or_path"
    keys = {key: result.folders[kind], "finetuning_type": method, "verify_real_weights": True}
    assert check(commands.config_of(**keys, **result.data), train).passed
    assert tokens == [result.log[0]["tokens"]]


def test_stated_keys_never_reorder_tokens_or_undo_rope_scaling(results, tmp_path):
    result = results["lora"]
    keys = {"add_tokens": "later,<mark>,zq", "rope_scaling": "yarn", "cutoff_len": 512, "learning_rate": 0}
    keys |= {"adapter_name_or_path": result.folders["adapter"], "max_steps": 1}
    commands.train(tmp_path / "next", **keys, **result.data)
    exported = commands.export(tmp_path / "export", output_dir=tmp_path / "next")
    before = AutoProcessor.from_pretrained(result.folders["run"]).tokenizer
    after = AutoProcessor.from_pretrained(exported).tokenizer
    assert after.get_vocab() == before.get_vocab() | {"later": len(before)}
    logits = stock_logits(reference.load(exported), exported)
    assert_close(logits[: len(before)], result.logits[: len(before)])
