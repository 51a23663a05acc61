"""A CSV reader for spreadsheet exports, which detects the encoding, delimiter and header row."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import charset_normalizer

from gluon_car.base.errors import UserError

_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 50

type SpreadsheetRow = tuple[str, dict[str, str]]  # (location for messages, cells by column name)


class Spreadsheet:
    """The CSV file at `path`, optionally gzipped. Raises UserError if it cannot be read.

    Error messages identify the file by `display_name`, by default `path`.
    """

    def __init__(self, path: Path, display_name: str = "") -> None:
        self.path = Path(display_name) if display_name else path
        try:
            data = path.read_bytes()
            data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"cannot read label file {self.path}: {error}") from error
        try:
            self._text = data.decode("utf-8-sig")  # first, as detection fails on short UTF-8 files
        except UnicodeDecodeError:
            self._text = str(charset_normalizer.from_bytes(data).best() or "")

    def read_rows_with_header(
        self, required: Mapping[str, Sequence[str]], optional: Sequence[str] = ()
    ) -> Iterator[SpreadsheetRow] | None:
        """Return the rows after the header, or None if no row names all `required` columns.

        `required` maps each column to its accepted names, in lowercase without punctuation.
        """
        aliases_by_column = {**required, **{name: [name] for name in optional}}
        for delimiter, line_number, cells in self._read_header_candidates():
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
            column_indices = {
                column: names.index(matches[0])
                for column, aliases in aliases_by_column.items()
                if (matches := [alias for alias in aliases if alias in names])
            }
            if column_indices.keys() >= required.keys():
                return self._read_rows(delimiter, line_number + 1, column_indices)
        return None

    def read_rows_without_header(
        self, is_data_row: Callable[[list[str]], bool], columns: Sequence[str]
    ) -> Iterator[SpreadsheetRow] | None:
        """Return the rows from the first that satisfies `is_data_row`, or None if none does."""
        for delimiter, line_number, cells in self._read_header_candidates():
            if is_data_row(cells):
                column_indices = {name: index for index, name in enumerate(columns)}
                return self._read_rows(delimiter, line_number, column_indices)
        return None

    def _read_header_candidates(self) -> list[tuple[str, int, list[str]]]:
        """Return (delimiter, line number, cells) for the leading rows under every delimiter."""
        candidates = [
            (delimiter, *row)
            for delimiter in _DELIMITERS
            for row in islice(self._parse_lines(delimiter), _MAX_HEADER_SEARCH_ROWS)
        ]
        return sorted(candidates, key=lambda candidate: candidate[1])

    def _read_rows(
        self, delimiter: str, first_line_number: int, column_indices: dict[str, int]
    ) -> Iterator[SpreadsheetRow]:
        for line_number, cells in self._parse_lines(delimiter):
            if line_number >= first_line_number:
                row = {
                    name: cells[index] if index < len(cells) else ""
                    for name, index in column_indices.items()
                }
                yield f"{self.path}, line {line_number}", row

    def _parse_lines(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and stripped cells of each non-empty row, split at `delimiter`."""
        stream = io.StringIO(self._text, newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                # Reverses the formula escaping of `encode_csv`.
                cells = [re.sub(r"^'(?=[=+\-@])", "", cell.strip()) for cell in row]
                if any(cells):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise UserError(f"{self.path}, line {reader.line_num}: invalid CSV: {error}") from error
