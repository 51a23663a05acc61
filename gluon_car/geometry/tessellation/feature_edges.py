"""The boundary edges of facets, classified as smooth edges, creases or open boundaries."""

from typing import NamedTuple

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry import tolerances
from gluon_car.geometry.tessellation.facets import OPEN_EDGE, Facets
from gluon_car.geometry.vec3 import cross, dot, get_row, scale, subtract


class FacetEdges(NamedTuple):
    """The E half-edges that bound a facet. An edge between two facets appears once for each."""

    half_edges: np.ndarray  # (E,) 3 * face + the corner at which the edge starts
    vertices: np.ndarray  # (E, 2)
    facets: np.ndarray  # (E,)
    adjacent_facets: np.ndarray  # (E,) equal to `facets` at an open or non-manifold edge
    lengths: np.ndarray  # (E,)
    directions: np.ndarray  # (E, 3)
    bisectors: np.ndarray  # (E, 3) of the dihedral angle, on its concave side
    angles: np.ndarray  # (E,) radians; 0 for coplanar facets
    widths: np.ndarray  # (2, E) of the facet and the adjacent facet, perpendicular to the edge
    is_smooth: np.ndarray  # (E,) bool
    is_open: np.ndarray  # (E,) bool

    def find_feature_vertices(self, vertex_count: int) -> np.ndarray:
        """Return a mask (vertex_count,) of the vertices that three or more facets share.

        Subdivision does not change this set.
        """
        return np.bincount(self.vertices.ravel(), minlength=vertex_count) >= 6  # 2 for each facet


def find_facet_edges(points: np.ndarray, faces: np.ndarray, facets: Facets) -> FacetEdges:
    """Return the measured boundary edges of `facets`, in the mesh of `points` and `faces`."""
    neighbors = facets.face_neighbors.ravel()
    own_facets = facets.face_to_facet.repeat(3)
    adjacent_facets = np.where(neighbors < 0, own_facets, facets.face_to_facet[neighbors.clip(0)])
    half_edges = np.flatnonzero((neighbors < 0) | (own_facets != adjacent_facets))
    own_facets, adjacent_facets = own_facets[half_edges], adjacent_facets[half_edges]
    neighbors = neighbors[half_edges]
    own_faces, corners = np.divmod(half_edges, 3)
    vertices = np.stack([faces.ravel()[half_edges], faces[own_faces, (corners + 1) % 3]], axis=1)
    lengths, directions, bisectors, angles, widths = _measure_edges(
        points,
        vertices,
        np.stack([own_faces, neighbors.clip(0)]),
        np.stack([own_facets, adjacent_facets]),
        facets.face_centroids,
        facets.normals,
        facets.covariances,
    )
    return FacetEdges(
        half_edges,
        vertices,
        own_facets,
        adjacent_facets,
        lengths,
        directions,
        bisectors,
        angles,
        widths,
        is_smooth=(neighbors >= 0) & (angles < tolerances.CREASE_ANGLE),
        is_open=neighbors == OPEN_EDGE,
    )


@jit()
def _measure_edges(
    points: np.ndarray,
    edge_vertices: np.ndarray,
    edge_faces: np.ndarray,
    edge_facets: np.ndarray,
    face_centroids: np.ndarray,
    facet_normals: np.ndarray,
    facet_covariances: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the `FacetEdges` lengths, directions, bisectors, angles and widths of E edges.

    `edge_vertices` (E, 2) index `points`. `edge_faces` and `edge_facets` (2, E) are those on the
    two sides of each edge; they index `face_centroids`, and `facet_normals` and
    `facet_covariances`.
    """
    edge_count, conormals = len(edge_vertices), np.empty((2, 3))
    lengths, angles, widths = np.empty(edge_count), np.empty(edge_count), np.empty((2, edge_count))
    directions, bisectors = np.empty((edge_count, 3)), np.empty((edge_count, 3))
    for edge in range(edge_count):
        start = get_row(points, edge_vertices[edge, 0])
        direction = subtract(get_row(points, edge_vertices[edge, 1]), start)
        lengths[edge] = np.sqrt(dot(direction, direction)) + 1e-300
        direction = scale(direction, 1 / lengths[edge])
        for side in range(2):
            # Winding is often inconsistent, so the face's position orients the inward conormal.
            facet, variance = edge_facets[side, edge], 0.0
            conormal = cross(get_row(facet_normals, facet), direction)
            to_centroid = subtract(get_row(face_centroids, edge_faces[side, edge]), start)
            sign = np.sign(dot(conormal, to_centroid))
            conormal = scale(conormal, sign / (np.sqrt(dot(conormal, conormal)) + 1e-300))
            for i in range(3):
                conormals[side, i] = conormal[i]
                for j in range(3):
                    variance += facet_covariances[facet, i, j] * conormal[i] * conormal[j]
            widths[side, edge] = np.sqrt(12 * max(variance, 1e-30))  # exact for a rectangle
        cosine = min(max(-dot(get_row(conormals, 0), get_row(conormals, 1)), -1.0), 1.0)
        angles[edge], bisector_length = np.arccos(cosine), np.sqrt(2 - 2 * cosine) + 1e-12
        for i in range(3):
            directions[edge, i] = direction[i]
            bisectors[edge, i] = (conormals[0, i] + conormals[1, i]) / bisector_length
    return lengths, directions, bisectors, angles, widths
