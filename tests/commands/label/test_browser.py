"""`lowland label` as a user meets it: a process of its own, and a real browser."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import lowland
from tests.helpers import rows_of
from tests.inputs import COLORS, paint

CLASSES = ["green", "red", "<b>=tan"]
ODD_FILE = "red-<img src=x onerror=document.title='run'>.png"


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "lowland", "label", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stdout.readline().strip()
        finally:
            server.kill()


class Page:
    def __init__(self, browser, manifest):
        self.browser, self.manifest = browser, manifest

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def until(self, condition, seconds=60):
        return WebDriverWait(self.browser, seconds, poll_frequency=0.02).until(lambda _: condition())

    def open(self, address):
        self.browser.get(address)
        self.until(lambda: self["#name"].text)

    def settle(self):
        self.until(lambda: not self.browser.execute_script("return busy || unseen"))

    def press(self, key):
        ActionChains(self.browser).send_keys(key).perform()
        self.settle()

    def answer(self):
        """Presses the key of the image's true class, and returns the image's name."""
        name = self["#name"].text
        self.press({"green": "1", "red": "2", "tan": "3", "other": "o"}[name.split("-")[0]])
        return name

    def tiles(self, where):
        return self.browser.find_elements("css selector", f"{where} .tile")

    def stored(self):
        rows = rows_of(self.manifest.read_text("utf-8-sig"))
        return {row["path"].removeprefix("heap/"): row["label"] for row in rows}


@pytest.fixture
def heap(tmp_path):
    heap = paint(tmp_path / "heap", COLORS, 20, seed=2, flat=True)
    shutil.move(next(heap.glob("red-*")), heap / ODD_FILE)
    return heap


def test_a_heap_is_labeled_by_keyboard_through_a_reload_and_a_kill_and_then_trained(heap, backbone, browser, tmp_path):
    page, out = Page(browser, tmp_path / "labels.csv"), tmp_path / "labels.csv"
    command = heap, "--classes", "green,red", "--out", out, *backbone, "model.second=null"
    with serving(*command) as (server, address):
        page.open(address)
        page["#new-class"].send_keys("sand", Keys.ENTER)
        page.until(lambda: "sand" in page["#classes"].text)
        answered = [page.answer() for _ in range(12)]
        assert set(page.stored()) == set(answered)

        page.press("u")
        assert (page["#name"].text, set(page.stored())) == (answered[-1], set(answered[:-1]))
        page.press("s")
        assert page.stored()[answered[-1]] == ""

        waiting = page["#name"].text
        page.open(address)
        assert page["#name"].text == waiting
        page["#classes li:nth-child(3) .rename"].click()
        browser.switch_to.alert.send_keys(CLASSES[2])
        browser.switch_to.alert.accept()
        page.until(lambda: CLASSES[2] in page["#classes"].text)
        answered += [page.answer() for _ in range(6)]

        before = page.stored()
        server.kill()
        server.wait()
        page.press("1")
        assert "The server is gone" in page["#error"].text
    assert (page.stored(), len(before)) == (before, 18)

    with serving(*command) as (server, address):
        page.open(address)
        assert [each.text for each in browser.find_elements("css selector", ".class span")] == [*CLASSES, "other"]
        assert "17 labeled and 1 skipped, of 80 images" in page["#progress"].text
        answered += [page.answer() for _ in range(15)]
        page.until(lambda: "random images. Its 95% interval" in page["#accuracy"].text)
        page.until(lambda: "Fitting" not in page["#progress"].text)
        name = page["#name"].text
        page.press(Keys.ENTER)
        assert page.stored()[name].endswith(name.split("-")[0])

        # The grid stores nothing until the user confirms, and a corrected image keeps its own label.
        page["#show-grid"].click()
        Select(page["#grid-class"]).select_by_visible_text("red")
        page.until(lambda: page.tiles("#tiles") and page.tiles("#tiles")[0].get_attribute("title").startswith("red"))
        first, *rest = [tile.get_attribute("title") for tile in page.tiles("#tiles")]
        assert len(page.stored()) == 34
        page.settle()
        page.tiles("#tiles")[0].click()
        page.press("1")
        page["#confirm"].click()
        page.until(lambda: len(page.stored()) == 35 + len(rest))
        assert [page.stored()[name] for name in (first, *rest)] == ["green", *["red"] * len(rest)]
        assert ODD_FILE in page.stored()

        page.until(lambda: [tile.get_attribute("title") for tile in page.tiles("#doubted")] == [first])
        page.settle()
        page.tiles("#doubted")[0].click()
        page.press("2")
        assert page.stored()[first] == "red"

        for width in (1366, 768):
            browser.set_window_size(width, 900)
            assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        page["#train"].click()
        page.until(lambda: "The run is in" in page["#training"].text or "failed" in page["#training"].text, 120)
        assert "random images 100.0%" in page["#training"].text
        assert "labels-run-1" in page["#runs"].text
        assert (browser.title, browser.find_elements("css selector", "b")) == ("Lowland: label images", [])

        # A new class takes the place of `other` in the list, but not in the grid.
        Select(page["#grid-class"]).select_by_visible_text("other")
        page["#new-class"].send_keys("zebra", Keys.ENTER)
        page.until(lambda: "zebra" in page["#classes"].text and page.tiles("#tiles"))
        page.settle()
        page.press(Keys.ENTER)
        assert "zebra" not in page.stored().values()
        server.terminate()
        assert server.wait(30) == 0
        assert re.match(r".*labels.csv has \d+ labels. To train on them: lowland train ", server.stdout.read())
    assert lowland.load(tmp_path / "labels-run-1").classes == sorted([*CLASSES, "other"])
