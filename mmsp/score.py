"""Score stored answers again, without a model.

usage: python -m mmsp.score [FOLDER] [CONFIG.yaml] [key=value | --key value ...]

FOLDER holds a prediction, a run whose evaluations have answers, or both. It may also be a generated_predictions.jsonl
of LLaMA-Factory. By default it is the config's predict_dir or output_dir. These keys count:
  eval_metrics           built-in scores, and your own as FILE.py:function. Default: those that the answers have
  score_by               columns of the rows, for each of whose values the scores are also given
  eval_on_each_dataset   whether each dataset also gets scores of its own
  dataset_dir, eval_dataset   where the datasets are now, if a metric needs their columns and they have moved

example: python -m mmsp.score saves/run eval_metrics=miou,my_metrics.py:center_error
"""

import sys
from functools import partial
from pathlib import Path

from mmsp.commands.entry import leading_paths, run_command
from mmsp.config import Config
from mmsp.errors import UserError


def _score(paths: list[Path], config: Config) -> int:
    from mmsp.commands.stored.rescoring import score_folder

    of_config = config.predict_dir or config.output_dir
    if not (paths or of_config):
        raise UserError("Name the folder of a prediction or of a run. See --help.")
    for path in paths or [Path(of_config)]:
        score_folder(path, config)
    return 0


def main(arguments: list[str]) -> int:
    paths = leading_paths(arguments)
    return run_command(partial(_score, paths), __doc__, arguments[len(paths) :], command="score")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
