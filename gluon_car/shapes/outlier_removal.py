"""Removal of invalid returns, stored as (0, 0, 0), and distant outliers from scanned points."""

from dataclasses import replace

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.shapes.connected_components import label_connected_components
from gluon_car.shapes.structures import PointCloud, make_cloud

_MAX_OUTLIER_FRACTION = 0.05  # of all points; the rest are the main body
_MIN_OUTLIER_DISTANCE = 3  # in radii of the main body
# In radii. Points in adjacent cells are connected, which keeps thin features such as an antenna.
_GRID_CELL_SIZE = 0.75
# A cluster that reaches both thresholds is a real part at any distance.
_MIN_CLUSTER_POINT_COUNT = 12
_MIN_CLUSTER_FRACTION = 0.005
_NEIGHBOR_COUNT = 8  # for estimating the point spacing near the origin


def make_filtered_cloud(points: np.ndarray) -> PointCloud:
    """Return `make_cloud` of `points` (N, 3), without invalid returns and outliers."""
    cloud = _filter_cloud(make_cloud(points))
    return replace(cloud, has_removed_geometry=len(cloud.vertices) < len(points))


def _filter_cloud(cloud: PointCloud) -> PointCloud:
    origin_count, outer_count = _count_origin_and_outer_points(
        np.require(cloud.vertices, requirements="W")
    )
    if origin_count > 1:
        return _filter_cloud(make_cloud(_remove_invalid_returns(cloud.vertices)))
    if outer_count > _MAX_OUTLIER_FRACTION * len(cloud.vertices):
        return cloud
    return make_cloud(cloud.vertices[~_find_outliers(cloud.vertices)])


def _remove_invalid_returns(points: np.ndarray) -> np.ndarray:
    """Return `points` (N, 3) without the rows (0, 0, 0), except one if it is on the surface."""
    valid_points = points[points.any(axis=1)]
    norms = np.linalg.norm(valid_points, axis=1)
    neighbor_distances = np.linalg.norm(valid_points - valid_points[norms.argmin()], axis=1)
    neighbor_distances = neighbor_distances[neighbor_distances > 0]
    if len(neighbor_distances) > _NEIGHBOR_COUNT:
        spacing = np.partition(neighbor_distances, _NEIGHBOR_COUNT)[_NEIGHBOR_COUNT]
        if norms.min() > 2 * spacing:
            return valid_points
    return np.concatenate([valid_points, np.zeros((1, 3))])


def _find_outliers(points: np.ndarray) -> np.ndarray:
    """Return a mask (N,) of the distant points in small clusters disconnected from the body."""
    from scipy.spatial import KDTree

    offsets = points - np.median(points, axis=0)
    distances = np.linalg.norm(offsets, axis=1)
    body_radius = np.quantile(distances, 1 - _MAX_OUTLIER_FRACTION, method="higher")
    is_outlier = distances > _MIN_OUTLIER_DISTANCE * body_radius
    if not body_radius or not is_outlier.any():
        return np.zeros(len(points), bool)

    outer_indices = np.flatnonzero(distances > body_radius)
    grid_coordinates = np.floor(offsets[outer_indices] / (_GRID_CELL_SIZE * body_radius))
    cells, cell_indices = np.unique(
        grid_coordinates.clip(-1e100, 1e100), axis=0, return_inverse=True
    )
    adjacent_cells = KDTree(cells).query_pairs(1, p=np.inf, output_type="ndarray")
    clusters = label_connected_components(len(cells), adjacent_cells)[cell_indices]
    is_connected = np.bincount(clusters, distances[outer_indices] < 1.5 * body_radius) > 0
    # A repeated sentinel value, such as 9999, counts as one point.
    unique_indices = np.unique(points[outer_indices], axis=0, return_index=True)[1]
    min_cluster_size = max(_MIN_CLUSTER_POINT_COUNT, _MIN_CLUSTER_FRACTION * len(points))
    is_large = np.bincount(clusters[unique_indices]) >= min_cluster_size
    is_outlier[outer_indices[(is_connected | is_large)[clusters]]] = False
    return is_outlier


@jit()
def _count_origin_and_outer_points(points: np.ndarray) -> tuple[int, int]:
    """Count the points at the origin, and those beyond half the max distance from the mean."""
    origin_count, x, y, z = 0, 0.0, 0.0, 0.0
    for i in range(len(points)):
        origin_count += (points[i, 0] == 0) & (points[i, 1] == 0) & (points[i, 2] == 0)
        x, y, z = x + points[i, 0], y + points[i, 1], z + points[i, 2]
    x, y, z = x / len(points), y / len(points), z / len(points)
    squared_distances, max_squared_distance = np.empty(len(points)), 0.0
    for i in range(len(points)):
        squared_distances[i] = (
            (points[i, 0] - x) ** 2 + (points[i, 1] - y) ** 2 + (points[i, 2] - z) ** 2
        )
        max_squared_distance = max(max_squared_distance, squared_distances[i])
    return origin_count, int((squared_distances > max_squared_distance / 4).sum())
