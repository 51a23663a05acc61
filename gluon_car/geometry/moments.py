"""Surface moments, and invariants of them that reject most non-duplicates without registration."""

from typing import NamedTuple

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry import tolerances
from gluon_car.geometry.vec3 import add, cross, dot, get_corners, get_row, scale, subtract
from gluon_car.shapes import Mesh, Shape

MOMENT_INVARIANTS_VERSION = 1  # stored invariants of another version are recomputed
_BLOCK_SIZE = 1 << 18  # faces or points
_SIMD_BLOCK_SIZE = 256  # faces; their coordinates and products fit in the L1 cache
_HASH_MULTIPLIERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # SplitMix64's
_PRODUCT_AXES = (0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)
_PRODUCT_INDICES = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])  # into `_PRODUCT_AXES`

# Dunavant's six-point rule, exact to degree 4. A row is a weight and three barycentric coordinates.
_QUADRATURE_RULE = tuple(
    (weight, *np.roll([1 - 2 * coordinate, coordinate, coordinate], shift).tolist())
    for weight, coordinate in [
        (0.223381589678011, 0.445948490915965),
        (0.109951743655322, 0.091576213509771),
    ]
    for shift in range(3)
)


def compute_surface_moments(
    points: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
    """Integrate the central moments of the triangles `faces` (F, 3) over `points` (V, 3).

    Returns the centroid (3,), the means of xx (3, 3), xxx (3, 3, 3) and |x|²xx (3, 3), and the
    area. If the area is 0, as for a point cloud, the faces have equal weights.
    """
    centroid, means, area = _integrate_moments(points, faces)
    means = means[_PRODUCT_INDICES]
    return centroid, means[..., 0], means[..., 1:4], means[..., 4], area


@jit()
def _integrate_moments(
    points: np.ndarray, faces: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the centroid, the means (6, 5) of (xx, ..., zz) by (1, x, y, z, r²), and the area."""
    weights, area = np.empty(len(faces)), 0.0
    weighted_sum = unweighted_sum = 0.0, 0.0, 0.0
    for face in range(len(faces)):
        a, b, c = get_corners(points, faces, face)
        normal, corner_sum = cross(subtract(b, a), subtract(c, a)), add(add(a, b), c)
        weights[face] = weight = np.sqrt(dot(normal, normal)) / 2
        area += weight
        weighted_sum = add(weighted_sum, scale(corner_sum, weight))
        unweighted_sum = add(unweighted_sum, corner_sum)
    if not area:
        weights[:] = 1
    total_weight = area if area else len(faces)
    centroid = np.array(weighted_sum if area else unweighted_sum) / (3 * total_weight)
    sums, corners = np.zeros((6, 5)), np.empty((3, 3, _SIMD_BLOCK_SIZE))
    for start in range(0, len(faces), _SIMD_BLOCK_SIZE):
        block_weights = weights[start : start + _SIMD_BLOCK_SIZE]
        for row in range(len(block_weights)):
            for corner in range(3):
                vertex = faces[start + row, corner]
                for axis in range(3):
                    corners[corner, axis, row] = points[vertex, axis] - centroid[axis]
        _accumulate_moments(corners, block_weights, sums)
    return centroid, sums / total_weight, area


@jit(fastmath={"contract", "reassoc"})
def _accumulate_moments(corners: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Add to `sums` (6, 5) the moments of the first len(`weights`) faces of `corners` (3, 3, F).

    Each inner loop runs along the faces, so that it is vectorized.
    """
    face_count = len(weights)
    products, factors = np.empty(face_count), np.ones((5, face_count))
    for rule_weight, u, v, w in _QUADRATURE_RULE:
        for axis in range(3):
            a, b, c = corners[0, axis], corners[1, axis], corners[2, axis]
            for row in range(face_count):
                factors[1 + axis, row] = u * a[row] + v * b[row] + w * c[row]
        for row in range(face_count):
            factors[4, row] = factors[1, row] ** 2 + factors[2, row] ** 2 + factors[3, row] ** 2
        for index, (i, j) in enumerate(_PRODUCT_AXES):
            for row in range(face_count):
                products[row] = weights[row] * factors[1 + i, row] * factors[1 + j, row]
            for factor in range(5):
                total = 0.0
                for row in range(face_count):
                    total += products[row] * factors[factor, row]
                sums[index, factor] += rule_weight * total


def normalize_vertices(shape: Shape) -> tuple[np.ndarray, float]:
    """Return the offsets (V, 3) from the first vertex of `shape` in [-1, 1], and their divisor."""
    points = np.empty(shape.vertices.shape)
    max_magnitude = _compute_vertex_offsets(shape.vertices, points)
    points /= max_magnitude
    return points, max_magnitude


@jit()
def _compute_vertex_offsets(vertices: np.ndarray, offsets: np.ndarray) -> float:
    """Fill `offsets` (V, 3), and return their largest magnitude. NumPy needs three passes."""
    origin, max_magnitude = get_row(vertices, 0), 0.0
    for vertex in range(len(vertices)):
        x, y, z = subtract(get_row(vertices, vertex), origin)
        offsets[vertex, 0], offsets[vertex, 1], offsets[vertex, 2] = x, y, z
        max_magnitude = max(max_magnitude, max(abs(x), abs(y), abs(z)))
    return max_magnitude


def compute_pose_moments(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Return the unnormalized second (3, 3) and third (3, 3, 3) moments about the origin.

    `compute_surface_moments` cannot replace this. Round-off selects the canonical pose of a nearly
    symmetric shape, such as a gear, so another quadrature would invalidate stored embeddings.
    """
    second, third = np.zeros((3, 3)), np.zeros((9, 3))

    def accumulate(points: np.ndarray, weights: np.ndarray) -> None:
        weighted = points * weights[:, None]
        second[...] += weighted.T @ points
        third[...] += (weighted[:, :, None] * points[:, None]).reshape(-1, 9).T @ points

    if isinstance(shape, Mesh):
        for start in range(0, len(shape.faces), _BLOCK_SIZE):
            triangles = shape.vertices[shape.faces[start : start + _BLOCK_SIZE]]
            areas, vertex_sums = (
                shape.surface.areas[start : start + _BLOCK_SIZE],
                triangles.sum(axis=1),
            )
            # This four-point rule is exact to degree 3.
            accumulate(vertex_sums / 3, areas * (-27 / 48))
            for corner in range(3):
                accumulate(0.2 * vertex_sums + 0.4 * triangles[:, corner], areas * (25 / 48))
    else:
        for start in range(0, len(shape.vertices), _BLOCK_SIZE):
            points = shape.vertices[start : start + _BLOCK_SIZE]
            accumulate(points, np.ones(len(points)))
    return second, third.reshape(3, 3, 3)


def compute_moment_invariants(shape: Shape) -> list[float]:
    """Return nine invariants of `shape`, independent of pose and insensitive to tessellation.

    The first four are lengths in file units: the principal standard deviations, descending, and
    the square root of the area (0 for a point cloud). The other five are scale-free norms of the
    third and fourth moments.
    """
    points, max_magnitude = normalize_vertices(shape)
    _, second, third, fourth, area = compute_surface_moments(points, get_unique_faces(shape))
    variances = np.linalg.eigvalsh(second)[::-1].clip(0)
    rms_radius = np.sqrt(variances.sum())
    lengths = np.sqrt([*variances, area]) * max_magnitude
    skewness = np.array([np.linalg.norm(third), np.linalg.norm(np.trace(third))]) / rms_radius**3
    kurtosis = np.sqrt(np.linalg.eigvalsh(fourth)[::-1].clip(0)) / rms_radius**2
    return np.concatenate([lengths, skewness, kurtosis]).tolist()


def get_unique_faces(shape: Shape) -> np.ndarray:
    """Return the distinct faces (F, 3) of `shape`. A cloud's points become degenerate faces."""
    hashes = hash_points(shape.vertices)
    if isinstance(shape, Mesh):
        hashes = _hash_faces(hashes, shape.faces)
        sorted_hashes = np.sort(hashes)  # far faster than the indirect sort of `np.unique`
        if (sorted_hashes[1:] != sorted_hashes[:-1]).all():
            return shape.faces
        return shape.faces[np.sort(np.unique(hashes, return_index=True)[1])]
    return np.unique(hashes, return_index=True)[1].astype(np.int32).repeat(3).reshape(-1, 3)


@jit()
def hash_points(points: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash (N,) of `points` (N, 3), which sorts much faster than the rows."""
    hashes = np.empty(len(points), np.uint64)
    for row in range(len(points)):
        value = np.uint64(0)
        for axis in range(3):
            value += np.float64(points[row, axis] + 0.0).view(np.uint64)  # converts -0 to 0
            value = (value ^ (value >> np.uint64(31))) * _HASH_MULTIPLIERS[0]
            value = (value ^ (value >> np.uint64(31))) * _HASH_MULTIPLIERS[1]
        hashes[row] = value ^ (value >> np.uint64(31))
    return hashes


@jit()
def _hash_faces(point_hashes: np.ndarray, faces: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(faces), np.uint64)
    for face in range(len(faces)):
        for corner in range(3):
            hashes[face] += point_hashes[faces[face, corner]]
    return hashes


def compute_moment_tolerance(
    first_errors: np.ndarray, second_errors: np.ndarray, *, is_similar_tessellation: bool = False
) -> np.ndarray:
    """Return the max relative difference (...) between the moments of two duplicates.

    `first_errors` and `second_errors` (..., 2) hold a relative tessellation error and a
    quantization error. Tessellations of equal resolution have similar bias, so the difference of
    their errors dominates.
    """
    difference, total = np.abs(first_errors - second_errors), first_errors + second_errors
    sum_weight = (
        tolerances.SIMILAR_MOMENT_ERROR_SUM_WEIGHT
        if is_similar_tessellation
        else tolerances.MOMENT_ERROR_SUM_WEIGHT
    )
    return (
        tolerances.MOMENT_ERROR_DIFFERENCE_WEIGHT * difference[..., 0]
        + sum_weight * total[..., 0]
        + tolerances.MOMENT_QUANTIZATION_WEIGHT * total[..., 1]
        + tolerances.MIN_MOMENT_TOLERANCE
    )


class MomentSummary(NamedTuple):
    """One surface's moments and error bounds, for the prefilter. Lengths are in diameters."""

    principal_deviations: np.ndarray  # (3,) standard deviations along the principal axes
    area: float  # 0 for a point cloud
    errors: np.ndarray  # (2,) relative tessellation error and quantization error

    def is_compatible(
        self, other: MomentSummary, scale: float | None, *, is_similar_tessellation: bool = False
    ) -> bool:
        """Return whether this surface may match `other` at `scale`, or at any scale if None."""
        variances, other_variances = self.principal_deviations**2, other.principal_deviations**2
        squared_scale = scale**2 if scale else other_variances.sum() / variances.sum()
        variance_error = (
            np.abs(variances * squared_scale - other_variances).max() / other_variances.sum()
        )
        area_error = abs(self.area * squared_scale - other.area) / (other.area or 1)
        tolerance = compute_moment_tolerance(
            self.errors, other.errors, is_similar_tessellation=is_similar_tessellation
        )
        # Variance and area are squared lengths, so their relative errors are twice as large.
        return bool(max(variance_error, area_error) <= 2 * tolerance)
