import random
import socket
import time
from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image

import lowland
from lowland.commands.label.heap import Heap
from lowland.commands.label.labels import Labels
from lowland.commands.label.server import listening, page_of
from lowland.commands.label.session import Session
from lowland.commands.label.train_button import TrainButton
from lowland.run.recipes import load_recipe
from tests.helpers import rows_of
from tests.inputs import COLORS, paint, save, scene

CLASSES = ["green", "red", "tan"]


@pytest.fixture
def session(backbone, tmp_path):
    folder = paint(tmp_path / "heap", COLORS, 25, seed=2, flat=True)
    recipe = load_recipe("ssl/photos", f"data.source={folder}", *backbone, "model.second=null")
    labels = Labels(tmp_path / "labels.csv", CLASSES)
    return Session(
        Heap(list(map(str, folder.iterdir())), recipe),
        labels,
        TrainButton(folder, labels, [*backbone, "model.second=null"]),
    )


@pytest.fixture
def client(session):
    return page_of(session, "secret").test_client()


def answer(session, count):
    for _ in range(count):
        image = session.view()["image"]
        session.decide([image["number"]], image["name"].split("-")[0])


def test_only_a_request_with_the_token_from_the_page_itself_is_answered(client, session):
    body = {"images": [0], "label": "red"}
    for path in ("/", "/state", "/grid", "/image/large/0", "/label", "/undo", "/class", "/train"):
        for query in ("", "?token=", "?token=secre", "?token=é"):
            assert {client.get(path + query).status_code, client.post(path + query, json=body).status_code} == {403}
    for headers in (
        {"Origin": "http://example.com"},
        {"Origin": "http://localhost:81"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "example.com"},
    ):
        assert client.post("/label?token=secret", json=body, headers=headers).status_code in (400, 403)
        assert client.get("/image/large/0?token=secret", headers=headers).status_code in (400, 403)
    assert not session.labels.path.exists()
    assert client.post("/label?token=secret", json=body, headers={"Origin": "http://localhost"}).status_code == 200


def test_it_serves_the_folders_images_and_nothing_else(client, session, tmp_path):
    outside = save(scene(0), tmp_path / "private.png")
    assert Image.open(BytesIO(client.get("/image/small/99?token=secret").data)).format == "JPEG"
    for path in ("100", "-1", "../private.png", "..%2Fprivate.png", str(outside), "../../labels.csv"):
        assert client.get(f"/image/large/{path}?token=secret", follow_redirects=True).status_code == 404
    for images in ([100], [-1], [], [str(outside)]):
        assert client.post("/label?token=secret", json={"images": images, "label": "red"}).status_code == 400
    assert client.post("/label?token=secret", json={"images": [0], "label": "blue"}).status_code == 400


def test_it_listens_on_loopback_alone_and_names_a_port_that_is_taken(refusal, tmp_path):
    with listening(0) as server:
        assert server.socket.getsockname()[0] == "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in refusal("label", tmp_path, "--out", tmp_path / "labels.csv", "--port", port)


def test_it_guesses_once_a_part_of_the_folder_is_embedded(session, monkeypatch):
    monkeypatch.setattr("lowland.commands.inference.files.chunk_size", lambda _: 40)
    answer(session, 15)  # before any image is
    next(session.heap.embed(first=session.labels.state.decisions))
    guesses = session.guesser.guesses(session.labels.state)
    assert (session.view()["embedded"], len(guesses.by_path)) == (40, 40)
    assert all(f"/{guess}-" in path for path, (guess, _) in guesses.by_path.items())
    assert guesses.useful
    assert not set(guesses.useful) & session.labels.state.decisions.keys()


@pytest.mark.parametrize(("seed", "reads_names"), [(0, True), (1, True), (2, False), (3, False)])
def test_any_first_answers_can_be_fitted(seed, reads_names, clip, backbone, tmp_path):
    folder, draw = paint(tmp_path / "heap", COLORS, 3, seed=2, flat=True), random.Random(seed)
    keys = *(clip if reads_names else backbone), "model.second=null", f"data.source={folder}"
    labels = Labels(tmp_path / "labels.csv", CLASSES[: 1 + 2 * (seed % 2)])
    session = Session(
        Heap(list(map(str, folder.iterdir())), load_recipe("ssl/photos", *keys)),
        labels,
        TrainButton(folder, labels, list(keys[:-1])),
    )
    list(session.heap.embed(first=()))
    for number in range(13):
        if (guesses := session.guesser.guesses(labels.state)).by_path:
            assert len(guesses.useful) == 12 - number
            assert session.scored().doubts.keys() <= labels.state.decisions.keys()
        if number < 12:
            session.decide([number], draw.choice([*labels.state.classes, "other", ""]))
    assert guesses.by_path


def test_the_random_picks_are_the_start_of_one_order_however_they_came_up(session):
    session.decide([1, 2, 7], "red")  # as from the grid
    session.decide([0], "red")
    picked = {session.heap.numbers[path]: each.picked for path, each in session.labels.state.decisions.items()}
    assert picked == {0: "at random", 1: "at random", 2: "at random", 7: "by the model"}


def test_the_page_and_the_run_state_the_same_accuracy_for_the_same_labels(session, tmp_path):
    list(session.heap.embed(first=()))
    draw = random.Random(0)
    for count in range(36):
        image = session.view()["image"]
        session.decide([image["number"]], draw.choice([*CLASSES, "", *[image["name"].split("-")[0]] * 8]))
        if count % 6 == 5:
            session.guesses = session.guesser.guesses(session.labels.state)
    rows = rows_of(session.labels.path.read_text("utf-8-sig"))
    at_random = [row for row in rows if row["picked"] == "at random" and row["label"]]
    assert 10 <= len(at_random) < 25
    result = lowland.train("ssl/photos", *session.trainer.keys(), out=tmp_path / "run")
    stated, shown = result.cross_validation, session.scored().accuracy
    assert [shown["share"], [shown["low"], shown["high"]]] == [stated["accuracy"], stated["interval"]]
    assert 0.4 < shown["share"] < 1
    assert stated["images"] == shown["images"] == len(at_random)
    assert f"on {len(at_random)} random images" in str(result)


def test_a_random_pick_that_is_the_only_label_of_its_class_counts_as_a_miss(session):
    Image.new("RGB", (24, 24), "white").save(session.heap.paths[20])
    list(session.heap.embed(first=()))
    answer(session, 20)
    session.name_class("rare", None)
    session.decide([20], "rare")
    session.decide([50], Path(session.heap.paths[50]).name.split("-")[0])  # as from the grid
    assert session.scored().accuracy["share"] == 20 / 21


def test_a_damaged_image_is_passed_over(session):
    first = session.view()["image"]["number"]
    Path(session.heap.paths[first]).write_bytes(b"no image")
    assert session.picture(first, 256) is None
    assert (session.view()["image"]["number"], session.view()["unreadable"]) == (first + 1, 1)


def test_the_page_says_what_a_run_left_out(session):
    answer(session, 12)
    Path(session.heap.paths[50]).write_bytes(b"no image")
    session.train()
    while session.trainer.is_running:
        time.sleep(0.1)
    assert "left out 1 image" in session.view()["training"]["text"]
    assert Path(session.heap.paths[50]).name in session.view()["training"]["text"]
