"""A small concave mesh and assertions for round-trip tests of the file formats."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from gluon_car import read_shape

# An L-shaped prism. Each cap starts at a vertex from which fan triangulation would be wrong.
OUTLINE = [(2, 1), (1, 1), (1, 3), (0, 3), (0, 0), (2, 0)]
VERTICES = np.array([(x, y, z) for z in (0, 1) for x, y in OUTLINE], float)
POLYGONS = [
    [*range(6)],
    [*range(6, 12)],
    *([i, (i + 1) % 6, (i + 1) % 6 + 6, i + 6] for i in range(6)),
]
CAP_TRIANGLES = [[1, 2, 3], [1, 3, 4], [1, 4, 5], [1, 5, 0]]
TRIANGLES = (
    CAP_TRIANGLES
    + [[index + 6 for index in triangle] for triangle in CAP_TRIANGLES]
    + [[quad[0], quad[i], quad[i + 1]] for quad in POLYGONS[2:] for i in (1, 2)]
)


def write_and_read(directory, name, data):
    """Write the bytes or text `data` to `directory / name`, and return the shape read from it."""
    (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_shape(directory / name)


def make_transform(translation=(0, 0, 0), rotation=(0, 0, 0, 1), scale=(1, 1, 1)):
    """Return the matrix (4, 4) that applies `scale`, then `rotation`, then `translation`.

    `rotation` is a quaternion (x, y, z, w).
    """
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([Rotation.from_quat(rotation).as_matrix() * scale, translation])
    return matrix


def make_prism_triangles(*transforms):
    """Return the triangles (F, 3, 3) of one prism for each of `transforms` (4, 4)."""
    return np.concatenate(
        [(VERTICES @ matrix[:3, :3].T + matrix[:3, 3])[TRIANGLES] for matrix in transforms]
    )


def assert_same_triangles(mesh, expected=VERTICES[TRIANGLES], tolerance=1e-4):
    """Assert that `mesh` has the `expected` triangles (F, 3, 3), in any face and vertex order."""
    actual = mesh.vertices[mesh.faces]
    assert len(actual) == len(expected)
    for source, target in ((actual, expected), (expected, actual)):
        assert KDTree(source.mean(axis=1)).query(target.mean(axis=1))[0].max() < tolerance
        assert KDTree(source.reshape(-1, 3)).query(target.reshape(-1, 3))[0].max() < tolerance
