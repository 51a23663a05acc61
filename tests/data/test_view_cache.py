"""Hits, invalidation and corruption recovery in the view cache."""

import os

import numpy as np
import pytest

from gluon_car import ViewSettings
from gluon_car.data.samples import collect_single_sample
from gluon_car.data.view_cache import ViewCache
from tests.support.datasets import SMALL_VIEW_SETTINGS
from tests.support.helpers import write_shape


def test_views_are_rendered_again_only_when_file_or_settings_change(tmp_path, monkeypatch):
    path = write_shape(tmp_path / "a.off")
    sample, view_cache = collect_single_sample(path), ViewCache(SMALL_VIEW_SETTINGS)
    views = view_cache.load_views(sample)
    with monkeypatch.context() as patch:
        patch.setattr("gluon_car.data.view_cache.create_views", None)
        np.testing.assert_array_equal(view_cache.load_views(sample), views)
    assert ViewCache(ViewSettings(3, 32, up="y")).load_views(sample).tobytes() != views.tobytes()

    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"0.1", b"0.7"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert view_cache.load_views(sample).tobytes() != views.tobytes()


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:40], lambda data: b"", lambda data: data[:60] + b"xx" + data[62:]],
    ids=["truncated", "empty", "overwritten"],
)
def test_corrupt_entry_is_recreated(tmp_path, monkeypatch, corrupt):
    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "cache"))
    sample = collect_single_sample(write_shape(tmp_path / "a.off"))
    view_cache = ViewCache(SMALL_VIEW_SETTINGS)
    views = view_cache.load_views(sample)
    (entry_path,) = filter(os.path.isfile, (tmp_path / "cache/views").rglob("*"))
    valid_data = entry_path.read_bytes()
    entry_path.write_bytes(corrupt(valid_data))
    np.testing.assert_array_equal(view_cache.load_views(sample), views)
    assert entry_path.read_bytes() == valid_data
