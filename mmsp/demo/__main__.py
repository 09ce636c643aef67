"""The step of `make demo` before training."""

from pathlib import Path

from transformers.utils import logging

from mmsp.demo.task import make_demo

if __name__ == "__main__":
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    make_demo(Path("demo"))
    print("Made the clips and an untrained model in demo. Guessing one of the four colours would score 0.25.")
