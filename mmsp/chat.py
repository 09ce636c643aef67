"""Ask a model about a video in the terminal. The video is read once, on all ranks.

usage: mmsp chat CONFIG.yaml [video=FILE] [key=value | --key value ...]

It finds the model as mmsp predict does. Without a video, the chat is in text alone.

example: mmsp chat examples/qwen3_5_sft.yaml video=my/clips/dog.mp4
"""

import sys

from mmsp.commands.entry import importing, leave, on_ranks, run_command
from mmsp.config import Config
from mmsp.distributed.environment import prepare_environment


def _run(config: Config) -> None:
    with importing():
        from mmsp.commands.answer.chatting import run

    run(config)


def start(config: Config) -> int:
    prepare_environment()
    return on_ranks(config, "chat", _run)


if __name__ == "__main__":
    leave(run_command(start, __doc__, sys.argv[1:], command="chat"))
