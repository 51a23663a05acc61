"""Row-wise and grouped array operations that NumPy lacks or runs slowly."""

import numpy as np

from gluon_car.base.jit import jit


def dot_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the dot product (N,) of each row of `a` (N, D) with the same row of `b`."""
    return np.einsum("nd,nd->n", a, b)


@jit()
def compute_group_max(group_ids: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Return the maximum of 0 and the `values` (N,) of each group, as (group_count,)."""
    maxima = np.zeros(group_count)
    for i in range(len(group_ids)):
        maxima[group_ids[i]] = max(maxima[group_ids[i]], values[i])
    return maxima


def to_mask(indices: np.ndarray, length: int) -> np.ndarray:
    """Return a boolean array (length,) that is true at `indices`."""
    mask = np.zeros(length, bool)
    mask[indices] = True
    return mask
