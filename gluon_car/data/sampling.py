"""Seeded batch and view sampling, batch sharding, and shape augmentation."""

import zlib
from collections.abc import Sequence

import numpy as np

from gluon_car.shapes import Shape
from gluon_car.shapes.structures import replace_vertices


def stack_views(views: Sequence[np.ndarray], dtype: type = np.float32) -> np.ndarray:
    """Stack the uint8 `views` of B shapes into a batch (B, M, 3, S, S) of `dtype`.

    Each element of `views` is (M, 1 or 3, S, S): M grayscale or RGB images of S x S pixels.
    """
    view_count, _, height, width = views[0].shape
    batch: np.ndarray = np.empty((len(views), view_count, 3, height, width), dtype)
    for index, shape_views in enumerate(views):
        batch[index] = shape_views
    return batch


def count_batches(sample_count: int, batch_size: int) -> int:
    """Return `sample_count / batch_size`, rounded up."""
    return -(-sample_count // batch_size)


def create_epoch_batches(
    labels: np.ndarray, batch_size: int, seed: int, epoch: int, balance: float = 0
) -> list[np.ndarray]:
    """Return an epoch's batches of indices into `labels` (N,).

    Each index occurs once, unless `balance` (0 to 1) resamples the classes toward equal sizes.
    Batch sizes differ by at most 1, because a small last batch would give a noisy gradient.
    """
    rng = np.random.default_rng([seed, epoch])
    indices = rng.permutation(len(labels))
    if balance:
        indices = rng.permutation(_resample_classes(indices, labels[indices], balance))
    return np.array_split(indices, count_batches(len(labels), batch_size))


def _resample_classes(indices: np.ndarray, labels: np.ndarray, balance: float) -> np.ndarray:
    """Resample `indices` so that a class of size n in `labels` has weight n ** (1 - `balance`)."""
    classes, class_sizes = np.unique(labels, return_counts=True)
    cumulative_weights = np.cumsum(class_sizes ** (1.0 - balance))
    boundaries = np.rint(cumulative_weights / cumulative_weights[-1] * len(indices)).astype(int)
    quotas = zip(classes, np.diff(boundaries, prepend=0), strict=True)
    return np.concatenate([np.resize(indices[labels == label], quota) for label, quota in quotas])


def sample_views(view_count: int, sampled_count: int, seed: int, step: int) -> np.ndarray:
    """Return the sorted indices of the `sampled_count` of `view_count` views that `step` uses."""
    rng = np.random.default_rng([seed, step, view_count])
    return np.sort(rng.permutation(view_count)[:sampled_count])


def shard_batch(
    batch: np.ndarray, replica_count: int, micro_batch_size: int
) -> list[list[np.ndarray]]:
    """Split `batch` into each replica's micro-batches, of at most `micro_batch_size` samples."""
    micro_batches_per_replica = count_batches(len(batch), replica_count * micro_batch_size)
    micro_batches = np.array_split(batch, replica_count * micro_batches_per_replica)
    return [
        [micro_batch for micro_batch in micro_batches[replica::replica_count] if len(micro_batch)]
        for replica in range(replica_count)
    ]


def create_sample_rng(sample_name: str, *seeds: int) -> np.random.Generator:
    """Return a generator seeded by `sample_name` and `seeds`, independent of thread scheduling."""
    return np.random.default_rng([*seeds, zlib.crc32(sample_name.encode(errors="replace"))])


def stretch_shape(shape: Shape, amount: float, rng: np.random.Generator) -> Shape:
    """Return `shape` with each axis scaled by a random factor in [1 / (1 + amount), 1 + amount]."""
    return replace_vertices(shape, shape.vertices * (1 + amount) ** rng.uniform(-1, 1, 3))


def add_vertex_noise(shape: Shape, sigma: float, rng: np.random.Generator) -> Shape:
    """Return `shape` with Gaussian vertex noise of standard deviation `sigma`, in file units."""
    return replace_vertices(shape, shape.vertices + rng.normal(0, sigma, shape.vertices.shape))
