"""Turn the datasets into samples, and report every bad row. It needs no GPU and no weights.

usage: python -m mmsp.preprocess CONFIG.yaml [key=value | --key value ...]

  tokenized_path=FOLDER   where the samples, report.json and lengths.png go
  check_media=true        also decode every chosen frame

example: python -m mmsp.preprocess examples/qwen3_5_sft.yaml dataset=my/videos.jsonl tokenized_path=saves/data
"""

import math
import sys
from functools import partial
from typing import Any

from mmsp.commands.entry import importing, run_command
from mmsp.config import Config
from mmsp.console import printable, say
from mmsp_processors.media.secrets import without_secrets

_LISTED_ROWS = 10
_BAR_WIDTH = 40


def _summary(report: dict[str, Any]) -> list[str]:
    from mmsp.data.stores import describe_row

    kinds = ", ".join(f"{count:,} {kind}" for kind, count in report["tokens_by_kind"].items())
    shortened = len(report["shortened"])
    supervised = report["supervised_tokens"]
    lines = [
        f"Rows: {report['kept']:,} kept, of which {shortened:,} shortened; {len(report['skipped']):,} skipped",
        f"Tokens: {report['tokens']:,} ({kinds}); {supervised:,} supervised; longest {report['longest']:,}",
    ]
    if rate := report["achieved_fps"]:
        rates = f"{rate['mean']:.3g} a second on average and {rate['lowest']:.3g} at the lowest"
        lines.append(f"Videos: {report['videos']:,} with {report['frames']:,} frames, {rates}")
    most = max((entry["count"] for entry in report["histogram"]), default=0)
    for entry in report["histogram"]:
        bar = "#" * math.ceil(_BAR_WIDTH * entry["count"] / most)
        lines.append(f"{entry['from']:>10,} to {entry['to']:<10,}{entry['count']:>10,} {bar}")
    for kind in ("shortened", "skipped"):
        lines += [f"{kind.capitalize()} {describe_row(entry)}" for entry in report[kind][:_LISTED_ROWS]]
    return [printable(without_secrets(line)) for line in (*lines, *report.get("notices", []))]


def _preprocess(config: Config) -> int:
    config.require("dataset")
    for notice in config.notices:
        say(notice)

    with importing():
        from mmsp.commands.assembly import make_preprocessor, open_source
        from mmsp.commands.results.finding import about_inheritance, find_start
        from mmsp.data.stores import check_skipped
        from mmsp.reporting.frame_rate import about_frame_rate, videos_of_stores
        from mmsp_processors.store.report import draw_histogram

    start = find_start(config)
    config = start.config
    for line in about_inheritance(start):
        say(line)
    preprocessor = make_preprocessor(config, open_source(config))
    store = preprocessor.store(preprocessor.recipe())
    lines = [*_summary(store.report), *about_frame_rate(videos_of_stores([store]), preprocessor.media)]
    print(*lines, f"The samples, report.json and lengths.png are in {store.folder}", sep="\n")
    draw_histogram(store.report).savefig(store.folder / "lengths.png", dpi=120)
    check_skipped(preprocessor.keys, store)
    return 0


main = partial(run_command, _preprocess, __doc__)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
