"""The preview in a real browser."""

import re
import shutil

import pytest

from stock.preferences import MEDIA_PAIRS, PAIR_COLUMNS
from support import browser, watchers
from support.data import MEDIA_ROWS, chat, write_dataset
from support.runs import flags, train

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
HOSTILE = "<script>window.ran=1</script><img src=x onerror='window.ran=1'> **bold** ${window.ran=1} {{7}}"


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
        expect(view.locator(".run mark").first).to_contain_text(HOSTILE)
        assert view.locator(".run script, .run img, .run strong").count() == 0

        page.get_by_role("tab", name="Whole dataset").click()
        expect(page.locator("#dataset-view")).to_contain_text("2 rows kept, 0 shortened, 1 skipped")
        page.locator("#noted").get_by_text("does not exist").last.click()
        expect(view.locator(".problem")).to_be_visible()
        expect(view.locator(".problem")).to_contain_text("rows row 2: the file")
        assert page.evaluate("window.ran") is None

        page.get_by_label("Row", exact=True).first.fill("0")
        assert_counts_of_the_trainer(3, "zigzag-ring")
        assert_counts_of_the_trainer(2, "ring")
        browser.choose(page, "Dataset", "pairs")
        expect(view).to_contain_text("└ rejected")
        assert_counts_of_the_trainer(4, "ulysses", dataset="pairs", stage="dpo")
        assert "sequence_parallel_size: 4\n" in page.locator("#yaml textarea").input_value()

        page.get_by_role("tab", name="A step's plan").click()
        expect(page.locator("#step-view")).to_contain_text(re.compile(r"auto\s+\d"))
        assert page.locator("#step-view img").evaluate("image => image.naturalWidth") > 0

        for file in (data / "rows.json", media / "small.jpg"):
            assert page.request.get(f"{address}/gradio_api/file={file}").status == 403
        assert not [url for url in page.elsewhere if "analytics" in url or "gradio.app" in url]
