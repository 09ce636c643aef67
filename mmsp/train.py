"""Train a model, or resume the run in output_dir.

usage: mmsp train [CONFIG.yaml] [key=value | --key value ...]

It takes the configs and flags of llamafactory-cli train, swift sft and swift rlhf.

Under torchrun or deepspeed, this process is one rank. Otherwise it starts the ranks itself: NPROC_PER_NODE
of them, or one per GPU, or on the CPU sequence_parallel_size of them. For several nodes, set NNODES,
NODE_RANK, MASTER_ADDR and MASTER_PORT on each.

example: mmsp train examples/qwen3_5_sft.yaml sequence_parallel_size=8
"""

import gc
import sys
from collections.abc import Callable
from functools import partial

from mmsp import predict
from mmsp.commands.entry import importing, leave, on_ranks, run_command
from mmsp.config import Config
from mmsp.distributed.caller import CALLBACK, function_of_caller
from mmsp.distributed.environment import prepare_environment
from mmsp.distributed.restart import Restart
from mmsp.errors import UserError
from mmsp.events import TrainResult


def run_rank(config: Config, restart: Restart | None, notify: Callable[..., bool] | None) -> TrainResult:
    """`restart` may be given only where this process is the command's own, and not a user's program."""
    with importing():
        from mmsp.commands.train.startup import run
        from mmsp.trainer.recovery import StartAgain

    has_saved = bool(restart and restart.follows_a_save)
    while True:
        try:
            return run(config, restart=restart, has_saved=has_saved, notify=notify)
        except StartAgain as again:
            config = config.stating(again.keys)
            has_saved = again.has_saved
        while gc.collect():  # A failed step's graph holds the old model, through hooks that one pass cannot see.
            pass


def check(config: Config) -> None:
    needed = ["output_dir"] if config.adapters else ["model_name_or_path", "output_dir"]
    if config.do_train and not config.tokenized_path:
        needed.append("dataset")
    config.require(*needed)
    if not (config.do_train or config.eval_dataset or config.val_size):
        raise UserError("do_train is false, so the run only evaluates, which needs eval_dataset or val_size.")


def start(config: Config, restart: Restart | None = None) -> int:
    if config.only_predicts:
        return predict.start(config)
    check(config)
    prepare_environment()
    return on_ranks(config, "train", partial(run_rank, restart=restart, notify=function_of_caller(CALLBACK)))


def main(arguments: list[str]) -> int:
    prepare_environment()
    action = partial(start, restart=Restart("mmsp.train", arguments))
    return run_command(action, __doc__, arguments, command="train")


if __name__ == "__main__":
    leave(main(sys.argv[1:]))
