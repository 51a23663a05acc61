"""The built-in dataset, and ModelNet downloads from a local server."""

import hashlib

import pytest

from gluon_car import UserError
from gluon_car.data.named_datasets import ARCHIVES
from gluon_car.data.validation import validate_dataset
from gluon_car.data.view_cache import ViewCache
from tests.support.datasets import SMALL_VIEW_SETTINGS, count_samples, load_split_dataset
from tests.support.writers import encode_zip


@pytest.fixture
def serve_modelnet10(file_server, tmp_path, monkeypatch):
    """A function that serves a ZIP archive of `files` as the ModelNet10 download."""

    def serve_archive(files, sha256=None):
        archive = encode_zip(files)
        (file_server.directory / "m.zip").write_bytes(archive)
        source = f"{file_server.url}/m.zip", sha256 or hashlib.sha256(archive).hexdigest()
        monkeypatch.setitem(ARCHIVES, "modelnet10", source)

    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "cache"))
    return serve_archive


def test_modelnet_is_downloaded_once_after_truncated_response(
    serve_modelnet10, file_server, dataset_directory
):
    files = {
        f"ModelNet10/{path.relative_to(dataset_directory)}": path.read_bytes()
        for path in dataset_directory.rglob("*.off")
    }
    serve_modelnet10(files | {"__MACOSX/ModelNet10/._x": b""})
    file_server.truncates_responses = True
    with pytest.raises(UserError, match="cannot download"):
        load_split_dataset("modelnet10")
    file_server.truncates_responses = False
    expected_counts = count_samples(load_split_dataset(dataset_directory))
    for name in ("modelnet10", "ModelNet10"):
        assert count_samples(load_split_dataset(name)) == expected_counts
    assert len(file_server.requests) == 2


def test_archive_member_outside_target_directory_is_rejected(serve_modelnet10, tmp_path):
    serve_modelnet10({"a/b.off": "x", "../escaped.txt": "x"})
    with pytest.raises(UserError, match="outside the target directory"):
        load_split_dataset("modelnet10")
    assert not list(tmp_path.rglob("escaped.txt")) and not list(tmp_path.rglob("b.off"))


def test_checksum_mismatch_raises_user_error_with_remediation(serve_modelnet10, tmp_path):
    serve_modelnet10({"a/b.off": "x"}, ARCHIVES["modelnet10"][1])
    with pytest.raises(UserError, match=r"SHA-256 differs.*pass its directory as data"):
        load_split_dataset("modelnet10")
    assert not list(tmp_path.rglob("b.off"))


def test_built_in_dataset_has_documented_sizes_and_no_identical_shapes():
    dataset = load_split_dataset(None)
    assert len(dataset.get_classes()) == 8
    assert len(load_split_dataset(None, level="subcategory").get_classes()) == 16
    assert (len(dataset.get_split("train")), len(dataset.get_split("test"))) == (240, 128)
    assert validate_dataset(dataset, ViewCache(SMALL_VIEW_SETTINGS), skip_bad=False).identical == []
