"""Reading and migration of version 1 indexes, checked against stored search results.

The stored indexes are compressed, and the ImageNet weights are removed from their graphs.
Restoring the weights reproduces the original bytes, which the index's own SHA-256 verifies.
"""

import json
import lzma
import shutil
import sqlite3
import threading
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import pytest

from gluon_car import Index, UserError, build_index
from gluon_car.base.hashing import compute_sha256
from gluon_car.library.indexing.update import update_index
from gluon_car.library.storage import migrations
from gluon_car.store.model_file import StoredModel, read_model, strip_weights, write_model
from gluon_car.store.pretrained_backbones import load_imagenet_weights

STORED_DIRECTORY = Path(__file__).with_name("stored")
INDEXES_DIRECTORY = STORED_DIRECTORY / "1-indexes"


def read_stored_file(index_name, file_name):
    return lzma.decompress((INDEXES_DIRECTORY / index_name / f"{file_name}.xz").read_bytes())


@cache
def restore_graph(index_name):
    """Return the bytes of the index's ONNX model, with the ImageNet weights restored."""
    model = onnx.load_from_string(read_stored_file(index_name, "descriptor.onnx"))
    weights = load_imagenet_weights("resnet18")
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            # The exporter wrote `float_data` (protobuf field 4), which is slow to fill from a list,
            # so the bytes are serialized as `raw_data` and given that field's tag.
            field = onnx.TensorProto(raw_data=weights[tensor.name].tobytes()).SerializeToString()
            tensor.MergeFromString(bytes([4 << 3 | 2]) + field[1:])
    return model.SerializeToString()


def restore_index(index_name, root):
    """Write a stored index and its library under `root`. Return the library and the index paths."""
    library, index_directory = root / "library", root / index_name
    shutil.copytree(INDEXES_DIRECTORY / "library", library)
    index_directory.mkdir()
    (index_directory / "index.sqlite").write_bytes(read_stored_file(index_name, "index.sqlite"))
    (index_directory / "descriptor.onnx").write_bytes(restore_graph(index_name))
    return library, index_directory


def assert_stored_results(index, index_name, tolerance=0.02):
    """int8 inference differs between CPUs by a distance of up to about 0.01, hence `tolerance`."""
    for result in json.loads((INDEXES_DIRECTORY / f"{index_name}.json").read_text()):
        matches = index.search(INDEXES_DIRECTORY / result["query"])
        expected = {Path(match["path"]).name: match["distance"] for match in result["matches"]}
        assert [match.path.name for match in matches] == list(expected)
        assert all(match.path.exists() for match in matches)
        distances = [match.distance for match in matches]
        assert distances == pytest.approx(list(expected.values()), abs=tolerance)


@pytest.mark.parametrize("index_name", ["default", "own"])
def test_read_only_index_returns_stored_results(tmp_path, monkeypatch, index_name):
    _, index_directory = restore_index(index_name, tmp_path)
    connect = partial(sqlite3.connect, uri=True)  # file permissions do not restrict root
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, **options: connect(f"{path.as_uri()}?mode=ro", **options)
    )
    index = Index(index_directory)
    assert_stored_results(index, index_name)
    entry = index.list_entries()[0]
    assert index.get_thumbnail(entry.id).startswith(b"\x89PNG")
    assert index.list_skipped_files() == []
    assert len(index.ask(entry).matches) == len(index) - 1
    with pytest.raises(UserError, match="--words"):
        index.search_text("chair")


def test_update_migrates_atomically(tmp_path, monkeypatch):
    library, index_directory = restore_index("default", tmp_path)
    index, original_sha256 = (
        Index(index_directory),
        compute_sha256(index_directory / "index.sqlite"),
    )
    codes, migrate = index.vectors("imagenet").array, migrations.migrate_from_version_1

    def migrate_and_interrupt(connection):
        migrate(connection)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migrations, "migrate_from_version_1", migrate_and_interrupt)
        build_index(library, index_directory)
    assert compute_sha256(index_directory / "index.sqlite") == original_sha256

    stop = threading.Event()
    stop.set()
    result = update_index(library, index_directory, stop=stop)
    assert result.encoders == ["imagenet", "pairs", "siglip"]
    np.testing.assert_array_equal(index.vectors("imagenet").array, codes)
    assert index.search(library / "table.off")[0].distance < 0.02

    assert [build_index(library, index_directory).described for _ in range(2)] == [4, 0]
    assert len(index.search_text("chair")) == 4
    assert all(entry.moment_invariants for entry in index.list_entries())


def test_index_model_is_identified_by_its_weights(tmp_path):
    library, index_directory = restore_index("own", tmp_path)
    index_model = read_model(index_directory / "descriptor.onnx")
    weights = {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load_from_string(index_model.graph).graph.initializer
        if "." in tensor.name
    }
    model = StoredModel(index_model.info, weights, strip_weights(index_model.graph, weights))
    model_path = tmp_path / "model.safetensors"
    modified_weights = weights | {"conv1.weight": -weights["conv1.weight"]}
    write_model(model_path, replace(model, weights=modified_weights))
    with pytest.raises(UserError, match="another model"):
        build_index(library, index_directory, model_path)
    write_model(model_path, model)
    assert build_index(library, index_directory, model_path).encoders == ["model"]
    assert_stored_results(Index(index_directory), "own")


def test_minimal_index_is_readable(tmp_path):
    shutil.copy(STORED_DIRECTORY / "1/index.sqlite", tmp_path)
    index = Index(tmp_path)
    (entry,) = index.list_entries()
    assert (entry.name, entry.size, entry.radius) == ("a.off", [3, 2, 1], 2)
    assert index.get_thumbnail(entry.id) == b"png"
    np.testing.assert_allclose(index.vectors("model").array, [[[0.6, 0.8]]], atol=0.01)
