"""Ridge regression of a local implicit surface, with standard errors.

The model is z = a weighted sum of 13 terms: a quadric plus the cubic monomials of x and y. It fits
spheres, cylinders and cones exactly, and other surfaces far more closely than facets do. Points
must have an RMS of 1 along each axis, with z along the surface normal.
"""

from typing import NamedTuple

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry import tolerances
from gluon_car.geometry.vec3 import Vec3, cross, dot, get_row

_TERM_COUNT, _QUADRIC_TERM_COUNT = 13, 9
_ROW_LENGTH = 16  # padded to whole SIMD registers
_FASTMATH_OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


class FitSettings(NamedTuple):
    """The `FIT_*` thresholds of `geometry.tolerances`, as a kernel argument.

    Numba's on-disk cache freezes globals and is not invalidated by other files, so kernels
    must not read that module.
    """

    priors: np.ndarray  # (13,) the standard deviation of each coefficient
    max_vertex_count: int
    max_face_count: int
    min_degrees_of_freedom: int
    quantization_weight: float
    min_error: float
    refit_error_ratio: float
    max_origin_error: float
    ruled_surface_error: float
    secant_iterations: int

    @classmethod
    def from_tolerances(cls) -> FitSettings:
        return cls(
            np.array(tolerances.FIT_PRIORS),
            tolerances.FIT_MAX_VERTEX_COUNT,
            tolerances.FIT_MAX_FACE_COUNT,
            tolerances.FIT_MIN_DEGREES_OF_FREEDOM,
            tolerances.FIT_QUANTIZATION_WEIGHT,
            tolerances.FIT_MIN_ERROR,
            tolerances.FIT_REFIT_ERROR_RATIO,
            tolerances.FIT_MAX_ORIGIN_ERROR,
            tolerances.FIT_RULED_SURFACE_ERROR,
            tolerances.FIT_SECANT_ITERATIONS,
        )


@jit()
def allocate_buffers(max_point_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `terms`, `gram` and `solution` buffers for `fit_quadric`.

    They can be reused for any fit of at most `max_point_count` points.
    """
    square = _ROW_LENGTH, _ROW_LENGTH
    return np.zeros((max_point_count, _ROW_LENGTH)), np.zeros(square), np.zeros(square)


@jit(**_FASTMATH_OPTIONS)
def fit_quadric(
    points: np.ndarray,
    min_error: float,
    terms: np.ndarray,
    gram: np.ndarray,
    solution: np.ndarray,
    settings: FitSettings,
) -> float:
    """Fit the model to `points` (N, 3), into `solution`, and return their standard error.

    The error is at least `min_error`, and infinite if too few degrees of freedom remain.
    """
    count, priors = len(points), settings.priors
    for k in range(count):
        x, y, z = get_row(points, k)
        _write_terms(terms, k, (x, y, z), 1 / (1 + x * x + y * y))  # weight decreases with distance
    for i in range(_TERM_COUNT + 1):
        for j in range(i + 1):
            total = 0.0
            for k in range(count):
                total += terms[k, i] * terms[k, j]
            gram[i, j] = gram[j, i] = total
    error, dof = _solve_ridge(gram, terms, solution, priors, count, min_error, _TERM_COUNT)
    if error > settings.refit_error_ratio * min_error:  # noisy points need more regularization
        min_error = error
        error, dof = _solve_ridge(gram, terms, solution, priors, count, min_error, _TERM_COUNT)
    min_error, max_variance = max(error, min_error), settings.max_origin_error**2
    if min_error**2 * solution[0, 0] > max_variance:
        error, dof = _solve_ridge(
            gram, terms, solution, priors, count, min_error, _QUADRIC_TERM_COUNT
        )
        if min_error**2 * solution[0, 0] > max_variance:
            # The points lie on only two rings, which many quadrics fit. A doubly curved surface
            # would have been tessellated with more rings, so assume a cylinder or a cone.
            leverage = settings.ruled_surface_error / max(error, min_error)
            _constrain_to_cone(solution, terms[0], leverage, settings.secant_iterations)
        else:
            error, dof = _solve_ridge(gram, terms, solution, priors, count, min_error, _TERM_COUNT)
    return max(error, min_error) if dof >= settings.min_degrees_of_freedom else np.inf


@jit(**_FASTMATH_OPTIONS)
def compute_residual(solution: np.ndarray, terms: np.ndarray, point: Vec3) -> float:
    """Return the algebraic residual of the fit at `point`. `terms` is overwritten."""
    _write_terms(terms, 0, point, 1.0)
    residual = terms[0, _TERM_COUNT]
    for j in range(_TERM_COUNT):
        residual -= solution[j, _TERM_COUNT] * terms[0, j]
    return residual


@jit(**_FASTMATH_OPTIONS)
def compute_leverage(solution: np.ndarray, terms: np.ndarray, point: Vec3) -> float:
    """Return the ratio of the standard error of `solution` at `point` to that of its data.

    `terms` is overwritten.
    """
    _write_terms(terms, 0, point, 1.0)
    variance = 0.0
    for i in range(_TERM_COUNT):
        for j in range(_TERM_COUNT):
            variance += terms[0, i] * solution[i, j] * terms[0, j]
    return np.sqrt(1 + abs(variance))


@jit(forceinline=True)
def _write_terms(terms: np.ndarray, row: int, point: Vec3, weight: float) -> None:
    """Write the model's terms at `point`, times `weight`, to `terms[row]`.

    The regression target z follows the last term.
    """
    x, y, z = point
    xx, yy = x * x, y * y
    values = 1.0, x, y, xx, x * y, yy, z * z, x * z, y * z, xx * x, xx * y, x * yy, y * yy, z
    for j in range(_TERM_COUNT + 1):
        terms[row, j] = weight * values[j]


@jit(**_FASTMATH_OPTIONS)
def _solve_ridge(
    gram: np.ndarray,
    scratch: np.ndarray,
    solution: np.ndarray,
    priors: np.ndarray,
    point_count: int,
    point_error: float,
    term_count: int,
) -> tuple[float, float]:
    """Solve the normal equations `gram` for the first `term_count` terms, into `solution`.

    Term j has the ridge penalty `(point_error / priors[j]) ** 2`. `solution` receives the inverse,
    with the coefficients in the next column, and `scratch` is overwritten. Returns the standard
    error and the degrees of freedom of the `point_count` points.
    """
    for j in range(_TERM_COUNT):
        for k in range(_TERM_COUNT):
            solution[j, k] = gram[j, k] * (max(j, k) < term_count)
        solution[j, j] += (point_error / priors[j]) ** 2 * (j < term_count)
        solution[j, _TERM_COUNT] = gram[j, _TERM_COUNT] * (j < term_count)
    for pivot in range(term_count):
        inverse, solution[pivot, pivot] = 1 / solution[pivot, pivot], 1.0
        for k in range(_ROW_LENGTH):
            scratch[1, k] = solution[pivot, k] = solution[pivot, k] * inverse
        for row in range(term_count):
            if row != pivot:
                factor, solution[row, pivot] = solution[row, pivot], 0.0
                for k in range(_ROW_LENGTH):
                    solution[row, k] -= factor * scratch[1, k]
    squared_sum, dof = gram[_TERM_COUNT, _TERM_COUNT], float(point_count - term_count)
    for j in range(term_count):
        penalty, coefficient = (point_error / priors[j]) ** 2, solution[j, _TERM_COUNT]
        squared_sum -= coefficient * (gram[j, _TERM_COUNT] + penalty * coefficient)
        dof += penalty * solution[j, j]
    return np.sqrt(max(squared_sum, 0.0) / max(dof, 1e-3)), dof


@jit(**_FASTMATH_OPTIONS)
def _constrain_to_cone(
    solution: np.ndarray, free_direction: np.ndarray, leverage: float, iteration_count: int
) -> None:
    """Change `solution`, a quadric through two rings, to the cylinder or cone nearest the origin.

    Finds a root of the determinant in at most `iteration_count` secant steps, and limits the
    constant term's variance to `leverage` squared. `free_direction` is a scratch buffer.
    """
    for j in range(_QUADRIC_TERM_COUNT):
        free_direction[j] = solution[j, 0] / solution[0, 0]  # change per unit of the constant term
    step, previous = -solution[0, _TERM_COUNT], 0.0
    for iteration in range(iteration_count):
        for j in range(_QUADRIC_TERM_COUNT):
            solution[j, _TERM_COUNT] += step * free_direction[j]
        current = _compute_determinant(solution[:, _TERM_COUNT])
        if iteration and abs(step) < 1e-7:
            break
        step, previous = step * current / (previous - current) if iteration else 0.01, current
    variance_change = min(leverage**2 - solution[0, 0], 0.0)
    for j in range(_QUADRIC_TERM_COUNT):
        for k in range(_QUADRIC_TERM_COUNT):
            solution[j, k] += variance_change * free_direction[j] * free_direction[k]


@jit(**_FASTMATH_OPTIONS)
def _compute_determinant(coefficients: np.ndarray) -> float:
    """Return the determinant of twice the 4 × 4 matrix of the quadric with `coefficients`.

    It is 0 for cylinders and cones.
    """
    constant, linear = 2 * coefficients[0], (coefficients[1], coefficients[2], -1.0)
    a = 2 * coefficients[3], coefficients[4], coefficients[7]
    b = coefficients[4], 2 * coefficients[5], coefficients[8]
    c = coefficients[7], coefficients[8], 2 * coefficients[6]
    adjugate = dot(cross(b, c), linear), dot(cross(c, a), linear), dot(cross(a, b), linear)
    return constant * dot(a, cross(b, c)) - dot(adjugate, linear)
