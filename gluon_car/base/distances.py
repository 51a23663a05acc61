"""Normalization and Euclidean distances for arrays of descriptors."""

from collections.abc import Iterator

import numpy as np

_BLOCK_ELEMENT_COUNT = 1 << 24  # the maximum number of distances in memory at once


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` (..., C) to unit length. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-20)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits` along the last axis, without importing SciPy."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def iterate_squared_distance_blocks(descriptors: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the pairwise squared distances of `descriptors` (N, C), in blocks of rows.

    Each item is the index of the block's first row, and its float32 distances (rows, N).
    """
    # Centering reduces floating-point cancellation.
    centered = (descriptors - descriptors.mean(axis=0)).astype(np.float32)
    squared_norms = np.einsum("nc,nc->n", centered, centered)
    row_count = max(_BLOCK_ELEMENT_COUNT // len(centered), 1)
    for start in range(0, len(centered), row_count):
        block = (-2 * centered[start : start + row_count]) @ centered.T
        block += squared_norms
        block += squared_norms[start : start + row_count, None]
        yield start, np.maximum(block, 0, out=block)


def find_nearest_neighbors(
    descriptors: np.ndarray, query_index: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of the `count` other rows nearest to row `query_index`."""
    distances = np.linalg.norm(descriptors - descriptors[query_index], axis=1)
    indices = np.argsort(distances, kind="stable")
    indices = indices[indices != query_index][:count]
    return indices, distances[indices]
