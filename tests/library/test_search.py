"""Mesh queries through the Python API and the CLI."""

import html.parser
import json
import shutil

import numpy as np
import pytest

from gluon_car import Index, UserError, build_index
from gluon_car.base.messages import Interface
from gluon_car.geometry.canonical_pose import to_canonical_pose
from gluon_car.library.storage.compression import COMPRESSION_CONFIGS, CompressionConfig
from gluon_car.shapes import synthetic
from gluon_car.shapes.structures import make_mesh
from tests.support.helpers import invoke_cli, run_python, write_shape
from tests.support.libraries import LIBRARY_KINDS, transform_and_subdivide, write_transformed_copy

NAME_WITH_MARKUP = "<img src=x onerror=alert(1)> & 'co\".off"


@pytest.mark.parametrize("seed", range(16))
def test_canonical_pose_is_rotation_invariant(seed):
    rng = np.random.default_rng(seed)
    mesh = make_mesh(rng.normal(size=(12, 3)), np.arange(12).reshape(4, 3))
    copy = make_mesh(*transform_and_subdivide(mesh.vertices, mesh.faces, seed, scale=1))
    vertices, copy_vertices = to_canonical_pose(mesh).vertices, to_canonical_pose(copy).vertices
    assert np.linalg.norm(vertices[:, None] - copy_vertices, axis=2).min(axis=1).max() < 1e-8
    rotation = np.linalg.lstsq(mesh.vertices - mesh.compute_centroid(), vertices, None)[0]
    assert np.linalg.det(rotation) == pytest.approx(1)


def test_transformed_copies_rank_their_originals_first(indexed_library, tmp_path):
    originals = sorted((indexed_library / "library").rglob("*.off"))
    copies = [
        write_transformed_copy(path, tmp_path / f"{seed}.stl", seed)
        for seed, path in enumerate(originals)
    ]
    results = invoke_cli(
        "search", *copies, "--index", indexed_library / "index", "--top", 3, "--json"
    )
    assert [result["query"] for result in results] == list(map(str, copies))
    for original, result in zip(originals, results, strict=True):
        distances = [match["distance"] for match in result["matches"]]
        assert result["matches"][0]["path"] == str(original)
        assert len(distances) == 3 and distances == sorted(distances) and distances[0] < 0.3


def test_unseen_shape_retrieves_its_class(indexed_library, tmp_path, monkeypatch):
    # The test SigLIP has random weights.
    monkeypatch.setitem(COMPRESSION_CONFIGS, "siglip", CompressionConfig(weight=0))
    index = Index(indexed_library / "index")
    for kind in LIBRARY_KINDS:
        matches = index.search(write_shape(tmp_path / "new.off", kind, 50), top=2)
        assert [match.path.parent.name for match in matches] == [kind[0]] * 2


def test_size_filter_applies_to_search_and_duplicates(indexed_library_copy):
    library, index_directory = indexed_library_copy
    original = library / "nut.off"
    scaled_copy = write_transformed_copy(original, library / "nut large.stl", scale=3)
    rigid_copy = write_transformed_copy(original, library / "nut again.stl", scale=1)
    build_index(library, index_directory)
    index = Index(index_directory)
    assert [match.path for match in index.search(scaled_copy, size_within=0.2)] == [scaled_copy]
    assert index.search(scaled_copy)[0].size[2] in (
        pytest.approx(1, rel=1e-3),
        pytest.approx(3, rel=1e-3),
    )
    (group,) = index.duplicates(related=True)
    assert {member.path for member in group} == {original, scaled_copy, rigid_copy}
    (group,) = invoke_cli("duplicates", "--index", index_directory, "--size-within", 0.05, "--json")
    assert {member["path"] for member in group} == {str(original), str(rigid_copy)}


@pytest.mark.parametrize("shape_count", [1, 3])
def test_small_library_is_searchable_and_html_escapes_names(tmp_path, shape_count):
    library, index_directory = tmp_path / "library", tmp_path / "index"
    names = [NAME_WITH_MARKUP, "b.off", "c.off"][:shape_count]
    paths = [
        write_shape(library / name, kind)
        for name, kind in zip(names, synthetic.SUBCATEGORIES[::3], strict=False)
    ]
    assert f"{shape_count} shapes" in invoke_cli("index", library, "--out", index_directory)
    query, html_path = write_transformed_copy(paths[0], tmp_path / "query.stl"), tmp_path / "a.html"
    output = invoke_cli("search", query, "--index", index_directory, "--html", html_path)
    assert NAME_WITH_MARKUP in output.splitlines()[2]

    text_nodes, urls, parser = [], [], html.parser.HTMLParser()
    parser.handle_data = text_nodes.append
    parser.handle_starttag = lambda tag, attributes: urls.extend(
        value for name, value in attributes if name in ("src", "href")
    )
    parser.feed(html_path.read_text())
    assert NAME_WITH_MARKUP in text_nodes
    assert len(urls) == shape_count + 1
    assert all(url.startswith("data:image/png") for url in urls)


@pytest.mark.slow
def test_moved_index_works_on_another_cpu_without_mxnet(tmp_path, indexed_library):
    shutil.copytree(indexed_library / "library/chair", tmp_path / "old/library")
    build_index(tmp_path / "old/library", tmp_path / "old/index")
    new_root = (tmp_path / "old").rename(tmp_path / "new")
    query = tmp_path / "query.off"  # the added newline prevents the reuse of stored features
    query.write_bytes((new_root / "library/1.off").read_bytes() + b"\n")
    code = "import sys; sys.modules['mxnet'] = None; from gluon_car.cli import main; main()"
    env = {"ONEDNN_MAX_CPU_ISA": "AVX2", "GLUON_CAR_HOME": str(tmp_path / "cache")}
    output = run_python(code, "search", query, "--index", new_root / "index", "--json", env=env)
    (result,) = json.loads(output)
    assert result["matches"][0]["path"] == str(new_root / "library/1.off")
    assert result["matches"][0]["distance"] < 0.1


def test_index_with_trained_model(trained_run, dataset_directory, tmp_path):
    build_index(dataset_directory, tmp_path / "index", params=trained_run)
    matches = Index(tmp_path / "index").search(write_shape(tmp_path / "new.off", seed=99), top=3)
    assert all("chair" in match.path.name for match in matches)
    with pytest.raises(UserError) as raised:
        build_index(dataset_directory, tmp_path / "index", pose="standard")
    assert "--pose keep" in raised.value.format(Interface.CLI)


def test_entry_query_does_not_read_its_file(indexed_library_copy):
    library, index_directory = indexed_library_copy
    index = Index(index_directory)
    entry = next(entry for entry in index.list_entries() if entry.name == "chair/1.off")
    file_query_paths = [match.path for match in index.search(library / entry.name, top=3)]
    assert index.is_current(entry) and entry.format == "off"
    (library / entry.name).unlink()
    assert not index.is_current(entry)
    assert {match.path for match in index.ask(entry, top=2).matches} == set(file_query_paths[1:])
    lamp_ids = {entry.id for entry in index.list_entries() if entry.name.startswith("lamp")}
    assert {match.id for match in index.ask(entry, among=lamp_ids).matches} == lamp_ids


def test_vectors_returns_normalized_embeddings(indexed_library):
    index = Index(indexed_library / "index")
    shapes = {name: index.vectors(name).array.shape for name in index.encoders()}
    assert shapes == {"imagenet": (14, 40, 128), "pairs": (14, 1, 64), "siglip": (14, 1, 16)}
    paths, embeddings = index.vectors("pairs")
    chair_row = paths.index(indexed_library / "library/chair/0.off")
    neighbor_row = np.argsort(embeddings[:, 0] @ embeddings[chair_row, 0])[-2]
    assert paths[neighbor_row].parent.name == "chair"
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=2), 1, 1e-5)
    with pytest.raises(UserError, match="one of imagenet, pairs, siglip"):
        index.vectors("clip")


def test_html_report_overwrites_only_generated_reports(indexed_library_copy, tmp_path):
    library, index_directory = indexed_library_copy
    command = "search", "--text", "chair", "--index", index_directory, "--html"
    for input_path in (library / "nut.off", index_directory / "index.sqlite"):
        with pytest.raises(UserError, match="is an input"):
            invoke_cli(*command, input_path, "--force")
    html_path = tmp_path / "page.html"
    html_path.write_text("<title>Similar shapes</title> and my notes")
    with pytest.raises(UserError) as raised:
        invoke_cli(*command, html_path)
    assert "--force" in raised.value.format(Interface.CLI)
    invoke_cli(*command, html_path, "--force")
    invoke_cli(*command, html_path, "--top", 2)
    assert html_path.read_text().count("<img") == 2
