"""Frames that depend only on a shape's geometry: the PCA pose and the symmetry-aligned frame."""

import numpy as np

from gluon_car.base.distances import l2_normalize
from gluon_car.geometry.moments import compute_pose_moments
from gluon_car.geometry.surfels import sample_oriented_points
from gluon_car.shapes import Shape
from gluon_car.shapes.structures import replace_vertices

_TIED_VARIANCE_TOLERANCE = 0.01  # relative to the larger; closer variances do not order their axes

_SURFACE_SAMPLE_COUNT = 1024
_SWEEP_ANGLES = np.radians(np.arange(0, 180, 2))
_PARALLEL_COSINE = np.cos(np.radians(5))
# Terms of a frame's cost, relative to the logarithm of the sum of its bounding box's extents.
_FACE_ALIGNMENT_WEIGHT, _ASYMMETRY_WEIGHT, _FILE_AXES_BONUS = 1.5, 12.0, 0.15
_MAX_MIRROR_DISTANCE = 0.3  # RMS radii


def to_canonical_pose(shape: Shape) -> Shape:
    """Return `shape` centered and rotated, without reflection, to its principal axes.

    X has the largest variance. The signs of the axes follow the third moments.
    """
    centered = shape.vertices - shape.compute_centroid()
    normalized = centered / np.abs(centered).max()
    second, third = compute_pose_moments(replace_vertices(shape, normalized))
    axes = _compute_principal_axes(second, normalized)
    skewness = np.einsum("ijk,ai,aj,ak->a", third, axes, axes, axes)
    axes *= np.where(skewness < 0, -1, 1)[:, None]
    axes[np.argmin(np.abs(skewness))] *= np.sign(np.linalg.det(axes))
    return replace_vertices(shape, centered @ axes.T)


def _compute_principal_axes(second_moment: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Return the eigenvectors (3, 3) of `second_moment` as rows, by descending variance.

    Where variances tie, as in a nut or a cube, the first tied axis points to the farthest vertex.
    """
    variances, eigenvectors = np.linalg.eigh(second_moment)
    variances, axes = variances[::-1], eigenvectors.T[::-1].copy()
    is_tied = variances[:-1] - variances[1:] <= _TIED_VARIANCE_TOLERANCE * variances[:-1]
    for first_axis in np.flatnonzero(is_tied):
        subspace = axes[first_axis : 3 if is_tied[1] else 2]
        projected = vertices @ subspace.T
        farthest = projected[np.einsum("vd,vd->v", projected, projected).argmax()]
        subspace[...] = np.linalg.svd(farthest[None])[2] @ subspace
    return axes


def sample_normalized_surface(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Return surface points (N, 3) of `shape`, centered at unit RMS radius, and normals (N, 3)."""
    points, normals = sample_oriented_points(shape, _SURFACE_SAMPLE_COUNT)
    return normalize_points(points, shape.compute_centroid()), normals


def normalize_points(points: np.ndarray, center: np.ndarray | None = None) -> np.ndarray:
    """Return `points` (..., N, 3) minus `center` or each set's mean, scaled to RMS radius 1."""
    points = points - (points.mean(axis=-2, keepdims=True) if center is None else center)
    points /= np.abs(points).max()  # keeps the squares from overflowing
    return points / np.sqrt((points**2).sum(axis=-1, keepdims=True).mean(axis=-2, keepdims=True))


def estimate_symmetry_frame(points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, bool]:
    """Find the frame that best fits a shape's flat faces, mirror plane and bounding box.

    Principal axes are unsuitable, because an asymmetric part, such as a chair's back, tilts them.
    `points` and `normals` are from `sample_normalized_surface`. Returns right-handed axes (3, 3) as
    rows, and whether they are the file's coordinate axes.
    """
    principal_axes = np.linalg.eigh(points.T @ points)[1].T
    first_axes = np.array([*principal_axes, *_find_dominant_normals(normals)])
    asymmetries = compute_mirror_asymmetry(points, np.concatenate([first_axes, np.eye(3)]))
    points, normals = points[::2].astype(np.float32), normals[::2].astype(np.float32)

    def compute_frame_costs(frames: np.ndarray) -> np.ndarray:
        frames = frames.astype(np.float32)
        alignments = np.exp((np.abs(frames @ normals.T) - 1) / 0.01).mean(axis=-1)
        extents = np.ptp(frames @ points.T, axis=-1) + 1e-6
        return np.log(extents.sum(axis=-1)) - _FACE_ALIGNMENT_WEIGHT * alignments.sum(axis=-1)

    best_frame, is_file_frame = np.eye(3), True
    best_cost = compute_frame_costs(best_frame) + _ASYMMETRY_WEIGHT * asymmetries[-3:].min()
    best_cost -= _FILE_AXES_BONUS
    for first_axis, asymmetry in zip(first_axes, asymmetries, strict=False):
        # The sweep starts at the farthest point, so that it does not depend on the pose.
        perpendiculars = np.cross(first_axis, points)
        second_axis = l2_normalize(perpendiculars[np.linalg.norm(perpendiculars, axis=1).argmax()])
        directions = np.outer(np.cos(_SWEEP_ANGLES), second_axis)
        directions += np.outer(np.sin(_SWEEP_ANGLES), np.cross(first_axis, second_axis))
        repeated_axis = np.broadcast_to(first_axis, (len(directions) // 2, 3))
        frames = np.stack([repeated_axis, *np.split(directions, 2)], 1)
        costs = compute_frame_costs(frames) + _ASYMMETRY_WEIGHT * asymmetry
        if costs.min() < best_cost and second_axis.any():
            best_cost, best_frame, is_file_frame = costs.min(), frames[costs.argmin()], False
    return best_frame, is_file_frame


def compute_mirror_asymmetry(points: np.ndarray, plane_normals: np.ndarray) -> np.ndarray:
    """Return the mean clipped distance (P,) from the reflections of `points` (N, 3) to `points`.

    The mirror planes pass through the origin, with unit `plane_normals` (P, 3).
    """
    from scipy.spatial import KDTree

    subset = points[::4]
    mirrored = subset - 2 * (plane_normals @ subset.T)[..., None] * plane_normals[:, None]
    distances = KDTree(points).query(mirrored, distance_upper_bound=_MAX_MIRROR_DISTANCE)[0]
    return distances.clip(max=_MAX_MIRROR_DISTANCE).mean(axis=1)


def _find_dominant_normals(normals: np.ndarray) -> list[np.ndarray]:
    """Return the three most frequent directions in `normals`, with non-maximum suppression."""
    candidates = normals[::4]
    votes = (np.abs(candidates @ normals.T) > _PARALLEL_COSINE).sum(axis=1)
    dominant_normals = []
    for _ in range(3):
        dominant_normals.append(l2_normalize(candidates[votes.argmax()].astype(np.float64)))
        votes = votes * (np.abs(candidates @ dominant_normals[-1]) < 0.95)
    return dominant_normals
