"""Make a plain Hugging Face folder from a checkpoint, a LoRA adapter or a finished run. It needs no GPU.

usage: python -m mmsp.export [CONFIG.yaml] export_dir=FOLDER [key=value | --key value ...]

It exports the first of these that is set:
  resume_from_checkpoint   a checkpoint-N
  output_dir               its finished model or adapter, or else its newest whole checkpoint
  adapter_name_or_path     an adapter, merged into model_name_or_path

example: python -m mmsp.export examples/qwen2_5_vl_dpo.yaml export_dir=saves/merged
"""

import sys

from mmsp.command import run_command, say
from mmsp.config import Config


def _export(config: Config) -> int:
    config.require("export_dir")
    from mmsp.checkpoints.merging import export

    say(f"Exported {export(config)} to {config.export_dir}.")
    return 0


def main(arguments: list[str]) -> int:
    return run_command(_export, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
