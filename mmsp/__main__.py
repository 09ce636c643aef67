"""Exact sequence-parallel fine-tuning of Qwen-VL and Qwen.

usage: mmsp COMMAND [CONFIG.yaml] [key=value | --key value ...]

  preprocess   turn the datasets into samples, and report every bad row
  preview      see in a browser what each rank will get
  plan         predict memory and step time
  verify       check a step against unmodified transformers
  train        train, or resume
  predict      answer a dataset's questions, and score the answers
  chat         ask about a video in the terminal
  export       make a plain Hugging Face folder

`mmsp COMMAND --help` tells more.

example: mmsp train examples/qwen3_5_sft.yaml dataset=my/videos.jsonl
"""

import runpy
import sys

COMMANDS = ("preprocess", "preview", "plan", "verify", "train", "predict", "chat", "export")


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(__doc__)
        return 0
    if name not in COMMANDS:
        print(f"mmsp: error: {name} is none of {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    sys.argv[1:] = arguments
    runpy.run_module(f"mmsp.{name}", run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main())
