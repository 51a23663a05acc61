"""Reading and migration of a version 2 index, which the last release wrote with the tiny SigLIP.

The ImageNet weights are removed from its graph, and restored here.
"""

import io
import json
import lzma
import shutil
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

from gluon_car import Index, UserError, build_index, read_shape
from gluon_car.base.hashing import compute_sha256
from gluon_car.library.search import reader
from gluon_car.store.pretrained_backbones import load_imagenet_weights

STORED_DIRECTORY = Path(__file__).with_name("stored") / "2-index"
SHAPES_DIRECTORY = STORED_DIRECTORY.with_name("1-indexes")


def read_stored_file(name):
    return lzma.decompress((STORED_DIRECTORY / f"{name}.xz").read_bytes())


@cache
def restore_graph():
    model = onnx.load_from_string(read_stored_file("descriptor.onnx"))
    weights = load_imagenet_weights("resnet18")
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.raw_data = weights[tensor.name].tobytes()
    return model.SerializeToString()


@pytest.fixture
def stored_directories(tmp_path):
    """The library and the index directory."""
    library, index_directory = tmp_path / "library", tmp_path / "index"
    shutil.copytree(SHAPES_DIRECTORY / "library", library, ignore=shutil.ignore_patterns("other*"))
    shutil.copy(STORED_DIRECTORY / "red box.ply", library)
    index_directory.mkdir()
    (index_directory / "index.sqlite").write_bytes(read_stored_file("index.sqlite"))
    (index_directory / "descriptor.onnx").write_bytes(restore_graph())
    return library, index_directory


def test_index_returns_stored_results_and_is_not_modified(stored_directories):
    library, index_directory = stored_directories
    original_sha256 = compute_sha256(index_directory / "index.sqlite")
    with Index(index_directory) as index:
        results = {
            "query.off": index.search(SHAPES_DIRECTORY / "query.off"),
            "table.off": index.search(library / "table.off"),
            "text": index.search_text("chair"),
        }
        assert [Path(error.name).name for error in index.list_skipped_files()] == ["broken.off"]
        assert all(entry.extents == entry.size for entry in index.list_entries())
        assert (index.get_identity(), index.list_unsupported_files()) == (None, [])
    for query, expected in json.loads((STORED_DIRECTORY / "results.json").read_text()).items():
        distances = {match.path.name: match.distance for match in results[query]}
        assert distances == pytest.approx(expected, abs=0.02)
    assert compute_sha256(index_directory / "index.sqlite") == original_sha256


def test_unverified_index_is_refused_where_int8_is_wrong(stored_directories, monkeypatch):
    monkeypatch.setattr(reader, "open_encoder", lambda *_: SimpleNamespace(precision="float32"))
    with pytest.raises(UserError, match=r"int8 is wrong on this machine.*repair it with"):
        Index(stored_directories[1]).search(SHAPES_DIRECTORY / "query.off")


def test_update_adds_extents_and_colors_and_keeps_embeddings(stored_directories):
    library, index_directory = stored_directories
    index = Index(index_directory)
    entry_ids = {entry.name: entry.id for entry in index.list_entries()}
    siglip_embeddings = index.vectors("siglip").array
    assert build_index(library, index_directory).described == 0
    assert {entry.name: entry.id for entry in index.list_entries()} == entry_ids
    np.testing.assert_array_equal(index.vectors("siglip").array, siglip_embeddings)
    for entry in index.list_entries():
        assert entry.extents == pytest.approx(np.ptp(read_shape(library / entry.name).vertices, 0))
    thumbnail = Image.open(io.BytesIO(index.get_thumbnail(entry_ids["red box.ply"])))
    red, green, _, _ = thumbnail.getpixel((96, 96))
    assert red > 2 * green and index.get_identity()


@pytest.mark.parametrize("has_raw_embeddings", [True, False])
def test_update_replaces_embeddings_of_a_wrong_precision(stored_directories, has_raw_embeddings):
    library, index_directory = stored_directories
    suffix, dtype = ("raw", np.float16) if has_raw_embeddings else ("codes", np.int8)

    def corrupt_embeddings(data):
        """Shuffle half of the values, which gives about the cosine of int8 on ARM."""
        values = np.frombuffer(data, dtype).copy()
        np.random.default_rng(0).shuffle(values[::2])
        return values.tobytes()

    with closing(sqlite3.connect(index_directory / "index.sqlite")) as connection, connection:
        connection.create_function("corrupt", 1, corrupt_embeddings)
        connection.execute(f"UPDATE imagenet_{suffix} SET data = corrupt(data)")
        if not has_raw_embeddings:
            connection.execute("DELETE FROM imagenet_raw")
    assert [build_index(library, index_directory).described for _ in range(2)] == [4, 0]
    match = Index(index_directory).search(SHAPES_DIRECTORY / "query.off")[0]
    assert (match.path.name, match.distance) == ("chair.off", pytest.approx(0.3336, abs=0.02))
