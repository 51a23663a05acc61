"""A bounding volume hierarchy (BVH) for exact point-to-triangle distances.

SciPy's k-d tree partitions the triangles by centroid. A long triangle can be near a point that is
far from its centroid, so queries use an axis-aligned bounding box around each node's triangles.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from gluon_car.base.concurrency import map_in_threads
from gluon_car.base.jit import jit
from gluon_car.geometry.vec3 import Vec3, cross, dot, get_row, scale, subtract

_MAX_LEAF_SIZE = 4  # triangles
_SLIVER_SQUARED_AREA = 1e-24  # below this, round-off dominates a triangle's normal
_INLINE_OPTIONS = {"forceinline": True, "error_model": "numpy", "fastmath": {"contract"}}
_QUERIES_PER_CHUNK = 4096


class TriangleBVH(NamedTuple):
    """A complete binary tree: node 1 is the root, and node n has children 2n and 2n + 1."""

    points: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3); a point cloud has one degenerate face for each point
    leaf_offsets: np.ndarray  # (leaf_count + 1,) the start of each leaf in `faces`
    boxes: np.ndarray  # (2 * leaf_count, 6) the minimum corner, then the maximum corner


class ClosestPoints(NamedTuple):
    distances: np.ndarray  # (N,)
    face_indices: np.ndarray  # (N,)
    offsets: np.ndarray  # (N, 3) from the closest point to the query


def compute_leaf_order(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the spatially coherent permutation (F,) of `faces` that `build_bvh` expects."""
    a, b, c = (points.take(vertex_indices, axis=0) for vertex_indices in faces.T)
    vertex_sums = a + b + c
    # Jitter breaks ties, so that SciPy splits each node into the same halves as `build_bvh`.
    vertex_sums += np.random.default_rng(0).uniform(0, 1e-9, vertex_sums.shape)
    return KDTree(vertex_sums, _MAX_LEAF_SIZE, compact_nodes=False).indices


def build_bvh(points: np.ndarray, faces: np.ndarray) -> TriangleBVH:
    """Build the BVH of `faces` (F, 3), which index `points` (V, 3).

    Queries are slow unless `faces` is sorted by `compute_leaf_order`.
    """
    leaf_offsets = np.array([0, len(faces)])
    while np.diff(leaf_offsets).max() > _MAX_LEAF_SIZE:
        midpoints = (leaf_offsets[:-1] + leaf_offsets[1:]) // 2
        leaf_offsets = np.insert(leaf_offsets, np.arange(1, len(leaf_offsets)), midpoints)
    return TriangleBVH(points, faces, leaf_offsets, _compute_boxes(points, faces, leaf_offsets))


def query_closest_points(
    bvh: TriangleBVH, queries: np.ndarray, stop_distance: float = 0.0, relative_error: float = 0.0
) -> ClosestPoints:
    """Find the closest point on the triangles of `bvh` for each of `queries` (N, 3).

    A search stops at the first face within `stop_distance`, so only larger distances are exact. A
    distance may be overestimated by the fraction `relative_error`, which speeds up far queries.
    """

    def query_chunk(chunk: np.ndarray) -> tuple[np.ndarray, ...]:
        return _traverse_bvh(*bvh, chunk, float(stop_distance), (1.0 + relative_error) ** 2)

    if len(queries) < 2 * _QUERIES_PER_CHUNK:
        return ClosestPoints(*query_chunk(queries))
    chunks = np.array_split(queries, len(queries) // _QUERIES_PER_CHUNK)
    columns = zip(*map_in_threads(query_chunk, chunks), strict=True)
    return ClosestPoints(*map(np.concatenate, columns))


@jit()
def _compute_boxes(points: np.ndarray, faces: np.ndarray, leaf_offsets: np.ndarray) -> np.ndarray:
    leaf_count = len(leaf_offsets) - 1
    boxes = np.zeros((2 * leaf_count, 6))
    for node in range(2 * leaf_count - 1, 0, -1):
        for axis in range(3):
            low, high = np.inf, -np.inf
            if node < leaf_count:
                for child in (2 * node, 2 * node + 1):
                    low, high = min(low, boxes[child, axis]), max(high, boxes[child, 3 + axis])
            else:
                leaf = node - leaf_count
                for face in range(leaf_offsets[leaf], leaf_offsets[leaf + 1]):
                    for corner in range(3):
                        coordinate = points[faces[face, corner], axis]
                        low, high = min(low, coordinate), max(high, coordinate)
            boxes[node, axis], boxes[node, 3 + axis] = low, high
    return boxes


@jit(error_model="numpy")
def _traverse_bvh(
    points: np.ndarray,
    faces: np.ndarray,
    leaf_offsets: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    stop_distance: float,
    pruning_factor: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `ClosestPoints` for `queries` (N, 3).

    `points`, `faces`, `leaf_offsets` and `boxes` are the fields of `TriangleBVH`. A search stops at
    the first face within `stop_distance`. A node is skipped if its squared distance times
    `pruning_factor` is at least that of the closest face so far. `best` and `lower_bounds` are
    squared distances.
    """
    query_count, leaf_count = len(queries), len(leaf_offsets) - 1
    distances, offsets = np.empty(query_count), np.empty((query_count, 3))
    face_indices = np.empty(query_count, np.int64)
    stack, lower_bounds = np.empty(64, np.int64), np.empty(64)
    best_face, best_leaf, stop_squared = 0, leaf_count, stop_distance * stop_distance
    for i in range(query_count):
        # Consecutive queries are often close, so start at the previous leaf and ascend to the root.
        query = get_row(queries, i)
        best_offset = _compute_triangle_offset(query, points, faces, best_face, np.inf)
        best, subtree = dot(best_offset, best_offset), best_leaf
        while subtree > 1 and best > stop_squared and _compute_box_bound(query, boxes, subtree) > 0:
            subtree //= 2
        stack[0], lower_bounds[0], top = subtree, 0.0, 1
        while best > stop_squared:
            while not top and subtree > 1:
                sibling = subtree ^ 1
                stack[0], lower_bounds[0] = sibling, _compute_box_bound(query, boxes, sibling)
                top, subtree = int(lower_bounds[0] * pruning_factor < best), subtree // 2
            if not top:
                break
            top -= 1
            node = stack[top]
            if lower_bounds[top] * pruning_factor >= best:
                continue
            if node < leaf_count:
                left = _compute_box_bound(query, boxes, 2 * node)
                right = _compute_box_bound(query, boxes, 2 * node + 1)
                nearer_child = 2 * node + (right < left)
                stack[top], lower_bounds[top] = nearer_child ^ 1, max(left, right)
                top += max(left, right) * pruning_factor < best
                stack[top], lower_bounds[top] = nearer_child, min(left, right)
                top += min(left, right) * pruning_factor < best
                continue
            for face in range(leaf_offsets[node - leaf_count], leaf_offsets[node - leaf_count + 1]):
                offset = _compute_triangle_offset(query, points, faces, face, best)
                if dot(offset, offset) < best:
                    best, best_offset, best_face, best_leaf = (
                        dot(offset, offset),
                        offset,
                        face,
                        node,
                    )
        distances[i], face_indices[i] = np.sqrt(best), best_face
        offsets[i, 0], offsets[i, 1], offsets[i, 2] = best_offset
    return distances, face_indices, offsets


@jit()
def has_nearby_face(
    bvh: TriangleBVH,
    queries: np.ndarray,
    query_radii: np.ndarray,
    query_normals: np.ndarray,
    min_face_radii: np.ndarray,
    face_radii: np.ndarray,
    face_normals: np.ndarray,
    min_cosine: float,
) -> np.ndarray:
    """Return a mask (N,) of the `queries` (N, 3) that are near an eligible face of `bvh`.

    The distance limit is the larger of the query's `query_radii` (N,) and the face's `face_radii`
    (F,). A face is eligible if its radius is at least the query's `min_face_radii` (N,), and the
    absolute cosine between the two normals is at least `min_cosine`. A zero normal matches any
    direction.
    """
    points, faces, leaf_offsets, boxes = bvh
    leaf_count, max_face_radius = len(leaf_offsets) - 1, face_radii.max()
    is_near, stack = np.zeros(len(queries), np.bool_), np.empty(64, np.int64)
    for i in range(len(queries)):
        query, query_normal = get_row(queries, i), get_row(query_normals, i)
        stack[0], top = 1, int(min_face_radii[i] <= max_face_radius)
        while top and not is_near[i]:
            top -= 1
            node = stack[top]
            if _compute_box_bound(query, boxes, node) > max(query_radii[i], max_face_radius) ** 2:
                continue
            if node < leaf_count:
                stack[top], stack[top + 1] = 2 * node, 2 * node + 1
                top += 2
                continue
            for face in range(leaf_offsets[node - leaf_count], leaf_offsets[node - leaf_count + 1]):
                normal, radius = get_row(face_normals, face), face_radii[face]
                min_dot = min_cosine * dot(normal, normal) * dot(query_normal, query_normal)
                if radius >= min_face_radii[i] and abs(dot(normal, query_normal)) >= min_dot:
                    offset = _compute_triangle_offset(query, points, faces, face, np.inf)
                    is_near[i] |= dot(offset, offset) <= max(query_radii[i], radius) ** 2
    return is_near


@jit(**_INLINE_OPTIONS)
def _compute_triangle_offset(
    query: Vec3, points: np.ndarray, faces: np.ndarray, face: int, max_squared_distance: float
) -> Vec3:
    """Return the vector to `query` from its closest point on triangle `points[faces[face]]`.

    Beyond `max_squared_distance`, an infinite vector may be returned instead.
    """
    a = get_row(points, faces[face, 0])
    ab = subtract(get_row(points, faces[face, 1]), a)
    ac = subtract(get_row(points, faces[face, 2]), a)
    ap, normal, bc = subtract(query, a), cross(ab, ac), subtract(ac, ab)
    squared_norm, tangent = dot(normal, normal), cross(ap, normal)
    u, v = -dot(tangent, ac), dot(tangent, ab)  # barycentric coordinates times `squared_norm`
    w, height = squared_norm - u - v, dot(ap, normal)
    if u > 0 and v > 0 and w > 0:
        return scale(normal, height / squared_norm)
    # The distance to the line of an edge that `query` lies outside is a lower bound.
    budget = max_squared_distance * squared_norm - height * height
    is_too_far = (
        (min(u, 0.0) ** 2 > budget * dot(ac, ac))
        | (min(v, 0.0) ** 2 > budget * dot(ab, ab))
        | (min(w, 0.0) ** 2 > budget * dot(bc, bc))
    )
    if is_too_far and squared_norm > _SLIVER_SQUARED_AREA:
        return np.inf, 0.0, 0.0
    best = _compute_segment_offset(ap, ab)
    for offset in (_compute_segment_offset(ap, ac), _compute_segment_offset(subtract(ap, ab), bc)):
        if dot(offset, offset) < dot(best, best):
            best = offset
    return best


@jit(**_INLINE_OPTIONS)
def _compute_segment_offset(query: Vec3, end: Vec3) -> Vec3:
    """Return the vector to `query` from its closest point on the segment from 0 to `end`."""
    fraction = dot(query, end) / (dot(end, end) + 1e-300)
    return subtract(query, scale(end, min(max(fraction, 0.0), 1.0)))


@jit(**_INLINE_OPTIONS)
def _compute_box_bound(query: Vec3, boxes: np.ndarray, node: int) -> float:
    """Return the squared distance from `query` to the bounding box of `node`."""
    x = max(boxes[node, 0] - query[0], query[0] - boxes[node, 3], 0.0)
    y = max(boxes[node, 1] - query[1], query[1] - boxes[node, 4], 0.0)
    z = max(boxes[node, 2] - query[2], query[2] - boxes[node, 5], 0.0)
    return x * x + y * y + z * z
