"""What the preview's views say of each kind of row and model, without a browser."""

import re

import pytest

from mmsp.commands.preview import overview
from mmsp.commands.preview.views import Preview
from mmsp.config import load_config
from stock.preferences import PAIR_COLUMNS, TEXT_PAIRS
from support.data import TEXT_ROWS, chat


@pytest.fixture
def opened(tiny, tmp_path):
    """Gives a function from a tab and the changed controls to its HTML."""

    def open_preview(family="qwen3", **keys):
        preview = Preview(load_config(model_name_or_path=str(tiny(family)), **keys), tmp_path)

        def show(tab="row", **values):
            values = preview.controls.start | values
            return preview.settings(values) if tab == "yaml" else preview.view(tab, values)["html"]

        return show

    return open_preview


def marked(html):
    return re.findall("<mark>(.*?)</mark>", html.partition('class="conversation"')[2], re.DOTALL)


def test_a_pair_is_shown_once_and_a_reward_at_its_last_tokens(opened, dataset):
    show = opened(**dataset(TEXT_PAIRS, **PAIR_COLUMNS), stage="dpo", sequence_parallel_size=4)
    answers = [TEXT_PAIRS[0][side]["content"] + "&lt;|im_end|&gt;\n" for side in ("chosen", "rejected")]
    assert marked(show()) == answers
    assert marked(show(stage="rm")) == ["\n", "\n"]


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
        ("qwen3_moe", {"tensor_parallel_size": 2, "expert_parallel_size": 2}, ["stands for 2 GPUs", "among 2 ranks"]),
    ],
)
def test_layers_and_axes(family, keys, said, opened, dataset):
    html = opened(family, **dataset(TEXT_ROWS), **keys, sequence_parallel_size=2)()
    assert [words for words in said if words not in html] == []
