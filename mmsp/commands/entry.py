"""Does what every command needs: its arguments, its help, its ranks, and how it reports a user's mistake."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from mmsp.config import Config, parse_arguments
from mmsp.console import flush_output, hide_secrets_from_libraries, say
from mmsp.distributed.launch import is_rank, launch, ranks_to_start
from mmsp.errors import USER_ERRORS, Interrupted, Problems, RankFailure
from mmsp.progress import close_display, working


def run_command(action: Callable[[Config], int], usage: str | None, arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(usage)
        return 0
    hide_secrets_from_libraries()
    try:
        config = parse_arguments(arguments)
        os.environ.update(config.secrets)
        return action(config)
    except (*USER_ERRORS, RankFailure, OSError) as error:
        problems = error.args if isinstance(error, Problems) else [error]
        for problem in problems:
            say(f"error: {problem}")
        return 2
    except Interrupted as stop:
        say(str(stop))
        return stop.status
    except KeyboardInterrupt:
        return 130


def on_ranks(config: Config, command: str, work: Callable[[Config], None]) -> int:
    """Does `work` here if this process is a rank, or the only one needed. Otherwise starts ranks of `command`."""
    sizes = config.parallel_sizes if command == "train" else config.undivided_sizes
    if not is_rank():
        with importing("torch to count the GPUs"):
            nodes = ranks_to_start(sizes)
        if nodes.world_size > 1:
            for notice in config.foreign_notices:  # The ranks get only the keys that the config keeps.
                say(notice)
            return launch(nodes, command, config.stated())
    work(config)
    return 0


@contextmanager
def importing(what: str = "torch and transformers") -> Iterator[None]:
    """Wraps a command's heavy imports. They come late, so that help and a mistake in the config answer at once.

    The garbage collector pauses meanwhile, since walking the growing heap again and again takes a fifth of their time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with working(f"Importing {what}"):
            yield
    finally:
        if was_enabled:
            gc.enable()


def leave(status: int) -> NoReturn:
    """Ends a process that was a rank, whose files are all closed by now.

    In an ordinary shutdown a gloo thread may still be releasing its last tensor, and would then abort the process.
    """
    close_display()
    flush_output()
    os._exit(status)
