"""A spatial hash of a mesh's triangles by centroid, which finds coincident ones in linear time."""

from typing import NamedTuple

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.base.limits import MAX_FACES
from gluon_car.geometry import tolerances
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.vec3 import Vec3, dot, get_corners, get_row, subtract
from gluon_car.shapes import Mesh

_MAX_CHAIN_LENGTH = 256  # bounds the time in a cell with very many faces
_GATHER_FACE_COUNT = 256
_INDEX_BITS = MAX_FACES.bit_length()  # the low bits of a sort key, which hold a face index
_INDEX_MASK = (1 << _INDEX_BITS) - 1


class TriangleGrid(NamedTuple):
    vertices: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3)
    cell_size: float
    first_faces: np.ndarray  # (2^k,) the first face of each bucket, or -1
    next_faces: np.ndarray  # (F,) the next face in the same bucket, or -1


class _Triangles(NamedTuple):
    """The faces of a mesh under an affine transform."""

    vertices: np.ndarray
    faces: np.ndarray
    linear: np.ndarray
    translation: np.ndarray


def build_triangle_grid(mesh: Mesh, max_radius: float) -> TriangleGrid:
    """Return the grid of `mesh`, for searches within `max_radius` in its file units."""
    face_size = float(np.sqrt(np.median(mesh.surface.areas[::101])))
    first_faces = np.full(1 << len(mesh.faces).bit_length(), -1, np.int32)
    next_faces = np.empty(len(mesh.faces), np.int32)
    cell_size = max(face_size, 2 * max_radius)
    grid = TriangleGrid(mesh.vertices, mesh.faces, cell_size, first_faces, next_faces)
    _fill_buckets(*grid)
    return grid


def match_triangles(
    grid: TriangleGrid,
    mesh: Mesh,
    transform: SimilarityTransform,
    radius: float,
    stride: int = 1,
    *,
    is_reordered: bool = False,
) -> tuple[np.ndarray, float]:
    """Find a face of `grid` with the same corners, within `radius`, for every `stride`th face.

    `transform` is applied to `mesh`. `is_reordered` selects a method that is faster if the two
    meshes list their faces in unrelated orders. Returns the face indices, with -1 for no match, and
    the largest distance between matched corners.
    """
    linear = np.ascontiguousarray(transform.scale * transform.rotation)
    faces = np.ascontiguousarray(mesh.faces[::stride])
    queries = _Triangles(mesh.vertices, faces, linear, transform.translation)
    candidates = _join_by_centroid(grid, queries, radius) if is_reordered else np.empty(0, np.int32)
    exact_radius = tolerances.EXACT_TRIANGLE_RADIUS_FRACTION * radius
    return _match_faces(grid, queries, candidates, radius, exact_radius)


def _join_by_centroid(grid: TriangleGrid, queries: _Triangles, cell_size: float) -> np.ndarray:
    """Return, for each of `queries`, a face of `grid` that probably has its centroid in that cell.

    A sort-merge join accesses memory in order, and a lookup in the grid has several cache misses.
    """
    targets = _Triangles(grid.vertices, grid.faces, np.eye(3), np.zeros(3))
    target_keys, query_keys = (_compute_sort_keys(x, cell_size) for x in (targets, queries))
    target_keys.sort()
    query_keys.sort()
    positions = np.searchsorted(target_keys[:-1], query_keys & ~_INDEX_MASK)
    candidates = np.empty(len(query_keys), np.int32)
    candidates[query_keys & _INDEX_MASK] = target_keys[positions] & _INDEX_MASK
    return candidates


@jit(forceinline=True)
def _get_bucket(x: int, y: int, z: int, bucket_count: int) -> int:
    return (x * 73856093 + y * 19349663 + z) & (bucket_count - 1)  # neighbors in z are adjacent


@jit(forceinline=True)
def _get_cell(a: Vec3, b: Vec3, c: Vec3, offset: float, size: float) -> tuple[int, int, int]:
    return (
        int(np.floor(((a[0] + b[0] + c[0]) / 3 + offset) / size)),
        int(np.floor(((a[1] + b[1] + c[1]) / 3 + offset) / size)),
        int(np.floor(((a[2] + b[2] + c[2]) / 3 + offset) / size)),
    )


@jit(forceinline=True)
def _transform_point(point: Vec3, linear: np.ndarray, translation: np.ndarray) -> Vec3:
    return (
        dot(get_row(linear, 0), point) + translation[0],
        dot(get_row(linear, 1), point) + translation[1],
        dot(get_row(linear, 2), point) + translation[2],
    )


@jit(forceinline=True)
def _transform_face(triangles: _Triangles, face: int) -> tuple[Vec3, Vec3, Vec3]:
    vertices, faces, linear, translation = triangles
    a, b, c = get_corners(vertices, faces, face)
    return (
        _transform_point(a, linear, translation),
        _transform_point(b, linear, translation),
        _transform_point(c, linear, translation),
    )


@jit(forceinline=True)
def _get_squared_distance(a: Vec3, b: Vec3) -> float:
    return dot(subtract(a, b), subtract(a, b))


@jit()
def _measure_corner_distance(a: Vec3, b: Vec3, c: Vec3, other: tuple[Vec3, Vec3, Vec3]) -> float:
    """Return the largest squared corner distance, under the best order of the `other` corners."""
    best, (p, q, r) = np.inf, other
    for _ in range(3):
        forward = max(_get_squared_distance(b, q), _get_squared_distance(c, r))
        backward = max(_get_squared_distance(b, r), _get_squared_distance(c, q))
        best = min(best, max(_get_squared_distance(a, p), min(forward, backward)))
        p, q, r = q, r, p
    return best


@jit()
def _fill_buckets(
    vertices: np.ndarray,
    faces: np.ndarray,
    cell_size: float,
    first_faces: np.ndarray,
    next_faces: np.ndarray,
) -> None:
    for face in range(len(faces)):
        a, b, c = get_corners(vertices, faces, face)
        x, y, z = _get_cell(a, b, c, 0.0, cell_size)
        bucket = _get_bucket(x, y, z, len(first_faces))
        next_faces[face], first_faces[bucket] = first_faces[bucket], face


@jit()
def _compute_sort_keys(triangles: _Triangles, cell_size: float) -> np.ndarray:
    """Return a key for each face: a hash of its centroid's cell, and its index in the low bits."""
    keys = np.empty(len(triangles.faces), np.int64)
    for face in range(len(keys)):
        a, b, c = _transform_face(triangles, face)
        x, y, z = _get_cell(a, b, c, cell_size / 2, cell_size)  # keeps 0 off the cell boundaries
        keys[face] = (x * 0x4F1BBCDCBF + y * 0x35EBCA6B3D + z) << _INDEX_BITS | face
    return keys


@jit()
def _search_cells(
    grid: TriangleGrid,
    triangle: tuple[Vec3, Vec3, Vec3],
    margin: float,
    exact_limit: float,
    is_matched: np.ndarray,
) -> tuple[int, float]:
    """Return the closest unmatched face to `triangle`, and its squared corner distance.

    The cells within `margin` of its centroid are searched, until a face is within `exact_limit`.
    """
    (a, b, c), best_face, best = triangle, -1, np.inf
    low = _get_cell(a, b, c, -margin, grid.cell_size)
    high = _get_cell(a, b, c, margin, grid.cell_size)
    for i, j, k in np.ndindex(high[0] - low[0] + 1, high[1] - low[1] + 1, high[2] - low[2] + 1):
        bucket = _get_bucket(low[0] + i, low[1] + j, low[2] + k, len(grid.first_faces))
        face = grid.first_faces[bucket]
        for _ in range(_MAX_CHAIN_LENGTH):
            if face < 0 or best <= exact_limit:
                break
            mismatch = _measure_corner_distance(
                a, b, c, get_corners(grid.vertices, grid.faces, face)
            )
            if mismatch < best and not is_matched[face]:
                best_face, best = face, mismatch
            face = grid.next_faces[face]
    return best_face, best


@jit()
def _gather_corners(grid: TriangleGrid, face_indices: np.ndarray, corners: np.ndarray) -> None:
    """Copy the corners of `face_indices` to `corners`. Independent loads overlap cache misses."""
    for row, vertex in enumerate(grid.faces[face_indices].ravel()):
        corners[row, 0], corners[row, 1], corners[row, 2] = get_row(grid.vertices, vertex)


@jit()
def _match_faces(
    grid: TriangleGrid,
    queries: _Triangles,
    candidates: np.ndarray,
    radius: float,
    exact_radius: float,
) -> tuple[np.ndarray, float]:
    """Implement `match_triangles`. `candidates` is empty, or has one face for each query."""
    matches = np.full(len(queries.faces), -1, np.int32)
    is_matched = np.zeros(len(grid.faces), np.bool_)
    previous, max_mismatch, limit, exact_limit = -1, 0.0, radius**2, exact_radius**2
    # A candidate comes from a search by position, so a closer face may exist.
    candidate_limit = exact_limit if len(candidates) else limit
    corners = np.empty((3 * _GATHER_FACE_COUNT, 3))
    for query in range(len(matches)):
        a, b, c = _transform_face(queries, query)
        if len(candidates):
            face, row = candidates[query], 3 * (query % _GATHER_FACE_COUNT)
            if not row:
                _gather_corners(grid, candidates[query : query + _GATHER_FACE_COUNT], corners)
            other = get_row(corners, row), get_row(corners, row + 1), get_row(corners, row + 2)
        else:  # an export usually keeps the order of the faces
            face = min(previous + 1, len(grid.faces) - 1)
            other = get_corners(grid.vertices, grid.faces, face)
        mismatch = _measure_corner_distance(a, b, c, other)
        if mismatch > candidate_limit or is_matched[face]:
            # Each face visited is a cache miss, and an exact copy is in the centroid's own cell.
            face, mismatch = _search_cells(grid, (a, b, c), 0.0, exact_limit, is_matched)
            if mismatch > exact_limit:
                face, mismatch = _search_cells(grid, (a, b, c), radius, exact_limit, is_matched)
        if mismatch <= limit:
            matches[query], is_matched[face] = face, True
            previous, max_mismatch = face, max(max_mismatch, mismatch)
    return matches, np.sqrt(max_mismatch)
