"""Runs commands as one rank in this process, which is quicker than starting one. They may share a rank's process."""

import builtins
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

from mmsp.commands.answer import chatting, predicting
from mmsp.commands.train.startup import run
from mmsp.config import load_config
from mmsp.export import export as run_export
from mmsp.generation.sampling import Sampling
from support.predictions import Predictions
from support.runs import read_log


def config_of(**keys):
    return load_config(**{key: str(value) if isinstance(value, Path) else value for key, value in keys.items()})


def train(folder, **keys):
    """Returns the log. Nothing but the given keys differs from the defaults, apart from the plot."""
    run(config_of(output_dir=folder, plot_loss=False, **keys))
    return read_log(Path(folder))


def export(folder, **keys):
    run_export(config_of(export_dir=folder, **keys))
    return folder


def all_logits(command, config, *patches):
    seen, choose = [], Sampling.choose

    def watched(self, logits, prompts, *rest):
        seen.append(logits.numpy()[[prompt is not None for prompt in prompts]])
        return choose(self, logits, prompts, *rest)

    with ExitStack() as stack:
        for patch in (mock.patch.object(Sampling, "choose", watched), *patches):
            stack.enter_context(patch)
        command(config)
    return np.concatenate(seen) if seen else None


def predict(folder=None, **keys):
    """Answers each row with one token. `watched` holds the logits of each."""
    config = config_of(**{"predict_dir": folder, "max_new_tokens": 1, "generation_batch_size": 1} | keys)
    logits = all_logits(predicting.run, config)
    return Predictions(Path(config.predict_dir or config.output_dir), logits)


def chat(question, **keys):
    """Returns the logits of the answer's first token."""
    typed = mock.patch.object(builtins, "input", side_effect=[question, "exit"])
    return all_logits(chatting.run, config_of(max_new_tokens=1, **keys), typed)[-1]
