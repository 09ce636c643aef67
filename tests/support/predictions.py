"""Runs the real `mmsp predict` on real ranks."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsp.commands.answer.predicting import run
from mmsp.config import load_config
from mmsp.errors import UserError
from support import lockstep
from support.ranks import on_ranks

GREEDY = {"do_sample": False, "max_new_tokens": 12, "cutoff_len": 8192}


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@dataclass
class Predictions:
    folder: Path
    watched: list = ()

    @property
    def tokens(self):
        lines = read_lines(self.folder / "mmsp_answers.jsonl")[1:]
        return [
            line["tokens"]
            for line in sorted(lines, key=lambda line: (line["dataset"], line["row"], line.get("sample", 0)))
        ]

    @property
    def lines(self):
        return read_lines(self.folder / "generated_predictions.jsonl")

    @property
    def results(self):
        return json.loads((self.folder / "predict_results.json").read_text())


def _rank(keys, watch):
    events, watched = lockstep.record(), watch and watch()
    try:
        run(load_config(**keys))
    except UserError as error:
        return events, watched, str(error)
    return events, watched, None


def predict(world, folder, watch=None, device="cpu", **keys):
    keys = GREEDY | {"predict_dir": str(folder)} | {k: str(v) if isinstance(v, Path) else v for k, v in keys.items()}
    events, watched, errors = zip(*on_ranks(world, _rank, keys, watch, device=device), strict=True)
    lockstep.replay(events)
    assert len(set(errors)) == 1, f"ranks disagree: {errors}"
    if errors[0]:
        raise UserError(errors[0])
    return Predictions(Path(folder), watched)


def assert_same_answers(found, expected):
    """`found` has watched `logits`, and `expected` holds what `stock.answers.greedy` gives for each row."""
    assert found.tokens == [tokens for tokens, _ in expected]
    ours = np.concatenate([part for rank in found.watched for part in rank])
    theirs = np.concatenate([logits.numpy() for _, logits in expected])
    assert ours.shape == theirs.shape
    for logits in theirs:
        assert np.linalg.norm(ours - logits, axis=1).min() <= 1e-4 * np.linalg.norm(logits)
