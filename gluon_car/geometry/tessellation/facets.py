"""Segmentation of a mesh into facets: coplanar regions, which do not depend on triangulation."""

from typing import NamedTuple

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry import tolerances
from gluon_car.geometry.vec3 import cross, dot, get_row, subtract

# Sentinel neighbors, for an edge with one face and an edge with more than two.
OPEN_EDGE, NON_MANIFOLD_EDGE = -1, -2


class Facets(NamedTuple):
    """The N facets of a mesh with F faces."""

    face_to_facet: np.ndarray  # (F,)
    face_neighbors: np.ndarray  # (F, 3) the face across the edge from corner k to corner k + 1
    face_areas: np.ndarray  # (F,)
    face_centroids: np.ndarray  # (F, 3)
    normals: np.ndarray  # (N, 3) of either sign; zero where quantization hides the direction
    areas: np.ndarray  # (N,)
    centroids: np.ndarray  # (N, 3)
    covariances: np.ndarray  # (N, 3, 3) of the points of each facet


def find_facets(points: np.ndarray, faces: np.ndarray, quantization_error: float) -> Facets:
    """Return the facets of a welded mesh. `quantization_error` bounds the error of its `points`."""
    neighbors = find_face_neighbors(faces, len(points))
    face_normals, face_areas, heights, face_centroids = measure_triangles(points, faces)
    # Triangles with the largest minimum height have the most reliable planes, so they are seeds.
    face_to_facet, seeds = _grow_facets(
        points,
        faces,
        neighbors,
        face_normals,
        np.argsort(-heights),
        quantization_error,
        float(tolerances.MAX_PLANE_ERROR_GAIN),
    )
    moments = _compute_facet_moments(points, faces, face_to_facet, face_areas, len(seeds))
    is_reliable = heights[seeds, None] > tolerances.MIN_HEIGHT_FOR_NORMAL * quantization_error
    normals = face_normals[seeds] * is_reliable
    return Facets(face_to_facet, neighbors, face_areas, face_centroids, normals, *moments)


@jit()
def measure_triangles(points: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, ...]:
    """Measure the triangles `faces` (F, 3), which index `points` (V, 3).

    Returns their unit normals (F, 3), areas (F,), minimum heights (F,) and centroids (F, 3).
    """
    normals, centroids = np.empty(faces.shape), np.empty(faces.shape)
    areas, heights = np.empty(len(faces)), np.empty(len(faces))
    for face in range(len(faces)):
        a, b = get_row(points, faces[face, 0]), get_row(points, faces[face, 1])
        c = get_row(points, faces[face, 2])
        ab, ac, bc = subtract(b, a), subtract(c, a), subtract(c, b)
        normal = cross(ab, ac)
        double_area = np.sqrt(dot(normal, normal)) + 1e-300
        areas[face] = double_area / 2
        heights[face] = double_area / np.sqrt(max(dot(ab, ab), dot(ac, ac), dot(bc, bc)) + 1e-300)
        for axis in range(3):
            normals[face, axis] = normal[axis] / double_area
            centroids[face, axis] = (a[axis] + b[axis] + c[axis]) / 3
    return normals, areas, heights, centroids


def find_face_neighbors(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return the index (F, 3) of the face across each edge of `faces` (F, 3).

    An edge without exactly two faces has `OPEN_EDGE` or `NON_MANIFOLD_EDGE`. `vertex_count` must
    exceed every index in `faces`.
    """
    starts, ends = faces.ravel().astype(np.int64), faces[:, [1, 2, 0]].ravel()
    edge_keys = np.minimum(starts, ends) * vertex_count + np.maximum(starts, ends)
    order = np.argsort(edge_keys)
    edge_keys = edge_keys[order]
    run_starts = np.flatnonzero(np.concatenate([[True], edge_keys[1:] != edge_keys[:-1]]))
    run_lengths = np.diff(run_starts, append=len(edge_keys))
    neighbors = np.full(len(edge_keys), NON_MANIFOLD_EDGE, np.int32)
    neighbors[order[run_starts[run_lengths == 1]]] = OPEN_EDGE
    pair_starts = run_starts[run_lengths == 2]
    half_edges, opposite_half_edges = order[pair_starts], order[pair_starts + 1]
    neighbors[half_edges] = opposite_half_edges // 3
    neighbors[opposite_half_edges] = half_edges // 3
    return neighbors.reshape(-1, 3)


@jit()
def _grow_facets(
    points: np.ndarray,
    faces: np.ndarray,
    neighbors: np.ndarray,
    normals: np.ndarray,
    seed_order: np.ndarray,
    quantization_error: float,
    max_error_gain: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Flood-fill coplanar `faces` across `neighbors` (F, 3), starting from each of `seed_order`.

    A face joins a facet if its `points` are on the seed's plane, given by `normals`, within
    `quantization_error` times a gain of at most `max_error_gain`. Returns each face's facet index
    (F,) and each facet's seed face.
    """
    face_to_facet, facet_count = np.full(len(faces), -1, np.int32), 0
    seeds, stack = np.empty(len(faces), np.int32), np.empty(len(faces), np.int32)
    for seed in seed_order:
        if face_to_facet[seed] >= 0:
            continue
        face_to_facet[seed], seeds[facet_count], stack[0], top = facet_count, seed, seed, 1
        while top:
            top -= 1
            face = stack[top]
            for side in range(3):
                neighbor = neighbors[face, side]
                if neighbor < 0 or face_to_facet[neighbor] >= 0:
                    continue
                if _is_coplanar(
                    points, faces, normals, seed, neighbor, quantization_error, max_error_gain
                ):
                    face_to_facet[neighbor], stack[top] = facet_count, neighbor
                    top += 1
        facet_count += 1
    return face_to_facet, seeds[:facet_count]


@jit()
def _is_coplanar(
    points: np.ndarray,
    faces: np.ndarray,
    normals: np.ndarray,
    seed: int,
    face: int,
    quantization_error: float,
    max_error_gain: float,
) -> bool:
    a, b, c = faces[seed, 0], faces[seed, 1], faces[seed, 2]
    for corner in range(3):
        height = bb = bc = cc = pb = pc = 0.0  # dot products of ab, ac and ap
        for axis in range(3):
            ap = points[faces[face, corner], axis] - points[a, axis]
            ab, ac = points[b, axis] - points[a, axis], points[c, axis] - points[a, axis]
            height += ap * normals[seed, axis]
            bb, bc, cc = bb + ab * ab, bc + ab * ac, cc + ac * ac
            pb, pc = pb + ap * ab, pc + ap * ac
        # Errors in the seed's vertices propagate to this point by its barycentric coordinates.
        determinant = max(bb * cc - bc * bc, 1e-200)
        u, v = (cc * pb - bc * pc) / determinant, (bb * pc - bc * pb) / determinant
        error_gain = min(1 + abs(u) + abs(v) + abs(1 - u - v), max_error_gain)
        if abs(height) > quantization_error * error_gain:
            return False
    return True


@jit()
def _compute_facet_moments(
    points: np.ndarray,
    faces: np.ndarray,
    face_to_facet: np.ndarray,
    face_areas: np.ndarray,
    facet_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the areas (N,), centroids (N, 3) and covariances (N, 3, 3) of the facets.

    N is `facet_count`. `face_to_facet` (F,) groups the `faces` (F, 3), which index `points` and are
    weighted by `face_areas` (F,).
    """
    areas, centroids = np.zeros(facet_count), np.zeros((facet_count, 3))
    covariances = np.zeros((facet_count, 3, 3))
    for face in range(len(faces)):
        areas[face_to_facet[face]] += face_areas[face]
    for face in range(len(faces)):
        facet = face_to_facet[face]
        weight = face_areas[face] / areas[facet]
        for side in range(3):  # the edge midpoint rule is exact to degree 2
            a, b = faces[face, side], faces[face, (side + 1) % 3]
            for i in range(3):
                weighted = weight * ((points[a, i] + points[b, i]) / 2)
                centroids[facet, i] += weighted / 3
                for j in range(3):
                    covariances[facet, i, j] += weighted * (points[a, j] + points[b, j]) / 6
    for facet in range(facet_count):
        for i in range(3):
            for j in range(3):
                covariances[facet, i, j] -= centroids[facet, i] * centroids[facet, j]
    return areas, centroids, covariances
