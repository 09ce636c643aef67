"""Check on your own config and data that a step equals what unmodified transformers computes.

usage: mmsp verify CONFIG.yaml [key=value | --key value ...]

It trains one step on a few rows with your parallel settings, on a shrunk copy of your model's
architecture, and prints the errors of the loss and the gradients. It does so in fp32, and then in
the precision and with the kernels that the config trains with. Exit status 1 is a mismatch.

  verify_rows=4              rows from each dataset
  verify_cutoff_len=1024     they are shortened to this
  verify_real_weights=true   use the model itself; it must fit one device in fp32, with gradients

example: mmsp verify examples/qwen3_5_sft.yaml sequence_parallel_mode=ulysses
"""

import sys
from functools import partial

from mmsp.commands.entry import importing, run_command
from mmsp.config import Config
from mmsp.console import say


def _verify(config: Config) -> int:
    config.require("dataset")
    if not config.adapters:
        config.require("model_name_or_path")
    for notice in config.foreign_notices:
        say(notice)
    with importing():
        from mmsp.commands.verify.check import check

    verdict = check(config)
    print(verdict)
    return 0 if verdict.passed else 1


main = partial(run_command, _verify, __doc__, command="verify")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
