"""A pose-invariant summary of the orientation of a mesh's faces, which `compare` ignores."""

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry.moments import hash_points
from gluon_car.geometry.vec3 import cross, dot, get_corners, subtract
from gluon_car.shapes import Mesh, Shape


def measure_winding(shape: Shape) -> tuple[int, float]:
    """Return the count of repeated directed edges of `shape`, and its signed volume per area.

    A flipped face repeats the directed edges of its neighbors, and an inverted shell lowers the
    volume. The second value is in file units. Both are 0 for a point cloud.
    """
    if not isinstance(shape, Mesh):
        return 0, 0.0
    edge_hashes, volume = _hash_directed_edges(
        shape.vertices, shape.faces, hash_points(shape.vertices), shape.compute_centroid()
    )
    edge_hashes.sort()
    repeated_count = int(np.count_nonzero(edge_hashes[1:] == edge_hashes[:-1]))
    return repeated_count, float(volume / shape.surface.areas.sum())


@jit()
def _hash_directed_edges(
    vertices: np.ndarray, faces: np.ndarray, point_hashes: np.ndarray, centroid: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return a hash (3 F,) of each directed edge of `faces`, and the volume about `centroid`."""
    hashes, volume = np.empty(faces.size, np.uint64), 0.0
    origin = centroid[0], centroid[1], centroid[2]
    for face in range(len(faces)):
        a, b, c = get_corners(vertices, faces, face)
        volume += dot(subtract(a, origin), cross(subtract(b, a), subtract(c, a))) / 6
        for corner in range(3):
            start, end = faces[face, corner], faces[face, (corner + 1) % 3]
            hashes[3 * face + corner] = np.uint64(3) * point_hashes[start] + point_hashes[end]
    return hashes, volume
