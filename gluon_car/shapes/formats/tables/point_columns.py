"""Identification of a table's x, y and z columns, by their names or else by their values."""

import re
from typing import NamedTuple

import numpy as np

from gluon_car.base.errors import FormatError

_EARTH_RADIUS_METERS = 6_371_000
_MIN_MONOTONIC_ROW_COUNT = 8  # fewer rows can be sorted by chance
_UNIQUENESS_SAMPLE_SIZE = 10_000
# Patterns for (x, y, z) by descending priority: `x` outranks `easting`, and both outrank `pos_x`.
_AXIS_NAME_PATTERNS = [
    ("x", "y", "z"),
    (
        r"(.* )?east(ing)?s?( .*)?",
        r"(.* )?north(ing)?s?( .*)?",
        r"(.* )?(elev(ation)?s?|height|alt(itude)?|level|up|rl)( .*)?",
    ),
    tuple(rf"(.* |p|pos|point|coord)?{axis}( .*|pos|coord)?" for axis in "xyz"),
    tuple(rf"(points|coordinates) {axis}" for axis in range(3)),  # ParaView
    ("e", "n", "h|el|u"),
]
_GEOGRAPHIC_PATTERNS = (r"(.* )?(lon|long|lng|longitude)( .*)?", r"(.* )?(lat|latitude)( .*)?")
_COLOR_NAME_PATTERNS = [  # CloudCompare writes `Rf` for a fraction, and ParaView `RGB:0`
    rf"(.* )?({name}|{name[0]}f?)|(rgba?|colou?rs?) {index}"
    for index, name in enumerate(("red", "green", "blue"))
]
_NON_COORDINATE_PATTERN = re.compile(
    r"(.* )?(id|index|idx|no|nr|num|number|t|time|timestamp|frame|scan|label|class|intensity|"
    r"red|green|blue|n|nor|norm|normals?|vel|velocity|sigma|std|err|error|unnamed)( .*)?|n[xyz]"
)
_ID_PATTERN = re.compile(r"(.* )?(id|index|idx|no|nr|num|number)")
_REMEDIATION = "add a header line that names the columns, such as `id,x,y,z` or `x,y,z,value`"


class CoordinateColumns(NamedTuple):
    """The columns that hold x, y and z."""

    indices: list[int]
    in_degrees: bool  # whether x and y are longitude and latitude


def is_geographic(points: np.ndarray) -> bool:
    """Return whether the second column of `points` (N, 3) is within the range of latitudes."""
    return not (np.isfinite(points).all(axis=1) & (np.abs(points[:, 1]) > 90)).any()


def project_degrees_to_meters(points: np.ndarray) -> np.ndarray:
    """Convert (longitude, latitude, height) `points` (N, 3) to meters east and north of the first.

    Non-finite and all-zero rows, which mark a missing GPS fix, become NaN. Points that fail
    `is_geographic` are not converted.
    """
    is_valid = np.isfinite(points).all(axis=1) & points.any(axis=1)
    points = np.where(is_valid[:, None], points, np.nan)
    if not is_geographic(points):
        return points
    degree_offsets = (points[:, :2] - points[is_valid][:1, :2].sum(axis=0) + 180) % 360 - 180
    east, north = _EARTH_RADIUS_METERS * np.radians(degree_offsets).T
    return np.stack([east * np.cos(np.radians(points[:, 1])), north, points[:, 2]], axis=1)


def find_named_columns(names: list[str], numeric_columns: list[int]) -> CoordinateColumns | None:
    """Return the `numeric_columns` whose `names` identify them as coordinates, or None.

    Raises FormatError if x and y are named, and z is neither named nor the only other candidate.
    """
    normalized_names = {
        column: _normalize_name(names[column]) for column in numeric_columns if column < len(names)
    }
    axis_columns = [
        _find_matching_column(normalized_names, patterns)
        for patterns in zip(*_AXIS_NAME_PATTERNS, strict=True)
    ]
    geographic_columns = [
        _find_matching_column(normalized_names, (pattern,)) for pattern in _GEOGRAPHIC_PATTERNS
    ]
    in_degrees = None in axis_columns[:2] and None not in geographic_columns
    if in_degrees:
        axis_columns[:2] = geographic_columns
    if None not in axis_columns[:2] and axis_columns[2] is None:
        candidates = find_candidate_columns(names, numeric_columns)
        z_candidates = [column for column in candidates if column not in axis_columns]
        if len(z_candidates) != 1:
            raise FormatError(
                f"ambiguous columns: expected one named z or elevation, got {names}; {_REMEDIATION}"
            )
        axis_columns[2] = z_candidates[0]
    indices = [column for column in axis_columns if column is not None]
    return CoordinateColumns(indices, in_degrees) if len(set(indices)) == 3 else None


def find_color_columns(names: list[str], numeric_columns: list[int]) -> list[int]:
    """Return the `numeric_columns` whose `names` are red, green and blue, or an empty list."""
    normalized_names = {
        column: _normalize_name(names[column]) for column in numeric_columns if column < len(names)
    }
    columns = [
        next(
            (column for column, name in normalized_names.items() if re.fullmatch(pattern, name)), -1
        )
        for pattern in _COLOR_NAME_PATTERNS
    ]
    return [] if -1 in columns else columns


def find_candidate_columns(names: list[str], numeric_columns: list[int]) -> list[int]:
    """Return the first four `numeric_columns` that their `names` do not exclude; one may be an ID.

    Raises FormatError if there are only three numeric columns and one is named as an ID.
    """
    third_column = numeric_columns[2]
    has_header = len(names) > third_column and all(names[1 : third_column + 1])
    excluded_names = {
        column: name
        for column, name in enumerate(map(_normalize_name, names))
        if has_header and column in numeric_columns and _NON_COORDINATE_PATTERN.fullmatch(name)
    }
    if len(numeric_columns) == 3 and any(map(_ID_PATTERN.fullmatch, excluded_names.values())):
        raise FormatError(
            "expected 3 numeric columns besides the ID, got 2; provide values for x, y and z"
        )
    candidates = [column for column in numeric_columns if column not in excluded_names]
    return (candidates if len(candidates) >= 3 else numeric_columns)[:4]


def infer_first_coordinate(
    table: np.ndarray, is_first_column_digits: bool, numeric_column_count: int
) -> int:
    """Return the index of x in `table` (N, 3 or 4): 1 if it starts with an ID or a time, else 0.

    `is_first_column_digits` is whether the first column's text has only digits.
    `numeric_column_count` includes the file's numeric columns that are not in `table`. Raises
    FormatError if the first column is ambiguous.
    """
    if table.shape[1] == 3:
        return 0
    finite_rows = table[np.isfinite(table).all(axis=1)]
    if len(finite_rows) < 2:
        return 0
    first, second, _, fourth = finite_rows.T
    is_integer = (finite_rows == finite_rows.round()).all(axis=0)
    steps = np.diff(first)
    is_increasing = (steps > 0).all()
    # An integer intensity or color beside fractional coordinates, or a normal or color component.
    is_fourth_attribute = is_integer[3] and (is_integer[0] or not is_integer[1:3].all())
    is_fourth_attribute |= numeric_column_count >= 6 and np.abs(fourth).max() <= 1.001
    if is_integer[0] and _has_unique_values(first):
        is_sequential = is_increasing or np.ptp(first) < 2 * len(first)
        if is_sequential or not is_integer[1:3].all() or not _has_unique_values(second):
            return 1
        alternative = "an ID"
    elif (steps >= 0).all() and first[0] > 1e8 > np.abs(second).max():
        return 1  # Unix or GPS time
    elif (
        is_increasing
        and len(steps) >= _MIN_MONOTONIC_ROW_COUNT
        and np.ptp(steps) <= 0.1 * steps.mean()
    ):
        return 1  # timestamps at a constant rate
    elif is_first_column_digits and not is_integer[1:].any():
        alternative = "a label"
    elif _is_possible_timestamp(first, second) and not is_fourth_attribute:
        alternative = "a timestamp"
    else:
        return 0
    raise FormatError(f"ambiguous columns: the first may be x or {alternative}; {_REMEDIATION}")


def infer_color_columns(table: np.ndarray) -> list[int]:
    """Return the indices of red, green and blue among the unnamed columns `table` (N, C), or [].

    Colors are three adjacent columns of integers up to 255 or of fractions, but not normals.
    Of four such columns, the first is an intensity, unless the last is a constant alpha.
    """
    table = table[np.isfinite(table).all(axis=1)]
    is_normal = np.zeros(table.shape[1], bool)
    for start in range(table.shape[1] - 2):
        lengths = np.linalg.norm(table[:, start : start + 3], axis=1)
        is_normal[start : start + 3] |= np.allclose(lengths, 1, atol=0.02)
    is_byte = ((table >= 0) & (table <= 255) & (table % 1 == 0)).all(axis=0)
    is_fraction = ((table >= 0) & (table <= 1)).all(axis=0)
    for is_eligible, full_scale in ((is_byte, 255), (is_fraction, 1)):
        starts = [
            start
            for start in range(table.shape[1] - 2)
            if (is_eligible & ~is_normal)[start : start + 3].all()
            and table[:, start : start + 3].max(initial=0) > full_scale / 255
        ]
        if starts:
            start = starts[0]
            start += start + 1 in starts and not (table[:, start + 3] == full_scale).all()
            return [start, start + 1, start + 2]
    return []


def infer_axis_order(header_line: str) -> list[int]:
    """Return the column indices of x, y and z, by the order of their names in `header_line`."""
    words = dict(enumerate(_normalize_name(header_line).split()))
    matches = [
        _find_matching_column(words, patterns[:2])
        for patterns in zip(*_AXIS_NAME_PATTERNS, strict=True)
    ]
    positions = [position for position in matches if position is not None]
    if len(positions) != 3:
        return [0, 1, 2]
    return [sorted(positions).index(position) for position in positions]


def _is_possible_timestamp(column: np.ndarray, next_column: np.ndarray) -> bool:
    """Return whether `column` is non-decreasing, and is not the outer axis of a regular grid."""
    if len(column) < _MIN_MONOTONIC_ROW_COUNT or column[0] == column[-1]:
        return False
    if (np.diff(column) < 0).any():
        return False
    sample = next_column[:_UNIQUENESS_SAMPLE_SIZE]
    return _has_unique_values(column) or 2 * len(np.unique(sample)) > len(sample)


def _find_matching_column(names: dict[int, str], patterns: tuple[str, ...]) -> int | None:
    """Return the column with the shortest name that matches the earliest of `patterns`, or None."""
    for pattern in patterns:
        matches = [
            column
            for column, name in names.items()
            if re.fullmatch(pattern, name)
            and (name == "n" or not _NON_COORDINATE_PATTERN.fullmatch(name))
        ]
        if matches:
            return min(matches, key=lambda column: len(names[column]))
    return None


def _normalize_name(name: str) -> str:
    """Return `name` as lowercase words: `PositionX_mm` becomes `position x mm`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def _has_unique_values(values: np.ndarray) -> bool:
    return bool(np.diff(np.sort(values)).all())
