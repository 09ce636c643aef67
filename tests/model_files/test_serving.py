"""The saved model, the adapter and the export work where their base did, and see what training showed them."""

import json
import re
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig

from mmsp import export
from mmsp.commands.assembly import make_model_files
from mmsp.config import load_config
from mmsp.errors import UserError
from mmsp_models.weights.model_config import write_config
from mmsp_models.weights.source import RopeScaling, Source
from mmsp_processors.conversation import Answer
from mmsp_processors.media.synthetic import write_video
from mmsp_processors.store.reading import Store
from mmsp_processors.text.chat import open_chat
from mmsp_processors.text.fields import Message
from stock import inference, published
from support import data
from support.runs import command, flags, train

ROOT = Path(__file__).parents[2]
OLD_TRANSFORMERS = ROOT / "build/transformers-4.57"
AWKWARD = 'Say "{{ 7 * 7 }}" {% endif %} #} \\n\n猫 🐈'
SCALED = {"rope_scaling": "yarn", "cutoff_len": 200_000}
KEYS = {
    "qwen2_vl": {"video_fps": 1, "video_maxlen": 7, "video_max_pixels": 30_000, "image_min_pixels": 90_000, **SCALED},
    "qwen2_5_vl": {"template": "qwen2_vl", **SCALED},
    "qwen3_vl": {"template": "qwen3_vl", "enable_thinking": False, "image_max_pixels": 9_000, **SCALED},
    "qwen3": {"default_system": AWKWARD, **SCALED},
}
# Frame pairs, and patches down and across, of 10 s of 640 x 360: 720 and 600 tokens at the default limits.
VIDEO_GRIDS = {"qwen2_vl": [3, 8, 16], "qwen2_5_vl": [10, 12, 24], "qwen3_vl": [10, 12, 20]}


class Results(NamedTuple):
    base: Path
    folders: list[Path]  # A saved model, an adapter, and its export.
    trained: dict  # What training showed the model.


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    write_video(folder / "clip.mp4", [np.full((360, 640, 3), 6 * n, np.uint8) for n in range(40)], rate=4)
    Image.fromarray(data.pictures(1, 150, 170)[0]).save(folder / "picture.png")
    return folder


@pytest.fixture(scope="module")
def results(tiny, clips, tmp_path_factory):
    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        base = published.publish(tiny(family), folder / "base", repeated=family == "qwen2_vl")
        row = data.chat(inference.QUESTION, "Nothing.")
        if family != "qwen3":
            row = data.chat(
                f"<video><image>{inference.QUESTION}", "Nothing.", videos=["clip.mp4"], images=["picture.png"]
            )
        keys = data.write_dataset(folder / "data", [row]) | KEYS[family] | {"media_dir": str(clips)}
        keys |= {"tokenized_path": str(folder / "store"), "learning_rate": 0.1, "freeze_vision_tower": True}
        train(1, base, folder / "full", **keys)
        train(1, base, folder / "adapter", finetuning_type="lora", additional_target="lm_head", **keys)
        assert export.main(flags({"output_dir": folder / "adapter", "export_dir": folder / "export"})) == 0
        (stream,) = Store(folder / "store")[0].streams
        trained = {"prompt": AutoTokenizer.from_pretrained(base).decode(stream.text_ids[: stream.supervised.argmax()])}
        if media := list(dict.fromkeys(span.media for span in stream.media_spans)):
            trained["grids"] = [[one.frame_pairs, 2 * one.rows, 2 * one.columns] for one in media]
        trained |= {"end": "<|im_end|>", "stops": ["<|im_end|>", "<|endoftext|>"]}
        return Results(base, [folder / name for name in ("full", "adapter", "export")], trained)

    return make


@pytest.mark.ranks
def test_results_see_what_training_did_in_this_transformers_and_in_4_57(results, clips):
    assert OLD_TRANSFORMERS.is_dir(), f"Run: make {OLD_TRANSFORMERS.relative_to(ROOT)}"
    cases = [(family, folder) for family in KEYS for folder in results(family).folders]
    arguments = [[str(folder), str(results(family).base), str(clips)] for family, folder in cases]
    done = command("-P", inference.__file__, json.dumps(arguments), PYTHONPATH=str(OLD_TRANSFORMERS))
    assert done.returncode == 0, done.stderr
    version, in_old = json.loads(done.stdout.splitlines()[-1])
    assert version.startswith("4.57.")
    logits = {}
    for (family, folder), case, old in zip(cases, arguments, in_old, strict=True):
        new, trained = inference.observe(*case), results(family).trained
        logits[family, folder.name] = new.pop("logits")
        torch.testing.assert_close(old.pop("logits"), logits[family, folder.name], atol=1e-4, rtol=1e-4)
        assert new == trained, folder
        if family == "qwen3_vl":  # In 4.57 its processor has no limit for one frame, as mmsp/serving/README.md says.
            old["grids"][0][1:] = trained["grids"][0][1:]
        assert old == trained, folder
    for family in KEYS:
        torch.testing.assert_close(logits[family, "export"], logits[family, "adapter"], atol=1e-4, rtol=1e-4)
    assert {family: results(family).trained["grids"][0] for family in VIDEO_GRIDS} == VIDEO_GRIDS
    assert AWKWARD in results("qwen3").trained["prompt"]


@pytest.mark.ranks
@pytest.mark.parametrize(("family", "kind"), [("qwen2_5_vl", "export"), ("qwen3_vl", "adapter")])
def test_the_code_in_the_docs_runs(family, kind, results, clips, tmp_path, monkeypatch, capsys):
    _, (_, adapter, merged), trained = results(family)
    model_code, adapter_code, answer_code = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S
    )
    monkeypatch.chdir(tmp_path)
    Path("saves").mkdir()
    for name, target in (("saves/merged", merged), ("saves/adapter", adapter), ("clip.mp4", clips / "clip.mp4")):
        Path(name).symlink_to(target)
    names = {}
    exec((model_code if kind == "export" else adapter_code) + answer_code, names)
    assert names["inputs"]["video_grid_thw"].tolist() == trained["grids"][:1]
    assert capsys.readouterr().out.endswith(names["answer"] + "\n")
    model, end = names["model"], AutoTokenizer.from_pretrained(names["folder"]).convert_tokens_to_ids("<|im_end|>")
    assert model.config.get_text_config().rope_parameters["rope_type"] == "yarn"
    said = model.generate(**names["inputs"], max_new_tokens=5, sequence_bias=[[[end], 1e4]])
    assert said[0, names["inputs"]["input_ids"].size(1) :].tolist() == [end]


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_frames_that_another_program_has_chosen_are_not_sampled_again(family, results):
    """vLLM and lmms-eval hand the processor their frames with the whole video's metadata, and no other argument."""
    metadata = {"total_num_frames": 300, "fps": 30, "frames_indices": [0, 100, 200, 299]}
    for folder in results(family).folders:
        processor = AutoProcessor.from_pretrained(folder)
        inputs = processor(text="<|video_pad|>", videos=[data.pictures(4)], video_metadata=[dict(metadata)])
        assert inputs["video_grid_thw"][0][0] == 2


@pytest.mark.ranks
def test_a_saved_model_is_the_next_base(results, clips, tmp_path):
    first = results("qwen3_vl").folders[0]
    row = data.chat(f"<video>{inference.QUESTION}", "Nothing.", videos=["clip.mp4"])
    keys = data.write_dataset(tmp_path / "data", [row]) | {"media_dir": str(clips), "learning_rate": 0}
    keys |= {"default_system": "Second.", "video_maxlen": 4, "video_max_pixels": 50_000}
    second = train(1, first, tmp_path / "out", tokenized_path=str(tmp_path / "store"), **keys).folder
    seen, (stream,) = inference.observe(second, first, clips), Store(tmp_path / "store")[0].streams
    video = stream.media_spans[0].media
    assert seen["grids"][0] == [video.frame_pairs, 2 * video.rows, 2 * video.columns] == [2, 10, 18]
    assert seen["prompt"].startswith("<|im_start|>system\nSecond.<|im_end|>")
    assert seen["prompt"].endswith("<think>\n\n</think>\n\n"), "thinking stays off, as the first run stated"
    assert seen["stops"] == ["<|im_end|>", "<|endoftext|>"]
    assert published.read(second / "config.json") == published.read(first / "config.json")


def _exchanges(chat, turns, tools=()):
    return chat.render([Message(*turn) for turn in turns], list(map(json.dumps, tools)), False, set())


def _served(base, folder, **keys):
    folder.mkdir()
    make_model_files(load_config(**keys), Source(str(base))).write(folder)
    shutil.copy(base / "config.json", folder)
    return folder


@pytest.mark.parametrize("own", [published.TEMPLATE, None, "{% for m in messages %}{{ m.content }}{% endfor %}"])
@pytest.mark.parametrize(
    "keys",
    [
        {"template": "qwen"},
        {"template": "qwen", "default_system": ""},
        {"template": "qwen3", "enable_thinking": False, "default_system": AWKWARD},
        {"template": "qwen3_nothink", "enable_thinking": False},
    ],
)
def test_a_named_template_gives_the_prompts_of_training_whatever_the_base_has(own, keys, tiny, tmp_path):
    base = published.publish(tiny("qwen3"), tmp_path / "base", own)
    earlier = _served(base, tmp_path / "earlier", template="qwen3", default_system="Earlier.", enable_thinking=False)
    chat = open_chat(
        Source(str(base)).tokenizer, keys["template"], keys.get("default_system"), keys.get("enable_thinking", True)
    )
    for source in (base, earlier):
        tokenizer = AutoTokenizer.from_pretrained(_served(source, tmp_path / f"from_{source.name}", **keys))
        for turns in ([("user", "Hi")], [("system", "Be brief."), ("user", "Hi")]):
            messages = [{"role": role, "content": text} for role, text in turns]
            ((prompt, _),) = _exchanges(chat, [*turns, ("assistant", "Hello")])
            assert tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) == prompt
        assert tokenizer.eos_token == "<|im_end|>"


def test_a_base_without_a_template_gets_one_with_media_and_tools(tiny, tmp_path):
    base = published.publish(tiny("qwen2_vl"), tmp_path / "base", None)
    (base / "generation_config.json").unlink()
    processor = AutoProcessor.from_pretrained(folder := _served(base, tmp_path / "out", template="qwen2_vl"))
    tool, call = {"type": "function", "function": {"name": "look"}}, {"name": "look", "arguments": {"at": "猫"}}
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]},
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": "A cat."},
        {"role": "assistant", "content": "A cat."},
    ]
    turns = [
        ("user", "<|vision_start|><|image_pad|><|vision_end|>Who?"),
        ("assistant", f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"),
        ("user", "<tool_response>\nA cat.\n</tool_response>"),
        ("assistant", "A cat."),
    ]
    exchanges = _exchanges(open_chat(processor.tokenizer, "qwen2_vl", None, True), turns, [tool])
    assert processor.apply_chat_template(messages, tools=[tool], tokenize=False) == "".join(map("".join, exchanges))
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    assert processor.tokenizer.convert_ids_to_tokens(stops) == ["<|im_end|>", "<|endoftext|>"]


@pytest.mark.parametrize(
    ("own", "keys", "is_kept"),
    [
        ("qwen3_5_think", {}, True),
        ("qwen3_5_nothink", {}, True),
        ("qwen3_8_v2", {"enable_thinking": False, "default_system": AWKWARD}, True),
        ("qwen3_5_think", {"template": "qwen3_5"}, True),
        ("qwen3_5_think", {"template": "qwen3_5_nothink"}, True),
        ("qwen3_5_nothink", {"template": "qwen3_5", "default_system": AWKWARD}, True),
        ("qwen3_5_nothink", {"template": "qwen3_5", "enable_thinking": None}, True),
        ("qwen3_6_v2", {"template": "qwen3_6", "enable_thinking": False}, True),
        ("qwen3_8", {"template": "qwen3_8"}, True),
        ("qwen3_6", {"template": "qwen3_5"}, False),
        ("qwen3_8", {"template": "qwen3_5_nothink"}, False),
        ("qwen3_5_think", {"template": "qwen3_vl", "enable_thinking": False}, False),
        ("qwen3_vl", {"template": "qwen3_6", "enable_thinking": False}, False),
        (None, {"template": "qwen3_8", "default_system": AWKWARD}, False),
    ],
)
def test_thinking_and_tool_calls_are_served_as_they_were_trained(own, keys, is_kept, tiny, with_template, tmp_path):
    text = own and (with_template("qwen3_vl", own) / "chat_template.jinja").read_text(encoding="utf-8")
    base = published.publish(tiny("qwen3_vl"), tmp_path / "base", text)
    (base / "generation_config.json").unlink()
    keys = {"enable_thinking": True} | keys
    processor = AutoProcessor.from_pretrained(folder := _served(base, tmp_path / "out", **keys))
    assert bool(text and processor.chat_template.endswith(text)) == is_kept
    tool, call = {"type": "function", "function": {"name": "look"}}, {"name": "look", "arguments": {"again": True}}
    marked = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}
    messages = [question, calling, {"role": "tool", "content": "A cat."}]
    turns = [
        ("user", "<|vision_start|><|image_pad|><|vision_end|>Who?"),
        ("assistant", marked, Answer("", "", (json.dumps(call),))),
        ("user", "<tool_response>\nA cat.\n</tool_response>", None, True),
        ("assistant", "A cat."),
    ]
    config = load_config(**keys)
    chat = open_chat(Source(str(base)).tokenizer, config.template, config.default_system, config.enable_thinking)
    exchanges = chat.render([Message(*turn) for turn in turns], [json.dumps(tool)], True, set())
    trained = "".join(map("".join, exchanges[:-1])) + exchanges[-1][0]
    assert processor.apply_chat_template(messages, tools=[tool], add_generation_prompt=True, tokenize=False) == trained
    assert ("<function=look>" in trained) == (config.template != "qwen3_vl")
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    assert processor.tokenizer.convert_ids_to_tokens(stops) == ["<|im_end|>", "<|endoftext|>"]


def test_files_that_need_no_change_are_copied(tiny, tmp_path):
    base = published.publish(tiny("qwen3"), tmp_path / "base")
    for source, keys in ((base, {"stage": "pt", "template": "qwen"}), (tiny("qwen3"), {"template": "qwen3"})):
        folder = _served(source, tmp_path / f"from_{source.name}", **keys)
        expected = {path.name: path.read_bytes() for path in source.iterdir() if path.suffix != ".safetensors"}
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == expected


@pytest.mark.parametrize("kind", ["yarn", "linear"])
@pytest.mark.parametrize("spelling", ["published", "current", "repeated"])
def test_the_config_is_edited_in_its_own_spelling(spelling, kind, tiny, tmp_path):
    base = tiny("qwen2_vl")
    if spelling != "current":
        base = published.publish(base, tmp_path / "base", repeated=spelling == "repeated")
    before = published.read(base / "config.json")
    source = Source(str(base), scaling=RopeScaling(kind, 100_000))
    source.config.tie_word_embeddings = False
    write_config(source, tmp_path / "config.json", torch.bfloat16)
    after, loaded = published.read(tmp_path / "config.json"), AutoConfig.from_pretrained(tmp_path)
    assert after.keys() == before.keys()
    assert (loaded.dtype, loaded.tie_word_embeddings) == (torch.bfloat16, False)
    text = loaded.text_config
    assert {"type": kind} | text.rope_parameters == {"type": kind} | source.config.text_config.rope_parameters
    assert (text.rope_parameters["rope_type"], text.max_position_embeddings) == (kind, 131072)


@pytest.mark.ranks
def test_a_damaged_file_of_the_base_is_named_before_training(tiny, dataset, tmp_path):
    base = shutil.copytree(tiny("qwen3"), tmp_path / "base")
    (base / "generation_config.json").write_text("{")
    with pytest.raises(UserError, match=r"Cannot read .*generation_config\.json"):
        train(2, base, tmp_path / "out", **dataset(data.TEXT_ROWS), save_steps=1)
    assert not list(tmp_path.glob("out/checkpoint-*"))
