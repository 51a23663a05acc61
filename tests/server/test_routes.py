"""The routes for browsing, search and classification."""

import io
import os
import re

import numpy as np
import pytest
from PIL import Image

from gluon_car import Model
from gluon_car.server.services import classification
from tests.support.helpers import REPOSITORY_ROOT, invoke_cli, write_shape
from tests.support.serving import SHAPE_COUNT, SPECIAL_CHARACTERS_NAME


def test_filters_select_sort_and_paginate_shapes(api_client):
    list_shapes = api_client.list_shapes
    assert len(list_shapes()) == api_client.get_json("/status")["shapes"] == SHAPE_COUNT
    assert list(list_shapes(folder="chair")) == ["chair/0.off", "chair/1.off", "chair/2.off"]
    assert not list_shapes(folder="chai")
    assert list(list_shapes(format="STL")) == ["parts/brick moved.stl"]
    assert list(list_shapes(name="E\u0301 ODD")) == [SPECIAL_CHARACTERS_NAME]
    assert len(list_shapes(smallest=40, largest=40)) == 3
    ((largest_name, largest_shape),) = list_shapes(smallest=50).items()
    assert largest_shape["in_millimetres"]
    assert largest_shape["size"] == pytest.approx([80, 40, 20], rel=1e-4)
    assert list(list_shapes(order="largest", limit=1)) == [largest_name]
    assert list(list_shapes(offset=2, limit=3)) == list(list_shapes())[2:5]


def test_facets_count_shapes_under_the_other_filters(api_client):
    facets = api_client.get_json("/facets", folder="parts", format="off")
    format_counts = {facet["name"]: facet["shapes"] for facet in facets["formats"]}
    assert format_counts == {"off": 2, "stl": 1, "glb": 1}
    assert {"name": "lamp", "shapes": 3} in api_client.get_json("/facets")["folders"]
    assert api_client.get_json("/facets", order="largest") == api_client.get_json("/facets")


def test_unreadable_file_is_listed_as_skipped(api_client):
    (skipped_file,) = api_client.get_json("/skipped")["files"]
    assert skipped_file["name"] == "broken.off" and skipped_file["cause"]


def test_shape_routes_return_file_thumbnail_and_geometry(api_client, served_directories):
    key = api_client.get_key(SPECIAL_CHARACTERS_NAME)
    path = served_directories.library / SPECIAL_CHARACTERS_NAME
    download = api_client.get(f"/shapes/{key}/file")
    assert download.content == path.read_bytes()
    assert re.fullmatch(
        r"attachment; filename\*=UTF-8''[\w%.]+", download.headers["content-disposition"]
    )
    assert api_client.get_json(f"/shapes/{key}")["path"] == str(path)

    thumbnail = api_client.get(f"/shapes/{key}/thumbnail").content
    alpha = np.asarray(Image.open(io.BytesIO(thumbnail)))[..., 1]
    assert alpha[0, 0] == 0 and alpha.max() == 255

    geometry = api_client.get(f"/shapes/{api_client.get_key('parts/brick.off')}/geometry").content
    assert np.frombuffer(geometry, "<u4", 2).tolist() == [8, 12]
    assert len(geometry) == 8 + 12 * (8 + 12)
    vertices = np.frombuffer(geometry, "<f4", 24, 8).reshape(8, 3)
    assert np.linalg.norm(vertices, axis=1) == pytest.approx(1)


def test_search_responses_match_the_cli(api_client, served_directories, tmp_path):
    query_path = write_shape(tmp_path / "query.off", ("chair", "side"), 7)
    expected_by_file, expected_by_text = invoke_cli(
        "search", query_path, "--text", "a lamp", "--index", served_directories.index, "--json"
    )
    assert api_client.get_json("/search", text="a lamp") == expected_by_text
    response = api_client.upload_file("/search", "query.off", query_path.read_bytes())
    assert response.json() == expected_by_file | {"query": "query.off"}


def test_label_from_the_page_filters_every_kind_of_query(api_client, served_directories, tmp_path):
    api_client.set_label("favorite", "chair/0.off", "parts/brick moved.stl")
    library, key = served_directories.library, api_client.get_key("lamp/0.off")
    (tmp_path / "a.png").write_bytes(api_client.get(f"/shapes/{key}/thumbnail").content)
    paths = library / "lamp/1.off", library / "scan.xyz", tmp_path / "a.png"
    filters = {"label": "favorite", "smallest": 30}  # only the brick is that large
    flags = [f"--{name}={value}" for name, value in filters.items()]
    results = [
        *invoke_cli(
            "search", *paths, "--text=lamp", "--index", served_directories.index, *flags, "--json"
        ),
        *(
            api_client.upload_file("/search", p.name, p.read_bytes(), **filters).json()
            for p in paths
        ),
        api_client.get_json("/search", like=key, **filters),
        api_client.get_json("/search", text="lamp", **filters),
    ]
    for result in results:
        (match,) = result["matches"]
        assert match["path"] == str(library / "parts/brick moved.stl")


def test_search_by_key_excludes_the_query_shape(api_client):
    key = api_client.get_key("parts/brick.off")
    result = api_client.get_json("/search", like=key, top=3, cards=True)
    names = {shape["name"] for shape in result["cards"]}
    assert names == api_client.list_shapes(folder="parts").keys() - {"parts/brick.off"}


def test_search_by_uploaded_image(api_client):
    png = api_client.get(f"/shapes/{api_client.get_key('lamp/0.off')}/thumbnail").content
    result = api_client.upload_file("/search", "a.PNG", png, top=4, cards=True).json()
    assert len(result["cards"]) == 4 and result["picture"].startswith("data:image/png")


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_detail"),
    [
        ("/search", 400, "either text"),
        ("/search?text=...", 400, "words"),
        ("/search?text=a&top=0", 422, "top"),
        ("/search?like=nothing", 404, "not in the library"),
        ("/shapes?smallest=big", 422, "smallest"),
        ("/classify?key=nothing", 404, "not in the library"),
    ],
)
def test_invalid_request_returns_error_detail(api_client, path, expected_status, expected_detail):
    response = api_client.get(path)
    assert response.status_code == expected_status
    assert expected_detail in response.json()["detail"]


def test_classification_matches_the_model_and_has_correspondences(api_client, served_directories):
    path = served_directories.library / "chair/2.off"
    result = api_client.upload_file("/classify", "chair.off", path.read_bytes()).json()
    assert result == api_client.get_json("/classify", key=api_client.get_key("chair/2.off"))
    expected = Model(engine="openvino").classify(path)
    assert (result["label"], result["up"]) == ("chair", expected.up)
    assert result["probability"] == pytest.approx(expected.probability)
    matches = np.array(result["matches"])
    assert len(matches) == len(result["views"]) == 12 and matches.shape[-1] == 3
    is_in_other_view = matches[..., 0] != np.arange(12)[:, None, None, None]
    assert is_in_other_view.any(axis=-1).all()


def test_classification_rejects_unlisted_model_and_image(api_client, served_directories):
    library = served_directories.library
    content = (library / "chair/2.off").read_bytes()
    response = api_client.upload_file("/classify", "a.off", content, model=str(library))
    assert response.status_code == 400 and "modelnet10" in response.text
    assert "got an image" in api_client.upload_file("/classify", "a.png", b"").json()["detail"]


def _kill_process(_path):
    os._exit(1)


def test_reader_crash_fails_only_one_request(api_client, served_directories, monkeypatch):
    content = (served_directories.library / "chair/1.off").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(classification, "read_shape", _kill_process)
        response = api_client.upload_file("/classify", "a.off", content)
    assert response.status_code == 400
    assert response.json()["detail"].startswith("a.off: the reader process crashed")
    assert api_client.upload_file("/search", "a.off", content).status_code == 200


def test_typescript_declarations_match_openapi_schemas(api_client):
    schemas = api_client.get(f"{api_client.origin}/openapi.json").json()["components"]["schemas"]
    paths = (REPOSITORY_ROOT / "gluon_car/server/static").rglob("*.d.ts")
    declarations = "\n".join(path.read_text() for path in paths)
    interfaces = re.findall(r"^interface (\w+) \{(.*?)^\}", declarations, re.MULTILINE | re.DOTALL)
    assert len(interfaces) > 10
    for name, body in interfaces:
        fields = set(re.findall(r"^  (\w+):", body, re.MULTILINE))
        assert fields and fields <= schemas[name]["properties"].keys(), name
