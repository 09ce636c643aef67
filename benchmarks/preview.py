"""Times the preview of a 200,000-token video on 16 ranks, from the change of a control to the drawn page."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness.common import make_clip, make_dataset, question
from harness.figures import record
from mmsp_models.tiny import Shape, make_checkpoint

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import browser


def main(folder: Path) -> None:
    keys = make_dataset(folder, "long", [question(make_clip(folder / "clip.mp4", 1563, rate=2))])
    keys["model_name_or_path"] = make_checkpoint(folder / "model", "qwen2_5_vl", Shape())
    with (
        browser.preview(*(f"{key}={value}" for key, value in keys.items())) as address,
        browser.page_at(address) as page,
    ):
        page.get_by_role("heading", name="Rank 0").wait_for()
        started = time.perf_counter()
        page.get_by_label("sequence_parallel_size", exact=True).fill("16")
        page.get_by_role("heading", name="Rank 15").wait_for()
        record("Preview of 200,000 tokens on 16 ranks", f"{time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    if shutil.which("chromium"):
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
    else:
        print("The preview was not timed, since chromium is not installed. Its figure stays as it is.")
