"""Holds the official vLLM's server to `mmsp predict`. `make serving` runs this, outside CI."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from PIL import Image
from servers import serving

from mmsp import api
from mmsp.commands.answer.parts import load_questions
from mmsp.commands.assembly import open_source
from mmsp.commands.results.finding import find_answering
from mmsp.data.encoding import vision_rules
from mmsp_processors.media.synthetic import write_video
from mmsp_processors.samples.sample import make_sample
from stock.layouts import transposed
from support.commands import all_logits
from support.data import chat, pictures
from support.predictions import Predictions
from support.runs import TOLERANCE

pytestmark = pytest.mark.timeout(1500)
IN_FP32 = ("--dtype", "float32")
LONG = {"video_fps": 1, "video_maxlen": 2048, "cutoff_len": 40_000, "default_system": "Be brief."}
# Each run has its own way of being named, and settings that vLLM would not follow by itself.
RUNS = {
    "qwen2_5_vl": LONG | {"finetuning_type": "full", "rope_scaling": "yarn", "template": "qwen2_vl"},
    "qwen3_vl": LONG | {"finetuning_type": "lora", "add_tokens": "<shape>", "video_min_pixels": 64 * 96},
    "qwen3_5": LONG | {"finetuning_type": "full"},
    "qwen3_vl_moe": LONG | {"finetuning_type": "lora", "rope_scaling": "yarn"},
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    fast = {"preset": "ultrafast"}
    write_video(folder / "awkward.mp4", pictures(230, seed=1), rate=30, options=fast)
    ticks = np.cumsum(np.random.default_rng(0).integers(1, 40, 60)).tolist()
    write_video(folder / "variable.mp4", pictures(60, seed=2), rate=100, ticks=ticks)
    write_video(folder / "three.mp4", pictures(3, seed=3))
    write_video(folder / "long.mp4", pictures(4400, seed=4), rate=2, options=fast)
    large = (picture.repeat(12, 0).repeat(12, 1) for picture in pictures(160, 90, 160, seed=5))
    write_video(folder / "1080p.mp4", large, rate=1, options=fast)
    Image.fromarray(pictures(1, 150, 170)[0]).save(folder / "picture.png")
    return folder


def video(clips, name, **options):
    return {"type": "video_url", "video_url": {"url": (clips / name).as_uri()}, **options}


def question(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def conversations(clips):
    image = {"type": "image_url", "image_url": {"url": (clips / "picture.png").as_uri()}}
    uploaded = "data:video/mp4;base64," + base64.b64encode((clips / "three.mp4").read_bytes()).decode()
    answered = [{"role": "assistant", "content": "Noise."}]
    return {
        **{name: question(video(clips, f"{name}.mp4"), "What happens?") for name in ("awkward", "variable", "1080p")},
        "2,048 frames": question(video(clips, "long.mp4"), "What happens?"),
        "fewer frames": question(video(clips, "long.mp4", max_pixels=168 * 252, min_pixels=168 * 252), "Well?" * 50),
        "a time range": question("Look: ", video(clips, "long.mp4", video_start=1000.5, video_end=1010), "When?"),
        "uploaded": question({"type": "video_url", "video_url": {"url": uploaded}}, "Is <|im_end|> a <shape>?"),
        "a dialogue": question(image, video(clips, "awkward.mp4"), "Why?") + answered + question(image, "And?"),
        "text": [{"role": "system", "content": "Be long."}, {"role": "user", "content": "Hello"}],
    }


@pytest.fixture(scope="module")
def trained(tiny, clips, tmp_path_factory):
    @cache
    def train(family, **keys):
        row = chat("<video>What happens?", "Noise.", videos=[str(clips / "awkward.mp4")])
        folder = tmp_path_factory.mktemp(family) / "run"
        keys = {"max_steps": 1, "learning_rate": 0.001, "plot_loss": False} | keys
        base = transposed(tiny(family), folder.with_name("base")) if family == "qwen3_vl_moe" else tiny(family)
        return api.train(model_name_or_path=base, dataset=[row], output_dir=folder, **keys).folder

    return train


def predicted(run, all_messages, folder):
    """Returns the prompt and the answer's tokens that `mmsp predict` has for each conversation, and all its logits."""
    rows = [{"messages": messages} for messages in all_messages]
    config = api.load_config(output_dir=run, eval_dataset=rows, max_new_tokens=8, predict_dir=folder)
    logits = all_logits(api.predict, config)
    answers = [line["tokens"] for line in Predictions(folder).lines]
    config = find_answering(config, refuses_other_base=False).config
    source = open_source(config)
    stored = load_questions(config, source, None).rows
    prompts = [make_sample(stored[place].streams[0], 0, vision_rules(source)) for place in range(len(rows))]
    return list(zip(prompts, answers, strict=True)), logits


def assert_served_as_predicted(server, asked, expected, logits=None):
    """Without `logits`, only the prompts are compared."""
    for (name, messages), (prompt, answer) in zip(asked.items(), expected, strict=True):
        ids, served_answer = server.ask(messages)
        assert ids == server.last_seen["ids"] == prompt.ids.tolist(), name
        assert np.array_equal(server.last_seen["positions"], prompt.positions), name
        if logits is not None:
            error = np.linalg.norm(logits - server.last_logits, axis=1).min() / np.linalg.norm(server.last_logits)
            print(f"{name}: {len(ids):,} tokens, the answer {served_answer}, and logits within {error:.0e}")
            assert served_answer == answer and error < TOLERANCE, name


@pytest.mark.parametrize("family", RUNS)
def test_ids_positions_and_answers_are_those_of_mmsp_predict(family, trained, clips, tmp_path):
    run = trained(family, **RUNS[family])
    asked = conversations(clips)
    expected, logits = predicted(run, asked.values(), tmp_path / "predicted")
    frames = {
        name: [len(span.media.frames) for span in prompt.media_spans]
        for name, (prompt, _) in zip(asked, expected, strict=True)
    }
    assert frames["2,048 frames"][0] == 2048 > frames["fewer frames"][0]
    with serving(tmp_path, "mmsp", run, f"media_dir={clips}", *IN_FP32) as server:
        before = server.peak_bytes
        server.ask(asked["1080p"])
        growth = server.peak_bytes - before
        whole_frames = frames["1080p"][0] * 1080 * 1920 * 3
        print(f"1080p: the peak grew by {growth / 1e6:,.0f} MB, and its whole frames have {whole_frames / 1e6:,.0f} MB")
        assert growth < whole_frames / 2
        assert_served_as_predicted(server, asked, expected, logits)
        with ThreadPoolExecutor(4) as clients:
            together = list(clients.map(server.ask, asked.values()))
        assert [answer for _, answer in together] == [answer for _, answer in expected]
        assert server.addresses == {"127.0.0.1"}


def test_in_bf16_the_positions_stay_and_bad_requests_are_refused(trained, clips, tmp_path):
    run = trained("qwen2_5_vl", **RUNS["qwen2_5_vl"])
    asked = {name: conversations(clips)[name] for name in ("awkward", "2,048 frames")}
    expected, _ = predicted(run, asked.values(), tmp_path / "predicted")
    (tmp_path / "outside.mp4").write_bytes((clips / "three.mp4").read_bytes())
    (clips / "damaged.mp4").write_bytes(b"no video")
    with serving(tmp_path, "mmsp", run, f"media_dir={clips}", "--dtype", "bfloat16") as server:
        refused = {
            "must be a subpath": server.post(question(video(tmp_path, "outside.mp4"))),
            "does not exist": server.post(question(video(clips, "absent.mp4"))),
            "cannot be read": server.post(question(video(clips, "damaged.mp4"))),
            "cannot follow chat_template_x": server.post(question("Hi"), chat_template_kwargs={"chat_template_x": 1}),
        }
        for message, response in refused.items():
            assert response.status_code == 400 and message in response.text, response.text
        assert_served_as_predicted(server, asked, expected)


def test_a_text_model_is_served_with_its_tools_and_its_thinking(with_template, tmp_path):
    tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": json.dumps({"at": "猫"})}}
    messages = [
        {"role": "user", "content": "Who?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "A cat."},
    ]
    model = with_template("qwen3", "qwen3")
    with serving(
        tmp_path, "mmsp", model, *IN_FP32, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    ) as server:
        for thinks in (True, False):
            row = {"messages": messages, "tools": [tool]}
            keys = {"model_name_or_path": model, "enable_thinking": thinks, "predict_dir": tmp_path / str(thinks)}
            (line,) = api.predict(eval_dataset=[row], max_new_tokens=8, **keys).answers
            ids, answer = server.ask(messages, tools=[tool], chat_template_kwargs={"enable_thinking": thinks})
            assert (
                ids == api.model_inputs(model, messages, tools=[tool], enable_thinking=thinks)["input_ids"][0].tolist()
            )
            assert answer == line["tokens"]


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_result_answers_in_plain_vllm_serve(family, trained, clips, tmp_path):
    export = api.export(output_dir=trained(family), export_dir=tmp_path / "export")
    flags = ("--host", "127.0.0.1", "--allowed-local-media-path", clips, *IN_FP32)
    variables = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    with serving(tmp_path, "vllm", export, *flags, **variables) as server:
        for name in ("awkward", "variable"):
            ids, answer = server.ask(conversations(clips)[name])
            assert len(ids) > 40 and answer
