"""Detection and removal of the floor or table on which a scanned object stands."""

import numpy as np
from scipy.spatial import ConvexHull, KDTree, QhullError

from gluon_car.geometry.surfels import estimate_local_frames

_SAMPLE_COUNT = 8192
_HYPOTHESIS_COUNT = 96
_MIN_OBJECT_POINTS = 64
_INITIAL_TOLERANCE = 0.02  # in RMS radii of the scan
_MIN_TOLERANCE = 0.003
_NOISE_MULTIPLE = 4.0  # standard deviations within which a point is on the plane
_MIN_PLANE_FRACTION = 0.08  # of all points
_MAX_FRACTION_BELOW = 0.05  # of the points off the plane
_MIN_FRACTION_OUTSIDE = 0.4  # of the plane's points, outside the object's footprint
_NEIGHBOR_COUNT = 8
_MAX_RELATIVE_SPACING = 3.0  # of the median; a sparser point is an outlier


def find_object_points(points: np.ndarray) -> np.ndarray | None:
    """Return the indices of the `points` (N, 3) above a supporting plane, or None if it has none.

    A supporting plane has the other points on one side and, unlike an object's flat base, extends
    beyond their convex hull in that plane. The scan can be in any pose.
    """
    if len(points) < 2 * _MIN_OBJECT_POINTS:
        return None
    points = points - points.mean(axis=0)
    points = points / np.sqrt((points**2).sum(axis=1).mean())
    rng = np.random.default_rng(0)
    sample = points[rng.choice(len(points), min(len(points), _SAMPLE_COUNT), replace=False)]
    normals = estimate_local_frames(sample)[0][:_HYPOTHESIS_COUNT, 0]
    offsets = np.vecdot(normals, sample[:_HYPOTHESIS_COUNT])
    inlier_masks = (np.abs(sample @ normals.T - offsets) < _INITIAL_TOLERANCE).T
    is_rejected = np.zeros(len(sample), bool)
    for is_inlier in inlier_masks[np.argsort(-inlier_masks.sum(axis=1), kind="stable")]:
        if (is_inlier & ~is_rejected).mean() < _MIN_PLANE_FRACTION:
            continue
        origin, axes, tolerance = _fit_plane(sample, is_inlier)
        coordinates = (sample - origin) @ axes.T
        is_rejected |= is_inlier | (np.abs(coordinates[:, 0]) <= tolerance)
        if _is_supporting_plane(coordinates, tolerance):
            indices = np.flatnonzero((points - origin) @ axes[0] > tolerance)
            indices = indices[_find_dense_points(points[indices])]
            return indices if len(indices) >= _MIN_OBJECT_POINTS else None
    return None


def _fit_plane(points: np.ndarray, is_inlier: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit a plane to `points[is_inlier]`, and return its origin, axes (3, 3) and tolerance.

    The inliers are reselected iteratively. The first axis is the normal, toward the side with more
    points.
    """
    for _ in range(5):
        origin = points[is_inlier].mean(axis=0)
        axes = np.linalg.eigh(np.cov(points[is_inlier].T))[1].T
        heights = (points - origin) @ axes[0]
        deviation = 1.4826 * np.median(np.abs(heights[is_inlier]))  # robust, for Gaussian noise
        tolerance = max(_NOISE_MULTIPLE * float(deviation), _MIN_TOLERANCE)
        is_inlier = np.abs(heights) <= tolerance
    if (heights < -tolerance).sum() > (heights > tolerance).sum():
        axes = -axes
    return origin, axes, tolerance


def _is_supporting_plane(coordinates: np.ndarray, tolerance: float) -> bool:
    """Return whether the plane at 0 on the first axis of `coordinates` (N, 3) is a support."""
    heights, positions = coordinates[:, 0], coordinates[:, 1:]
    is_above = heights > tolerance
    if is_above.sum() <= _NEIGHBOR_COUNT:
        return False
    if (heights < -2 * tolerance).sum() > _MAX_FRACTION_BELOW * is_above.sum() + 0.01 * len(
        heights
    ):
        return False
    try:
        footprint = ConvexHull(positions[is_above][_find_dense_points(coordinates[is_above])])
    except QhullError:
        return False
    edge_distances = positions[np.abs(heights) <= tolerance] @ footprint.equations[:, :2].T
    is_outside = (edge_distances + footprint.equations[:, 2]).max(axis=1) > tolerance
    return bool(is_outside.mean() > _MIN_FRACTION_OUTSIDE)


def _find_dense_points(points: np.ndarray) -> np.ndarray:
    """Return a mask (N,) of the `points` that are not isolated, as residual floor noise is."""
    tree = KDTree(points[:: len(points) // _SAMPLE_COUNT + 1])
    spacings = tree.query(points, [_NEIGHBOR_COUNT])[0][:, 0]
    return spacings <= _MAX_RELATIVE_SPACING * np.median(spacings)
