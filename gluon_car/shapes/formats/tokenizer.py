"""A single-pass tokenizer for text mesh files: each line's keyword and numbers.

OFF, OBJ, PLY and STL have their own parsers, because the third-party libraries that were tested
misparse some valid files without an error, or round coordinates to float32.
"""

import codecs
import re
from dataclasses import dataclass

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.base.limits import MAX_POINTS
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.number_scanner import get_byte, parse_number

_SPACE, _LF, _CR, _HASH, _BACKSLASH = b" \n\r#\\"
_MAX_LINE_COUNT = 3 * MAX_POINTS
_CONTENT_BYTE_PATTERN = re.compile(rb"[^\s\x00\x1a]")
MAX_COMMENT_BYTES = 4096  # an exporter's notice is shorter; longer comments count as content


@dataclass(frozen=True)
class TokenizedLines:
    """The R non-empty lines of a file. Indexing selects lines, and shares `values`."""

    keywords: np.ndarray  # (R,) the first token, as `encode_keyword` gives it; 0 for a number
    offsets: np.ndarray  # (R,) index in `values` of the line's first number
    value_counts: np.ndarray  # (R,) numbers before the line's end or its next non-numeric token
    line_numbers: np.ndarray  # (R,) one-based
    has_text: np.ndarray  # (R,) whether a non-numeric token follows the first token
    values: np.ndarray  # the numbers of all lines, concatenated

    def __len__(self) -> int:
        return len(self.keywords)

    def __getitem__(self, index: slice | np.ndarray) -> TokenizedLines:
        return TokenizedLines(
            self.keywords[index],
            self.offsets[index],
            self.value_counts[index],
            self.line_numbers[index],
            self.has_text[index],
            self.values,
        )

    def select_by_keyword(self, keyword: str) -> TokenizedLines:
        """Return the lines that start with `keyword`."""
        return self[np.flatnonzero(self.keywords == encode_keyword(keyword))]

    def has_only_keywords(self, *keywords: str) -> bool:
        """Return whether every line starts with one of `keywords`."""
        return bool(np.isin(self.keywords, list(map(encode_keyword, keywords))).all())

    def has_only_values(self, counts: int | np.ndarray) -> bool:
        """Return whether each line has exactly `counts` numbers, and no text after them."""
        return bool((self.value_counts == counts).all() and not self.has_text.any())

    def require_values(self, min_counts: int | np.ndarray, record_name: str) -> None:
        """Raise FormatError, naming `record_name`, if a line has under `min_counts` numbers."""
        is_short = self.value_counts < min_counts
        if is_short.any():
            index = is_short.argmax()
            expected_count = np.broadcast_to(min_counts, is_short.shape)[index]
            raise FormatError(
                f"corrupt or truncated {record_name} on line {self.line_numbers[index]}: "
                f"expected at least {expected_count:.0f} numbers, got {self.value_counts[index]}"
            )

    def extract_columns(self, columns: list[int], record_name: str) -> np.ndarray:
        """Return each line's numbers at `columns`, as (R, len(columns)), or raise FormatError."""
        self.require_values(max(columns) + 1, record_name)
        table = np.empty((len(self), len(columns)))
        return _gather_columns(self.values, self.offsets, np.array(columns), table)

    def extract_ranges(self, first_column: int | np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Concatenate `lengths[i]` numbers from each line i, starting at `first_column`."""
        return self.values[concatenate_ranges(self.offsets + first_column, lengths)]

    def get_all_values(self) -> np.ndarray:
        """Return the numbers of all lines, which must be consecutive in the file."""
        if not len(self):
            return self.values[:0]
        return self.values[self.offsets[0] :][: self.value_counts.sum()]

    def extract_polygons(self, size_column: int) -> tuple[np.ndarray, np.ndarray]:
        """Parse one polygon per line: a size in `size_column`, then that many vertex indices.

        Returns the concatenated indices and the sizes (R,). Raises FormatError for a short line.
        """
        sizes = self.extract_columns([size_column], "face")[:, 0]
        if not (is_valid := sizes >= 0).all():
            index = is_valid.argmin()
            raise FormatError(
                f"corrupt face on line {self.line_numbers[index]}: "
                f"expected a non-negative vertex count, got {sizes[index]:g}"
            )
        self.require_values(sizes + size_column + 1, "face")
        sizes = sizes.astype(np.int64)
        return self.extract_ranges(size_column + 1, sizes), sizes


def parse_polygon_stream(
    values: np.ndarray, polygon_count: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Parse size-prefixed polygons as `extract_polygons` does, but ignoring line breaks.

    Returns None unless `polygon_count` polygons consume exactly all of `values`.
    """
    offsets = _find_polygon_offsets(values, min(polygon_count, len(values)))
    if len(offsets) != polygon_count + 1 or offsets[-1] != len(values):
        return None
    sizes = np.diff(offsets) - 1
    return values[concatenate_ranges(offsets[:-1] + 1, sizes)], sizes


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray, step: int = 1) -> np.ndarray:
    """Concatenate the ranges of `lengths[i]` integers that begin at `starts[i]`, `step` apart."""
    starts, lengths = starts.astype(np.int64, copy=False), lengths.astype(np.int64, copy=False)
    return _fill_ranges(starts, lengths, step, np.empty(np.maximum(lengths, 0).sum(), np.int64))


def encode_keyword(keyword: str) -> int:
    """Pack the first 7 bytes of the lowercase `keyword` into an integer."""
    return int.from_bytes(keyword.encode()[:7], "big")


def strip_bom(data: Buffer) -> Buffer:
    """Return `data` without a byte-order mark, transcoded to UTF-8 if it is UTF-16."""
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return data[:].decode("utf-16", "replace").encode()
    return data[3:] if data[:3] == codecs.BOM_UTF8 else data


def has_long_comments(data: Buffer) -> bool:
    """Return whether the `#` comments of the text `data` exceed MAX_COMMENT_BYTES in total."""
    total_size = end = 0
    while total_size <= MAX_COMMENT_BYTES and (start := data.find(b"#", end)) >= 0:
        end = start + len(data[start : start + MAX_COMMENT_BYTES + 1].splitlines()[0])
        total_size += end - start
    return total_size > MAX_COMMENT_BYTES


def is_padding(data: Buffer, offset: int) -> bool:
    """Return whether `data` has only whitespace, NUL and DOS end-of-file bytes from `offset` on."""
    return not _CONTENT_BYTE_PATTERN.search(data, offset)


def count_keyword_lines(data: Buffer, keyword: str) -> int:
    """Count the lines that start with the one-letter `keyword`, without allocating memory."""
    return _count_keyword_lines(np.frombuffer(data, np.uint8), ord(keyword))


def tokenize_lines(data: Buffer, offset: int = 0) -> TokenizedLines:
    """Tokenize `data` from byte `offset` on. Raises FormatError if there are too many lines.

    `#` starts a comment, and a trailing backslash continues a line.
    """
    text = np.frombuffer(data, np.uint8)[offset:]
    token_count, line_count = _count_tokens_and_lines(text)
    if line_count > _MAX_LINE_COUNT:
        raise FormatError(f"line count of {line_count:,} exceeds the limit of {_MAX_LINE_COUNT:,}")
    keywords, offsets = np.empty(line_count, np.int64), np.empty(line_count, np.int64)
    value_counts, line_numbers = np.empty(line_count, np.int32), np.empty(line_count, np.int32)
    has_text = np.zeros(line_count, bool)
    arrays = keywords, offsets, value_counts, line_numbers, has_text, np.empty(token_count)
    first_line_number = data[:offset].count(b"\n") + 1
    row_count = _tokenize_text(text, first_line_number, *arrays)
    return TokenizedLines(*arrays)[:row_count]


@jit()
def _gather_columns(
    values: np.ndarray, offsets: np.ndarray, columns: np.ndarray, table: np.ndarray
) -> np.ndarray:
    for row in range(len(offsets)):
        for column in range(len(columns)):
            table[row, column] = values[offsets[row] + columns[column]]
    return table


@jit()
def _fill_ranges(
    starts: np.ndarray, lengths: np.ndarray, step: int, output: np.ndarray
) -> np.ndarray:
    output_index = 0
    for i in range(len(lengths)):
        for j in range(lengths[i]):
            output[output_index] = starts[i] + step * j
            output_index += 1
    return output


@jit()
def _find_polygon_offsets(values: np.ndarray, polygon_count: int) -> np.ndarray:
    """Return the start offsets of `polygon_count` size-prefixed polygons in `values`.

    The end offset is appended. The result is shorter if a size is invalid.
    """
    offsets, offset = np.zeros(polygon_count + 1, np.int64), 0
    for i in range(polygon_count):
        if offset >= len(values) or not 1 <= values[offset] < len(values) or values[offset] % 1:
            return offsets[: i + 1]
        offset += int(values[offset]) + 1
        offsets[i + 1] = offset
    return offsets


@jit()
def _count_keyword_lines(text: np.ndarray, letter: int) -> int:
    count = 0
    for i in range(len(text) - 2):
        count += (text[i] < _SPACE) & ((text[i + 1] | 32) == letter) & (text[i + 2] <= _SPACE)
    return count


@jit()
def _count_tokens_and_lines(text: np.ndarray) -> tuple[int, int]:
    """Return upper bounds on the token count and the line count of the uint8 array `text`."""
    token_count, line_count = 1, 1
    next_bytes = text[1:]  # using one index for both arrays lets LLVM vectorize the loop
    for i in range(len(next_bytes)):
        token_count += (text[i] <= _SPACE) & (next_bytes[i] > _SPACE)
        line_count += (text[i] == _LF) | ((text[i] == _CR) & (next_bytes[i] != _LF))
    return token_count, line_count


@jit()
def _tokenize_text(
    text: np.ndarray,
    line_number: int,
    keywords: np.ndarray,
    offsets: np.ndarray,
    value_counts: np.ndarray,
    line_numbers: np.ndarray,
    has_text: np.ndarray,
    values: np.ndarray,
) -> int:
    """Tokenize `text`, whose first line is `line_number`, and return the row count.

    The output arrays `keywords`, `offsets`, `value_counts`, `line_numbers`, `has_text` and `values`
    are the fields of `TokenizedLines`.
    """
    i = min(len(text), 0)  # with a literal 0, Numba would compile the callees twice
    row = total_value_count = 0
    # A non-numeric token closes a row: later numbers on the line are ignored.
    in_row = is_closed = in_comment = is_continued = False
    while i < len(text):
        byte = get_byte(text, i)
        if byte <= _SPACE or in_comment:
            if byte == _LF or (byte == _CR and get_byte(text, i + 1) != _LF):
                line_number += 1
                in_row = in_row and is_continued
                in_comment = is_continued = False
            i += 1
            continue
        if byte == _HASH:
            in_comment = True
            continue
        token_start = i
        is_number, value, i = parse_number(text, i)
        if is_number and in_row and not is_closed and get_byte(text, i) <= _SPACE:  # fast path
            values[total_value_count] = value
            total_value_count += 1
            value_counts[row - 1] += 1
            i += get_byte(text, i) == _SPACE
            is_continued = False
            continue
        while get_byte(text, i) > _SPACE:
            # `value` is NaN for 1.#INF, whose `#` does not start a comment.
            in_comment = in_comment or (get_byte(text, i) == _HASH and value == value)
            i += 1
        if not in_row:
            keywords[row], offsets[row] = 0, total_value_count
            value_counts[row], line_numbers[row] = 0, line_number
            if not is_number:
                for j in range(token_start, min(i, token_start + 7)):
                    keywords[row] = keywords[row] << 8 | get_byte(text, j) | 32
            row += 1
            in_row, is_closed = True, False
        elif not is_number and byte != _BACKSLASH:
            is_closed = has_text[row - 1] = True
        if is_number and not is_closed:
            values[total_value_count] = value
            total_value_count += 1
            value_counts[row - 1] += 1
        is_continued = not is_closed and get_byte(text, i - 1) == _BACKSLASH
    return row
