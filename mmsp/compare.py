"""Set runs or predictions side by side: the keys that differ, the scores, and whether a difference is beyond chance.

usage: python -m mmsp.compare FOLDER FOLDER [FOLDER ...] [plan_dir=FOLDER]

Each FOLDER holds a run or a prediction, and each is tested against the first on the rows that both have answered.
The runs' curves are drawn into compare.png, in the working directory or in plan_dir.

example: python -m mmsp.compare saves/fps1 saves/fps2
"""

import sys
from functools import partial
from pathlib import Path

from mmsp.commands.entry import leading_paths, run_command
from mmsp.config import Config
from mmsp.console import printable, say
from mmsp.errors import UserError, writing

_PICTURE = "compare.png"


def _compare(paths: list[Path], config: Config) -> int:
    from mmsp.commands.stored.comparing import LETTERS, comparison
    from mmsp.commands.stored.contenders import read_contenders
    from mmsp.commands.stored.curves import draw_curves

    if not 2 <= len(paths) <= len(LETTERS):
        raise UserError(f"Name from 2 to {len(LETTERS)} folders of runs or predictions. See --help.")
    if others := sorted(config.model_fields_set - {"plan_dir"}):
        raise UserError(f"mmsp compare does not read {', '.join(others)}. To add scores, run mmsp score first.")
    contenders = read_contenders(paths)
    for line in comparison(contenders):
        print(printable(line), flush=True)
    picture = Path(config.plan_dir) / _PICTURE
    with writing(picture):
        picture.parent.mkdir(parents=True, exist_ok=True)
    if draw_curves(contenders, picture):
        say(f"The curves are in {picture}.")
    return 0


def main(arguments: list[str]) -> int:
    paths = leading_paths(arguments)
    return run_command(partial(_compare, paths), __doc__, arguments[len(paths) :], command="compare")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
