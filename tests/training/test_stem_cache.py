"""The stem cache avoids recomputation and does not change results."""

import numpy as np
import pytest

from gluon_car import UserError, train
from gluon_car.models.mxnet_compat import get_named_parameters, mx
from gluon_car.store.architecture import Architecture
from gluon_car.training.config import create_config
from gluon_car.training.engines.stem_cache import StemCache
from tests.support.helpers import DETERMINISTIC_TRAINING_OPTIONS, format_cli_flags, invoke_cli
from tests.support.networks import (
    assert_runs_match,
    create_randomized_network,
    generate_noise_views,
)


@pytest.fixture
def stem():
    return create_randomized_network(Architecture("baseline")).stem


def open_cache(directory, stem):
    weights = {name: value.data().asnumpy() for name, value in get_named_parameters(stem).items()}
    return StemCache(directory, lambda views: stem(mx.nd.array(views)).asnumpy(), weights, 32)


def list_entries(cache_directory):
    """Return the inode of each file in `cache_directory` by path. A rewrite changes the inode."""
    return {path: path.stat().st_ino for path in cache_directory.rglob("*") if path.is_file()}


def assert_cache_matches_stem(cache, stem, views):
    expected = stem(mx.nd.array(views)).asnumpy()
    actual = cache.get_features(views)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * expected.max())


def test_batch_can_mix_cached_new_and_repeated_views(stem, tmp_path):
    cache, rng = open_cache(tmp_path, stem), np.random.default_rng(0)
    images, cached_indices = generate_noise_views(40, 3, 32, 32).round(), set()
    for batch_size in (1, 4, 3, 7, 4):
        indices, previous_entries = rng.integers(40, size=(batch_size, 3)), list_entries(tmp_path)
        assert_cache_matches_stem(cache, stem, images[indices])
        cached_indices |= set(indices.flat)
        assert len(list_entries(tmp_path)) == len(cached_indices)
        assert previous_entries.items() <= list_entries(tmp_path).items()


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-4], lambda data: data[:4] + bytes(len(data) - 4)],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupt_entry_is_recomputed(stem, tmp_path, corrupt):
    cache = open_cache(tmp_path, stem)
    views = generate_noise_views(1, 1, 3, 32, 32).round()
    cache.get_features(views)
    (path,) = list_entries(tmp_path)
    original_data = path.read_bytes()
    path.write_bytes(corrupt(original_data))
    assert_cache_matches_stem(cache, stem, views)
    assert path.read_bytes() == original_data


def test_entries_are_reused_only_by_a_stem_with_equal_weights(stem, tmp_path):
    views = generate_noise_views(1, 2, 3, 32, 32).round()
    for weight_scale, expected_entry_count in ((1, 2), (1, 2), (2, 4)):
        stem.conv1.weight.set_data(stem.conv1.weight.data() * weight_scale)
        assert_cache_matches_stem(open_cache(tmp_path, stem), stem, views)
        assert len(list_entries(tmp_path)) == expected_entry_count


@pytest.mark.slow
def test_cold_warm_and_no_cache_give_the_same_weights(dataset_directory, tmp_path):
    options = DETERMINISTIC_TRAINING_OPTIONS | {
        "data": dataset_directory,
        "model": "baseline",
        "views": 4,
        "sampled_views": 3,
        "frozen_stem": True,
        "thaw_epochs": 1,
    }
    cache_directory = tmp_path / "cache"
    train(**options, out=tmp_path / "uncached")
    train(**options, out=tmp_path / "cold", stem_cache=cache_directory)
    entries = list_entries(cache_directory)
    flags = format_cli_flags(options)
    invoke_cli("train", *flags, "--out", tmp_path / "warm", "--stem-cache", cache_directory)
    assert entries
    assert list_entries(cache_directory) == entries
    for run_name in ("cold", "warm"):
        assert_runs_match(tmp_path / run_name, tmp_path / "uncached")


@pytest.mark.parametrize("options", [{"recipe": "paper"}, {"frozen_stem": False}, {"stretch": 0.1}])
def test_cache_requires_a_frozen_stem_and_no_augmentation(options):
    with pytest.raises(UserError, match="stem_cache requires a frozen stem"):
        create_config(stem_cache="unused", **options)
