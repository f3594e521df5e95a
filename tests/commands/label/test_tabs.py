"""No label is lost, or given to an unseen photo: in a real browser, with two tabs and a hasty user."""

from threading import Thread

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import Select

from lowland.commands.label.heap import Heap
from lowland.commands.label.labels import Labels
from lowland.commands.label.server import listening, page_of
from lowland.commands.label.session import Session
from lowland.commands.label.train_button import TrainButton
from lowland.run.recipes import load_recipe
from tests.commands.label.test_browser import Page
from tests.inputs import paint


@pytest.fixture
def session(backbone, tmp_path):
    folder, labels = (
        paint(tmp_path / "heap", ["green", "red"], 60, seed=2, flat=True),
        Labels(tmp_path / "labels.csv", ["green", "red", "typo"]),
    )
    heap = Heap(list(map(str, folder.iterdir())), load_recipe("ssl/photos", f"data.source={folder}", *backbone))
    session = Session(heap, labels, TrainButton(folder, labels, list(backbone)))
    list(heap.embed(first=()))
    for number, path in enumerate(heap.paths[:8]):
        session.decide([number], "red" if "/red-" in path else "green")
    session.guesses = session.guesser.guesses(labels.state)
    return session


@pytest.fixture
def page(session, browser):
    with listening(0) as server:
        server.app = page_of(session, "secret")
        Thread(target=server.serve_forever, daemon=True).start()
        page = Page(browser, session.labels.path)
        page.address = f"http://127.0.0.1:{server.port}/?token=secret"
        page.open(page.address)
        yield page
        server.shutdown()


def open_grid(page):
    page["#show-grid"].click()
    page.until(lambda: len(page.tiles("#tiles")) == 24)
    page.settle()
    return [(int(tile.get_attribute("data-number")), tile.get_attribute("title")) for tile in page.tiles("#tiles")]


def test_a_grid_keeps_what_another_tab_has_labeled_and_a_double_click_confirms_once(page, session):
    (number, name), *_ = open_grid(page)
    session.decide([number], "red", tab="another")
    ActionChains(page.browser).click(page["#confirm"]).pause(0.2).click().perform()
    page.settle()
    assert (page.stored()[name], len(page.stored())) == ("red", 8 + 24)
    assert "ignored" in page["#notice"].text


def test_each_tab_undoes_its_own_label_and_skips_none_of_the_others(page):
    first, own = page.browser.current_window_handle, page.answer()
    # As a tab in the background, which lags behind. A request that is under way still comes back.
    page.browser.execute_script("poll = () => { window.isStill = true }")
    page.until(lambda: page.browser.execute_script("return window.isStill"))
    page.browser.switch_to.new_window()
    page.open(page.address)
    theirs = page.answer()
    page.browser.switch_to.window(first)
    assert page["#name"].text == theirs
    page.press("s")
    assert (page.stored()[theirs], theirs in page["#notice"].text) == (theirs.split("-")[0], True)
    page.press("u")
    assert (own in page.stored(), theirs in page.stored(), own in page["#notice"].text) == (False, True, True)


def test_a_key_does_not_reach_a_photo_that_has_only_just_appeared(page, session):
    shown = session.view()["image"]
    session.decide([shown["number"]], "red", tab="another")
    page.until(lambda: page.browser.execute_script("return view.image.number") != shown["number"])
    page.press("1")
    assert (len(page.stored()), "ignored" in page["#notice"].text) == (9, True)
    page.press("1")
    assert len(page.stored()) == 10


def test_the_grid_skips_counts_and_finds_what_was_skipped(page):
    (_, name), *_ = open_grid(page)
    count = int(page["#grid-note"].text.split(": ")[1].split(".")[0])
    page.tiles("#tiles")[0].click()
    page["#skip-tiles"].click()
    page.until(lambda: f": {count - 1}." in page["#grid-note"].text)
    Select(page["#grid-kind"]).select_by_value("skipped")
    page.until(lambda: [tile.get_attribute("title") for tile in page.tiles("#tiles")] == [name])
    page.tiles("#tiles")[0].click()
    page.press("2")
    assert page.stored()[name] == "red"


def test_a_class_is_removed_or_merged(page, session):
    page["#classes li:nth-child(3) .remove"].click()
    page.until(lambda: "typo" not in page["#classes"].text)
    page["#classes li:nth-child(1) .rename"].click()
    page.browser.switch_to.alert.send_keys("red")
    page.browser.switch_to.alert.accept()
    page.browser.switch_to.alert.accept()
    page.until(lambda: "green" not in page["#classes"].text)
    assert session.labels.counts() == {"red": 8, "other": 0}
    page.press("u")
    assert session.labels.state.classes == ["green", "red"]


def test_a_double_click_on_a_class_labels_one_photo(page):
    ActionChains(page.browser).click(page["#classes .class"]).pause(0.25).click().perform()
    page.settle()
    assert (len(page.stored()), "ignored" in page["#notice"].text) == (8 + 1, True)
