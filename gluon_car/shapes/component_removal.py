"""Removal of small, distant mesh components, which would inflate the bounding radius.

The main body is the set of faces inside a radial gap; the components outside it are outliers.
"""

from dataclasses import replace

import numpy as np

from gluon_car.shapes.connected_components import label_connected_components
from gluon_car.shapes.structures import Mesh, make_mesh, remove_degenerate_faces

_MIN_GAP_RATIO = 3  # distance of the nearest outlier, in radii of the main body
_MAX_OUTLIER_AREA_FRACTION = 0.01  # of the total area, for all outliers together
# Sizes are fractions of the main body's diameter. An open component with few faces is a fragment.
_MAX_FRAGMENT_FACE_COUNT = 32
_MAX_FRAGMENT_SIZE = 0.05
# Any other component may be a real part, so it must be smaller, and invisible at its distance.
_MAX_INVISIBLE_SIZE = 0.02
_MIN_INVISIBLE_DISTANCE = 500  # in multiples of the component's own size
# Upper bound on the relative variance (see `remove_degenerate_faces`) of a mesh with outliers.
# Typical meshes are well above it, and skip the search.
_MAX_RELATIVE_VARIANCE = 1 / _MIN_GAP_RATIO**2 + 4 * _MAX_OUTLIER_AREA_FRACTION


def make_filtered_mesh(vertices: np.ndarray, faces: np.ndarray) -> Mesh:
    """Return `make_mesh` of `vertices` (V, 3) and `faces` (F, 3), without outlier components."""
    mesh, relative_variance = remove_degenerate_faces(vertices, faces)
    if relative_variance > _MAX_RELATIVE_VARIANCE:
        return mesh
    areas = mesh.surface.areas
    distances = np.linalg.norm(mesh.vertices - _compute_robust_centroid(mesh), axis=1)[mesh.faces]
    face_order = np.argsort(distances.min(axis=1))
    min_distances = distances.min(axis=1)[face_order]
    body_radii = np.maximum.accumulate(distances.max(axis=1)[face_order])
    outer_area_fractions = 1 - np.cumsum(areas[face_order]) / areas.sum()
    is_gap = min_distances[1:] > _MIN_GAP_RATIO * body_radii[:-1]
    is_gap &= outer_area_fractions[:-1] <= _MAX_OUTLIER_AREA_FRACTION
    for gap_index in np.flatnonzero(is_gap):
        outer_faces = face_order[gap_index + 1 :]
        triangles = mesh.vertices[mesh.faces[outer_faces]]
        if _has_only_outliers(triangles, min_distances[gap_index + 1 :], 2 * body_radii[gap_index]):
            body = make_mesh(mesh.vertices, np.delete(mesh.faces, outer_faces, axis=0))
            return replace(body, has_removed_geometry=True)
    return mesh


def _compute_robust_centroid(mesh: Mesh) -> np.ndarray:
    """Return the area-weighted centroid (3,) of `mesh`, excluding its outermost faces."""
    areas = mesh.surface.areas
    face_centroids = mesh.vertices[mesh.faces].mean(axis=1)
    median = np.quantile(face_centroids, 0.5, axis=0, weights=areas, method="inverted_cdf")
    distances = np.linalg.norm(face_centroids - median, axis=1)
    is_inlier = distances <= np.quantile(
        distances, 1 - _MAX_OUTLIER_AREA_FRACTION, weights=areas, method="inverted_cdf"
    )
    return np.average(face_centroids[is_inlier], axis=0, weights=areas[is_inlier])


def _has_only_outliers(triangles: np.ndarray, distances: np.ndarray, body_diameter: float) -> bool:
    """Return whether every connected component of `triangles` (F, 3, 3) is an outlier.

    `distances` (F,) are measured from the centroid of the main body.
    """
    vertices, vertex_indices = np.unique(triangles.reshape(-1, 3), axis=0, return_inverse=True)
    faces = vertex_indices.reshape(-1, 3)
    edges = np.sort(np.stack([faces, np.roll(faces, 1, axis=1)], axis=2).reshape(-1, 2))
    edges, edge_face_counts = np.unique(edges, axis=0, return_counts=True)
    vertex_components = label_connected_components(len(vertices), edges)
    face_components = vertex_components[faces[:, 0]]
    component_count = vertex_components.max() + 1

    lower_bounds = np.full((component_count, 3), np.inf)
    upper_bounds = np.full((component_count, 3), -np.inf)
    np.minimum.at(lower_bounds, vertex_components, vertices)
    np.maximum.at(upper_bounds, vertex_components, vertices)
    sizes = np.linalg.norm(upper_bounds - lower_bounds, axis=1)
    component_distances = np.zeros(component_count)
    np.maximum.at(component_distances, face_components, distances)

    boundary_vertices = edges[edge_face_counts == 1, 0]
    is_open = np.bincount(vertex_components[boundary_vertices], minlength=component_count) > 0
    is_fragment = is_open & (np.bincount(face_components) <= _MAX_FRAGMENT_FACE_COUNT)
    is_fragment &= sizes <= _MAX_FRAGMENT_SIZE * body_diameter
    is_invisible = sizes <= _MAX_INVISIBLE_SIZE * body_diameter
    is_invisible &= component_distances >= _MIN_INVISIBLE_DISTANCE * sizes
    return bool((is_fragment | is_invisible).all())
