"""How fast training takes in 1080p H.264, beside plain decoding of the same files on one thread.

The model is too small to matter, one rank has two cores, and the keys that bear on data are the defaults. Both clocks
leave out imports and preprocessing. Training's runs from before its first frame is decoded to the end of its last step.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import av
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from harness.common import make_dataset, make_model, python, question
from harness.figures import record
from mmsp_models.tiny import Shape
from mmsp_processors.media.synthetic import write_video

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.footage import footage

SECONDS, RATE, REPEATS = 20, 30, 3
ROWS = 16  # Two steps at the default batch size. Each row has a file name of its own, so no features are reused.
PLAIN_ROWS = 3  # The files are alike, so plain decoding is timed on some before training and on some after it.
SIZE = [168, 336]  # What the default video_max_pixels makes of 1080p.


def make_files(folder: Path, name: str, options: dict[str, str]) -> list[str]:
    # PyAV would have x264 cut frames into slices, which x264 and FFmpeg do not by themselves.
    options = options | {"x264-params": "sliced-threads=0"}
    clip = write_video(folder / f"{name}.mp4", footage(SECONDS * RATE, 1080, 1920), RATE, options=options)
    paths = [str(folder / f"{name}_{number}.mp4") for number in range(ROWS)]
    for path in paths:
        os.link(clip, path)
    return paths


def plain(paths: list[str]) -> tuple[float, float]:
    """Seconds a file: to decode every frame and to convert and resize two a second, and for the decoding alone."""
    torch.set_num_threads(1)
    started, converting = time.perf_counter(), 0.0
    for path in paths:
        with av.open(path) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for number, frame in enumerate(container.decode(video=0)):
                if number % (RATE // 2) == 0:
                    converting -= time.perf_counter()
                    picture = torch.from_numpy(frame.reformat(format="rgb24", threads=1).to_ndarray())
                    resize(picture.permute(2, 0, 1), SIZE, InterpolationMode.BICUBIC, antialias=True)
                    converting += time.perf_counter()
    seconds = time.perf_counter() - started
    return seconds / len(paths), (seconds - converting) / len(paths)


def training(flags: list[str]) -> None:
    """Runs in a process of its own. The log's step times would miss what is decoded ahead, between the steps."""
    from mmsp.data.prefetching import Prefetcher
    from mmsp.reporting.log import Log
    from mmsp.train import main as train

    times, start, log = [], Prefetcher.__init__, Log.step
    Prefetcher.__init__ = lambda *arguments, **keys: times.append(time.perf_counter()) or start(*arguments, **keys)
    Log.step = lambda *arguments, **keys: times.append(time.perf_counter()) or log(*arguments, **keys)
    if status := train(flags):
        sys.exit(status)
    print(json.dumps((times[-1] - times[0]) / ROWS))


def compare(folder: Path, model: str, name: str, paths: list[str]) -> str:
    data = make_dataset(folder, name, [question(path) for path in paths])
    keys = {key: data[key] for key in ("dataset", "dataset_dir", "output_dir")}
    keys |= {"model_name_or_path": model, "tokenized_path": folder / f"{name}.store"}
    keys |= {"num_train_epochs": 1, "overwrite_output_dir": True}
    flags, turns = [f"{key}={value}" for key, value in keys.items()], []
    for _ in range(REPEATS):
        before = plain(paths[:PLAIN_ROWS])
        ours = json.loads(python(__file__, *flags, cores=2).splitlines()[-1])
        turns.append([ours, *map(median, zip(before, plain(paths[-PLAIN_ROWS:]), strict=True))])
    print(f"{name}, {os.path.getsize(paths[0]) * 8 / SECONDS / 1e6:.1f} Mbit/s. Seconds of video a second:")
    for contender, seconds in zip(("training", "plain", "decoding alone"), zip(*turns, strict=True), strict=True):
        print(f"  {contender}: {_spread([SECONDS / each for each in seconds])}")
    against_plain, against_alone = (_spread([turn[place] / turn[0] for turn in turns], "x") for place in (1, 2))
    print(f"  training is {against_plain} plain, and {against_alone} decoding alone", flush=True)
    return against_plain


def _spread(values: list[float], unit: str = "") -> str:
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def main(folder: Path) -> None:
    model = make_model(folder, Shape())
    usual, flat = (
        compare(folder, model, name, make_files(folder, name, options))
        for name, options in (("default_preset", {}), ("no_b_frames", {"bf": "0"}))
    )
    record("Training on 1080p H.264, against plain decoding", f"{usual}; without B-frames {flat}")


if __name__ == "__main__":
    if sys.argv[1:]:
        training(sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
