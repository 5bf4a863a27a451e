"""The review page in Chromium. NATPN_SCREENSHOTS names a folder for pictures of it."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from parts import part, parts, timm_model
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from samples import QUIET, pictures, sentences, tokenizer, topic_model, vision_model

import natpn_head as natpn

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=120_000)


@pytest.fixture
def opened(tmp_path):
    """Opens the page for a model and a file, and fails on any error or request to another host."""
    with ExitStack() as stack:

        def start(model, data, *flags):
            model.save_pretrained(tmp_path / "head")
            launch = [
                sys.executable,
                "-c",
                "from natpn_head.cli import main; main()",
                "review",
                tmp_path / "head",
                data,
                "--serve",
                "--port",
                "0",
                "--review-sample",
                "0",
                *flags,
            ]
            server = stack.enter_context(
                subprocess.Popen(launch, stderr=subprocess.PIPE, text=True)
            )
            stack.callback(server.kill)
            address = next(x for x in server.stderr if x.startswith("Review on")).split()[-1]
            browser = stack.enter_context(sync_playwright()).chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
            )
            page = browser.new_page(
                http_credentials={"username": "", "password": "sesame"},
                viewport={"width": 1100, "height": 640},
            )
            page.on("console", lambda message: faults.append(message.text))
            page.on("pageerror", faults.append)
            page.on(
                "request",
                lambda own: own.url.startswith((address, "data:")) or faults.append(own.url),
            )
            page.goto(address)
            settle(page)
            return page

        faults = []
        yield start
        assert faults == []


def settle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    settle(page)


def look(page, name):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if folder := os.environ.get("NATPN_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


def go_through_the_loop(page, tmp_path, kind):
    """By keyboard: label, undo, name a group, apply, and go back."""
    classes, first = natpn.load(tmp_path / "head").classes, page.inner_html("#input")
    look(page, f"{kind}-label")
    press(page, "1")
    expect(page.locator("#waiting")).to_have_text("1 label")
    assert page.inner_html("#input") != first
    press(page, "u")
    assert (page.inner_html("#input"), page.inner_text("#waiting")) == (first, "")

    press(page, "t")
    topic = page.locator(".topic").first
    boxes = topic.get_by_role("checkbox")
    boxes.last.press("Space")
    ticked = boxes.count() - 1
    look(page, f"{kind}-topics")
    topic.get_by_role("textbox").fill(f"{classes[0]}s<b>")
    page.keyboard.press("Enter")
    expect(page.locator("dialog button").first).to_have_text(f"Use {classes[0]}")
    page.get_by_role("button", name="Add the class").press("Enter")
    expect(page.locator("#waiting")).to_have_text(f"{ticked} labels")
    settle(page)

    page.keyboard.press("a")
    expect(page.locator("dialog")).to_contain_text(f"New classes: {classes[0]}s<b> ({ticked} rows)")
    look(page, f"{kind}-apply")
    assert natpn.load(tmp_path / "head").classes == classes
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("is live")
    assert natpn.load(tmp_path / "head").classes == [*classes, f"{classes[0]}s<b>"]
    settle(page)

    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#groups")).not_to_contain_text("Looking")
    settle(page)
    press(page, "h")
    expect(page.locator("#drift")).to_contain_text(re.compile(r"The latest \d+ inputs"))
    look(page, f"{kind}-health")
    page.get_by_role("button", name="Go back to this").press("Enter")
    expect(page.locator("#waiting")).to_have_text(f"{ticked} labels")
    assert natpn.load(tmp_path / "head").classes == classes
    settle(page)
    press(page, "l")
    look(page, f"{kind}-phone")
    assert page.locator("b, img[src=x]").count() == 0


def test_texts(opened, tmp_path):
    texts, labels = sentences(120)
    traffic = [
        f"{text} {MARKUP * (row < 40 and row % 8 == 0)}"
        for row, text in enumerate(sentences(40, ["space"])[0] + sentences(60, seed=1)[0])
    ]
    for name, rows in (("train", texts), ("traffic", traffic)):
        pd.DataFrame({"text": rows}).to_csv(tmp_path / f"{name}.csv", index=False)
    model = natpn.attach(topic_model(), processor=tokenizer()).fit(texts, labels, **QUIET)
    page = opened(
        model, tmp_path / "traffic.csv", "--token", "sesame", "--training", tmp_path / "train.csv"
    )
    assert page.locator("#neighbours .text").first.inner_text() in texts
    page.keyboard.press("/")
    page.keyboard.type("spo")
    press(page, "Enter")
    expect(page.locator("#status")).to_have_text("One labelled sport.")
    press(page, "u")
    go_through_the_loop(page, tmp_path, "texts")


def saved(folder, images):
    folder.mkdir()
    for place, image in enumerate(images):
        image.save(folder / f"{place}.png")
    return folder


@pytest.mark.slow
def test_pictures(opened, tmp_path):
    noise = np.random.default_rng(0).normal((220, 220, 40), 25, (30, 32, 32, 3))
    yellow = [Image.fromarray(x.clip(0, 255).astype(np.uint8)) for x in noise]
    model = natpn.attach(vision_model()).fit(*pictures(90), **QUIET)
    page = opened(model, saved(tmp_path / "traffic", yellow + pictures(45, seed=1)[0]))
    go_through_the_loop(page, tmp_path, "pictures")


@pytest.mark.slow
def test_a_defect_is_shown_with_its_map(opened, tmp_path):
    model = natpn.attach(timm_model(num_classes=0), "anomaly").fit(parts(30), **QUIET)
    page = opened(model, saved(tmp_path / "traffic", [part(50, (64, 48), (0.7, 0.3))]))
    assert page.locator("#input img").count() == 2
    look(page, "defect")
    press(page, "j")
    expect(page.locator("#status")).to_have_text("One marked as defect.")
