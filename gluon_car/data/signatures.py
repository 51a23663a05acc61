"""Shape signatures: short vectors, invariant to similarity transforms and to tessellation.

A shape is first whitened, so that its covariance is the identity. Its signature consists of the
aspect ratios that whitening removed, and the singular values of the remaining moments up to degree
6. The moments are exact surface integrals, so they do not depend on the faces' order or
subdivision, and the singular values do not depend on rotation.

Models store signatures, so the values must not change between releases.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from gluon_car.shapes import Mesh, Shape

SIGNATURE_LENGTH = 30
_BLOCK_POINT_COUNT = 1 << 13  # a block fits in the CPU cache
# Relative to the longest axis. It keeps whitening from amplifying a flat shape's rounding errors.
_MIN_THICKNESS = 1e-3
# The largest differences between near-duplicates. Each component is divided by its tolerance.
_ASPECT_TOLERANCE, _MOMENT_TOLERANCE, _PIXEL_TOLERANCE = 0.035, 0.02, 0.025
_MONOMIALS = [
    axes for degree in (1, 2, 3) for axes in combinations_with_replacement(range(3), degree)
]
_DEGREE_SLICES = {1: slice(0, 3), 2: slice(3, 9), 3: slice(9, 19)}  # of _MONOMIALS


def compute_shape_signature(shape: Shape) -> np.ndarray:
    """Return the signature (SIGNATURE_LENGTH,) of `shape`.

    It is scaled so that near-duplicates differ by at most 1 in each component.
    """
    centered = shape.vertices - shape.compute_centroid()
    centered /= np.abs(centered).max()
    covariance = sum(
        (points * weights) @ points.T
        for points, weights in _generate_quadrature_points(shape, centered, 2)
    )
    variances, axes = np.linalg.eigh(covariance)
    deviations = np.sqrt(variances + _MIN_THICKNESS**2 * variances[-1])
    moments = _compute_moment_matrix(shape, centered @ (axes / deviations))

    def compute_singular_values(row_degree: int, column_degree: int) -> np.ndarray:
        block = moments[_DEGREE_SLICES[row_degree], _DEGREE_SLICES[column_degree]]
        return np.linalg.svd(block, compute_uv=False)

    diagonal = {degree: compute_singular_values(degree, degree) for degree in (1, 2, 3)}
    # Logarithms make the diagonal blocks' tolerance relative. The off-diagonal blocks' values can
    # be 0, so they are divided by their upper bound instead.
    invariants = [
        np.log(diagonal[degree] + 0.01 * diagonal[degree][0]) / degree for degree in (2, 3)
    ]
    invariants += [
        compute_singular_values(low, high) / np.sqrt(diagonal[low][0] * diagonal[high][0])
        for low, high in ((1, 2), (1, 3), (2, 3))
    ]
    aspect_ratios = np.log(deviations[:2] / deviations[2]) / _ASPECT_TOLERANCE
    return np.concatenate([aspect_ratios, np.concatenate(invariants) / _MOMENT_TOLERANCE])


def compute_views_signature(views: np.ndarray) -> np.ndarray:
    """Return the signature of `views`: a random projection of the foreground pixels.

    `views` has shape (view, channel, height, width).
    """
    intensities = views.mean(axis=1)
    background = np.median(intensities[:, 0, 0])  # white or black
    foreground = np.abs(intensities - background).ravel()
    projection = _create_random_projection(len(foreground))
    return projection @ (foreground / (np.linalg.norm(foreground) or 1)) / _PIXEL_TOLERANCE


@cache
def _create_random_projection(pixel_count: int) -> np.ndarray:
    # Unlike Generator, RandomState produces the same stream in every NumPy release.
    matrix = np.random.RandomState(0).standard_normal((SIGNATURE_LENGTH, pixel_count))
    return matrix / math.sqrt(SIGNATURE_LENGTH)


def _compute_moment_matrix(shape: Shape, vertices: np.ndarray) -> np.ndarray:
    """Return the mean product (19, 19) of each pair of `_MONOMIALS` over `shape`.

    `vertices` replaces `shape.vertices`. Each monomial is scaled by the square root of its
    multiplicity in a symmetric tensor, so that the singular values do not depend on rotation.
    """
    moments = np.zeros((len(_MONOMIALS), len(_MONOMIALS)))
    for points, weights in _generate_quadrature_points(shape, vertices, 4):
        terms = np.empty((len(_MONOMIALS), len(weights)))
        rows = {(): np.sqrt(weights)} | dict(zip(_MONOMIALS, terms, strict=True))
        for axes in _MONOMIALS:
            np.multiply(rows[axes[:-1]], points[axes[-1]], out=rows[axes])
        moments += terms @ terms.T
    multiplicities = [
        math.factorial(len(axes)) / math.prod(math.factorial(axes.count(axis)) for axis in range(3))
        for axes in _MONOMIALS
    ]
    return moments * np.sqrt(np.outer(multiplicities, multiplicities))


def _generate_quadrature_points(
    shape: Shape, vertices: np.ndarray, order: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of N quadrature points (3, N) and weights (N,) that average over `shape`.

    `vertices` replaces `shape.vertices`. On a mesh, the rule is exact for polynomials up to degree
    `2 * order - 2`. A point cloud's points have equal weights.
    """
    if not isinstance(shape, Mesh):
        for start in range(0, len(vertices), _BLOCK_POINT_COUNT):
            points = vertices[start : start + _BLOCK_POINT_COUNT].T
            yield points, np.full(points.shape[1], 1 / len(vertices))
        return
    barycentric, weights = _create_triangle_quadrature(order)
    area_fractions = shape.surface.areas / shape.surface.areas.sum()
    block_face_count = _BLOCK_POINT_COUNT // len(weights)
    coordinates = np.ascontiguousarray(vertices.T)
    for start in range(0, len(area_fractions), block_face_count):
        block = slice(start, start + block_face_count)
        face_vertices = coordinates.take(shape.faces[block], axis=1)  # (axis, F, vertex)
        yield (
            (face_vertices @ barycentric).reshape(3, -1),
            np.outer(area_fractions[block], weights).ravel(),
        )


@cache
def _create_triangle_quadrature(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the collapsed Gauss-Legendre rule with Q = `order` ** 2 points on a triangle.

    The result is the barycentric coordinates (3, Q) and the weights (Q,).
    """
    nodes, weights = np.polynomial.legendre.leggauss(order)
    u, v = (grid.ravel() for grid in np.meshgrid((nodes + 1) / 2, (nodes + 1) / 2))
    return np.stack([1 - u, u * v, u * (1 - v)]), np.outer(weights, weights).ravel() * u / 2
