"""Point clouds in delimited text (CSV, XYZ, PTS), from scanners, surveys and spreadsheets."""

import io
import re
from itertools import islice

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.base.limits import validate_element_counts
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.color_values import attach_point_colors, ignore_color_errors
from gluon_car.shapes.formats.tables import point_columns
from gluon_car.shapes.formats.tables.layout import (
    MISSING_VALUES,
    TableLayout,
    detect_delimiter,
    detect_layout,
)
from gluon_car.shapes.formats.tables.number_formats import (
    detect_grouped_integers,
    normalize_numbers,
)
from gluon_car.shapes.formats.tokenizer import MAX_COMMENT_BYTES, strip_bom
from gluon_car.shapes.outlier_removal import make_filtered_cloud
from gluon_car.shapes.structures import ExtraAttribute, PointCloud, attach_metadata
from gluon_car.shapes.text_encodings import ANSI_CODE_PAGES, detect_code_page, is_utf8
from gluon_car.shapes.textures import TextureLoader

_LAYOUT_SAMPLE_BYTES, _LAYOUT_SAMPLE_LINES = 1 << 16, 300
_NUMBER_FORMAT_SAMPLE_BYTES = 1 << 13
_SNIFF_ROW_COUNT, _MIN_NUMERIC_ROW_COUNT = 40, 8
_BLOCK_BYTES = 1 << 24
_SPACE, _HASH = b" #"
_HEADER_LINE_MARGIN = 100  # lines that do not count toward the point limit
_NON_POINT_TABLES = {
    re.compile(rb"\s*ncols\s+\d", re.IGNORECASE): "an elevation grid",
    re.compile(rb"(#.*\n){0,3}#\s*(IMAGE_ID, QW|CAMERA_ID, MODEL)"): "a COLMAP camera list",
}


def is_point_table(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` is a table of coordinates."""
    prefix = strip_bom(prefix)[:]
    if not is_utf8(prefix):  # possibly only because it ends inside a character
        prefix = _transcode_to_utf8(prefix[: prefix.rfind(b"\n") + 1 or None])[:]
    rows = [line for line in _read_first_lines(prefix) if line.strip(" \t,;")][:_SNIFF_ROW_COUNT]
    numeric_count = sum(detect_delimiter(line) is not None for line in rows)
    is_numeric = numeric_count >= _MIN_NUMERIC_ROW_COUNT and 2 * numeric_count > len(rows)
    return is_numeric and not any(pattern.match(prefix) for pattern in _NON_POINT_TABLES)


def read_point_table(data: Buffer, texture_loader: TextureLoader | None = None) -> PointCloud:
    """Parse the delimited text `data` as a point cloud, detecting its coordinate columns.

    Colors are read only if `texture_loader` is given. Raises FormatError if a row is corrupt or the
    coordinate columns are ambiguous.
    """
    data = _transcode_to_utf8(strip_bom(data))
    for pattern, description in _NON_POINT_TABLES.items():
        if pattern.match(data[:_LAYOUT_SAMPLE_BYTES]):
            raise FormatError(f"expected a table of points, got {description}")
    block_starts = range(0, len(data), _BLOCK_BYTES)
    line_count = sum(data[start : start + _BLOCK_BYTES].count(b"\n") for start in block_starts)
    validate_element_counts(point_count=max(0, line_count - _HEADER_LINE_MARGIN))
    if integer_pattern := detect_grouped_integers(data[:_NUMBER_FORMAT_SAMPLE_BYTES]):
        data = integer_pattern.sub(lambda cell: cell[0].translate(None, b".,"), data)
    layout = detect_layout(_read_first_lines(data))
    points, coordinate_columns = _parse_points(data, layout)
    if coordinate_columns.in_degrees:
        points = point_columns.project_degrees_to_meters(points)
    cloud = make_filtered_cloud(points)
    color_columns = _find_color_columns(data, layout, coordinate_columns.indices)
    if texture_loader and color_columns:
        with ignore_color_errors():
            cloud = attach_point_colors(cloud, points, _parse_columns(data, layout, color_columns))
    is_geometry_only = not coordinate_columns.in_degrees and _has_only_coordinates(
        data, layout, len(points)
    )
    extras = [ExtraAttribute.COLORS] * bool(color_columns)
    return attach_metadata(cloud, extras=extras, is_geometry_only=is_geometry_only)


def _find_color_columns(
    data: Buffer, layout: TableLayout, coordinate_columns: list[int]
) -> list[int]:
    """Return the indices of the red, green and blue columns of `data`, or an empty list.

    They are found by their names in `layout`, or else inferred from the first values of the columns
    after `coordinate_columns`.
    """
    for names in layout.header_candidates:
        if columns := point_columns.find_color_columns(names, layout.numeric_columns):
            return columns
    columns = [column for column in layout.numeric_columns if column > max(coordinate_columns)]
    has_names = any(
        point_columns.find_named_columns(names, layout.numeric_columns)
        for names in layout.header_candidates
    )
    if len(columns) >= 3 and not has_names:
        with ignore_color_errors():
            sample = data[: data.find(b"\n", _LAYOUT_SAMPLE_BYTES) + 1 or None]
            indices = point_columns.infer_color_columns(_parse_columns(sample, layout, columns))
            return [columns[index] for index in indices]
    return []


def _has_only_coordinates(data: Buffer, layout: TableLayout, point_count: int) -> bool:
    """Return whether `data` has exactly 3 cells for each of `point_count` points.

    The header, which `layout` locates, must not exceed MAX_COMMENT_BYTES.
    """
    if len(layout.numeric_columns) > 3:
        return False
    prefix_lines = data[:_LAYOUT_SAMPLE_BYTES].splitlines(keepends=True)
    header_size = sum(map(len, prefix_lines[: layout.first_row_index]))
    delimiter = ord(layout.delimiter or " ")
    cell_count = _count_cells(np.frombuffer(data, np.uint8)[header_size:], delimiter)
    return header_size <= MAX_COMMENT_BYTES and cell_count == 3 * point_count


@jit()
def _count_cells(text: np.ndarray, delimiter: int) -> int:
    """Count the runs of bytes that are neither whitespace nor `delimiter`; `#` counts as one."""
    cell_count, was_separator = 0, True
    for byte in text:
        is_separator = (byte <= _SPACE) | (byte == delimiter)
        cell_count += (was_separator & (not is_separator)) + (byte == _HASH)
        was_separator = is_separator
    return cell_count


def _parse_points(
    data: Buffer, layout: TableLayout
) -> tuple[np.ndarray, point_columns.CoordinateColumns]:
    """Return the points (N, 3) of the table `data`, and the columns that hold them.

    The columns are found by their names in `layout`, or else inferred from their values.
    """
    for names in layout.header_candidates:
        if match := point_columns.find_named_columns(names, layout.numeric_columns):
            return _parse_columns(data, layout, match.indices), match
    # With whitespace delimiters, the header line may be a title or have multi-word names.
    names = layout.header_candidates[0] if layout.delimiter else []
    columns = point_columns.find_candidate_columns(names, layout.numeric_columns)
    table = _parse_columns(data, layout, columns)
    start = point_columns.infer_first_coordinate(
        table, columns[0] in layout.digit_columns, len(layout.numeric_columns)
    )
    points = table[:, start : start + 3]
    if not layout.delimiter:
        points = points[:, point_columns.infer_axis_order(layout.header_line)]
    return points, point_columns.CoordinateColumns(columns[start : start + 3], in_degrees=False)


def _parse_columns(data: Buffer, layout: TableLayout, columns: list[int]) -> np.ndarray:
    """Return the values (N, len(columns)) of the data rows, with NaN for a missing value."""
    text = data[:].replace(b"\r\n", b"\n").replace(b"\r", b"\n").rstrip(b"\0\x1a")
    # `np.loadtxt` would treat these as comments.
    if error_cell := re.search(rb"#(N/A|NUM!|REF!|DIV/0!|VALUE!|NAME\?)", text):
        raise FormatError(f"expected a number, got the spreadsheet error {error_cell[0].decode()}")
    text = text.split(b"\n", layout.first_row_index)[-1]

    def parse_rows(rows: bytes) -> np.ndarray:
        return np.loadtxt(
            io.BytesIO(rows if layout.delimiter == "," else rows.replace(b",", b".")),
            delimiter=layout.delimiter,
            usecols=columns,
            quotechar='"',
            encoding="utf-8",
            ndmin=2,
        )

    try:
        return parse_rows(text)
    except ValueError:  # cleaning is slower than parsing, so it is only a fallback
        try:
            return parse_rows(_clean_rows(text, layout))
        except ValueError as error:
            raise FormatError(f"corrupt or truncated table row: {error}") from error


def _clean_rows(text: bytes, layout: TableLayout) -> bytes:
    """Return the rows `text` with normalized numbers, and `nan` for each missing value.

    Blank lines, comments and repetitions of the header in `layout` are removed.
    """
    if layout.header_line.strip().isdigit():  # in PTS, a point count precedes each scan
        header = rb"[ \t]*\d+[ \t]*(?=\n\s*\S)|0"
    else:
        header = re.escape(layout.header_line.encode())
    ignored_line = rb'[ \t,;"]+|//.*|```|' + header
    text = re.sub(rb"\n(?:%s)(?=\n)" % ignored_line, b"\n", b"\n%s\n" % text)
    text = re.sub(rb"(?:%s)\b" % "|".join(filter(None, MISSING_VALUES)).encode(), b"nan", text)
    if layout.delimiter:
        delimiter = re.escape(layout.delimiter.encode())
        empty_cell = rb'(%s|\n(?!\n))(?: +|"")?(?=%s|\n)' % (delimiter, delimiter)
        text = re.sub(empty_cell, rb"\1nan", text)
    if layout.delimiter == "," and re.search(rb'"-?(?![1-9]\d{0,2},\d{3}")\d+,\d+"', text):
        # One quoted comma cannot be a thousands separator, so all are decimal separators.
        text = re.sub(rb'(?<=[,\n])"([-+]?\d*),(\d+(?:[eE][-+]?\d+)?)"', rb"\1.\2", text)
    return normalize_numbers(text[1:])


def _transcode_to_utf8(data: Buffer) -> Buffer:
    if np.frombuffer(data, np.uint8).max(initial=0) < 0x80 or is_utf8(text := data[:]):
        return data
    lines = (line[0] for line in re.finditer(rb"[^\r\n]+", text) if not line[0].isascii())
    code_page = detect_code_page(list(islice(lines, _LAYOUT_SAMPLE_LINES)), ANSI_CODE_PAGES)
    return text.decode(code_page, "replace").encode()


def _read_first_lines(data: Buffer) -> list[str]:
    lines = data[:_LAYOUT_SAMPLE_BYTES].splitlines()
    complete_lines = lines[:-1] if len(data) > _LAYOUT_SAMPLE_BYTES else lines
    return [
        normalize_numbers(line).decode(errors="replace")
        for line in complete_lines[:_LAYOUT_SAMPLE_LINES]
    ]
