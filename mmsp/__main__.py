"""Exact sequence-parallel fine-tuning of Qwen-VL and Qwen.

usage: mmsp COMMAND [CONFIG.yaml] [key=value | --key value ...]

  preprocess   turn the datasets into samples, and report every bad row
  preview      see in a browser what each rank will get
  plan         predict memory and step time
  verify       check a step against unmodified transformers
  train        train, or resume
  predict      answer a dataset's questions, and score the answers
  score        score stored answers again, without a model
  compare      set runs or predictions side by side
  chat         ask about a video in the terminal
  export       make a plain Hugging Face folder
  serve        start vLLM, so that the model sees what it saw in training

`mmsp COMMAND --help` tells more, and `mmsp --version` prints the versions to quote in a bug report.

example: mmsp train examples/qwen3_5_sft.yaml dataset=my/videos.jsonl
"""

import runpy
import sys
from importlib import metadata

_SWIFT_COMMANDS = {"sft": "train", "rlhf": "train", "pt": "train --stage pt", "infer": "predict or mmsp chat"}
COMMANDS = (
    "preprocess",
    "preview",
    "plan",
    "verify",
    "train",
    "predict",
    "score",
    "compare",
    "chat",
    "export",
    "serve",
)


def _version(package: str) -> str:
    """Reads the version from the installed package's metadata, since importing torch takes seconds."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "is not installed"


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(__doc__)
        return 0
    if name == "--version":
        for package in ("mmsp", "torch", "transformers"):
            print(package, _version(package))
        return 0
    if name not in COMMANDS:
        shown = name if name.isalpha() else "The first argument"  # It may be a key with its token.
        hint = f" For swift {name}, run mmsp {_SWIFT_COMMANDS[name]}." if name in _SWIFT_COMMANDS else ""
        print(f"mmsp: error: {shown} is none of {', '.join(COMMANDS)}.{hint}", file=sys.stderr)
        return 2
    sys.argv[1:] = arguments
    runpy.run_module(f"mmsp.{name}", run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main())
