"""Makes the demo's clips, datasets and untrained model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mmsp_models.tiny import Shape, make_checkpoint
from mmsp_processors.formats.presets import built_in
from mmsp_processors.media.synthetic import write_video

COLOURS = {"red": (225, 45, 45), "green": (40, 190, 70), "blue": (50, 90, 235), "yellow": (235, 215, 40)}
QUESTION = "What colour is the shape?"
SENTENCE = "a {} shape appears."
SECONDS = 16
RATE = 4
SIDE = 84
_SHAPE = Shape(hidden=96, heads=4, kv_heads=2, mlp=192, tower_hidden=48, tower_mlp=96, initializer_range=0.05)


def _pictures(colour: str, shown_frames: range, random: np.random.Generator) -> list[np.ndarray]:
    """Returns the frames of a grey scene, some of which have the shape in them."""
    size = int(random.integers(26, 44))
    left, top = random.integers(0, SIDE - size, 2).tolist()
    squares = random.integers(70, 130, (SIDE // 12, SIDE // 12, 1), dtype=np.uint8)
    scene = squares.repeat(12, 0).repeat(12, 1).repeat(3, 2)
    shown = Image.fromarray(scene)
    pen = ImageDraw.Draw(shown)
    draw = pen.ellipse if random.random() < 0.5 else pen.rectangle
    draw((left, top, left + size, top + size), fill=COLOURS[colour])
    return [np.array(shown) if number in shown_frames else scene for number in range(SECONDS * RATE)]


def _write_clip(path: Path, colour: str, shown_frames: range, random: np.random.Generator) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, _pictures(colour, shown_frames, random), RATE, options={"preset": "veryfast"})


def _make_colour_task(folder: Path, training_clips: int, held_out_clips: int) -> None:
    """Writes questions on the colour of a shape that shows for one second, in LLaMA-Factory's format."""
    random = np.random.default_rng(0)
    info: dict[str, dict[str, Any]] = {}
    for name, count in (("colours", training_clips), ("colours_held_out", held_out_clips)):
        rows: list[dict[str, Any]] = []
        for number in range(count):
            colour = list(COLOURS)[number % len(COLOURS)]
            clip = f"clips/{name}_{number}.mp4"
            start = random.integers(0, (SECONDS - 1) * RATE + 1)
            _write_clip(folder / clip, colour, range(start, start + RATE), random)
            turns = [{"from": "human", "value": f"<video>{QUESTION}"}, {"from": "gpt", "value": colour}]
            rows.append({"conversations": turns, "videos": [clip]})
        (folder / f"{name}.json").write_text(json.dumps(rows, indent=1))
        info[name] = {"file_name": f"{name}.json", "formatting": "sharegpt", "columns": {"videos": "videos"}}
    wrong = dict(zip(COLOURS, reversed(COLOURS), strict=True))
    pairs = []
    for row in rows:
        question, answer = row["conversations"]
        wrong_answer = answer | {"value": wrong[answer["value"]]}
        pairs.append(row | {"conversations": [question], "chosen": answer, "rejected": wrong_answer})
    (folder / "colour_pairs.json").write_text(json.dumps(pairs, indent=1))
    info["colour_pairs"] = info["colours"] | {"file_name": "colour_pairs.json", "ranking": True}
    (folder / "dataset_info.json").write_text(json.dumps(info, indent=1))


def _make_grounding_task(folder: Path, training_clips: int, test_clips: int) -> None:
    """Writes the times at which a shape shows for some seconds, in the files that Charades-STA is published as."""
    random = np.random.default_rng(1)
    for split, count in (("train", training_clips), ("test", test_clips)):
        lines = []
        for number in range(count):
            colour = list(COLOURS)[number % len(COLOURS)]
            seconds = int(random.integers(2, 7))
            start = int(random.integers(0, SECONDS - seconds + 1))
            end = start + seconds
            video_id = f"{split}_{number}"
            _write_clip(folder / f"videos/{video_id}.mp4", colour, range(start * RATE, end * RATE), random)
            lines.append(f"{video_id} {start:.1f} {end:.1f}##{SENTENCE.format(colour)}\n")
        (folder / f"charades_sta_{split}.txt").write_text("".join(lines))


def make_demo(folder: Path, training_clips: int = 600, held_out_clips: int = 200) -> None:
    _make_colour_task(folder / "data", training_clips, held_out_clips)
    _make_grounding_task(folder / "data", training_clips, held_out_clips)
    # The tokenizer gets a token for each word that the two tasks use, which keeps their samples short.
    grounding_texts = built_in()["charades_sta"].options["templates"].values()
    texts = [QUESTION, "user", "assistant", *COLOURS, *map(SENTENCE.format, COLOURS), *grounding_texts]
    make_checkpoint(folder / "model", "qwen2_5_vl", _SHAPE, texts)
