"""Sixteen questions on one 4k-token video, at full depth: `mmsp predict` against stock `generate`. CPU ranks, fp32."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness.common import make_clip, make_dataset, make_model, python, question
from harness.figures import record

NEW_TOKENS = 32


def _rank(arguments: list[str]) -> None:
    """`mmsp predict`, which also prints the size of each cache."""
    from mmsp import predict
    from mmsp.commands.entry import leave
    from mmsp.config import parse_arguments
    from mmsp.generation.generator import Generator

    tokens = Generator.tokens

    def measured(self: Generator, cache: Any, *others: Any) -> Any:
        sizes = self.world.all_gather(cache.nbytes)
        print(f"cache {max(sizes)}\n" * (self.world.rank == 0), end="")
        return tokens(self, cache, *others)

    Generator.tokens = measured
    leave(predict.start(parse_arguments(arguments)))


def _predict(keys: dict[str, Any], ranks: int) -> tuple[float, list[list[int]], int]:
    """The seconds, the answers, and the bytes of the fullest rank's cache."""
    folder = keys["output_dir"] / str(ranks)
    flags = [
        f"{key}={value}" for key, value in (keys | {"sequence_parallel_size": ranks, "predict_dir": folder}).items()
    ]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    said = python(*launcher, __file__, *flags, OMP_NUM_THREADS=max(1, 2 // ranks))
    lines = [json.loads(line) for line in (folder / "mmsp_answers.jsonl").read_text().splitlines()[1:]]
    seconds = json.loads((folder / "predict_results.json").read_text())["predict_runtime"]
    return seconds, [line["tokens"] for line in sorted(lines, key=lambda line: line["row"])], int(said.split()[1])


def main(folder: Path) -> None:
    clip, model = make_clip(folder / "clip.mp4", 32), make_model(folder)
    keys = make_dataset(folder, "questions", [question(clip, f"What happens in part {n}?") for n in range(16)])
    keys |= {"model_name_or_path": model, "do_sample": False, "max_new_tokens": NEW_TOKENS}
    script = Path(__file__).with_name("harness") / "baseline_answers.py"
    seconds, answers, two = _predict(keys, 2)
    stock = json.loads(
        python(script, model, keys["dataset_dir"] / "rows.json", NEW_TOKENS, OMP_NUM_THREADS=2).splitlines()[-1]
    )
    same = sum(ours == theirs for ours, theirs in zip(answers, stock["answers"], strict=True))
    times = f"{seconds:.0f} s against {stock['seconds']:.0f} s"
    figures = f"{stock['seconds'] / seconds:.1f}x ({times}); {same} of 16 answers equal"
    record("Two ranks, against `generate` asked one by one", figures)
    one, four = (_predict(keys, ranks)[2] for ranks in (1, 4))
    record(
        "The fullest rank's cache on 2 and 4 ranks, against one rank",
        f"{two / one:.2f} and {four / one:.2f} of {one / 2**20:.0f} MiB",
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        _rank(sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
