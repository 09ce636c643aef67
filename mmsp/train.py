"""Train a model.

usage: python -m mmsp.train CONFIG.yaml [key=value | --key value ...]

Under torchrun or deepspeed it joins that world. Alone it starts its own ranks: NPROC_PER_NODE of them,
else one per GPU, else sequence_parallel_size on the CPU. For several nodes, set NNODES,
NODE_RANK, MASTER_ADDR and MASTER_PORT on each.

example: python -m mmsp.train examples/qwen2_5_vl_sft.yaml sequence_parallel_size=8
"""

import os
import sys
from functools import partial

from mmsp.command import run_command
from mmsp.config import Config


def _train(arguments: list[str], config: Config) -> int:
    # Faulting in fresh pages costs CPU ranks a tenth of a step, and huge pages avoid most of that.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Imported late, so that help and a mistake in the config answer at once.
    from mmsp.trainer.launch import launch, ranks_to_start

    config.require("model_name_or_path", "output_dir", *["dataset"] * (config.do_train and not config.tokenized_path))
    if "RANK" not in os.environ and (nodes := ranks_to_start(config)).world_size > 1:
        return launch(nodes, ["-m", "mmsp.train", *arguments])
    from mmsp.trainer.run import run

    run(config)
    return 0


def main(arguments: list[str]) -> int:
    return run_command(partial(_train, arguments), __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
