"""Detection of a text table's delimiter, header and numeric columns from its first lines."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

from gluon_car.base.errors import FormatError

MISSING_VALUES = ("", "NA", "N/A", "n/a", "NULL", "null", "None")
_SAMPLE_ROW_COUNT = 32
_DECORATION_CHARACTERS = " \t,;|-=_+#`"  # a line of only these is not a header
_NUMBER_PATTERN = re.compile(
    r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE
)
_MALFORMED_NUMBER_PATTERN = re.compile(r"[-+(]?[\d,.' ]*\d[.,]\d+ ?[^\d:.,]{0,3}")  # `1.5 mm`
_UNIT_PATTERN = re.compile(r"\s*(\([^()]*\)|\[[^\[\]]*\])")  # `(m)` or `[mm]`


@dataclass(frozen=True)
class TableLayout:
    """The structure of a delimited text file."""

    first_row_index: int  # of the first line of data
    delimiter: str | None  # None for any whitespace
    header_line: str  # the last line with content before the data
    # Column names from `header_line`, then from the line before, in case it is a row of units.
    header_candidates: list[list[str]]
    numeric_columns: list[int]
    digit_columns: set[int]  # the numeric columns with no sign, decimal separator or exponent


def detect_delimiter(line: str) -> str | None:
    """Return the delimiter that splits `line` into mostly numbers, at least three, or None.

    A space represents any whitespace.
    """
    line = line.split("#")[0]
    for delimiter in ";\t |,":
        cells = _split_cells(line, delimiter) if delimiter in line or delimiter == " " else []
        if delimiter in "\t " and any(cell.endswith(",") for cell in cells):
            continue
        number_count = sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells)
        if number_count >= 3 and 2 * number_count >= sum(map(bool, cells)):
            return delimiter
    return None


def detect_layout(lines: list[str]) -> TableLayout:
    """Return the layout of the table that starts with `lines`.

    Raises FormatError if there are fewer than three numeric columns or the first row is corrupt.
    """
    first_row_index, delimiter, sample_lines = _find_data_rows(lines)
    preamble = [line for line in lines[:first_row_index] if line.strip(_DECORATION_CHARACTERS)]
    *_, previous_line, header_line = ["", "", *preamble]
    rows = [_split_cells(line.split("#")[0], delimiter) for line in sample_lines]
    is_whitespace_delimited, column_count = delimiter == " ", len(rows[0])
    numeric_columns = _find_numeric_columns(rows, is_ragged=is_whitespace_delimited)
    if len(numeric_columns) < 3:
        raise FormatError(f"expected at least 3 numeric columns, got {len(numeric_columns)}")
    digit_columns = {
        column
        for column in numeric_columns
        if all(row[column].isdigit() for row in rows if column < len(row))
    }

    names = _parse_column_names(header_line, delimiter)
    number_count = sum(bool(_NUMBER_PATTERN.fullmatch(name)) for name in names)
    is_ignorable = header_line.startswith(("#", "//", "%"))
    is_ignorable = is_ignorable or _is_pandas_header(header_line, sample_lines)
    resembles_data_row = len(names) == column_count and number_count == len(numeric_columns) - 1
    if resembles_data_row and not is_ignorable and not all(map(_is_number_or_missing, names)):
        raise FormatError(
            f"corrupt table row: expected column names or coordinates, got {header_line!r}"
        )
    header_candidates = [names]
    previous_names = _parse_column_names(previous_line, delimiter)
    if len(previous_names) == column_count and not (is_ignorable and is_whitespace_delimited):
        header_candidates.append(previous_names)
    has_row_numbers = (
        len({row[0] for row in rows}) == len(rows)
        and 0 in digit_columns
        and not digit_columns.issuperset(numeric_columns[1:3])
    )
    if len(names) <= numeric_columns[-1] and has_row_numbers:
        names.insert(0, "")  # R, for example, writes no name for its row numbers
    elif len(names) > column_count and is_whitespace_delimited:
        names.clear()
    return TableLayout(
        first_row_index,
        None if is_whitespace_delimited else delimiter,
        header_line,
        header_candidates,
        numeric_columns,
        digit_columns,
    )


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Split `line` into unquoted cells. A space as `delimiter` represents any whitespace."""
    cell_pattern = rf'(?:^|{re.escape(delimiter)})( *"[^"]*" *|[^{re.escape(delimiter)}]*)'
    cells = line.split() if delimiter == " " else re.findall(cell_pattern, f" {line}")
    return [cell.strip(' \t"') for cell in cells]


def _parse_column_names(line: str, delimiter: str) -> list[str]:
    return _split_cells(_UNIT_PATTERN.sub("", line.lstrip("#/% ")), delimiter)


def _find_numeric_columns(rows: list[list[str]], is_ragged: bool) -> list[int]:
    number_counts, text_columns = Counter[int](), set()
    for row in rows:
        for column, cell in enumerate(row):
            # A malformed number counts, so that its column raises an error and is not skipped.
            if _NUMBER_PATTERN.fullmatch(cell) or _MALFORMED_NUMBER_PATTERN.fullmatch(cell):
                number_counts[column] += 1
            elif cell not in MISSING_VALUES:
                text_columns.add(column)
    # A column with missing values is still numeric; a text column with a few numbers is not.
    return [
        column
        for column in sorted(number_counts)
        if 2 * number_counts[column] > len(rows) or not (is_ragged or column in text_columns)
    ]


def _find_data_rows(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the index of the first data row in `lines`, the delimiter, and sample rows.

    The most common delimiter is used, since a title can also contain three numbers.
    """
    numeric_lines = (
        (index, delimiter)
        for index, line in enumerate(lines)
        if not line.lstrip().startswith(("//", "%")) and (delimiter := detect_delimiter(line))
    )
    delimiters = dict(itertools.islice(numeric_lines, _SAMPLE_ROW_COUNT))  # by line index
    if delimiters:
        first_index = min(delimiters)
        if _is_pandas_header(lines[first_index], lines[first_index + 1 :]):
            del delimiters[first_index]
    if not delimiters:
        raise FormatError(
            f"not a table of points: expected a row of at least 3 numbers in the first "
            f"{len(lines)} lines, got none"
        )
    delimiter = Counter(delimiters.values()).most_common(1)[0][0]
    row_indices = [
        index
        for index, line_delimiter in delimiters.items()
        if line_delimiter == delimiter or (line_delimiter + delimiter).isspace()
    ]
    first_index, sample_lines = row_indices[0], [lines[index] for index in row_indices]
    if delimiter == "\t" and len({line.rstrip(" ").count("\t") for line in sample_lines}) > 1:
        delimiter = " "  # the tabs only align the columns
    reference_cells = _split_cells(lines[first_index], delimiter)
    while first_index and not detect_delimiter(lines[first_index - 1]):
        if not _is_incomplete_row(_split_cells(lines[first_index - 1], delimiter), reference_cells):
            break
        first_index -= 1
    return first_index, delimiter, sample_lines


def _is_incomplete_row(cells: list[str], reference_cells: list[str]) -> bool:
    """Return whether `cells` has the structure of `reference_cells`, with missing values."""
    values = [
        cell
        for cell, reference_cell in zip(cells, reference_cells, strict=False)
        if _is_number_or_missing(reference_cell)
    ]
    is_data_row = len(cells) == len(reference_cells) and all(map(_is_number_or_missing, values))
    return is_data_row and any(value in MISSING_VALUES for value in values)


def _is_number_or_missing(cell: str) -> bool:
    return cell in MISSING_VALUES or bool(_NUMBER_PATTERN.fullmatch(cell))


def _is_pandas_header(line: str, following_lines: list[str]) -> bool:
    """Return whether `line` is the `0,1,2` that pandas writes for unnamed columns."""
    match = re.fullmatch(r"([,;\t]?)0[,;\t]1[,;\t]2([,;\t]\d)*", line)
    return bool(match and (match[1] or "." in "".join(following_lines[:1])))
