"""The oriented bounding box (OBB), whose extents measure a shape's size in any pose."""

from operator import itemgetter

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry.canonical_pose import to_canonical_pose
from gluon_car.shapes import Shape

_MAX_HULL_POINTS = 8192  # larger sets are reduced to their extreme points, for speed
_EXTREME_DIRECTION_COUNT = 512
_CANDIDATE_FACE_COUNT = 24  # the largest hull faces, each tried as a face of the box
_COPLANAR_COSINE = np.cos(np.radians(0.5))
_REFINED_BOX_COUNT, _MAX_REFINEMENT_ITERATIONS = 6, 8


def compute_obb_extents(shape: Shape) -> list[float]:
    """Return the three extents of the OBB of `shape`, descending and in file units.

    The box minimizes the sum of its extents. It is aligned with each large face of the convex hull,
    then rotated to a local minimum.
    """
    points = to_canonical_pose(shape).vertices
    extreme_points = _select_extreme_points(points / np.abs(points).max())
    hull_vertices, hull_normals = _compute_convex_hull(extreme_points)
    frame = _find_best_frame(hull_vertices, np.concatenate([np.eye(3), hull_normals]))
    # Subsampling can tilt the box of a round part, for which the principal axes are then better.
    extents = ([float(np.ptp(points @ axis)) for axis in axes] for axes in (frame, np.eye(3)))
    return sorted(min(extents, key=sum), reverse=True)


def _select_extreme_points(points: np.ndarray) -> np.ndarray:
    if len(points) <= _MAX_HULL_POINTS:
        return points
    directions = np.random.default_rng(0).normal(size=(_EXTREME_DIRECTION_COUNT, 3))
    directions = (directions / np.ptp(points, axis=0).clip(1e-3)).astype(np.float32)
    while len(points) > 2 * _EXTREME_DIRECTION_COUNT:
        selected = []
        for start in range(0, len(points), _MAX_HULL_POINTS):
            block = points[start : start + _MAX_HULL_POINTS]
            heights = directions @ block.T.astype(np.float32)
            selected.append(block[np.union1d(heights.argmin(axis=1), heights.argmax(axis=1))])
        points = np.concatenate(selected)
    return points


def _compute_convex_hull(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices of the convex hull of `points`, and the normals of its largest faces."""
    from scipy.spatial import ConvexHull, QhullError

    try:
        hull = ConvexHull(points)
    except QhullError:  # a planar shape, whose normal is a principal axis
        return points, np.empty((0, 3))
    a, b, c = points[hull.simplices.T]
    normals, areas = hull.equations[:, :3], np.linalg.norm(np.cross(b - a, c - a), axis=1)
    candidates = normals[np.argsort(-areas)[: 8 * _CANDIDATE_FACE_COUNT]]
    is_repeated = np.triu(np.abs(candidates @ candidates.T) > _COPLANAR_COSINE, 1).any(axis=0)
    candidates = candidates[~is_repeated]
    total_areas = (np.abs(candidates @ normals.T) > _COPLANAR_COSINE) @ areas
    return points[hull.vertices], candidates[np.argsort(-total_areas)[:_CANDIDATE_FACE_COUNT]]


def _find_best_frame(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    def refine_box(extent_sum: float, frame: np.ndarray) -> tuple[float, np.ndarray]:
        for _ in range(_MAX_REFINEMENT_ITERATIONS):
            box = min((_fit_box_with_axis(points, axis) for axis in frame[1:]), key=itemgetter(0))
            if box[0] > extent_sum * (1 - 1e-7):
                break
            extent_sum, frame = box
        return extent_sum, frame

    boxes = sorted((_fit_box_with_axis(points, normal) for normal in normals), key=itemgetter(0))
    return min((refine_box(*box) for box in boxes[:_REFINED_BOX_COUNT]), key=itemgetter(0))[1]


@jit()
def _fit_box_with_axis(points: np.ndarray, normal: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the minimum sum of extents of a box with first axis `normal`, and its axes as rows."""
    u = np.cross(normal, np.eye(3)[np.argmin(np.abs(normal))])
    u /= np.sqrt((u * u).sum())
    v = np.cross(normal, u)
    x, y, z = np.empty((3, len(points)))
    for i, (a, b, c) in enumerate(points):
        x[i] = a * u[0] + b * u[1] + c * u[2]
        y[i] = a * v[0] + b * v[1] + c * v[2]
        z[i] = a * normal[0] + b * normal[1] + c * normal[2]
    hull = _compute_planar_hull(x, y)
    # Rotating calipers: the best rectangle has a side along a hull edge, and the support vertex of
    # each side only advances from one edge to the next.
    edge_count, min_sum, cos, sin = len(hull), np.inf, 1.0, 0.0
    supports = np.zeros(4, np.int64)
    for edge in range(edge_count):
        start, end = hull[edge], hull[(edge + 1) % edge_count]
        length = np.hypot(x[end] - x[start], y[end] - y[start])
        if length < 1e-9:
            continue
        dx, dy, extent_sum = (x[end] - x[start]) / length, (y[end] - y[start]) / length, 0.0
        index = edge
        for side in range(4):
            index = max(index, supports[side])
            while index < edge + edge_count:
                current, following = hull[index % edge_count], hull[(index + 1) % edge_count]
                if (x[following] - x[current]) * dx + (y[following] - y[current]) * dy < -1e-12:
                    break
                index += 1
            supports[side] = index
            extent_sum += x[hull[index % edge_count]] * dx + y[hull[index % edge_count]] * dy
            dx, dy = -dy, dx
        if extent_sum < min_sum:
            min_sum, cos, sin = extent_sum, dx, dy
    frame = np.empty((3, 3))
    for axis in range(3):
        frame[0, axis] = normal[axis]
        frame[1, axis] = cos * u[axis] + sin * v[axis]
        frame[2, axis] = cos * v[axis] - sin * u[axis]
    return min_sum + z.max() - z.min(), frame


@jit()
def _compute_planar_hull(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the indices of the convex hull of the points (`x`, `y`), counterclockwise.

    Uses Andrew's monotone chain algorithm.
    """
    order = np.argsort(x + 1e-7 * y)  # a slight shear orders the points of vertical edges too
    hull, size = np.empty(2 * len(x), np.int64), 0
    for is_upper in range(2):
        chain_start = size
        for step in range(len(order)):
            c = order[len(order) - 1 - step if is_upper else step]
            while size >= chain_start + 2:
                a, b = hull[size - 2], hull[size - 1]
                if (x[b] - x[a]) * (y[c] - y[a]) - (y[b] - y[a]) * (x[c] - x[a]) > 1e-14:
                    break
                size -= 1
            hull[size] = c
            size += 1
        size -= 1
    return hull[:size]
