"""Times trainers against each other on two cores. They take turns step by step, and the others are stopped meanwhile.

So a busy spell of the machine hits them all, and whatever one decodes ahead is inside its own clock.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil

from harness.common import ALLOCATOR, baseline_arguments, make_clip, make_dataset, train_arguments

# The first step is not timed. It is the longest, so that no timed one waits for the system to give it new memory. The
# last two are there only to be decoded ahead.
SECONDS = (18, 14, 16, 12, 17, 15)
_STEP_LIMIT = 900
Times = dict[str, list[float]]


class Contender(NamedTuple):
    arguments: Callable[[Path], Sequence[object]]  # Its command, from the folder for its log.
    environment: Mapping[str, object]


def videos(folder: Path, name: str, rows_of: Callable[[str], list[dict]], scale: int = 1) -> dict[str, Any]:
    """The keys for which each step trains on the rows of another clip, of another length."""
    steps = [rows_of(make_clip(folder / f"{name}{n}.mp4", scale * seconds)) for n, seconds in enumerate(SECONDS)]
    keys = make_dataset(folder, name, [row for rows in steps for row in rows])
    return keys | {"global_batch_size": len(steps[0]), "max_steps": len(steps), "disable_shuffling": True}


def ours(keys: Mapping[str, Any], ranks: int = 2) -> Contender:
    # Being stopped is no hang.
    own = {"rank_timeout": 10**5, "ddp_timeout": 10**5} | dict(keys)
    return Contender(
        lambda output: [sys.executable, *train_arguments(own | {"output_dir": output}, ranks)],
        {"NPROC_PER_NODE": ranks, "OMP_NUM_THREADS": 1},
    )


def stock(keys: Mapping[str, Any], *flags: str) -> Contender:
    return Contender(lambda output: [sys.executable, *baseline_arguments(keys, output), *flags], {"OMP_NUM_THREADS": 2})


class _Run:
    def __init__(self, contender: Contender, folder: Path) -> None:
        self._output, self._said = folder / "out", folder / "said.txt"
        variables = os.environ | {key: str(value) for key, value in (ALLOCATOR | dict(contender.environment)).items()}
        with self._said.open("w") as said:
            command = list(map(str, contender.arguments(self._output)))
            self.process = psutil.Popen(command, env=variables, stdout=said, stderr=subprocess.STDOUT)
        self._log: Path | None = None

    def tell(self, action: Callable[[psutil.Process], None]) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in (self.process, *self.process.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    action(process)

    def lines(self) -> list[dict[str, Any]]:
        self._log = self._log or next(self._output.rglob("*log*.jsonl"), None)
        complete = self._log.read_text().split("\n")[:-1] if self._log else []
        return [line for line in map(json.loads, complete) if "loss" in line]

    def until(self, is_done: Callable[[], object]) -> float:
        """Lets it run, and returns the seconds that it took."""
        started = time.perf_counter()
        self.tell(psutil.Process.resume)
        while not is_done():
            if self.process.poll() is not None or time.perf_counter() - started > _STEP_LIMIT:
                raise SystemExit(f"{self._said.read_text()[-6000:]}\n{self.process.args} did not finish its step.")
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        self.tell(psutil.Process.suspend)
        return seconds

    def step(self, number: int) -> float:
        return self.until(lambda: len(self.lines()) >= number)

    def reference_pass(self) -> float:
        """The seconds in which mmsp scores all rows beforehand, or 0 if this run does no such thing."""
        self.until(lambda: "Scoring the data" in self._said.read_text() or self.lines())
        return 0 if self.lines() else self.until((self._output / "reference_sums.npz").exists)

    def tokens(self, steps: int) -> float:
        line = self.lines()[steps - 1]
        return float(line.get("total_tokens") or line["num_input_tokens_seen"])


@contextmanager
def _started(contender: Contender) -> Iterator[_Run]:
    with tempfile.TemporaryDirectory() as folder:
        run = _Run(contender, Path(folder))
        try:
            yield run
        finally:
            run.tell(psutil.Process.kill)
            run.process.wait()


def race(
    contenders: Mapping[str, Contender],
    steps: int = len(SECONDS) - 3,
    same_tokens: bool = True,
    same_losses: bool = False,
) -> Times:
    """Each one's seconds in each timed step. A step bears its share of a reference pass."""
    with ExitStack() as stack:
        runs, per_second = {}, {}
        for name, contender in contenders.items():
            runs[name] = run = stack.enter_context(_started(contender))
            per_second[name] = run.reference_pass() / sum(SECONDS)
            run.step(1)
        times: Times = {name: [] for name in runs}
        for number in range(2, steps + 2):
            for name, run in runs.items():
                times[name].append(run.step(number) + per_second[name] * SECONDS[number - 1])
        tokens = {name: run.tokens(steps + 1) for name, run in runs.items()}
        losses = {name: [line["loss"] for line in run.lines()[: steps + 1]] for name, run in runs.items()}
    first, *others = losses.values()
    if same_losses and not all(np.allclose(first, other, rtol=1e-5, atol=0) for other in others):
        raise SystemExit(f"Their losses differ: {losses}")
    for name, seconds in times.items():
        print(f"  {name}: {', '.join(f'{each:.1f}' for each in seconds)} s", flush=True)
    if same_tokens and max(tokens.values()) > 1.01 * min(tokens.values()):
        raise SystemExit(f"They did not train on as many tokens: {tokens}")
    return times


def ratio(slower: Sequence[float], faster: Sequence[float]) -> str:
    """The median over the steps, and the range."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}"
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
