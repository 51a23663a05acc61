"""The paper's two camera rigs. World coordinates are right-handed, with +Z up."""

from itertools import product

import numpy as np

CAMERA_DISTANCE = 3.0  # from the origin, in units of the shape's bounding radius
# In units of half the image side, such that the unit sphere exactly fills the image.
FOCAL_LENGTH = float(np.sqrt(CAMERA_DISTANCE**2 - 1))
ELEVATION = np.radians(30)

# Proper rotations that map each axis to +Z, so that no shape is mirrored.
ROTATIONS_TO_Z_UP = {
    "z": np.eye(3),
    "y": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "x": np.array([[0.0, 0, -1], [0, 1, 0], [1, 0, 0]]),
    "-z": np.array([[1.0, 0, 0], [0, -1, 0], [0, 0, -1]]),
    "-y": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]),
    "-x": np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]]),
}


def compute_viewpoints(view_count: int) -> np.ndarray:
    """Return unit vectors (view_count, 3) from the origin to the cameras.

    If `view_count` is 20, they lie on a dodecahedron, and otherwise on a circle at `ELEVATION`.
    """
    if view_count == 20:
        return _compute_dodecahedron_vertices()
    azimuths = 2 * np.pi * np.arange(view_count) / view_count
    radius, heights = np.cos(ELEVATION), np.full(view_count, np.sin(ELEVATION))
    return np.stack([np.sin(azimuths) * radius, -np.cos(azimuths) * radius, heights], axis=1)


def compute_camera_axes(view_count: int) -> np.ndarray:
    """Return the right, up and backward directions (view_count, 3, 3) of each camera, as rows."""
    backward = compute_viewpoints(view_count)
    right = np.cross([0, 0, 1], backward)
    right /= np.linalg.norm(right, axis=1, keepdims=True)
    return np.stack([right, np.cross(backward, right), backward], axis=1)


def _compute_dodecahedron_vertices() -> np.ndarray:
    """Return unit vectors (20, 3), in the view order of the public 20-view image datasets."""
    phi = (1 + np.sqrt(5)) / 2
    inverse_phi = 1 / phi
    signs = list(product((1, -1), repeat=2))
    vertices = [
        *product((1, -1), repeat=3),
        *[(0, a * inverse_phi, b * phi) for a, b in signs],
        *[(a * phi, 0, b * inverse_phi) for a, b in signs],
        *[(b * inverse_phi, a * phi, 0) for a, b in signs],
    ]
    x, y, z = np.array(vertices).T
    return np.stack([y, -x, z], axis=1) / np.sqrt(3)
