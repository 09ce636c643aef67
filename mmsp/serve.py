"""Serve a model with vLLM, so that it sees the tokens and the frames that it was trained on.

usage: python -m mmsp.serve [FOLDER] [CONFIG.yaml] [key=value ...] [--flag of vLLM ...]

FOLDER is a run, a checkpoint, an adapter, an export or any model. Without it, the model is found as in mmsp predict.
Keys such as video_maxlen override the trained settings, and media_dir lets requests name the files in that folder.
All from the first --flag on is passed to vllm serve. The server listens on 127.0.0.1, unless --host says otherwise.

If vLLM is not installed beside mmsp, this prints the command instead.

example: python -m mmsp.serve saves/run media_dir=/data/videos --port 8000
"""

import os
import sys
from functools import partial
from importlib import metadata
from itertools import takewhile
from pathlib import Path

from mmsp.commands.entry import importing, leading_paths, run_command
from mmsp.config import Config
from mmsp.console import flush_output, say
from mmsp.errors import UserError


def _vllm_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def _serve(passed: list[str], stated: Config) -> int:
    with importing():
        from mmsp.checkpoints.servable import VLLM_RELEASE
        from mmsp.serving.serve_folder import find_served
        from mmsp.serving.vllm_command import vllm_command

    if stated.media_dir and not os.path.isdir(stated.media_dir):
        raise UserError(f"media_dir {stated.media_dir} is not a folder.")
    config, source = find_served(stated)
    name = stated.output_dir or ",".join(stated.adapters) or stated.model_name_or_path or source.name
    command = vllm_command(config, source, name, passed)
    version = _vllm_version()
    if version is None:
        say(f"vLLM is not installed here. Run this where vLLM {VLLM_RELEASE} and mmsp are installed side by side:")
        print(command)
        return 0
    if not version.startswith(f"{VLLM_RELEASE}."):
        say(f"Warning: mmsp's plug-in is made for vLLM {VLLM_RELEASE}, and this is {version}.")
    say(f"Starting vLLM {version}. Requests name the model {name}.")
    flush_output()
    # The user's own variables have the last word, and vLLM takes this process's place, so that signals reach it.
    arguments = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *command.arguments]
    os.execve(sys.executable, arguments, command.variables | os.environ)


def main(arguments: list[str]) -> int:
    own = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    passed = arguments[len(own) :]
    if passed[:1] in (["-h"], ["--help"]):
        own += passed
    if leading_paths(own):
        key = "output_dir" if (Path(own[0]) / "trainer_log.jsonl").exists() else "model_name_or_path"
        own[0] = f"{key}={own[0]}"
    return run_command(partial(_serve, passed), __doc__, own, command="serve")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
