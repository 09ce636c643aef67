"""Turn the datasets into samples, and report every bad row. It needs no GPU and no weights.

usage: mmsp preprocess CONFIG.yaml [key=value | --key value ...]

  tokenized_path=FOLDER   where the samples, report.json and lengths.png go
  check_media=true        also decode every chosen frame

example: mmsp preprocess examples/qwen3_5_sft.yaml dataset=my/videos.jsonl tokenized_path=saves/data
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


def _summary(report: dict[str, Any], config: Config) -> list[str]:
    from mmsp.data.stores import describe_row
    from mmsp_processors.notes import beside_metrics

    kinds = ", ".join(f"{count:,} {kind}" for kind, count in report["tokens_by_kind"].items())
    shortened = len(report["shortened"])
    role = "in labels, which only rewards read" if config.needs.has_rewards else "supervised"
    supervised = f"{report['supervised_tokens']:,} {role}"
    lines = [
        f"Rows: {report['kept']:,} kept, of which {shortened:,} shortened; {len(report['skipped']):,} skipped",
        f"Tokens: {report['tokens']:,} ({kinds}); {supervised}; longest {report['longest']:,}",
    ]
    if config.samples_completions:
        completions = f"{config.num_generations} of up to {config.max_completion_length:,} tokens"
        lines.append(f"Completions: {completions} for each row, which come on top of its prompt")
    if rate := report["achieved_fps"]:
        rates = f"{rate['mean']:.3g} a second on average and {rate['lowest']:.3g} at the lowest"
        lines.append(f"Videos: {report['videos']:,} with {report['frames']:,} frames, {rates}")
    most = max((entry["count"] for entry in report["histogram"]), default=0)
    for entry in report["histogram"]:
        bar = "#" * math.ceil(_BAR_WIDTH * entry["count"] / most)
        lines.append(f"{entry['from']:>10,} to {entry['to']:<10,}{entry['count']:>10,} {bar}")
    for kind in ("shortened", "skipped"):
        lines += [f"{kind.capitalize()} {describe_row(entry)}" for entry in report[kind][:_LISTED_ROWS]]
    for notice in report.get("notices", []):
        lines.append(beside_metrics(notice) if config.scores_read_columns else notice)
    return [printable(without_secrets(line)) for line in lines]


def _preprocess(config: Config) -> int:
    config.require("dataset")
    if not config.adapters:
        config.require("model_name_or_path")
    for notice in config.notices:
        say(notice)

    with importing():
        from mmsp.commands.assembly import make_preprocessor, open_source
        from mmsp.commands.frozen.teacher_inputs import about_teacher, read_teacher
        from mmsp.commands.results.finding import about_inheritance, find_start, with_settled_thinking
        from mmsp.commands.train.reward_names import about_rewards
        from mmsp.data.datasets import Rows
        from mmsp.data.stores import check_skipped
        from mmsp.reporting.frame_rate import about_frame_rate, videos_of_stores
        from mmsp_processors.store.report import draw_histogram

    start = find_start(config)
    config = start.config
    for line in about_inheritance(start):
        say(line)
    source = open_source(config)
    preprocessor = make_preprocessor(config, source)
    store = preprocessor.store(preprocessor.recipe())
    lines = [*_summary(store.report, config), *about_frame_rate(videos_of_stores([store]), preprocessor.media)]
    if config.needs.has_rewards:
        lines += about_rewards(config, preprocessor.recipe().datasets)
    print(*lines, f"The samples, report.json and lengths.png are in {store.folder}", sep="\n")
    draw_histogram(store.report).savefig(store.folder / "lengths.png", dpi=120)
    check_skipped(preprocessor.keys, store)
    if config.has_teacher:
        teacher = read_teacher(with_settled_thinking(start, source), source)
        print(*about_teacher(config, teacher, teacher.rows.readable(Rows.whole(store))), sep="\n")
    return 0


main = partial(run_command, _preprocess, __doc__, command="preprocess")

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
