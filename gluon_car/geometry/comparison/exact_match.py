"""The fast path for surfaces with the same triangles, which most duplicates have."""

from itertools import chain

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.geometry.array_ops import dot_rows
from gluon_car.geometry.registration.initialization import (
    generate_axis_rotations,
    generate_vertex_rotations,
    solve_kabsch,
)
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface, compute_pair_tolerance

_PRECHECK_FACE_COUNT = 32  # affects only speed


def can_match_vertices(
    source: PreparedSurface, target: PreparedSurface, scale: float | None
) -> bool:
    """Return whether the sorted vertex radii of `source`, times `scale`, match those of `target`.

    A `scale` of None is estimated from the largest radii.
    """
    if len(source.points) != len(target.points):
        return False
    scale = scale or target.sorted_radii[-1] / source.sorted_radii[-1]
    max_difference = np.abs(source.sorted_radii * scale - target.sorted_radii).max()
    tolerance = tolerances.VERTEX_RADIUS_TOLERANCE * compute_pair_tolerance(source, target)
    return bool(max_difference <= tolerance)


def find_exact_match(
    source: PreparedSurface, target: PreparedSurface, scale: float | None, handedness: int
) -> tuple[SimilarityTransform, float] | None:
    """Find a transform that maps each face of `source` onto a face of `target`.

    A `scale` of None is estimated. Returns the transform and the largest vertex distance, or None.
    """
    if len(source.faces) != len(target.faces) or not can_match_vertices(source, target, scale):
        return None
    tolerance = compute_pair_tolerance(source, target)
    search_radius = tolerances.CORRESPONDENCE_RADIUS * tolerance
    precheck_faces = source.faces[:: -(-len(source.faces) // _PRECHECK_FACE_COUNT)]
    # A face's hash is the sum of its vertices' random keys. The last key is for "no match".
    vertex_keys = np.random.default_rng(0).integers(1 << 60, size=len(target.points) + 1)
    target_hashes = np.sort(vertex_keys[target.faces].sum(axis=1))

    def match_vertices(points: np.ndarray) -> np.ndarray:
        return target.vertex_tree.query(points, distance_upper_bound=search_radius)[1]

    for rotation in chain(
        generate_axis_rotations(source, target, handedness),
        generate_vertex_rotations(source, target, handedness, tolerance),
    ):
        initial = SimilarityTransform(rotation, scale or target.rms_radius / source.rms_radius)
        hashes = vertex_keys[match_vertices(initial(source.points[precheck_faces]))].sum(axis=1)
        if (target_hashes[np.searchsorted(target_hashes[:-1], hashes)] != hashes).any():
            continue
        indices = match_vertices(initial(source.points))
        hashes = vertex_keys[indices][source.faces].sum(axis=1)
        if not np.array_equal(np.sort(hashes), target_hashes):
            continue
        matched_points = target.points[indices.clip(max=len(target.points) - 1)]
        transform = fit_similarity_transform(source.points, matched_points, scale, handedness)
        offsets = transform(source.points) - matched_points
        if (max_distance := float(np.sqrt(dot_rows(offsets, offsets).max()))) <= tolerance:
            return transform, max_distance
    return None


def fit_similarity_transform(
    points: np.ndarray, targets: np.ndarray, scale: float | None, handedness: int
) -> SimilarityTransform:
    source_mean, target_mean = points.mean(axis=0), targets.mean(axis=0)
    points, targets = points - source_mean, targets - target_mean
    rotation = solve_kabsch(points, targets, handedness)
    scale = scale or float(np.linalg.norm(targets) / np.linalg.norm(points))
    return SimilarityTransform(rotation, scale, target_mean - scale * rotation @ source_mean)
