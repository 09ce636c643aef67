"""Does what every command needs: its arguments, its help, its ranks, and how it reports a user's mistake."""

import gc
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from mmsp.config import Config, key_help, parse_arguments
from mmsp.config.paths import check_paths
from mmsp.console import flush_output, hide_secrets_from_libraries, say
from mmsp.distributed.caller import OUTCOME, Caller, function_of_caller, tell_caller_of_failure
from mmsp.distributed.launch import Nodes, is_rank, launch, ranks_to_start
from mmsp.errors import USER_ERRORS, Interrupted, Problems, RankFailure
from mmsp.progress import close_display, working


def run_command(action: Callable[[Config], int], usage: str | None, arguments: Sequence[str], command: str = "") -> int:
    """`command` is the name by which a user calls it. That decides which paths must exist, and which help is shown."""
    if {"-h", "--help"} & set(arguments):
        print(_help(usage, arguments, command))
        return 0
    hide_secrets_from_libraries()
    try:
        config = parse_arguments(arguments, command or "train")
        os.environ.update(config.secrets)
        if command:
            check_paths(config, command)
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


def _help(usage: str | None, arguments: Sequence[str], command: str) -> str:
    """Returns what the words after `--help` find, or without any the command's own help."""
    place = max(index for index, argument in enumerate(arguments) if argument in ("-h", "--help"))
    if words := arguments[place + 1 :]:
        return key_help.about(words)
    return f"{usage}\n{key_help.common_keys(command)}"


def leading_paths(arguments: Sequence[str]) -> list[Path]:
    """Returns the files and folders that the arguments name before the first key or config."""
    paths = []
    for argument in arguments:
        key, equals, _ = argument.partition("=")
        is_key = argument.startswith("-") or (equals and key.isidentifier() and not os.path.exists(argument))
        if is_key or argument.endswith((".yaml", ".yml", ".json")):
            break
        paths.append(Path(argument))
    return paths


def on_ranks(config: Config, command: str, work: Callable[[Config], object]) -> int:
    """Does `work` here if this process is a rank, or the only one needed. Otherwise starts ranks of `command`."""
    if nodes := nodes_to_launch(config, command):
        return launch_ranks(config, command, nodes)
    try:
        outcome = work(config)
    except (Exception, Interrupted) as error:
        is_explained = isinstance(error, (*USER_ERRORS, RankFailure, OSError, Interrupted))
        tell_caller_of_failure(str(error) if is_explained else "".join(traceback.format_exception(error)))
        raise
    if take_outcome := function_of_caller(OUTCOME):
        take_outcome(outcome=outcome)
    return 0


def nodes_to_launch(config: Config, command: str) -> Nodes | None:
    """Returns the ranks that this process has to start, or None if it does the work itself."""
    if is_rank():
        return None
    with importing("torch to count the GPUs"):
        nodes = ranks_to_start(config.parallel_sizes if command == "train" else config.undivided_sizes)
    return nodes if nodes.world_size > 1 else None


def launch_ranks(config: Config, command: str, nodes: Nodes, caller: Caller | None = None) -> int:
    for notice in config.foreign_notices:  # The ranks get only the keys that the config keeps.
        say(notice)
    return launch(nodes, command, config.stated(), caller=caller)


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
