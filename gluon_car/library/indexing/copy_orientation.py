"""A common upright pose for the copies of one asset, such as its FBX, OBJ and glTF exports.

Each file's pose is estimated with the prior of its own format, so copies can disagree.
"""

from collections.abc import Collection
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from gluon_car.base.concurrency import capture_file_errors
from gluon_car.geometry.moments import compute_surface_moments, get_unique_faces, normalize_vertices
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.entry_repository import EntryRepository
from gluon_car.library.types import Entry
from gluon_car.shapes import read_shape
from gluon_car.shapes.loader import wrap_file_errors

_FORMATS_WITH_UP_AXIS = frozenset(["gltf", "glb", "fbx", "dae", "usd", "usda", "usdc", "usdz"])
_MAX_INVARIANT_DIFFERENCE = 1e-3  # between the scale-free moment invariants of two copies
_MAX_MOMENT_DIFFERENCE = 0.02  # between their moments at unit RMS radius, in the same pose

type _Moments = tuple[np.ndarray, np.ndarray]  # second (3, 3) and third (3, 3, 3)


def find_copy_rotations(
    database: IndexDatabase, library: Path, new_names: Collection[str]
) -> dict[str, np.ndarray]:
    """Return, by name, a new upright rotation (3, 3) for each copy that differs from its reference.

    The reference of a set of copies is the oldest entry, preferring formats that define an up
    axis. Only pairs that include one of `new_names` are compared.
    """
    repository = EntryRepository(database)
    with database.open_transaction():
        pairs = _pair_copies(repository.list_entries(), set(new_names))
        rotations = repository.get_upright_rotations([entry.id for pair in pairs for entry in pair])

    @lru_cache(16)
    @capture_file_errors
    def read_moments(name: str) -> _Moments:
        with wrap_file_errors(library / name):
            shape = read_shape(library / name)
            points, _ = normalize_vertices(shape)
            _, second, third, _, _ = compute_surface_moments(points, get_unique_faces(shape))
            return second / np.trace(second), third / np.trace(second) ** 1.5

    new_rotations = {}
    for (reference, copy), pair_rotations in zip(
        pairs, rotations.reshape(-1, 2, 3, 3), strict=True
    ):
        reference_rotation, rotation = pair_rotations.astype(np.float64)
        extents = np.array([entry.extents for entry in (reference, copy)])
        proportions = extents / extents.max(axis=1, keepdims=True)
        has_same_axes = np.allclose(proportions[0], proportions[1], atol=1e-3)
        if has_same_axes and np.allclose(reference_rotation, rotation, atol=1e-3):
            continue
        reference_moments, moments = read_moments(reference.name), read_moments(copy.name)
        if not (isinstance(reference_moments, tuple) and isinstance(moments, tuple)):
            continue
        # The first match is taken. The order decides for a shape whose moments are symmetric.
        preferred = [rotation, reference_rotation]
        if copy.format not in _FORMATS_WITH_UP_AXIS:
            preferred.reverse()
        candidates = np.concatenate([preferred, _get_axis_rotations() @ rotation])
        expected = _rotate_moments(reference_moments, reference_rotation[None])
        differences = np.abs(_rotate_moments(moments, candidates) - expected).max(axis=1)
        best = candidates[np.argmax(differences < differences.min() + _MAX_INVARIANT_DIFFERENCE)]
        if differences.min() < _MAX_MOMENT_DIFFERENCE and not np.allclose(
            best, rotation, atol=1e-3
        ):
            new_rotations[copy.name] = best
    return new_rotations


def _pair_copies(entries: list[Entry], new_names: set[str]) -> list[tuple[Entry, Entry]]:
    """Return the (reference, copy) pairs of mesh `entries` with equal scale-free invariants."""
    from scipy.spatial import KDTree

    entries = [e for e in entries if e.face_count and e.moment_invariants and not e.is_missing]
    entries.sort(key=lambda entry: (entry.format not in _FORMATS_WITH_UP_AXIS, entry.id))
    invariants = np.array([entry.moment_invariants for entry in entries]).reshape(-1, 9)
    invariants[:, :4] /= np.linalg.norm(invariants[:, :3], axis=1, keepdims=True)
    tree, is_grouped = KDTree(np.nan_to_num(invariants)), np.zeros(len(entries), bool)
    pairs = []
    for row, entry in enumerate(entries):
        if entry.name in new_names and not is_grouped[row]:
            rows = sorted(tree.query_ball_point(tree.data[row], _MAX_INVARIANT_DIFFERENCE, np.inf))
            reference = entries[rows[0]]
            pairs += [
                (reference, entries[other])
                for other in rows[1:]
                if not is_grouped[other] and {reference.name, entries[other].name} & new_names
            ]
            is_grouped[rows] = True
    return pairs


def _rotate_moments(moments: _Moments, rotations: np.ndarray) -> np.ndarray:
    """Return the flattened `moments` (R, 36) after each of `rotations` (R, 3, 3)."""
    second = rotations @ moments[0] @ rotations.mT
    third = np.einsum("rai,rbj,rck,ijk->rabc", rotations, rotations, rotations, moments[1])
    return np.hstack([second.reshape(-1, 9), third.reshape(-1, 27)])


@cache
def _get_axis_rotations() -> np.ndarray:
    """Return the 24 rotations that permute the axes."""
    from scipy.spatial.transform import Rotation

    return Rotation.create_group("O").as_matrix().round()
