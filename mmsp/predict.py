"""Answer the rows of eval_dataset, and score the answers. If it is stopped, the same command goes on from there.

usage: mmsp predict CONFIG.yaml [key=value | --key value ...]

It answers with the first of these that it finds:
  resume_from_checkpoint   a checkpoint-N
  output_dir               the run there, unless the config names a model or an adapter that it did not start from
  model_name_or_path       a model, an adapter or a checkpoint-N, with adapter_name_or_path if that is set

It writes generated_predictions.jsonl and predict_results.json to predict_dir, or else to output_dir.

num_return_sequences samples several answers for each row, reward_model gives them rewards, and best_of_n_dir gets the
best as datasets to train on. A model of stage rm generates nothing, and scores the answers that the rows hold.

example: mmsp predict examples/qwen3_5_sft.yaml eval_dataset=my/test.jsonl
"""

import sys

from mmsp.commands.entry import importing, leave, on_ranks, run_command
from mmsp.config import Config
from mmsp.distributed.environment import prepare_environment
from mmsp.events import PredictResult


def run_rank(config: Config) -> PredictResult:
    with importing():
        from mmsp.commands.answer.predicting import run

    return run(config)


def check(config: Config) -> None:
    if not (config.eval_dataset or config.dataset):
        config.require("eval_dataset")
    if not config.predict_dir:
        config.require("output_dir")


def start(config: Config) -> int:
    check(config)
    prepare_environment()
    return on_ranks(config, "predict", run_rank)


if __name__ == "__main__":
    leave(run_command(start, __doc__, sys.argv[1:], command="predict"))
