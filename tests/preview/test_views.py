"""What the preview's views say of each kind of row and model, without a browser."""

import json
import re
import shutil

import pytest

from mmsp import preprocess
from mmsp.commands import assembly
from mmsp.commands.preview import overview
from mmsp.commands.preview.views import Preview
from mmsp.config import load_config
from mmsp.errors import USER_ERRORS
from stock.preferences import PAIR_COLUMNS, TEXT_PAIRS
from support import commands
from support.data import MEDIA_ROWS, TEXT_ROWS, chat, write_dataset
from support.runs import flags


@pytest.fixture
def opened(tiny, tmp_path):
    """Gives a function from a tab and the changed controls to its HTML."""

    def open_preview(family="qwen3", **keys):
        preview = Preview(load_config(model_name_or_path=str(tiny(family)), **keys), tmp_path)

        def show(tab="row", **values):
            values = preview.controls.start | values
            return preview.settings(values) if tab == "yaml" else preview.view(tab, values)

        return show

    return open_preview


def marked(html):
    return re.findall("<mark>(.*?)</mark>", html.partition('class="conversation"')[2], re.DOTALL)


def test_a_pair_is_shown_once_and_a_reward_at_its_last_tokens(opened, dataset):
    show = opened(**dataset(TEXT_PAIRS, **PAIR_COLUMNS), stage="dpo", sequence_parallel_size=4)
    answers = [TEXT_PAIRS[0][side]["content"] + "&lt;|im_end|&gt;↵\n" for side in ("chosen", "rejected")]
    assert marked(show()) == answers
    assert marked(show(stage="rm")) == ["↵\n", "↵\n"]


def test_a_row_for_grpo_has_its_completions_in_place_of_its_label(opened, dataset):
    rows = [chat("Why?", "Because."), chat("How?")]
    show = opened(**dataset(rows), stage="grpo", num_generations=3, max_completion_length=9, sequence_parallel_size=2)
    assert marked(show())[:3] == ["up to 9 sampled tokens"] * 3
    assert "completion 3" in show() and "label: Because." in show() and "has no label" in show(row="1")
    assert "in labels, which only rewards read" in show("dataset")


def test_a_kto_label_and_a_row_that_is_not_used(opened, dataset):
    rows = [row | {"label": number != 1} for number, row in enumerate(TEXT_ROWS)]
    show = opened(**dataset(rows, columns={"kto_tag": "label"}), stage="kto", max_samples=2)
    assert "<b>desirable" in show() and "<b>undesirable" in show(row="1") and "does not use" not in show(row="1")
    assert "does not use this row, since max_samples is 2" in show(row="2")


def test_every_piece_of_a_long_text(opened, tmp_path):
    (tmp_path / "text.txt").write_text("a" * 50 + "b" * 50 + "c" * 20)
    show = opened(dataset=str(tmp_path / "text.txt"), stage="pt", cutoff_len=50)
    assert "cut into 3 samples" in show() and "ccc" in marked(show(piece="2"))[0]
    assert "Piece is 3" in show(piece="3")


def test_the_page_changes_and_lists_the_keys_that_have_no_control(opened, dataset):
    degrees = {"sequence_parallel_ulysses_degree": 2, "sequence_parallel_ring_degree": 2}
    show = opened(**dataset(TEXT_ROWS), **degrees, sequence_parallel_size=4, sequence_parallel_mode="usp")
    assert "Rank 2" in show(sequence_parallel_size="3")
    removed = "".join(f"{key}: null\n" for key in degrees)
    assert show("yaml", sequence_parallel_size="3") == f"sequence_parallel_size: 3\n{removed}"
    assert "Predicted for 6 GPUs" in show("plan", sequence_parallel_size="3")
    assert "bf16: true" in show("yaml", sequence_parallel_mode="ring-flash-attn")


def test_counts_add_up_a_cut_list_says_so_and_few_stores_stay(opened, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "_LISTED_ROWS", 1)
    show = opened(**dataset([*[chat("Hi", "word " * 50)] * 2, chat("Hi", "Hello"), {"messages": []}]))
    for cutoff in ("60", "70", "80", "90", "100"):
        html = show("dataset", cutoff_len=cutoff)
    assert "4 rows: 1 whole, 2 shortened, 1 skipped" in html and "only 1 of the 2 shortened rows" in html
    assert sum(path.is_dir() for path in (tmp_path / "stores").iterdir()) == 3


@pytest.mark.parametrize(
    ("family", "keys", "said"),
    [
        ("qwen4_moe", {}, ["have sparse attention", "have linear attention", "attention sees 24 keys"]),
        ("qwen3", {"sliding_window": 16}, ["2 of 2 layers have a sliding window", "mask of layers with a sliding"]),
        ("qwen3_moe", {"expert_parallel_size": 2}, ["among 2 ranks"]),
        ("qwen3", {"pipeline_parallel_size": 2}, ["pass 2 pipeline stages"]),
        ("qwen2", {"tensor_parallel_size": 2}, ["stands for 2 GPUs"]),
    ],
)
def test_layers_and_axes(family, keys, said, opened, dataset):
    html = opened(family, **dataset(TEXT_ROWS), **keys, sequence_parallel_size=2)()
    assert [words for words in said if words not in html] == []


@pytest.mark.parametrize("key", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_sizes_that_training_refuses_are_neither_drawn_nor_offered(key, opened, dataset, tiny):
    with pytest.raises(USER_ERRORS) as refusal:
        assembly.make_policy(load_config(model_name_or_path=str(tiny("qwen3")), **{key: 99}))
    show = opened(**dataset(TEXT_ROWS))
    assert show("yaml", **{key: "99"}) == f"# {refusal.value}"
    assert 'class="problem"' in show(**{key: "99"}) and "Rank 0" not in show(**{key: "99"})


def test_the_page_says_what_training_would_of_the_gpus_the_experts_and_the_mode(opened, dataset):
    show = opened(**dataset(TEXT_ROWS), world_size=8)
    assert "Rank 0" not in show(sequence_parallel_size="3") and show("yaml", sequence_parallel_size="3").startswith("#")
    assert "has no experts" in show(expert_parallel_size="2") and "also travel" not in show(expert_parallel_size="2")
    assert show("yaml", video_fps="2.0", sequence_parallel_size="1.0") == "# Nothing is changed."
    assert show("yaml", world_size="4") == "world_size: 4\n"
    assert "Choose a cost_profile" in show("plan", cost_profile="profile.json")
    assert "Using llama3" in opened("qwen4_moe", **dataset(TEXT_ROWS), sequence_parallel_mode="ulysses")()


def test_a_store_without_its_dataset_is_what_is_shown(opened, dataset, tiny, tmp_path):
    store = {"tokenized_path": str(tmp_path / "store")}
    assert preprocess.main(flags(dataset(TEXT_ROWS) | store | {"model_name_or_path": tiny("qwen3")})) == 0
    shutil.rmtree(tmp_path / "data")
    others = write_dataset(tmp_path / "others", [chat("Other", "data")], "others")
    show = opened(**store, dataset_dir=others["dataset_dir"], skip_rows="rows:1")
    assert "Count to five" in show(row="2") and "skip_rows lists it" in show(row="1")
    assert "3 rows: 2 whole, 0 shortened, 1 skipped" in show("dataset")
    assert "on the dataset" in show("plan")
    assert "Other" in show(dataset="others")
    assert 'class="problem"' in show(cutoff_len="20") and "Count to five" in show(row="2")


def test_skipped_rows_are_listed_and_not_counted(opened, dataset):
    rows = [*MEDIA_ROWS[1:], chat("<image>Where?", "Lost.", images=["gone.png"])]
    show = opened("qwen2_5_vl", **dataset(rows), skip_rows="rows:0", skip_media="short.mkv")
    html = show("dataset")
    assert "4 rows: 1 whole, 0 shortened, 3 skipped" in html
    assert "skip_rows lists it" in html and "skip_media lists one" in html
    assert f"{re.search('<h3>([0-9]+ tokens)', show(row='2'))[1]}, of which" in html
    assert "does not exist" in show(row="3") and "Lost." in show(row="3")


def test_a_pairs_prompt_counts_once_in_the_total_and_in_the_histogram(opened, dataset):
    show = opened(**dataset(TEXT_PAIRS[:1], **PAIR_COLUMNS), stage="dpo")
    html = show("dataset")
    total = int(re.search("([0-9]+) tokens, of which", html)[1])
    low, high = map(int, re.search("<th>([0-9]+) to ([0-9]+)</th>", html).groups())
    assert low <= total <= high and f"<h3>{total} tokens" in show()


def test_a_predictions_answers_stand_beside_the_frames_that_it_saw(opened, dataset, tiny, tmp_path):
    keys = dataset(MEDIA_ROWS[:1]) | {"predict_dir": str(tmp_path / "answers")}
    commands.predict(**keys, model_name_or_path=tiny("qwen2_5_vl"), video_maxlen=4)
    assert "4 of 4 frames" in opened("qwen2_5_vl", **keys)("answers")


def test_completions_come_with_the_worst_first_and_their_rows(opened, dataset, tmp_path):
    keys = dataset([MEDIA_ROWS[2], chat("Why?", "Because.")]) | {"stage": "grpo", "output_dir": str(tmp_path / "run")}
    show = opened("qwen2_5_vl", **keys)
    assert "hold no answers" in show("answers")
    lines = [(1, 0, "early", 0.0), (2, 1, "good", 1.0), (2, 0, "<b>bad", 0.5)]
    (tmp_path / "run").mkdir()
    with (tmp_path / "run/completions.jsonl").open("w") as file:
        for step, row, completion, reward in lines:
            line = {"step": step, "dataset": "rows", "row": row, "completion": completion, "reward": reward}
            print(json.dumps(line), file=file)
        file.write('{"step": 3, "data')

    def answers(html):
        return re.findall("<small>answer</small><div>(.*?)</div>", html)

    html = show("answers")
    assert answers(html) == ["&lt;b&gt;bad", "good"] and html.count("<img") == 3 and "Because." in html
    assert answers(show("answers", answers="All completions"))[0] == "early"
    assert "from 1 to 1" in show("answers", page="2") and "from the list" in show("answers", answers="/etc")
