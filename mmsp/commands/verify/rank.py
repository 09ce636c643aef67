"""Runs a rank of the trial step as `mmsp.train` would, except that short samples reach every attention kernel."""

import sys

from mmsp.commands.entry import leave, run_command
from mmsp.config import Config
from mmsp.distributed.environment import prepare_environment


def _train(config: Config) -> int:
    from mmsp.commands.train.startup import run
    from mmsp.commands.verify.trial import EveryPath

    run(config, EveryPath())
    return 0


if __name__ == "__main__":
    prepare_environment()
    leave(run_command(_train, __doc__, sys.argv[1:]))
