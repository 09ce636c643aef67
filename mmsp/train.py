"""Train a model, or resume the run in output_dir.

usage: python -m mmsp.train CONFIG.yaml [key=value | --key value ...]

Under torchrun or deepspeed, this process is one rank. Otherwise it starts the ranks itself: NPROC_PER_NODE
of them, or one per GPU, or on the CPU sequence_parallel_size of them. For several nodes, set NNODES,
NODE_RANK, MASTER_ADDR and MASTER_PORT on each.

example: python -m mmsp.train examples/qwen3_5_sft.yaml sequence_parallel_size=8
"""

import gc
import sys
from functools import partial

from mmsp import predict
from mmsp.commands.entry import importing, leave, on_ranks, run_command
from mmsp.config import Config
from mmsp.distributed.environment import prepare_environment
from mmsp.distributed.restart import Restart
from mmsp.errors import UserError


def _run(restart: Restart | None, config: Config) -> None:
    with importing():
        from mmsp.commands.train.startup import run
        from mmsp.trainer.recovery import StartAgain

    has_saved = bool(restart and restart.follows_a_save)
    while True:
        try:
            return run(config, restart=restart, has_saved=has_saved)
        except StartAgain as again:
            config = config.stating(again.keys)
            has_saved = again.has_saved
        while gc.collect():  # A failed step's graph holds the old model, through hooks that one pass cannot see.
            pass


def start(config: Config, restart: Restart | None = None) -> int:
    """`restart` may be given only where this process is the command's own, and not a user's program."""
    if config.only_predicts:
        return predict.start(config)
    needed = ["output_dir"] if config.adapters else ["model_name_or_path", "output_dir"]
    if config.do_train and not config.tokenized_path:
        needed.append("dataset")
    config.require(*needed)
    if not (config.do_train or config.eval_dataset or config.val_size):
        raise UserError("do_train is false, so the run only evaluates, which needs eval_dataset or val_size.")
    prepare_environment()
    return on_ranks(config, "train", partial(_run, restart))


def main(arguments: list[str]) -> int:
    prepare_environment()
    return run_command(partial(start, restart=Restart("mmsp.train", arguments)), __doc__, arguments)


if __name__ == "__main__":
    leave(main(sys.argv[1:]))
