"""Candidate search by moment invariants. A k-d tree avoids enumerating all pairs."""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np
from scipy.spatial import KDTree

from gluon_car.geometry.array_ops import to_mask
from gluon_car.geometry.moments import compute_moment_tolerance
from gluon_car.shapes.formats.scene_graph import METERS_PER_MILLIMETER

CANDIDATE_RADIUS = 0.03  # largest Chebyshev distance between duplicates' search coordinates
_METRIC_SIZE_OFFSET = 1000.0  # separates log sizes in meters from log sizes in file units
_EXPORT_UNITS = (1e-6, 0.01, 0.0254, 0.1, 0.3048, 1.0)  # in meters


class _MeasuredShape(Protocol):
    @property
    def moment_invariants(self) -> list[float] | None: ...
    @property
    def unit(self) -> float | None: ...


def compute_search_coordinates(moment_invariants: np.ndarray) -> np.ndarray:
    """Map `moment_invariants` (N, 9) to coordinates (N, 10), where a 1% change is about 0.01.

    Column 0 is the log size, and the other columns are scale invariant.
    """
    rms_radii = np.linalg.norm(moment_invariants[:, :3], axis=1, keepdims=True)
    lengths = moment_invariants[:, :4] / rms_radii
    log_areas = np.log(lengths[:, 3:] + 1e-9)  # zero area puts a point cloud far from every mesh
    higher_moments = np.log1p(moment_invariants[:, 4:])
    return np.hstack([np.log(rms_radii), lengths[:, :3], log_areas, higher_moments])


class CandidateIndex:
    """A k-d tree of the `moment_invariants` (N, 9) of N shapes.

    `units` (N,) is meters per file unit, or NaN if undeclared. `any_size` ignores the size.
    """

    def __init__(self, moment_invariants: np.ndarray, units: np.ndarray, *, any_size: bool) -> None:
        points = compute_search_coordinates(moment_invariants)[:, int(any_size) :]
        # A file that declares a unit has a second point, in meters, for other such files. If its
        # reader converts units, it also has a point for each unit that an export of it may have.
        rows_with_unit = np.flatnonzero(~np.isnan(units) & (not any_size))
        converted_rows = rows_with_unit[units[rows_with_unit] == METERS_PER_MILLIMETER]
        export_rows = converted_rows.repeat(len(_EXPORT_UNITS))
        export_factors = METERS_PER_MILLIMETER / np.tile(_EXPORT_UNITS, len(converted_rows))
        self._row_by_point = np.concatenate([np.arange(len(points)), rows_with_unit, export_rows])
        self._is_metric = np.repeat(
            [False, True, False], [len(points), len(rows_with_unit), len(export_rows)]
        )
        self._has_unit = to_mask(rows_with_unit, len(points))
        self._point_order = np.argsort(self._row_by_point)
        self._point_offsets = np.r_[0, np.bincount(self._row_by_point).cumsum()]
        extra_points = points[self._row_by_point[len(points) :]]
        extra_points[:, 0] += np.r_[
            np.log(units[rows_with_unit]) + _METRIC_SIZE_OFFSET, np.log(export_factors)
        ]
        self._tree = KDTree(np.concatenate([points, extra_points]), balanced_tree=False)

    @classmethod
    def from_shapes(cls, shapes: Sequence[_MeasuredShape], *, any_size: bool) -> Self:
        invariants = np.array([shape.moment_invariants for shape in shapes]).reshape(-1, 9)
        return cls(invariants, np.array([shape.unit for shape in shapes], float), any_size=any_size)

    def find_nearest(self, row: int, count: int, radius: float) -> list[int]:
        """Return up to `count` other rows within `radius` of `row`, nearest first."""
        distances, point_indices = self._tree.query(
            self._tree.data[self._get_point_indices(row)],
            count + 1,
            p=np.inf,
            distance_upper_bound=radius,
        )
        order = np.argsort(distances, axis=None)[: np.isfinite(distances).sum()]
        rows = self._row_by_point[point_indices.ravel()[order]].tolist()
        return [other for other in dict.fromkeys(rows) if other != row][:count]

    def find_rows_with_candidates(self) -> np.ndarray:
        """Return the sorted rows that have a neighbor within `CANDIDATE_RADIUS`."""
        point_indices = self._tree.indices  # querying in tree order improves cache locality
        neighbor_distances = self._tree.query(
            self._tree.data[point_indices], [2], p=np.inf, distance_upper_bound=CANDIDATE_RADIUS
        )[0][:, 0]
        return np.unique(self._row_by_point[point_indices[neighbor_distances <= CANDIDATE_RADIUS]])

    def find_candidates(self, row: int, relative_errors: np.ndarray) -> np.ndarray:
        """Return the sorted rows that can be duplicates of `row`, excluding `row` itself.

        `relative_errors` (N, 2) has the tessellation and quantization errors of the N indexed
        shapes.
        """
        candidates = []
        for point_index in self._get_point_indices(row):
            point = self._tree.data[point_index]
            neighbors = np.array(self._tree.query_ball_point(point, CANDIDATE_RADIUS, np.inf))
            distances = np.abs(self._tree.data[neighbors] - point).max(axis=1)
            rows = self._row_by_point[neighbors]
            tolerances = compute_moment_tolerance(relative_errors[row], relative_errors[rows])
            is_candidate = (distances <= tolerances) & (rows != row)
            if self._has_unit[row] and not self._is_metric[point_index]:
                # If both files declare a unit, only their points in meters are compared.
                is_candidate &= ~self._has_unit[rows]
            candidates.append(rows[is_candidate])
        return np.unique(np.concatenate(candidates))

    def _get_point_indices(self, row: int) -> np.ndarray:
        return self._point_order[self._point_offsets[row] : self._point_offsets[row + 1]]
