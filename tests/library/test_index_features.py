"""The features that an index update stores, and when it extracts them again."""

import io
import shutil
from contextlib import closing

import numpy as np
import pytest
import trimesh
from PIL import Image

from gluon_car import Index, UserError, build_index
from gluon_car.base.progress import Stage
from gluon_car.library.indexing import change_detection, shape_features
from gluon_car.library.indexing.update import create_index, update_index
from gluon_car.library.search.reader import IndexReader
from gluon_car.shapes import get_reader_version, read_shape
from gluon_car.shapes.structures import replace_vertices
from tests.support.libraries import write_transformed_copy
from tests.support.tiny_siglip import write_tiny_siglip


def test_extents_are_along_the_file_axes(indexed_library_copy):
    library, index_directory = indexed_library_copy
    trimesh.creation.cone(30, 60).export(library / "cone.stl")
    trimesh.creation.box([0.02, 0.1, 0.05]).export(library / "box.glb")
    build_index(library, index_directory)
    entries = {entry.name: entry for entry in Index(index_directory).list_entries()}
    assert entries["cone.stl"].extents == pytest.approx([60, 60, 60])
    assert entries["box.glb"].extents == pytest.approx([20, 100, 50])
    assert (entries["cone.stl"].extents_unit, entries["box.glb"].extents_unit) == (None, "mm")


def test_changed_texture_updates_only_the_colors(indexed_library_copy):
    library, index_directory = indexed_library_copy
    index = Index(index_directory)
    (library / "sheet.obj").write_text(
        "mtllib sheet.mtl\nusemtl paint\nv 0 0 0\nv 3 0 1\nv 0 2 1\nvt 0 0\nf 1/1 2/1 3/1\n"
    )
    (library / "sheet.mtl").write_text("newmtl paint\nKd 1 1 1\nmap_Kd .maps/paint.png\n")
    (library / ".maps").mkdir()  # hidden, so the listing does not show the change
    result = build_index(library, index_directory)
    assert result.described == 1 and ".mtl" not in result.passed_over.counts
    entry_id, text_distances = index.list_entries()[-1].id, set()
    for channel, color in enumerate(["red", "lime", "blue"]):
        Image.new("RGB", (2, 2), color).save(library / ".maps/paint.png")
        assert build_index(library, index_directory).described == 0
        pixels = np.array(Image.open(io.BytesIO(index.get_thumbnail(entry_id))))
        assert pixels[pixels[..., 3] == 255, :3].mean(axis=0).argmax() == channel
        text_distances |= {m.distance for m in index.search_text("zz", 99) if m.id == entry_id}
    assert len(text_distances) == 3


def test_parts_are_stored_copied_and_removed(indexed_library_copy):
    library, index_directory = indexed_library_copy
    nut = read_shape(library / "nut.off")
    objects = {
        "washer": trimesh.Trimesh(nut.vertices + 9, nut.faces),
        "spike": trimesh.creation.cone(1, 5),
    }
    trimesh.Scene(objects).export(library / "plate.3mf")
    build_index(library, index_directory)
    (library / "plate.3mf").rename(library / "first.3mf")
    shutil.copy(library / "first.3mf", library / "second.3mf")
    assert build_index(library, index_directory).described == 0

    def find_parts():
        with (
            closing(IndexReader(index_directory, False)) as reader,
            reader.open_snapshot() as snapshot,
        ):
            (row,) = [row for row, entry in enumerate(snapshot.entries) if entry.name == "nut.off"]
            rows = np.arange(len(snapshot.entries))
            return snapshot.find_nearest_parts(snapshot.read_codes(rows[[row]]), rows, 9)

    parts = find_parts()
    assert [(part.name, part.distance < 0.2) for part in parts] == [("washer", True)] * 2
    assert parts[0].extents == pytest.approx(np.ptp(nut.vertices, axis=0))
    (library / "first.3mf").unlink()
    objects["spike"].export(library / "second.3mf")
    build_index(library, index_directory)
    assert find_parts() == []


def test_interactive_update_stores_previews_before_embeddings(indexed_library, tmp_path):
    library, index_directory = indexed_library / "library/chair", tmp_path / "index"
    create_index(index_directory)
    index, states = Index(index_directory), {}

    def record_state(event):
        entries = index.list_entries()
        thumbnails = [index.get_thumbnail(entry.id) for entry in entries]
        match_count = len(index.search(library / "0.off"))
        states.setdefault(event.stage, (len(thumbnails), index.has_embeddings(), match_count))

    result = update_index(library, index_directory, progress=record_state, interactive=True)
    assert states[Stage.PREPARING] == states[Stage.INDEXING] == (3, False, 0)
    assert result.described == len(index.search(library / "0.off")) == 3
    (tmp_path / "empty").mkdir()
    assert update_index(tmp_path / "empty", tmp_path / "other", interactive=True).shapes == 0


@pytest.mark.parametrize(("stretch", "expected_count"), [(1, 0), (2, 1)])
def test_new_reader_version_encodes_only_changed_geometry(
    indexed_library_copy, monkeypatch, stretch, expected_count
):
    library, index_directory = indexed_library_copy
    write_transformed_copy(library / "nut.off", library / "nut.stl")
    build_index(library, index_directory)
    entry_ids, read_names = [entry.id for entry in Index(index_directory).list_entries()], []

    def read_with_new_version(path, _):
        read_names.append(path.name)
        shape = read_shape(path)
        return replace_vertices(shape, shape.vertices * [stretch, 1, 1])

    monkeypatch.setattr(shape_features, "read_colored_shape", read_with_new_version)
    monkeypatch.setattr(
        shape_features,
        "get_reader_version",
        lambda path: get_reader_version(path) + (path.suffix == ".stl"),
    )
    uncached_function = change_detection._get_self_contained_reader_key.__wrapped__
    monkeypatch.setattr(change_detection, "_get_self_contained_reader_key", uncached_function)
    counts = [build_index(library, index_directory).described for _ in range(2)]
    assert (counts, read_names) == ([expected_count, 0], ["nut.stl"])
    assert [entry.id for entry in Index(index_directory).list_entries()] == entry_ids


def test_adding_siglip_preserves_other_embeddings(indexed_library, tmp_path, monkeypatch):
    library, index_directory = indexed_library / "library/chair", tmp_path / "index"
    assert build_index(library, index_directory, words=False).encoders == ["imagenet", "pairs"]
    assert build_index(library, index_directory).encoders == ["imagenet", "pairs"]
    index = Index(index_directory)
    assert index.search_text("chair") == []  # only names can match
    embeddings = index.vectors("imagenet").array
    monkeypatch.delattr("gluon_car.encoders.multiview.MultiViewEncoder.encode")
    assert build_index(library, index_directory, words=True).described == 3
    assert len(index.search_text("chair")) == 3
    np.testing.assert_array_equal(index.vectors("imagenet").array, embeddings)
    monkeypatch.setenv("GLUON_CAR_SIGLIP", str(write_tiny_siglip(tmp_path / "other", seed=1)))
    with pytest.raises(UserError, match="other SigLIP weights"):
        Index(index_directory).search_text("chair")
