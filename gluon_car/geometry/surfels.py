"""Normal estimation and surfels, so that a point cloud can be rendered and sampled like a mesh."""

from dataclasses import replace

import numpy as np

from gluon_car.shapes import Mesh, PointCloud, Shape
from gluon_car.shapes.structures import make_mesh, sample_points, sample_surface

_MAX_SURFEL_COUNT = 16384  # more are not visible at the resolution of a view
_NEIGHBOR_COUNT = 12
_SURFEL_HALF_DIAGONAL = 0.55  # neighborhood radii
_SURFEL_CORNERS = np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]])


def estimate_local_frames(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run PCA on the nearest neighbors of each of `points` (N, 3).

    Returns the axes (N, 3, 3), as rows with the normal first, and the neighborhood radii (N,).
    """
    from scipy.spatial import KDTree

    distances, indices = KDTree(points).query(points, min(_NEIGHBOR_COUNT, len(points)))
    neighbors = points[indices] - points[indices].mean(axis=1, keepdims=True)
    return np.linalg.eigh(neighbors.mT @ neighbors)[1].mT, distances[:, -1]


def sample_oriented_points(shape: Shape, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` surface points (N, 3) and their normals (N, 3), of either sign."""
    if isinstance(shape, Mesh):
        return sample_surface(shape, max_count)
    points = sample_points(shape, max_count).vertices
    return points, estimate_local_frames(points)[0][:, 0]


def build_surfel_mesh(cloud: PointCloud) -> Mesh:
    """Return a mesh with a tangent square at each point of `cloud`, sized to meet its neighbors."""
    points = np.unique(sample_points(cloud, _MAX_SURFEL_COUNT).vertices, axis=0)
    axes, radii = estimate_local_frames(points)
    radii = np.minimum(radii, 3 * np.median(radii))  # limits the surfel size of outliers
    offsets = _SURFEL_HALF_DIAGONAL * radii[:, None, None] * (_SURFEL_CORNERS @ axes[:, 1:])
    vertices = points[:, None] + offsets
    faces = 4 * np.arange(len(points))[:, None, None] + np.array([[0, 1, 2], [0, 2, 3]])
    mesh = make_mesh(vertices.reshape(-1, 3), faces.reshape(-1, 3), cloud.up)
    return replace(mesh, up_stated=cloud.up_stated)
