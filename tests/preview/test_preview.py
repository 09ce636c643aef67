"""The preview in a real browser."""

import os
import re
import shutil

import pytest

from mmsp import plan
from mmsp_models.weights.digests import cache_home
from stock.preferences import MEDIA_PAIRS, PAIR_COLUMNS
from support import browser, watchers
from support.data import MEDIA_ROWS, chat, write_dataset
from support.predictions import predict
from support.runs import flags, train

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")]
HOSTILE = "<script>window.ran=1</script><img src=x onerror='window.ran=1'> **bold** ${window.ran=1} {{7}}"


@pytest.mark.ranks
def test_the_page(tiny, media, tmp_path):
    expect.set_options(timeout=60_000)
    model, data = tiny("qwen2_5_vl"), tmp_path / "data"
    write_dataset(data, MEDIA_PAIRS, "pairs", **PAIR_COLUMNS)
    rows = [MEDIA_ROWS[0], chat(HOSTILE, HOSTILE), chat("<image>", "A", images=[HOSTILE])]
    keys = write_dataset(data, rows) | {"media_dir": str(media)}

    def assert_counts_of_the_trainer(sp_size, mode, **more):
        split = {"sequence_parallel_size": sp_size, "sequence_parallel_mode": mode, "max_samples": 1}
        result = train(sp_size, model, tmp_path / mode, watch=watchers.shards, **keys | split | more)
        page.get_by_label("sequence_parallel_size", exact=True).fill(str(sp_size))
        browser.choose(page, "sequence_parallel_mode", mode)
        for column, count in (("tokens", "tokens"), ("targets", "scored")):
            expect(view.locator(f".count-{column}")).to_have_text(
                [str(micro_batches[-1][count]) for micro_batches in result.watched]
            )
        held = [
            sum(int(fold.split()[0]) for fold in card.locator(".fold.video, .fold.image").all_inner_texts())
            for card in view.locator(".card").all()
        ]
        assert held == [micro_batches[-1]["media"] for micro_batches in result.watched]

    with (
        browser.preview(*flags(keys), f"model_name_or_path={model}", cwd=tmp_path) as address,
        browser.page_at(address) as page,
    ):
        view = page.locator("#row-view")
        expect(view).to_contain_text("14 of 14 frames")
        assert view.locator("img").first.evaluate("image => image.naturalWidth") > 0

        page.get_by_label("Row", exact=True).first.fill("1")
        expect(view.locator(".span mark").first).to_contain_text(HOSTILE)
        assert view.locator(".span script, .span img, .span strong").count() == 0

        page.get_by_role("tab", name="Whole dataset").click()
        expect(page.locator("#dataset-view")).to_contain_text("3 rows: 2 whole, 0 shortened, 1 skipped")
        expect(page.locator("#dataset-view .problem")).to_contain_text("max_skipped_ratio")
        page.locator("#noted").get_by_text("does not exist").click()
        expect(view.locator(".problem")).to_be_visible()
        expect(view.locator(".problem")).to_contain_text("rows row 2: the file")
        expect(view.locator(".problem")).to_contain_text(f"mmsp tried {media}/<script>")
        assert page.evaluate("window.ran") is None

        page.get_by_label("Row", exact=True).first.fill("0")
        assert_counts_of_the_trainer(3, "zigzag-ring")
        assert_counts_of_the_trainer(2, "ring")
        browser.choose(page, "Dataset", "pairs")
        expect(view).to_contain_text("└ rejected")
        assert_counts_of_the_trainer(4, "ulysses", dataset="pairs", stage="dpo")
        changed = "stage: dpo\nsequence_parallel_mode: ulysses\nsequence_parallel_size: 4\ndataset: pairs\n"
        expect(page.locator("#yaml textarea")).to_have_value(changed)

        page.get_by_role("tab", name="Plan").click()
        expect(page.locator("#plan-view")).to_contain_text(re.compile(r"auto\s+\d"))
        assert page.locator("#plan-view img").evaluate("image => image.naturalWidth") > 0

        for file in (data / "rows.json", media / "small.jpg"):
            assert page.request.get(f"{address}/gradio_api/file={file}").status == 403
        assert not [url for url in page.elsewhere if "analytics" in url or "gradio.app" in url]


@pytest.mark.ranks
def test_the_plan_tab_is_the_command_and_the_controls_keep_their_values(tiny, media, tmp_path, capsys):
    expect.set_options(timeout=60_000)
    hindi = "नमस्ते दुनिया, यह एक लंबा उत्तर है।"
    write_dataset(tmp_path, [chat("word " * 300, "Yes"), chat("Hi", hindi)], "long")
    keys = write_dataset(tmp_path, [MEDIA_ROWS[2], chat("Hi", hindi)]) | {"media_dir": media, "dataset": "rows,long"}
    keys |= {"model_name_or_path": tiny("qwen3_5"), "sequence_parallel_size": "auto", "plan_dir": tmp_path}
    cache = cache_home()
    stores = set(os.listdir(cache) if cache.exists() else ())

    def printed(**changes):
        capsys.readouterr()  # Making the tiny model may have printed.
        assert plan.main(flags(keys | changes | {"tokenized_path": tmp_path / "own"})) == 0
        return capsys.readouterr().out.partition("\n\nWrote")[0]

    def field(label):
        return page.get_by_label(label, exact=True).first

    with browser.preview(*flags(keys), cwd=tmp_path) as address, browser.page_at(address) as page:
        row_view, plan_view, changes = (page.locator(name) for name in ("#row-view", "#plan-view", "#yaml textarea"))
        expect(row_view.locator(".conversation .fold")).to_have_text([re.compile("times of its 3 frame pairs")])
        expect(row_view).to_contain_text("3 of 5 layers have linear attention")
        expect(changes).to_have_value("# Nothing is changed.")

        field("Row").fill("1")
        field("Dataset").focus()
        page.keyboard.press("Tab")
        expect(row_view.locator(".conversation mark")).to_contain_text(hindi)
        expect(field("Row")).to_have_value("1")
        for wrong in ("-1", "1e30", ""):
            field("Row").fill(wrong)
            expect(row_view.locator(".problem")).to_contain_text(f"Row is '{wrong}'")
        field("Row").fill("1")

        page.get_by_role("tab", name="Plan").click()
        expect(plan_view.locator("pre")).to_have_text(printed())
        for size in ("2", "8", "4"):  # Each is typed while the one before is being planned.
            field("sequence_parallel_size").fill(size)
        field("pipeline_parallel_size").fill("2")
        expect(plan_view.locator("pre")).to_have_text(printed(sequence_parallel_size=4, pipeline_parallel_size=2))

        browser.reload_with_late_dropdowns(page)
        expect(changes).to_have_value("sequence_parallel_size: 4\npipeline_parallel_size: 2\n")
        expect(plan_view).to_be_visible()
        page.get_by_role("tab", name="Row").click()
        expect(row_view).to_contain_text("rows row 1")
        page.get_by_role("tab", name="Plan").click()
        for width in (768, 390):
            page.set_viewport_size({"width": width, "height": 900})
            verdict = plan_view.locator("pre")
            expect(verdict).to_contain_text("This config fits.")
            assert verdict.evaluate(
                "pre => pre.scrollWidth <= pre.clientWidth && pre.getBoundingClientRect().right <= innerWidth"
            )
        for label, wrong, message in (
            ("world_size (GPUs)", "0", "world_size is '0'"),
            ("cutoff_len", "", "cutoff_len is empty"),
        ):
            field(label).fill(wrong)
            expect(plan_view.locator(".problem")).to_contain_text(message)
            assert "fits" not in plan_view.inner_text()
    assert set(os.listdir(cache) if cache.exists() else ()) - {"digests"} <= stores


@pytest.mark.ranks
def test_what_a_newcomer_meets(tiny, media, tmp_path):
    expect.set_options(timeout=60_000)
    data = tmp_path / "data"
    long_pair = {"messages": [{"role": "user", "content": "A long line.\n" * 100}]}
    long_pair |= {side: {"role": "assistant", "content": side} for side in ("chosen", "rejected")}
    write_dataset(data, [long_pair, *[{"messages": []}] * 60], "pairs", **PAIR_COLUMNS)
    keys = write_dataset(data, MEDIA_ROWS[1:]) | {
        "media_dir": str(media),
        "model_name_or_path": str(tiny("qwen2_5_vl")),
    }
    predict(1, tmp_path / "answers", **keys, max_new_tokens=4, eval_metrics="rouge-l,exact_match")
    keys |= {"dataset": "pairs", "stage": "rm", "predict_dir": tmp_path / "answers", "cutoff_len": 5000}

    def is_in_view(part):
        return part.evaluate("part => part.getBoundingClientRect().bottom <= innerHeight")

    with browser.preview(*flags(keys), cwd=tmp_path) as address, browser.page_at(address) as page:
        page.set_viewport_size({"width": 1280, "height": 800})
        marks = page.locator("#row-view .conversation mark")
        expect(marks).to_have_count(2)
        assert all(mark.bounding_box()["width"] > 4 and is_in_view(mark) for mark in marks.all())
        assert is_in_view(page.locator("#yaml"))

        page.get_by_role("tab", name="Whole dataset").click()
        noted = page.locator("#noted")
        noted.get_by_text("pairs row 55").click()
        expect(page.locator("#row-view")).to_contain_text('"messages": []')
        page.get_by_role("tab", name="Whole dataset").click()
        expect(noted).to_be_visible()
        page.wait_for_timeout(1000)  # It would have been drawn again by now.
        assert noted.evaluate("list => list.scrollTop") > 500
        for width in (760, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert noted.locator("i").first.evaluate("word => word.getClientRects().length") == 1
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(f"{address}/?__theme=dark&dataset=unknown")
        expect(page.locator("#row-view .problem")).to_contain_text("There is no dataset 'unknown'")
        page.get_by_role("tab", name="Answers").click()
        expect(page.locator("#answers-view .card")).to_have_count(3)
        page.reload()
        expect(page.locator("#answers-view .card").first).to_be_visible()
        assert "__theme=dark" in page.url and page.locator("body.dark").count() == 1
        expect(page.locator("#answers-view img")).to_have_count(5)
        scores = [float(each.locator("b").first.inner_text()) for each in page.locator("#answers-view .scores").all()]
        assert scores == sorted(scores)
