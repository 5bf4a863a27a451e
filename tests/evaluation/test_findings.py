"""Labels that the head lacks, and what the report shows beside the metrics."""

import shutil

import pytest
import torch
from samples import QUIET, TOPICS, blobs, pictures, sentences, text_model, tokenizer, vision_model

import natpn_head as natpn


def test_a_label_that_the_head_lacks_counts_as_unfamiliar():
    head = natpn.NatPNHead().fit(*blobs(), **QUIET)
    (x, y), strays = blobs(200, classes=4, seed=1), blobs(20, seed=2)[0] + 9
    with pytest.warns(UserWarning, match="their 50 rows count as unfamiliar"):
        found = head.evaluate(x, y, strays, **QUIET)
    apart = head.evaluate(x[y < 3], y[y < 3], torch.cat([x[y == 3], strays]), **QUIET)
    assert dict(found) == pytest.approx(dict(apart))
    with pytest.raises(ValueError, match="is not in"):
        head.evaluate(x, y + 10, **QUIET)


@pytest.mark.filterwarnings("ignore:The head does not know")
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_findings_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    texts, labels = sentences(150)
    ids = ["<b>first</b>", *range(1, 150)]
    model = natpn.attach(text_model(), processor=tokenizer())
    model.fit(texts, ["sport", *labels[1:]], ids=ids, **QUIET)
    texts, labels = sentences(120, tuple(TOPICS), seed=1)
    labels[4:48:4] = ["money"] * 11
    model.evaluate(texts, labels, **QUIET).save_html(tmp_path / "texts.html")
    images, colours = pictures(120)
    known = [(x, colour) for x, colour in zip(images, colours, strict=True) if colour != "blue"]
    seeing = natpn.attach(vision_model()).fit(known, **QUIET)
    seeing.evaluate(*pictures(45, seed=1), **QUIET).save_html(tmp_path / "images.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((tmp_path / "texts.html").as_uri())

        def first_row(table):
            return page.locator(f"#{table} tr").nth(1).locator("td").all_inner_texts()

        assert first_row("confusions")[:2] == ["money", "food"]
        assert texts[8] in first_row("confusions")[4]
        assert first_row("suspects")[:4] == ["<b>first</b>", "sport", "food", "mislabelled"]
        assert set(" ".join(first_row("groups")[2:]).replace(",", "").split()) <= {*TOPICS["space"]}
        assert page.get_by_alt_text("Map of the latents").evaluate("x => x.naturalWidth") > 0
        page.goto((tmp_path / "images.html").as_uri())
        assert page.locator("#groups img").count() >= 3
