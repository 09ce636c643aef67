"""The steps of `make demo` before and after training."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser("python -m mmsp.demo", description=__doc__)
    parser.add_argument("step", choices=["prepare", "score"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("demo"))
    arguments = parser.parse_args()

    from transformers.utils import logging

    from mmsp.demo.scoring import accuracy
    from mmsp.demo.task import COLOURS, make_demo

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    folder = arguments.folder
    if arguments.step == "prepare":
        make_demo(folder)
        print(f"Made the clips and an untrained model in {folder}.")
    else:
        before, after = (accuracy(folder / name, folder / "data") for name in ("model", "trained"))
        print(f"Held-out accuracy: {before:.1%} before, {after:.1%} after (chance: {1 / len(COLOURS):.0%}).")


if __name__ == "__main__":
    main()
