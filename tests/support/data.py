"""Small datasets with real image and video files."""

import json

import numpy as np
from PIL import Image

from mmsp_processors.media.synthetic import write_video

TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}


def pictures(count, height=56, width=84, seed=0):
    """Blocky noise, which survives compression and differs in every frame."""
    blocks = np.random.default_rng(seed).integers(0, 256, (count, height // 4 + 1, width // 4 + 1, 3), dtype=np.uint8)
    return np.ascontiguousarray(blocks.repeat(4, 1).repeat(4, 2)[:, :height, :width])


def write_media(folder):
    Image.fromarray(pictures(1, 150, 170, seed=1)[0]).save(folder / "large.png")  # Several windows of unlike sizes.
    Image.fromarray(pictures(1, 60, 30, seed=2)[0]).save(folder / "small.jpg")
    write_video(folder / "long.mp4", pictures(70, seed=3), options={"g": "12"})  # 7 s: 7 frame pairs.
    write_video(folder / "short.mkv", pictures(33, 84, 56, seed=4))  # 3 frame pairs, 1.1 s apart.
    write_video(folder / "one.mp4", pictures(1, seed=5))
    write_video(folder / "three.mp4", pictures(3, seed=6))
    return folder


def chat(*texts, **columns):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **columns}


def write_dataset(folder, rows, name="rows", **entry):
    """Returns the keys that select it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(rows))
    columns = {"messages": "messages", "images": "images", "videos": "videos"} | entry.pop("columns", {})
    info = folder / "dataset_info.json"
    entries = json.loads(info.read_text()) if info.exists() else {}
    entries[name] = {"file_name": f"{name}.json", "formatting": "sharegpt", "columns": columns, "tags": TAGS} | entry
    info.write_text(json.dumps(entries))
    return {"dataset": name, "dataset_dir": str(folder)}


TEXT_ROWS = [
    chat("Tell me about rivers. " * 9, "They run to the sea.", "And lakes?", "They stay where they are."),
    chat("Hi", "Hello"),
    chat("Count to five, slowly.", "One, two, three, four, five."),
]
MEDIA_ROWS = [
    chat("<video>What happens? " + "Look closely. " * 9, "Noise.", "And in <image>?", "More noise.")
    | {"videos": ["long.mp4"], "images": ["small.jpg"]},
    chat("Compare <image> with <image>", "One is larger.", images=["large.png", "small.jpg"]),
    chat("Before <video> after", "A short clip.", videos=["short.mkv"]),
    TEXT_ROWS[1],
]


# These rows are about the files in the fixture `real_media`. Its carphone clip is left out, since its pixels are not
# square, which stock processors ignore.
REAL_CLIP_ROWS = [
    chat("<video>What is shown?", "A rabbit leaves its burrow.", videos=["bigbuckbunny.mp4"]),
    chat("<video>What is shown?", "Bicycles in a street.", videos=["bikes.mp4"]),
]
REAL_PHOTO_ROWS = [
    chat("<image>What does she wear?", "A uniform.", images=["grace_hopper.jpg"]),
    chat("<image>Which animal is this?", "A cheetah.", "Is it fast?", "Yes.", images=["cheetah1.jpg"]),
    chat("<image><image>Which shows a person?", "The second.", images=["cheetah1.jpg", "grace_hopper.jpg"]),
]
