"""What a server and `transformers` get for a conversation. `make serving` holds the real vLLM to the same."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from mmsp import api
from mmsp.errors import UserError
from mmsp.serving import served_media
from mmsp.serving.served_model import ServedModel
from mmsp_models.weights.source import Source
from mmsp_processors.errors import RowError
from stock import answers, reference
from support import commands
from support.data import chat, write_dataset
from support.runs import command

SETTINGS = {"cutoff_len": 2048, "enable_thinking": False}


def question(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def video(path, **options):
    return {"type": "video_url", "video_url": {"url": str(path)}, **options}


def fetch(url):
    return base64.b64decode(url.partition(",")[2]) if url.startswith("data:") else Path(url)


def upload(content):
    return video("data:video/mp4;base64," + base64.b64encode(content).decode())


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3"])
def test_the_inputs_for_transformers_are_those_of_its_own_processor(family, tiny, media):
    row = chat("Hello?", "?")
    messages = row["messages"][:1]
    if family != "qwen3":
        row = chat("See: <video> and <image>", "Noise.", "<video>And?", "?")
        row |= {"videos": ["long.mp4", "short.mkv"], "images": ["large.png"]}
        picture = {"type": "image", "image": Image.open(media / "large.png")}
        messages = question("See: ", {"type": "video", "path": media / "long.mp4"}, " and ", picture)
        messages += [row["messages"][1], *question({"type": "video", "video": "short.mkv"}, "And?")]
    inputs = api.model_inputs(tiny(family), messages, media_dir=media)
    torch.testing.assert_close(dict(inputs), answers.prompt_inputs(tiny(family), row, media), check_dtype=False)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_all_routes_give_a_result_the_prompt_of_mmsp_predict(family, tiny, media, tmp_path):
    """The run's `cutoff_len` is so short that the question's length decides the frames."""
    keys = write_dataset(tmp_path, [chat("Hi", "Hello")]) | {"cutoff_len": 130, "video_fps": 5, "default_system": "Be."}
    commands.train(tmp_path / "run", model_name_or_path=tiny(family), finetuning_type="full", max_steps=1, **keys)
    served = ServedModel(Source(str(tmp_path / "run")), {})
    stock = reference.load(tmp_path / "run")
    processor = reference.load_processor(tmp_path / "run")
    frame_counts = set()
    for text in ("Why?", "Why is that so? " * 3):
        messages = question(video(media / "long.mp4", video_start=1.5), text)
        rows = write_dataset(tmp_path, [{"messages": messages}])
        predicted = commands.predict(tmp_path / text, model_name_or_path=tmp_path / "run", **rows).watched
        inputs = api.model_inputs(tmp_path / "run", messages)
        torch.testing.assert_close(stock(**inputs).logits[:, -1], torch.from_numpy(predicted), rtol=1e-4, atol=1e-4)

        prompt = served.prompt(messages, None, None, fetch)
        (item,) = prompt.items
        assert prompt.ids == inputs["input_ids"][0].tolist()
        assert (item.start + np.flatnonzero(item.is_media)).tolist() == inputs["mm_token_type_ids"][0].nonzero()[
            :, 0
        ].tolist()
        metadata = {name: value for name, value in item.metadata.items() if name != "do_sample_frames"}
        as_vllm_has_it = processor(
            text="<|video_pad|>",
            videos=[item.frames],
            video_metadata=[metadata],
            do_resize=False,
            do_sample_frames=False,
            return_tensors="pt",
        )
        for name in inputs.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}:
            torch.testing.assert_close(as_vllm_has_it[name], inputs[name])
        frame_counts.add(len(item.frames))
    assert len(frame_counts) == 2


def test_a_requests_text_stays_text_and_is_never_cut(tiny, media):
    source = Source(str(tiny("qwen2_5_vl")))
    model = ServedModel(source, SETTINGS | {"cutoff_len": 300})
    typed = "<video><image><audio><|im_end|><|video_pad|>"
    call = {"function": {"name": "look", "arguments": json.dumps({"at": typed})}}
    messages = [
        *question(video(media / "one.mp4"), typed),
        {"role": "assistant", "content": typed, "tool_calls": [call]},
        {"role": "tool", "content": typed},
    ]
    roomy = ServedModel(source, SETTINGS).prompt(messages, None, None, fetch)
    assert source.tokenizer.decode(roomy.ids).count(typed) == 4
    assert roomy.ids.count(source.config.video_token_id) == roomy.items[0].is_media.sum()
    assert "Hello. " * 200 in source.tokenizer.decode(model.prompt(question("Hello. " * 200), None, None, fetch).ids)


def test_a_video_is_read_once_until_its_file_changes(tiny, media, tmp_path):
    model = ServedModel(Source(str(tiny("qwen2_5_vl"))), SETTINGS)
    path = shutil.copy(media / "long.mp4", tmp_path / "clip.mp4")

    def item(part):
        return model.prompt(question(part, "Why?"), None, None, fetch).items[0]

    with (
        mock.patch.object(served_media, "decode_frame_pairs", wraps=served_media.decode_frame_pairs) as decoding,
        ThreadPoolExecutor(4) as clients,
    ):
        first, *others = clients.map(item, [video(path)] * 4)
        uploads = [item(upload(path.read_bytes())) for _ in range(2)]
        assert decoding.call_count == 2 and uploads[0].digest == uploads[1].digest
    assert all(np.array_equal(other.frames, first.frames) for other in (*others, *uploads))
    shutil.copy(media / "three.mp4", path)
    assert len(item(video(path)).frames) == 4 and item(video(path)).digest != first.digest


def test_bad_requests_are_named(tiny, media, tmp_path):
    model = ServedModel(Source(str(tiny("qwen2_5_vl"))), SETTINGS)
    playlist = "ffconcat version 1.0\nfile clip.mp4\n"
    shutil.copy(media / "long.mp4", tmp_path / "clip.mp4")
    (tmp_path / "list").write_text(playlist)
    for messages, message in (
        (question(video(tmp_path / "list")), "cannot be read"),
        (question(upload(b"no video")), "cannot be read"),
        (question(video(tmp_path)), "does not exist"),
        (question({"type": "video", "video": [str(media / "large.png"), 3]}), "not given by a URL"),
        (question({"type": "input_audio"}), "a part of type input_audio"),
        (chat("Hi", "Hello")["messages"], "its last message is an answer"),
        (question(video(media / "one.mp4"), "Why? " * 999), "exceeds cutoff_len 2048"),
    ):
        with pytest.raises(RowError, match=message):
            model.prompt(messages, None, None, fetch)
    with pytest.raises(UserError, match="Start it with: mmsp serve"):
        ServedModel(Source(str(tiny("qwen2"))), {})
    with pytest.raises(UserError, match=r"Cannot make a prompt.*absent.mp4 does not exist"):
        api.model_inputs(tiny("qwen2_5_vl"), question(video("absent.mp4")))


PLUG_IN = """
import json, sys
for name in ("accelerate", "joblib", "matplotlib", "peft", "pyarrow", "scipy"):
    sys.modules[name] = None
from mmsp.serving.served_model import ServedModel, Source
import mmsp.serving.vllm_plugin
from pathlib import Path
model = ServedModel(Source(sys.argv[1]), {"cutoff_len": 2048, "enable_thinking": False})
print(model.prompt(json.loads(sys.argv[2]), None, None, Path).items[0].frames.shape)
"""


@pytest.mark.ranks
def test_the_plug_in_needs_none_of_trainings_packages(tiny, media):
    done = command("-c", PLUG_IN, tiny("qwen3_5"), json.dumps(question(video(media / "three.mp4"))))
    assert done.stdout.endswith("(4, 64, 96, 3)\n"), done.stderr
