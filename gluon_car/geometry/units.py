"""Length units, and the quantization error that a file's number format leaves in coordinates."""

import math
from typing import NamedTuple

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.shapes import Mesh, Shape

_MILLIMETERS_PER_UNIT = {
    "millimetres": 1,
    "centimetres": 10,
    "inches": 25.4,
    "feet": 304.8,
    "metres": 1000,
}
_CONVERSION_NAME_TOLERANCE = 5e-4  # relative; affects only how a scale is displayed


class SizeReference(NamedTuple):
    """A length of a shape that does not depend on its pose, and the shape's declared units."""

    length: float
    unit: float | None  # meters per unit of `length`
    source_unit: float | None  # meters per unit of the file's numbers, if they were converted


def find_unit_conversion_factor(target: SizeReference, source: SizeReference) -> float:
    """Return the factor from lengths of `source` to lengths of `target`.

    If only one file declares a unit, the other can be in any unit that an export of it would have.
    The one that brings the two sizes closest is assumed, so a reader's conversion has no effect.
    """
    if target.unit and source.unit:
        return source.unit / target.unit
    if source.unit:
        return 1 / find_unit_conversion_factor(source, target)
    if not (target.unit and target.source_unit):
        return 1.0
    # An exporter that works in meters writes FBX in centimeters, with a scale of 100 on each node.
    is_centimeters = math.isclose(target.source_unit, 0.01, rel_tol=_CONVERSION_NAME_TOLERANCE)
    export_units = [target.source_unit, 1.0] if is_centimeters else [target.source_unit]
    max_log_ratio = math.log(tolerances.ASSUMED_UNIT_SIZE_RATIO)
    for factor in (unit / target.unit for unit in export_units):
        if abs(math.log(source.length * factor / target.length)) < max_log_ratio:
            return factor
    return 1.0


def find_unit_conversion_name(scale: float) -> str | None:
    """Return the conversion whose factor is `scale`, such as "inches to millimetres", or None."""
    for source_name, source_length in _MILLIMETERS_PER_UNIT.items():
        for target_name, target_length in _MILLIMETERS_PER_UNIT.items():
            relative_error = abs(scale * target_length / source_length - 1)
            if source_name != target_name and relative_error < _CONVERSION_NAME_TOLERANCE:
                return f"{source_name} to {target_name}"
    return None


def format_scale(scale: float) -> str:
    """Return `scale` as display text, with the name of its unit conversion if it has one."""
    conversion_name = find_unit_conversion_name(scale)
    return f"{scale:.6g} times the size" + (f" ({conversion_name})" if conversion_name else "")


def estimate_quantization_error(shape: Shape, diameter: float) -> float:
    """Return a bound on the vertex displacement caused by the number format of `shape`'s file.

    The result and `diameter` are in file units.
    """
    stride = -(-len(shape.vertices) // tolerances.QUANTIZATION_SAMPLE_COUNT)
    values = np.unique(shape.vertices[::stride])
    values = values[values != 0]
    # An axis-aligned shape may have been designed on a grid, which is not quantization.
    may_be_grid = compute_axis_aligned_fraction(shape) > (
        tolerances.GRID_AXIS_ALIGNED_FRACTION_FEW_VALUES
        if len(values) < tolerances.GRID_FEW_VALUE_COUNT
        else tolerances.GRID_AXIS_ALIGNED_FRACTION
    )
    max_step = diameter * (
        tolerances.MAX_QUANTIZATION_STEP_ON_GRID
        if may_be_grid
        else tolerances.MAX_QUANTIZATION_STEP
    )
    float32_step = min(_detect_float32_step(values), max_step)
    decimal_step = _detect_decimal_step(values, may_be_grid)
    step = max(float32_step, decimal_step if decimal_step <= max_step else 0)
    return step * 3**0.5 / 2  # half the diagonal of a quantization cell


def compute_axis_aligned_fraction(shape: Shape) -> float:
    """Return the fraction of the faces of `shape` with an axis-aligned normal; 0 for a cloud."""
    if not isinstance(shape, Mesh):
        return 0
    stride = -(-len(shape.faces) // tolerances.QUANTIZATION_SAMPLE_COUNT)
    normals = shape.surface.normals[::stride]
    return float(np.mean(np.abs(normals).max(axis=1) > tolerances.AXIS_ALIGNED_COSINE))


def _detect_float32_step(values: np.ndarray) -> float:
    """Return the float32 spacing at the largest value if `values` are float32, else 0.

    Float32 numbers that were later written as text are detected too.
    """
    max_magnitude = np.abs(values).max(initial=0)
    if max_magnitude > np.finfo(np.float32).max:
        return 0
    step = float(np.spacing(np.float32(max_magnitude)))
    max_residual = np.abs(values.astype(np.float32) - values).max(initial=0)
    return step if max_residual <= step * tolerances.FLOAT32_RESIDUAL else 0


def _detect_decimal_step(values: np.ndarray, may_be_grid: bool) -> float:
    """Return the decimal rounding step of the largest `values`, as from `%.3f` or `%g`, or 0."""
    leading_powers = 10 ** np.floor(np.log10(np.abs(values).clip(1e-200)))
    for digit_count in range(tolerances.MIN_DIGIT_COUNT, tolerances.MAX_DIGIT_COUNT + 1):
        steps = leading_powers / 10 ** (digit_count - 1)
        multiples = values / steps
        if np.abs(multiples - multiples.round()).max(initial=0) < tolerances.DECIMAL_RESIDUAL:
            # Off a design grid, the few largest numbers may end in 0 by chance.
            step = steps[(multiples.round() % 10 != 0) | (not may_be_grid)].max(initial=1e-200)
            last_digit_count = np.count_nonzero((values / step).round() % 5)
            return step if last_digit_count >= tolerances.MIN_LAST_DIGIT_COUNT else 0
    return 0
