"""Duplicate review through the API, and the grouping of files into stacks."""

from contextlib import closing
from pathlib import Path

from gluon_car.library.types import Entry
from gluon_car.server.services.duplicate_stacks import compute_stack_ids
from gluon_car.server.services.workspace import Workspace
from tests.support.serving import parse_csv, wait_until


def test_groups_and_csv_use_selected_keeper(api_client):
    (group,) = api_client.wait_for_duplicates()["groups"]
    relations = {
        Path(member["shape"]["name"]).name: member["relation"] for member in group["members"]
    }
    assert relations == {
        "brick.off": None,
        "brick (1).off": "identical",
        "brick moved.stl": "identical",
    }
    assert group["chosen"] is None
    assert {row["reviewed"] for row in parse_csv(api_client.get("/duplicates.csv").text)} == {"no"}
    key = api_client.get_key("parts/brick moved.stl")
    duplicates = api_client.get_json(f"/shapes/{key}/copies")["shapes"]
    assert [shape["name"] for shape in duplicates] == ["parts/brick.off", "parts/brick (1).off"]

    for name in ("brick moved.stl", "brick (1).off"):
        key = api_client.get_key(f"parts/{name}")
        api_client.send_json("PUT", "/duplicates/keeper", key=key)
        page = api_client.wait_for_duplicates()
        (group,) = page["groups"]
        assert group["chosen"] == key
        first_row, *other_rows = rows = parse_csv(api_client.get("/duplicates.csv").text)
        assert Path(first_row["path"]).name == name
        assert first_row.items() >= {"relation": "keep", "freeable": "0", "reviewed": "yes"}.items()
        assert [row["relation"] for row in other_rows] == ["identical"] * 2
        freeable = {Path(m["shape"]["name"]).name: m["freeable"] for m in group["members"]}
        assert freeable == {Path(row["path"]).name: int(row["freeable"]) for row in rows}
        assert page["freeable"] == sum(freeable.values()) > 0
    ungrouped_key = api_client.get_key("lamp/0.off")
    assert api_client.put("/duplicates/keeper", json={"key": ungrouped_key}).status_code == 404


def test_verified_copies_form_one_stack(api_client, shared_server):
    api_client.wait_for_duplicates()
    workspace = shared_server.workspace
    names = {entry.id: Path(entry.name).name for entry in workspace.index.list_entries()}
    stack_ids = workspace.duplicates.get_stack_ids()
    assert {names[member]: names[first] for member, first in stack_ids.items()} == dict.fromkeys(
        ["brick.off", "brick (1).off", "brick moved.stl"], "brick.off"
    )
    assert workspace.duplicates.get_stack_ids() is stack_ids


def test_formats_of_one_asset_stack_before_detection():
    files = [  # the name, the scale, and the relative change of one moment
        ("obj/hydrant.obj", 1, 0),
        ("fbx/Hydrant.fbx", 1000, 1e-6),
        ("obj/hydrant.step", 1, 0.01),
        ("other/hydrant.stl", 1, 0.02),
        ("obj/hydrant_red.obj", 1, 0),
    ]
    entries = [
        Entry(row, name, name, [], [], 1, None, 1, [3 * s, 2 * s, s, 9 * s, 1 + change, 1, 1, 1, 1])
        for row, (name, s, change) in enumerate(files)
    ]
    assert compute_stack_ids(entries, []) == {0: 1, 1: 1, 2: 1}


def test_labeling_starts_detection_and_copies_inherit_label(served_directories_copy):
    with closing(Workspace(*served_directories_copy)) as workspace:
        repository = workspace.repository
        entries = {entry.name: entry for entry in repository.get_listing().entries}
        workspace.labels.label_entries([entries["parts/brick moved.stl"]], "brick")
        workspace.start()
        detector = workspace.duplicates._detectors[False]  # `get_state` does not start it
        wait_until(lambda: detector.get_state().groups)
        (served_directories_copy.library / "parts/brick moved.stl").unlink()
        expected = {entries[f"parts/{name}.off"].id: "brick" for name in ("brick", "brick (1)")}
        wait_until(lambda: repository.get_labels() == expected)
