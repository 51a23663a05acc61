"""A shape's six candidate upright orientations, and the features by which each is scored."""

import numpy as np

from gluon_car.geometry.canonical_pose import compute_mirror_asymmetry

_HEIGHT_BIN_COUNT = 8
_HORIZONTAL_DIRECTIONS = np.array(
    [[np.cos(angle), np.sin(angle)] for angle in np.arange(12) * np.pi / 6]
)


def compute_candidate_orientations(
    points: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the six rotations that point one of `axes` up or down, and the features of each.

    `points` (N, 3) are from `sample_normalized_surface`, and the rows of `axes` (3, 3) are
    orthonormal. The results have the shapes (6, 3, 3) and (6, features).
    """
    asymmetry = compute_mirror_asymmetry(points, axes)
    log_asymmetry = np.log(asymmetry / asymmetry.min().clip(1e-3) + 0.1)
    rotations, features = [], []
    for vertical in range(3):
        # The more symmetric of the other two axes is the lateral one.
        lateral, longitudinal = sorted({0, 1, 2} - {vertical}, key=lambda axis: asymmetry[axis])
        symmetry_features = log_asymmetry[[lateral, longitudinal, vertical]]
        for up in (axes[vertical], -axes[vertical]):
            # The taller end, such as a chair's back, is the rear.
            sign = np.copysign(1, (points @ axes[longitudinal]) @ (points @ up))
            rear = axes[longitudinal] * sign
            rotation = np.array([np.cross(rear, up), rear, up])
            rotations.append(rotation)
            pose_features = _compute_pose_features(points @ rotation.T)
            features.append(np.concatenate([symmetry_features, pose_features]))
    return np.array(rotations), np.array(features, np.float32)


def _compute_pose_features(points: np.ndarray) -> np.ndarray:
    """Return the extent, stability and occupancy features of `points` (N, 3), with +Z up."""
    extents = np.ptp(points, axis=0) + 0.02
    x, y, z = ((points - points.min(axis=0)) / extents).T  # in [0, 1)
    lateral_offset = np.abs(2 * x - 1).clip(max=0.999)

    # For each height bin: the extent to the side, rear and front, and the closeness to the centre.
    height_profile = np.zeros((_HEIGHT_BIN_COUNT, 4))
    centrality = 1 - np.maximum(lateral_offset, np.abs(2 * y - 1))
    np.maximum.at(
        height_profile,
        (z * _HEIGHT_BIN_COUNT).astype(int),
        np.stack([lateral_offset, y, 1 - y, centrality], axis=1),
    )
    # The centroid's margin inside the support polygon, at the bottom and top, for three depths.
    projections = _HORIZONTAL_DIRECTIONS @ points[:, :2].T
    stability_margins = [
        projections[:, height <= height.min() + depth].max(axis=1).min()
        for height in (z, 1 - z)
        for depth in (0.01, 0.04, 0.12)
    ]
    # The highest and the lowest point in each cell of a horizontal 2 x 3 grid.
    height_extremes = np.zeros((6, 2))
    cell_indices = (lateral_offset * 2).astype(int) * 3 + (y * 3).astype(int)
    np.maximum.at(height_extremes, cell_indices, np.stack([z, 1 - z], 1))
    return np.concatenate(
        [
            np.log(extents),
            np.log(points.std(axis=0) + 0.01),
            [z.mean(), y.mean()],
            stability_margins,
            _compute_occupancy([z], [16]),
            _compute_occupancy([lateral_offset, y, z], [2, 4, 5]),
            height_profile.ravel(),
            height_extremes.ravel(),
        ]
    )


def _compute_occupancy(coordinates: list[np.ndarray], bin_counts: list[int]) -> np.ndarray:
    """Return the square root of the normalized, flattened histogram of `coordinates`.

    `coordinates` has one array of values in [0, 1) per axis, and `bin_counts` the bins per axis.
    """
    bins = [
        (values * count).astype(int) for values, count in zip(coordinates, bin_counts, strict=True)
    ]
    cell_indices = np.ravel_multi_index(bins, bin_counts)
    return np.sqrt(np.bincount(cell_indices, minlength=np.prod(bin_counts)) / len(cell_indices))
