"""Batch sampling, class balancing, sharding and view sampling."""

import numpy as np
import pytest

from gluon_car.data.sampling import create_epoch_batches, sample_views, shard_batch


@pytest.mark.parametrize("seed", range(20))
def test_each_sample_is_in_exactly_one_micro_batch_per_epoch(seed):
    sample_count, batch_size, replica_count, micro_batch_size = map(
        int, np.random.default_rng(seed).integers(1, [200, 40, 6, 9])
    )
    batches = create_epoch_batches(np.zeros(sample_count), batch_size, seed, 0)
    micro_batches = [
        micro_batch
        for batch in batches
        for shard in shard_batch(batch, replica_count, micro_batch_size)
        for micro_batch in shard
    ]
    assert sorted(np.concatenate(micro_batches)) == list(range(sample_count))
    assert max(map(len, batches)) <= batch_size and max(map(len, micro_batches)) <= micro_batch_size


@pytest.mark.parametrize(("balance", "expected_counts"), [(1, [39, 39, 39]), (0.5, [20, 62, 35])])
def test_balance_equalizes_class_counts(balance, expected_counts):
    labels = np.repeat([0, 1, 2], [9, 81, 27])  # square roots in the ratio 3 : 9 : 5.2
    indices = np.concatenate(create_epoch_batches(labels, 16, 0, 0, balance))
    assert np.bincount(labels[indices]).tolist() == expected_counts


@pytest.mark.parametrize("seed", range(20))
def test_balance_repeats_no_sample_before_its_class_is_exhausted(seed):
    rng = np.random.default_rng(seed)
    labels = rng.geometric(0.4, rng.integers(2, 200))
    indices = np.concatenate(create_epoch_batches(labels, 16, seed, 0, rng.uniform()))
    occurrence_counts = np.bincount(indices, minlength=len(labels))
    assert len(indices) == len(labels)
    assert all(np.ptp(occurrence_counts[labels == label]) <= 1 for label in set(labels))
    assert set(labels[indices]) == set(labels)


def test_sampled_views_are_distinct_and_uniformly_distributed():
    view_indices = np.array([sample_views(12, 4, 0, step) for step in range(600)])
    assert (np.diff(view_indices) > 0).all()
    np.testing.assert_allclose(np.bincount(view_indices.ravel()), 200, rtol=0.2)
    assert sample_views(12, 12, 0, 5).tolist() == list(range(12))
