"""Makes the demo's clips, datasets and untrained model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mmsp_models.tiny import Shape, make_checkpoint
from mmsp_processors.media.synthetic import write_video

COLOURS = {"red": (225, 45, 45), "green": (40, 190, 70), "blue": (50, 90, 235), "yellow": (235, 215, 40)}
QUESTION = "What colour is the shape?"
SECONDS = 16
RATE = 4
SIDE = 84
_SHAPE = Shape(hidden=96, heads=4, kv_heads=2, mlp=192, tower_hidden=48, tower_mlp=96, initializer_range=0.05)


def _pictures(colour: str, random: np.random.Generator) -> list[np.ndarray]:
    """Returns the frames of a grey scene, with the shape in it for one second."""
    start = random.integers(0, (SECONDS - 1) * RATE + 1)
    size = int(random.integers(26, 44))
    left, top = random.integers(0, SIDE - size, 2).tolist()
    squares = random.integers(70, 130, (SIDE // 12, SIDE // 12, 1), dtype=np.uint8)
    scene = squares.repeat(12, 0).repeat(12, 1).repeat(3, 2)
    shown = Image.fromarray(scene)
    pen = ImageDraw.Draw(shown)
    draw = pen.ellipse if random.random() < 0.5 else pen.rectangle
    draw((left, top, left + size, top + size), fill=COLOURS[colour])
    return [np.array(shown) if start <= number < start + RATE else scene for number in range(SECONDS * RATE)]


def make_demo(folder: Path, training_clips: int = 600, held_out_clips: int = 200) -> None:
    (folder / "data/clips").mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    info: dict[str, dict[str, Any]] = {}
    for name, count in (("colours", training_clips), ("colours_held_out", held_out_clips)):
        rows: list[dict[str, Any]] = []
        for number in range(count):
            colour = list(COLOURS)[number % len(COLOURS)]
            clip = f"clips/{name}_{number}.mp4"
            write_video(folder / "data" / clip, _pictures(colour, random), RATE, options={"preset": "veryfast"})
            turns = [{"from": "human", "value": f"<video>{QUESTION}"}, {"from": "gpt", "value": colour}]
            rows.append({"conversations": turns, "videos": [clip]})
        (folder / f"data/{name}.json").write_text(json.dumps(rows, indent=1))
        info[name] = {"file_name": f"{name}.json", "formatting": "sharegpt", "columns": {"videos": "videos"}}
    wrong = dict(zip(COLOURS, reversed(COLOURS), strict=True))
    pairs = []
    for row in rows:
        question, answer = row["conversations"]
        wrong_answer = answer | {"value": wrong[answer["value"]]}
        pairs.append(row | {"conversations": [question], "chosen": answer, "rejected": wrong_answer})
    (folder / "data/colour_pairs.json").write_text(json.dumps(pairs, indent=1))
    info["colour_pairs"] = info["colours"] | {"file_name": "colour_pairs.json", "ranking": True}
    (folder / "data/dataset_info.json").write_text(json.dumps(info, indent=1))
    make_checkpoint(folder / "model", "qwen2_5_vl", _SHAPE, [QUESTION, "user", "assistant", *COLOURS])
