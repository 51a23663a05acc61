"""Per-vertex distances between two registered shapes, for color-mapped display."""

from dataclasses import replace

import numpy as np

from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.comparison.results import Comparison, Relation
from gluon_car.geometry.surface import PreparedSurface, compute_pair_tolerance
from gluon_car.shapes import Mesh, Shape

_MIN_COLOR_RANGE = 10  # in tolerances, so that quantization error does not show
_MAX_EDGE_LENGTH = 0.008  # in diameters
_MAX_SPLIT_FACE_COUNT = 200_000


def compute_color_range(
    first: PreparedSurface, second: PreparedSurface, comparison: Comparison
) -> float:
    """Return the upper limit of the color scale for `comparison`, in diameters of `first`.

    For matching shapes, it is at least `_MIN_COLOR_RANGE` times the tolerance of `first` and
    `second`.
    """
    is_different = comparison.relation == Relation.DIFFERENT
    min_range = 0 if is_different else _MIN_COLOR_RANGE * compute_pair_tolerance(first, second)
    return max(comparison.deviation / first.diameter, min_range, 1e-12)


def compute_distance_map(
    shape: Shape, diameter: float, other: PreparedSurface, to_other: np.ndarray
) -> tuple[Shape, np.ndarray]:
    """Return `shape` with long edges split, and each vertex's distance (V,) to `other`.

    `to_other` (4, 4) maps `shape` to the file coordinates of `other`, in which distances are given.
    """
    if isinstance(shape, Mesh):
        shape = _split_long_edges(shape, _MAX_EDGE_LENGTH * diameter)
    points = shape.vertices @ to_other[:3, :3].T + (to_other[:3, 3] - other.centroid)
    distances = query_closest_points(other.bvh, points @ other.axes / other.diameter).distances
    return shape, distances * other.diameter


def _split_long_edges(mesh: Mesh, max_length: float) -> Mesh:
    """Return `mesh` with faces bisected until no edge exceeds `max_length`.

    Colors are interpolated across a face, so a large face would hide detail. Splitting stops at
    `_MAX_SPLIT_FACE_COUNT` faces.
    """
    vertices, faces, finished_faces = mesh.vertices, mesh.faces, list[np.ndarray]()
    while len(faces) and 2 * len(faces) + sum(map(len, finished_faces)) <= _MAX_SPLIT_FACE_COUNT:
        lengths = np.linalg.norm(vertices[faces] - vertices[faces[:, [1, 2, 0]]], axis=2)
        is_long = lengths.max(axis=1) > max_length
        finished_faces.append(faces[~is_long])
        corners = (lengths[is_long].argmax(axis=1)[:, None] + np.arange(3)) % 3
        a, b, c = np.take_along_axis(faces[is_long], corners, axis=1).T
        midpoints = len(vertices) + np.arange(len(a), dtype=np.int32)
        vertices = np.concatenate([vertices, (vertices[a] + vertices[b]) / 2])
        faces = np.concatenate([np.c_[a, midpoints, c], np.c_[midpoints, b, c]])
    faces = np.concatenate([*finished_faces, faces])
    return replace(mesh, vertices=vertices, faces=faces, appearance=None)
