"""Answers lmms-eval's requests with one `mmsp predict`, in a folder from which the same command goes on."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmsp import api
from mmsp.config import Config
from mmsp.config.keys import GenerationKeys
from mmsp.config.keys.fields import OnResuming
from mmsp.console import counted, say
from mmsp.data.stores import GENERATION_COLUMN
from mmsp.distributed.launch import is_rank
from mmsp.errors import UserError, writing
from mmsp.files import replacing
from mmsp.scoring.answers import Line, without_thinking
from mmsp.serving.lmms_eval_arguments import ModelArguments
from mmsp.serving.lmms_eval_generation import generation_keys, unread_kwargs
from mmsp.serving.lmms_eval_rows import ENTRY, MessageReader, Request
from mmsp_models.weights.digests import cache_home
from mmsp_processors.store.recipe import digest

Row = dict[str, Any]
_RowName = tuple[str, int]  # A task's dataset, and the number of a request among those of its task.
_MOST_NAMED = 20  # A warning names at most this many requests that have no answer.


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int  # How many were generated.


def require_one_process() -> None:
    """Refuses a launcher's processes. lmms-eval would give each its own requests, and mmsp's ranks need the same."""
    if is_rank() or os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            "--model mmsp starts its own ranks, one for each GPU. Run lmms-eval without accelerate launch or torchrun, "
            "and set sequence_parallel_size in --model_args to divide each video among GPUs."
        )
    if os.environ.get("NNODES", "1") not in ("", "1"):
        raise UserError("--model mmsp runs on one node. Unset NNODES.")


def answer_requests(requests: Iterable[Request], arguments: ModelArguments) -> list[Answer]:
    """Returns an answer for each request, in their order. It is empty for one that `max_skipped_ratio` lets pass."""
    config = arguments.config
    home = Path(config.predict_dir or cache_home() / "lmms-eval").resolve()
    reader = MessageReader(home / "media", arguments.video_options)
    rows_by_dataset, names = _make_rows(requests, reader, config.part(GenerationKeys))
    if not names:
        return []
    folder = home / _folder_name(rows_by_dataset, config)
    _write_datasets(folder / "requests", rows_by_dataset)
    result = api.predict(
        config,
        dataset_dir=folder / "requests",
        eval_dataset=sorted(rows_by_dataset),  # lmms-eval's order of the tasks may differ from one start to the next.
        predict_dir=folder,
        max_skipped_ratio=config.max_skipped_ratio if config.states("max_skipped_ratio") else 0,
        # The folder is this command's own. If its model or a video has changed, the earlier answers are of no use.
        overwrite_output_dir=True,
    )
    lines = {(line["dataset"], line["row"]): line for line in result.answers}
    _warn_of_unanswered([name for name in names if name not in lines], rows_by_dataset)
    return [_answer(lines[name], config) if name in lines else Answer("", tokens=0) for name in names]


def _make_rows(
    requests: Iterable[Request], reader: MessageReader, of_model: GenerationKeys
) -> tuple[dict[str, list[Row]], list[_RowName]]:
    """Returns a dataset of rows for each task, and the name of each request's row."""
    rows_by_dataset: dict[str, list[Row]] = {}
    names = []
    for request in requests:
        dataset = re.sub(r"[^\w.-]", "_", request.task)
        rows = rows_by_dataset.setdefault(dataset, [])
        unread = unread_kwargs(request.generation_kwargs)
        if unread and not rows:
            say(f"In the generation_kwargs of {request.task}, mmsp does not read {', '.join(unread)}.")
        names.append((dataset, len(rows)))
        keys = generation_keys(request.task, request.generation_kwargs, of_model)
        rows.append({"id": request.doc_id, "dialogue": reader.dialogue(request), GENERATION_COLUMN: keys})
    return rows_by_dataset, names


def _folder_name(rows_by_dataset: Mapping[str, list[Row]], config: Config) -> str:
    """Returns a name that differs for other questions or another model, and not for another number of ranks.

    It only keeps runs from replacing each other's answers. The journal checks all that the answers depend on.
    """
    shaping = {key: value for key, value in config.stated().items() if Config.on_resuming(key) is not OnResuming.FREE}
    return digest([rows_by_dataset, shaping, config.output_dir, config.resume_from_checkpoint])


def _write_datasets(folder: Path, rows_by_dataset: Mapping[str, list[Row]]) -> None:
    """Writes the rows, unless an earlier start has. New files would make mmsp preprocess them again."""
    info_file = folder / "dataset_info.json"
    if info_file.exists():
        return
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for dataset, rows in rows_by_dataset.items():
        entries[dataset] = ENTRY | {"file_name": f"{dataset}.jsonl"}
        with replacing(folder / f"{dataset}.jsonl") as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with replacing(info_file) as partial:
        partial.write_text(json.dumps(entries, indent=1))


def _answer(line: Line, config: Config) -> Answer:
    """Leaves out the thinking if the prompt has opened it, or, as lmms-eval's qwen3_vl does, if it was asked for."""
    text = line["predict"]
    is_opened = line["prompt"].rstrip().endswith("<think>")
    if is_opened or config.enable_thinking is True:
        text = without_thinking(text, line["prompt"])
    return Answer(text, len(line["tokens"]))


def _warn_of_unanswered(names: Sequence[_RowName], rows_by_dataset: Mapping[str, list[Row]]) -> None:
    if not names:
        return
    documents = [f"{dataset} {rows_by_dataset[dataset][row]['id']}" for dataset, row in names[:_MOST_NAMED]]
    more = ", and more" if len(names) > _MOST_NAMED else ""
    say(
        f"Warning: lmms-eval scores an empty answer for {counted(len(names), 'skipped request')}. The documents are "
        f"{', '.join(documents)}{more}."
    )
