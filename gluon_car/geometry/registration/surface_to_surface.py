"""Symmetric registration of two prepared surfaces, and the Hausdorff distance between them."""

from typing import NamedTuple

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.geometry.array_ops import dot_rows
from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.registration.icp import Correspondences, run_point_to_plane_icp
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface, SamplePoints


class _PointMatches(NamedTuple):
    points: np.ndarray  # (N, 3)
    normals: np.ndarray  # (N, 3) the direction in which the distance grows
    distances: np.ndarray  # (N,)
    chord_errors: np.ndarray  # (N,) the distance that tessellation explains


def register_surfaces(
    source: PreparedSurface,
    target: PreparedSurface,
    initial_transform: SimilarityTransform,
    samples: tuple[SamplePoints, SamplePoints],
    tolerance: float,
    *,
    max_iterations: int,
    estimate_scale: bool = False,
    use_fitted_surfaces: bool = False,
) -> tuple[SimilarityTransform, np.ndarray]:
    """Refine `initial_transform` by ICP in both directions, on `samples` of source and target.

    Returns the transform and the distances of the source's samples, then the target's. A match's
    weight falls with its chord error, so that flat faces coincide exactly, and with its distance,
    so that a feature of only one surface has little influence. `use_fitted_surfaces` registers the
    fitted surfaces instead of the facets, wherever they are known.
    """
    if use_fitted_surfaces:
        samples = _project_samples(source, samples[0]), _project_samples(target, samples[1])

    def find_correspondences(transform: SimilarityTransform) -> Correspondences:
        forward = _match_points(samples[0], transform, target, use_fitted_surfaces)
        backward = _match_points(samples[1], transform.invert(), source, use_fitted_surfaces)
        backward = _PointMatches(
            transform(backward.points - backward.normals * backward.distances[:, None]),
            backward.normals @ -transform.rotation.T,
            backward.distances * transform.scale,
            backward.chord_errors,
        )
        points, normals, distances, chord_errors = map(
            np.concatenate, zip(forward, backward, strict=True)
        )
        expected = tolerance + chord_errors
        median = np.partition(distances, len(distances) // 2)[len(distances) // 2]
        robust_scales = distances * tolerances.ICP_ROBUST_WEIGHT
        weights = 1 / np.sqrt(expected**2 + median**2 + robust_scales**2)
        min_displacements = tolerances.ICP_CONVERGENCE_FRACTION * (expected + median)
        return Correspondences(points, normals, distances, weights, min_displacements)

    transform, matches = run_point_to_plane_icp(
        initial_transform,
        find_correspondences,
        _apply_step,
        max_iterations=max_iterations,
        estimate_scale=estimate_scale,
    )
    return transform, (matches or find_correspondences(transform)).residuals


def _apply_step(transform: SimilarityTransform, step: np.ndarray) -> SimilarityTransform:
    step = step * (tolerances.ICP_MAX_STEP / max(np.abs(step).max(), tolerances.ICP_MAX_STEP))
    rotation, scale = _compute_cayley_rotation(step[:3]), float(np.exp(step[6]))
    return SimilarityTransform(
        rotation @ transform.rotation,
        scale * transform.scale,
        scale * rotation @ transform.translation + step[3:6],
    )


def _compute_cayley_rotation(rotation_vector: np.ndarray) -> np.ndarray:
    """Approximate the exponential map for a small `rotation_vector`, faster than SciPy."""
    x, y, z = rotation_vector / 2
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + (skew + skew @ skew) * (2 / (1 + x * x + y * y + z * z))


def _match_points(
    samples: SamplePoints,
    transform: SimilarityTransform,
    target: PreparedSurface,
    use_fitted_surface: bool,
) -> _PointMatches:
    points = transform(samples.points)
    distances, faces, offsets = query_closest_points(
        target.bvh, points, relative_error=tolerances.ICP_DISTANCE_ERROR
    )
    face_normals = target.face_normals[faces]
    directions = offsets / (distances[:, None] + 1e-300)
    normals = np.where(distances[:, None] > 1e-12, directions, face_normals)
    is_over_face = np.abs(dot_rows(normals, face_normals)) > tolerances.ICP_FACE_INTERIOR_COSINE
    errors = np.where(
        is_over_face, target.tessellation.chord_errors[faces], target.edge_chord_errors[faces]
    )
    if use_fitted_surface:
        fits = target.fitted_surface.compute_local_fits(points, faces)
        max_errors = np.where(errors > 0, errors, distances) * tolerances.RELIABLE_FIT_FRACTION
        rows = np.flatnonzero(fits.standard_errors < max_errors)
        normals[rows] = fits.normals[rows] * np.copysign(1, fits.heights[rows, None])
        distances[rows], errors[rows] = np.abs(fits.heights[rows]), fits.standard_errors[rows]
    return _PointMatches(points, normals, distances, samples.chord_errors + errors)


def _project_samples(surface: PreparedSurface, samples: SamplePoints) -> SamplePoints:
    """Move `samples` onto the fitted surface, where the fit is reliable."""
    fits = surface.fitted_surface.compute_local_fits(samples.points, samples.face_indices)
    offsets = np.maximum(samples.chord_errors, np.abs(fits.heights))
    is_reliable = fits.standard_errors < offsets * tolerances.RELIABLE_FIT_FRACTION
    return samples._replace(
        points=samples.points - (is_reliable * fits.heights)[:, None] * fits.normals,
        chord_errors=np.where(is_reliable, fits.standard_errors, samples.chord_errors),
    )


def compute_hausdorff_distance(
    source: PreparedSurface, target: PreparedSurface, transform: SimilarityTransform
) -> float:
    """Return the symmetric Hausdorff distance of `source`, under `transform`, and `target`.

    It is measured at the sample points, in diameters of `target`.
    """
    max_distance = 0.0
    directions = (
        (source, target, transform, 1.0),
        (target, source, transform.invert(), transform.scale),
    )
    # Once a few samples have set a lower bound, most queries stop at their first face.
    for stride in (1024, 32, 1):
        for moving, fixed, moving_to_fixed, scale in directions:
            points = moving_to_fixed(moving.sample_points.points[::stride])
            distances = query_closest_points(fixed.bvh, points, max_distance / scale).distances
            max_distance = max(max_distance, float(distances.max()) * scale)
    return max_distance
