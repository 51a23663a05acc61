"""Registration of many models, each given as surface points, to a scan of one side of an object.

Lengths are in RMS radii of the scan, so the residuals depend on neither pose nor scale.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt, maximum_filter
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from gluon_car.geometry.canonical_pose import normalize_points
from gluon_car.geometry.registration.icp import Correspondences, run_point_to_plane_icp
from gluon_car.geometry.registration.view_templates import (
    compute_principal_axes,
    create_view_frames,
    create_view_templates,
    score_view_templates,
)
from gluon_car.geometry.surfels import estimate_local_frames

_MAX_SCAN_POINTS = 60_000
_VOXEL_SIZE = 0.03  # for downsampling to a uniform point density
_GRID_CELL_SIZE = 0.06
_GRID_HALF_SIDE = 2.7
_TRUNCATION_DISTANCE = 0.3
_MAX_TIED_AXIS_RATIO = 1.35  # principal axes with closer deviations can swap in a template
_HYPOTHESES_PER_MODEL = 24
_COARSE_HYPOTHESIS_COUNT = 600
_FINE_HYPOTHESIS_COUNT = 48
_COARSE_POINT_COUNT = 96
_PROBE_COUNT = 256  # scan points from which distances to a model are measured
_SURFACE_TOLERANCE = 0.04
_CAMERA_COUNT = 96
_DEPTH_CELL_SIZE = 0.08


class ScanRegistration(NamedTuple):
    """The results (N,) of registering N models to one scan."""

    residuals: np.ndarray  # infinite for a model that the coarse stage rejects
    radii: np.ndarray  # each registered model's bounding radius, in the scan's units


def register_partial_scan(scan_points: np.ndarray, model_points: np.ndarray) -> ScanRegistration:
    """Register N models of P points, `model_points` (N, P, 3), to `scan_points` (S, 3).

    The models can be in any pose.
    """
    scan = _Scan(scan_points)
    # Stored points are in face order, and each stage below takes a prefix of them as a sample.
    order = np.random.default_rng(0).permutation(model_points.shape[1])
    model_points = np.ascontiguousarray(normalize_points(model_points[:, order]), np.float64)
    models, visible_indices, point_sets = _create_hypotheses(scan, model_points)
    hypotheses = np.arange(len(models))[:, None]
    point_sets = scan.register_point_sets(point_sets, (hypotheses, visible_indices), 0.1, 8)
    coarse_residuals = scan.measure_coarse_residuals(point_sets, (hypotheses, visible_indices))
    selected = _select_best_hypotheses(coarse_residuals, models, 3, _FINE_HYPOTHESIS_COUNT)
    point_sets = scan.register_point_sets(point_sets[selected], np.s_[:, :], 0.03, 6)
    result = ScanRegistration(np.full(len(model_points), np.inf), np.zeros(len(model_points)))
    for model, points in zip(models[selected], point_sets, strict=True):
        residual = scan.measure_residual(points)
        if residual < result.residuals[model]:
            result.residuals[model] = residual
            radius = np.linalg.norm(points - points.mean(axis=0), axis=1).max()
            result.radii[model] = radius * scan.rms_radius
    return result


class _Scan:
    """A scan in its principal frame at unit RMS radius, with a distance field and depth buffers."""

    def __init__(self, points: np.ndarray) -> None:
        rng = np.random.default_rng(0)
        points = points[rng.permutation(len(points))[:_MAX_SCAN_POINTS]]
        voxels = np.floor(normalize_points(points) / _VOXEL_SIZE).astype(np.int64)
        points = points[np.sort(np.unique(voxels, axis=0, return_index=True)[1])]
        points = points - points.mean(axis=0)
        self.rms_radius = float(np.sqrt((points**2).sum(axis=1).mean()))
        self.points = points @ compute_principal_axes(points.T @ points).T / self.rms_radius
        self.tree = KDTree(self.points)
        frames, neighborhood_radii = estimate_local_frames(self.points)
        self.normals, self.spacing = frames[:, 0], float(np.median(neighborhood_radii)) / 2

        side = round(2 * _GRID_HALF_SIDE / _GRID_CELL_SIZE)
        point_indices = np.full((side,) * 3, -1, np.int32)
        point_indices[*self._compute_cell_indices(self.points, side)] = np.arange(len(points))
        distances, nearest_cells = distance_transform_edt(point_indices < 0, return_indices=True)
        self.field = np.minimum(distances * _GRID_CELL_SIZE, _TRUNCATION_DISTANCE).astype("f4")
        self._nearest_indices = point_indices[*nearest_cells]

        # The scan's depth buffer from each possible camera, dilated to close gaps between points.
        self._camera_frames = create_view_frames(_CAMERA_COUNT)
        self._depth_side = round(2 * _GRID_HALF_SIDE / _DEPTH_CELL_SIZE)
        depths = np.full((_CAMERA_COUNT, self._depth_side, self._depth_side), -np.inf)
        np.maximum.at(depths, *self._project_points(self.points))
        self._depths = maximum_filter(depths, (1, 3, 3))

    def register_point_sets(
        self, point_sets: np.ndarray, subset: tuple, cauchy_scale: float, iteration_count: int
    ) -> np.ndarray:
        """Register H models of P points, `point_sets` (H, P, 3), to the scan, and return them.

        Each similarity transform is fitted to `point_sets[subset]` by `iteration_count` ICP
        iterations. `cauchy_scale` sets the distance beyond which a correspondence is downweighted.
        """

        def find_correspondences(transforms: np.ndarray) -> Correspondences:
            points = _apply_transforms(transforms, source_points)
            indices = self._nearest_indices[*self._compute_cell_indices(points, len(self.field))]
            offsets, normals = points - self.points[indices], self.normals[indices]
            residuals = np.vecdot(offsets, normals)
            excess = np.maximum(
                np.linalg.norm(offsets, axis=2) - _GRID_CELL_SIZE, np.abs(residuals)
            )
            weights = 1 / (1 + (excess / (2 * cauchy_scale)) ** 2)
            return Correspondences(points, normals, residuals, weights)

        def apply_step(transforms: np.ndarray, steps: np.ndarray) -> np.ndarray:
            rotations = Rotation.from_rotvec(steps[:, :3]).as_matrix()
            transforms = rotations * (1 + steps[:, None, 6:]) @ transforms
            transforms[:, :, 3] += steps[:, 3:6]
            return transforms

        source_points = point_sets[subset]
        transforms, _ = run_point_to_plane_icp(
            np.tile(np.eye(3, 4), (len(point_sets), 1, 1)),
            find_correspondences,
            apply_step,
            max_iterations=iteration_count,
            damping=1.0,
        )
        return _apply_transforms(transforms, point_sets)

    def measure_coarse_residuals(self, point_sets: np.ndarray, subset: tuple) -> np.ndarray:
        """Return a truncated Chamfer distance (H,) between each of `point_sets` and the scan.

        The model-to-scan term uses only the visible points, `point_sets[subset]`.
        """
        forward = self.field[*self._compute_cell_indices(point_sets[subset], len(self.field))].mean(
            axis=1
        )
        probes = self.points[:_COARSE_POINT_COUNT].astype(np.float32)
        backward = [
            ((points**2).sum(axis=1) - 2 * probes @ points.T).min(axis=1)
            for points in point_sets.astype(np.float32)
        ]
        distances = np.sqrt((np.array(backward) + (probes**2).sum(axis=1)).clip(0))
        return forward + 2 * distances.clip(max=_TRUNCATION_DISTANCE).mean(axis=1)

    def measure_residual(self, points: np.ndarray) -> float:
        """Return the residual, from 0 to 2, between the scan and the registered model `points`.

        It is the fraction of the scan that has no nearby inlier among `points` (P, 3), plus the
        fraction of `points` that are visible but absent from the scan, minimized over cameras.
        """
        distances, indices = self.tree.query(points)
        plane_distances = np.abs(np.vecdot(points - self.points[indices], self.normals[indices]))
        errors = np.maximum(plane_distances, distances - 1.5 * self.spacing) / _SURFACE_TOLERANCE
        errors = np.minimum(errors, 1) ** 2
        model_tree = KDTree(points)
        model_spacing = model_tree.query(points[::4], [4])[0].mean()
        probe_distances, neighbors = model_tree.query(self.points[:_PROBE_COUNT], 4)
        distance_penalties = (probe_distances / model_spacing - 1).clip(0, 1)
        unexplained = np.maximum(errors[neighbors], distance_penalties).min(axis=1).mean()
        cells, depths = self._project_points(points)
        is_exposed = depths > self._depths[cells] + _SURFACE_TOLERANCE
        return float(unexplained + (is_exposed @ errors).min() / len(points))

    def _project_points(self, points: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """Return the depth buffer cells and the depths (cameras, P) of `points`."""
        x, y, depths = (self._camera_frames @ points.T).transpose(1, 0, 2)
        cells = (np.stack([x, y]) / _DEPTH_CELL_SIZE + self._depth_side / 2).astype(int)
        return (np.arange(_CAMERA_COUNT)[:, None], *cells.clip(0, self._depth_side - 1)), depths

    @staticmethod
    def _compute_cell_indices(points: np.ndarray, side: int) -> np.ndarray:
        cells = (points / _GRID_CELL_SIZE + side / 2).astype(int).clip(0, side - 1)
        return np.moveaxis(cells, -1, 0)


def _create_hypotheses(
    scan: _Scan, model_points: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the H initial poses of `model_points` (N, P, 3) that best match `scan`.

    The results are each pose's model index (H,), the indices (H, `_COARSE_POINT_COUNT`) of its
    visible points, and the model's P points in that pose (H, P, 3).
    """
    templates, rotations = create_view_templates(model_points), _create_rotations(scan.points)
    scores = score_view_templates(model_points, templates, rotations, scan.field, _GRID_CELL_SIZE)
    models, views = np.indices(scores.shape[:2]).reshape(2, -1)
    selected = _select_best_hypotheses(
        scores.min(axis=2).ravel(), models, _HYPOTHESES_PER_MODEL, _COARSE_HYPOTHESIS_COUNT
    )
    models, views = models[selected], views[selected]
    linear_maps = rotations[scores[models, views].argmin(axis=1)] @ templates.frames[models, views]
    point_sets = (model_points[models] - templates.centroids[models, views, None]) @ linear_maps.mT
    visible_indices = [
        np.resize(np.flatnonzero(mask), _COARSE_POINT_COUNT)
        for mask in templates.is_visible[models, views]
    ]
    return models, np.array(visible_indices), point_sets


def _create_rotations(scan_points: np.ndarray) -> np.ndarray:
    """Return the R rotations (R, 3, 3) that the principal axes of `scan_points` leave ambiguous."""
    deviations = scan_points.std(axis=0)
    angles = np.radians(np.arange(20, 180, 20))[:, None]
    vectors = [np.zeros((1, 3))]
    for axis, larger, smaller in ((2, 0, 1), (0, 1, 2)):
        if deviations[larger] < _MAX_TIED_AXIS_RATIO * deviations[smaller]:
            vectors.append(angles * np.eye(3)[axis])
    about_axes = Rotation.from_rotvec(np.concatenate(vectors)).as_matrix()
    return (about_axes[:, None] @ Rotation.create_group("D2").as_matrix()).reshape(-1, 3, 3)


def _select_best_hypotheses(
    scores: np.ndarray, models: np.ndarray, per_model: int, count: int
) -> np.ndarray:
    """Return the indices of the `count` lowest `scores`, with at most `per_model` of one model."""
    order = np.lexsort([scores, models])
    ranks = np.arange(len(order)) - np.searchsorted(models[order], models[order])
    order = order[ranks < per_model]
    return order[np.argsort(scores[order], kind="stable")[:count]]


def _apply_transforms(transforms: np.ndarray, point_sets: np.ndarray) -> np.ndarray:
    return point_sets @ transforms[:, :, :3].mT + transforms[:, None, :, 3]
