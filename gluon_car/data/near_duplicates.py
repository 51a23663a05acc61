"""Near-duplicate detection by shape signature, to prevent leakage between splits.

Near-duplicates are the same shape in two files, possibly converted, rotated or slightly stretched.
Their signatures are within a Chebyshev distance of 1.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gluon_car.base.atomic_write import replace_atomically
from gluon_car.base.cache import acquire_cache_path
from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.progress import create_progress_bar
from gluon_car.data.samples import Sample
from gluon_car.data.signatures import (
    SIGNATURE_LENGTH,
    compute_shape_signature,
    compute_views_signature,
)
from gluon_car.data.view_images import ROLLED_VIEW_COUNT, read_views
from gluon_car.shapes.connected_components import label_connected_components
from gluon_car.shapes.loader import wrap_file_errors

_THUMBNAIL_SIDE = 16  # px
_GRID_STEP = 1 / 64  # relative to the tolerance; signatures in one grid cell are compared once


def compute_signatures(samples: Sequence[Sample], root: Path) -> np.ndarray:
    """Return one float32 row of SIGNATURE_LENGTH for each of `samples`, NaN if it is unreadable.

    Results are cached in one file for each dataset `root`.
    """
    cache_path = acquire_cache_path("signatures", compute_fingerprint(str(root.resolve())))
    cached = _load_cached_signatures(cache_path)
    keys = [
        None if isinstance(key, BadFileError) else key
        for key in map(capture_file_errors(Sample.compute_cache_key), samples)
    ]
    uncached = {
        key: sample for key, sample in zip(keys, samples, strict=True) if key and key not in cached
    }
    if uncached:
        results = map_in_threads(capture_file_errors(_compute_signature), uncached.values())
        results = create_progress_bar(results, "Finding near-duplicates", len(uncached))
        try:
            for key, signature in zip(uncached, results, strict=True):
                if not isinstance(signature, BadFileError):
                    cached[key] = signature
        finally:  # an interrupted command saves its partial results
            with replace_atomically(cache_path, durable=False) as path, path.open("wb") as file:
                np.savez(file, keys=np.array(list(cached), "S"), rows=list(cached.values()))
    unreadable = np.full(SIGNATURE_LENGTH, np.nan)
    signatures = np.array([cached.get(key or "", unreadable) for key in keys], np.float32)
    return signatures.reshape(-1, SIGNATURE_LENGTH)


def compute_readable_mask(signatures: np.ndarray) -> np.ndarray:
    """Return, for each row of `signatures`, whether its sample was readable: the row is finite."""
    return np.isfinite(signatures).all(axis=1)


def has_near_duplicate(signatures: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return, for each row of `signatures`, whether it has a near-duplicate in `references`."""
    from scipy.spatial import KDTree

    has_match, readable = np.zeros(len(signatures), bool), compute_readable_mask(signatures)
    tree = KDTree(np.unique(references[compute_readable_mask(references)], axis=0))
    has_match[readable] = tree.query(signatures[readable], p=np.inf, distance_upper_bound=1)[0] < 1
    return has_match


def group_near_duplicates(signatures: np.ndarray) -> list[list[int]]:
    """Return the row indices of `signatures`, grouped into components of near-duplicates.

    A row that has no near-duplicate is a group of one.
    """
    from scipy.spatial import KDTree

    readable = compute_readable_mask(signatures)
    cells, cell_indices = np.unique(
        np.round(signatures[readable] / _GRID_STEP), axis=0, return_inverse=True
    )
    # The radius is one cell above the tolerance, so that rounding separates no near-duplicates.
    edges = KDTree(cells).query_pairs(1 / _GRID_STEP + 1, p=np.inf, output_type="ndarray")
    component_ids = -1 - np.arange(len(signatures))  # each unreadable sample is a singleton
    component_ids[readable] = label_connected_components(len(cells), edges)[cell_indices]
    groups: dict[int, list[int]] = {}
    for row, component_id in enumerate(component_ids.tolist()):
        groups.setdefault(component_id, []).append(row)
    return list(groups.values())


def count_used_views(sample: Sample) -> int:
    """Return `len(sample.images)`, or 20 for a set of 20 cameras in four in-plane rotations."""
    return 20 if len(sample.images) == ROLLED_VIEW_COUNT else len(sample.images)


def _compute_signature(sample: Sample) -> np.ndarray:
    with sample.reserve_memory(), wrap_file_errors(sample):
        if sample.images:
            views = read_views(sample, count_used_views(sample), _THUMBNAIL_SIDE)
            return compute_views_signature(views).astype(np.float32)
        return compute_shape_signature(sample.read_shape()).astype(np.float32)


def _load_cached_signatures(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as arrays:
            return dict(zip(arrays["keys"].astype(str).tolist(), arrays["rows"], strict=True))
    except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
        return {}
