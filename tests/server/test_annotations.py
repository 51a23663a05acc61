"""Labels, categories, retained duplicates, and the annotation store."""

import random
import sqlite3
from contextlib import closing

import pytest

from gluon_car import UserError
from gluon_car.data.loader import load_dataset
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.library.annotations.store import AnnotationStore, UndoEntry
from tests.support.serving import SHAPE_COUNT, SPECIAL_CHARACTERS_NAME, parse_csv


def get_suggestions(client, **query):
    """Return the suggestions that `client` gets from `/proposals` for `query`, by shape name."""
    suggestions = client.get_json("/proposals", **query)["proposals"]
    return {suggestion["shape"]["name"]: suggestion for suggestion in suggestions}


def test_examples_produce_suggestions_least_confident_first(api_client):
    assert not get_suggestions(api_client)
    for category in ("airplane", "chair"):
        api_client.set_label(category, f"{category}/0.off")
    suggestions = get_suggestions(api_client)
    assert len(suggestions) == SHAPE_COUNT - 2
    assert suggestions["chair/2.off"]["label"] == "chair"
    assert suggestions["airplane/1.off"]["label"] == "airplane"
    probabilities = [
        suggestion["candidates"][0]["probability"]
        for suggestion in suggestions.values()
        if suggestion["label"]
    ]
    assert probabilities == sorted(probabilities)
    lamp_key = api_client.get_key("lamp/2.off")
    assert next(iter(get_suggestions(api_client, first=lamp_key))) == "lamp/2.off"

    suggested_chairs = get_suggestions(api_client, category="chair").keys()
    assert suggested_chairs == api_client.list_shapes(proposed="chair").keys()
    api_client.send_json("POST", "/proposals/accept", category="chair")
    assert api_client.list_shapes(label="chair").keys() == {"chair/0.off", *suggested_chairs}
    api_client.send_json("POST", "/undo")
    assert api_client.get_labels() == {"airplane/0.off": "airplane", "chair/0.off": "chair"}


def test_renaming_or_removing_a_category_updates_its_labels(api_client):
    api_client.send_json("POST", "/categories", names=["Seat", " seat ", "lamp"])
    category_names = api_client.get_json("/status")["categories"]
    assert [name.lower() for name in category_names] == ["seat", "lamp"]
    assert len(get_suggestions(api_client)) == SHAPE_COUNT
    api_client.set_label("LAMP", "lamp/0.off")
    conflict = api_client.put("/categories", json={"name": "lamp", "new_name": "SEAT", "words": ""})
    assert "already exists" in conflict.json()["detail"]
    api_client.send_json("PUT", "/categories", name="lamp", new_name="light", words="a lamp")
    assert api_client.get_labels() == {"lamp/0.off": "light"}
    assert api_client.delete("/categories", params={"name": "light"}).is_success
    assert not api_client.get_labels()
    assert api_client.post("/undo").json()["name"] == "remove light"
    assert api_client.get_labels() == {"lamp/0.off": "light"}


@pytest.mark.parametrize(
    "name",
    [" ", "\u200b", "a\x00b", "x" * 101, "none  FITS", "'-misc"],
    ids=lambda name: ascii(name[:9]),
)
def test_invalid_category_name_is_rejected(api_client, name):
    assert api_client.post("/categories", json={"names": [name]}).status_code == 400


def test_labels_csv_escapes_formulas_and_loads_as_dataset(api_client, served_directories, tmp_path):
    library, quoted_label = served_directories.library, 'chair, "tall"'
    api_client.set_label("=1+1", SPECIAL_CHARACTERS_NAME)
    api_client.set_label(quoted_label, "chair/0.off")
    api_client.set_label("", "scan.xyz")
    response = api_client.get("/labels.csv")
    assert {row["path"]: row["label"] for row in parse_csv(response.text)} == {
        str(library / SPECIAL_CHARACTERS_NAME): "'=1+1",
        str(library / "chair/0.off"): quoted_label,
    }

    (tmp_path / "labels.csv").write_bytes(response.content)
    dataset = load_dataset(DatasetSource(str(library), tmp_path / "labels.csv"), Selection())
    labels = {sample.name: sample.label for sample in dataset.samples}
    assert labels == {SPECIAL_CHARACTERS_NAME: "=1+1", "chair/0.off": quoted_label}

    rows = parse_csv(api_client.get("/labels.csv?with_proposals=true").text)
    assert {"path": str(library / "chair/1.off"), "label": quoted_label} in rows


def test_undo_from_another_connection_restores_each_state(tmp_path):
    rng, states, path = random.Random(0), [], tmp_path / "annotations.sqlite"
    with closing(AnnotationStore(path)) as store, closing(AnnotationStore(path)) as other_store:
        for step in range(30):
            states.append(dict(other_store.get_records("label")))
            changes = {("label", key): rng.choice([None, step]) for key in rng.sample("abcd", 2)}
            store.apply_changes(changes | {("label", "step"): step}, UndoEntry("random change"))
        while states:
            other_store.undo_change()
            assert store.get_records("label") == states.pop()


def test_newer_or_corrupt_store_is_rejected_and_not_modified(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as connection:
        connection.execute("PRAGMA user_version = 3")
    (tmp_path / "corrupt").write_bytes(b"not a database" * 100)
    for name, expected_message in (("newer", "newer gluon-car"), ("corrupt", "backup")):
        original_bytes = (tmp_path / name).read_bytes()
        with pytest.raises(UserError, match=expected_message):
            AnnotationStore(tmp_path / name)
        assert (tmp_path / name).read_bytes() == original_bytes
