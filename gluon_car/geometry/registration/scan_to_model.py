"""Registration residuals between a scan and many models, each given as surface points.

Lengths are in RMS radii, so the residuals depend on neither pose nor scale.
"""

from functools import cache

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from gluon_car.geometry.canonical_pose import normalize_points, to_canonical_pose
from gluon_car.geometry.registration.icp import Correspondences, run_point_to_plane_icp
from gluon_car.geometry.surfels import estimate_local_frames
from gluon_car.shapes import PointCloud
from gluon_car.shapes.structures import sample_points

_MAX_SCAN_POINTS = 8192
_COARSE_POINT_COUNT = 48
_GRID_CELL_SIZE = 0.06
_MAX_GRID_COORDINATE = 5  # points beyond this are outliers, which would only enlarge the grid
_TRUNCATION_DISTANCE = 0.3
_SHORTLIST_SIZE = 12
_INITIAL_ROTATION_COUNT = 3
_ICP_ITERATIONS = 5
_ICP_CAUCHY_SCALE = 0.1
_ICP_DAMPING = 2.0  # suppresses motion in directions that the planes do not constrain


def compute_registration_residuals(scan: PointCloud, model_points: np.ndarray) -> np.ndarray:
    """Register each model of `model_points` (N, P, 3), in canonical pose, to `scan`.

    Returns the residuals (N,), which are infinite for models that the coarse stage rejects.
    """
    canonical_scan = to_canonical_pose(sample_points(scan, _MAX_SCAN_POINTS))
    scan_points = normalize_points(canonical_scan.vertices)
    model_points = normalize_points(model_points)
    stride = max(model_points.shape[1] // _COARSE_POINT_COUNT, 1)
    coarse_residuals = _compute_coarse_residuals(scan_points, model_points[:, ::stride])
    scan_tree, scan_normals = KDTree(scan_points), estimate_local_frames(scan_points)[0][:, 0]
    residuals = np.full(len(model_points), np.inf)
    for index in np.argsort(coarse_residuals.min(axis=1))[:_SHORTLIST_SIZE]:
        rotation_indices = np.argsort(coarse_residuals[index])[:_INITIAL_ROTATION_COUNT]
        point_sets = model_points[index] @ _get_candidate_rotations()[rotation_indices].mT
        residuals[index] = min(
            _compute_residual(points, scan_tree, scan_normals)
            for points in _register_to_scan(point_sets, scan_tree, scan_normals)
        )
    return residuals


@cache
def _get_candidate_rotations() -> np.ndarray:
    """Return the rotations (R, 3, 3) between two canonical poses, with flipped or tied axes."""
    angles = np.radians(np.arange(15, 180, 15))
    about_axes = Rotation.from_rotvec(np.kron(angles[:, None], np.eye(3))).as_matrix()
    axis_flips = Rotation.create_group("D2").as_matrix()
    return (np.concatenate([[np.eye(3)], about_axes])[:, None] @ axis_flips).reshape(-1, 3, 3)


def _compute_coarse_residuals(scan_points: np.ndarray, model_points: np.ndarray) -> np.ndarray:
    """Return the mean truncated distance from each rotated model to `scan_points` (S, 3).

    `model_points` (N, P, 3) has N models of P points. The result is (N, R), for the R rotations of
    `_get_candidate_rotations`. Distances are looked up in a voxel grid.
    """
    scan_points = scan_points[np.abs(scan_points).max(axis=1) < _MAX_GRID_COORDINATE]
    grid_origin = scan_points.min(axis=0) - _TRUNCATION_DISTANCE
    grid_extents = np.ptp(scan_points, axis=0) + 2 * _TRUNCATION_DISTANCE
    is_empty = np.ones((grid_extents / _GRID_CELL_SIZE).astype(int) + 1, bool)
    is_empty[*((scan_points - grid_origin) / _GRID_CELL_SIZE).astype(int).T] = False
    field = distance_transform_edt(is_empty) * _GRID_CELL_SIZE
    field = np.minimum(field, _TRUNCATION_DISTANCE).astype(np.float32)
    coordinates = (model_points.reshape(-1, 3).T / _GRID_CELL_SIZE).astype(np.float32)
    origin = (grid_origin[:, None] / _GRID_CELL_SIZE).astype(np.float32)

    def compute_mean_distances(rotation: np.ndarray) -> np.ndarray:
        cells = tuple((rotation @ coordinates - origin).astype(int))
        distances = field.take(np.ravel_multi_index(cells, field.shape, "clip"))
        return distances.reshape(len(model_points), -1).mean(axis=1)

    rotations = _get_candidate_rotations().astype(np.float32)
    return np.stack([compute_mean_distances(rotation) for rotation in rotations], axis=1)


def _register_to_scan(
    point_sets: np.ndarray, scan_tree: KDTree, scan_normals: np.ndarray
) -> np.ndarray:
    """Register H models of P points, `point_sets` (H, P, 3), to the scan, and return them.

    `scan_tree` holds the scan's S points, and `scan_normals` (S, 3) their normals. The transforms
    are similarities.
    """

    def find_correspondences(point_sets: np.ndarray) -> Correspondences:
        points = point_sets[:, ::4]
        distances, indices = scan_tree.query(points)
        normals = scan_normals[indices]
        residuals = ((points - scan_tree.data[indices]) * normals).sum(axis=2)
        weights = 1 / np.hypot(1, distances / _ICP_CAUCHY_SCALE)
        return Correspondences(points, normals, residuals, weights)

    def apply_step(point_sets: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rotations = Rotation.from_rotvec(steps[:, :3]).as_matrix()
        return point_sets @ rotations.mT * (1 + steps[:, None, 6:]) + steps[:, None, 3:6]

    return run_point_to_plane_icp(
        point_sets,
        find_correspondences,
        apply_step,
        max_iterations=_ICP_ITERATIONS,
        damping=_ICP_DAMPING,
    )[0]


def _compute_residual(points: np.ndarray, scan_tree: KDTree, scan_normals: np.ndarray) -> float:
    """Return the residual between the registered model `points` (P, 3) and `scan_tree`.

    It is the mean point-to-plane distance along `scan_normals`, plus the Chamfer distance in excess
    of twice the point spacing.
    """
    forward_distances, indices = scan_tree.query(points)
    plane_distances = np.abs(
        ((scan_tree.data[indices] - points) * scan_normals[indices]).sum(axis=1)
    )
    model_tree, scan_subset = KDTree(points), scan_tree.data[:: max(scan_tree.n // 512, 1)]
    backward_distances = model_tree.query(scan_subset)[0]
    scan_spacing = scan_tree.query(scan_subset, [2])[0].mean()
    model_spacing = model_tree.query(points[::4], [2])[0].mean()
    chamfer_distance = (
        np.clip(forward_distances - 2 * scan_spacing, 0, _TRUNCATION_DISTANCE).mean()
        + np.clip(backward_distances - 2 * model_spacing, 0, _TRUNCATION_DISTANCE).mean()
    )
    return float(plane_distances.clip(max=_TRUNCATION_DISTANCE).mean() + chamfer_distance)
