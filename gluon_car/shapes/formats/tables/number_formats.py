"""Normalization of locale-formatted numbers, as spreadsheets export them."""

import re

_UNICODE_MINUS = "−".encode()
# A regular expression for one whole cell, with a %s placeholder for its unsigned number.
_CELL_TEMPLATE = r'(?<![^"\t;|\n])-?(?:%s)(?![^"\t;|\r\n])'
# A cell whose thousands separators are unambiguous. The groups capture its fractional part.
_GROUPED_NUMBER_PATTERN = re.compile(
    _CELL_TEMPLATE.encode() % rb"\d{1,3}(?:(?:,\d{3})+(\.\d+)|(?:\.\d{3})+(,\d+)|"
    rb"(?:(?:'|\xc2\xa0|\xe2\x80\xaf)\d{3})+([.,]\d+)?)"
)


def normalize_numbers(text: bytes) -> bytes:
    """Return `text` with ASCII minus signs, and without unambiguous thousands separators."""

    def remove_separators(cell: re.Match[bytes]) -> bytes:
        fractional_part = cell[1] or cell[2] or cell[3] or b""
        integer_part = cell[0].removesuffix(fractional_part)
        return re.sub(rb"[^-\d]", b"", integer_part) + fractional_part.replace(b",", b".")

    text = text.replace(_UNICODE_MINUS, b"-")
    has_cell_boundaries = any(byte in text for byte in b'"\t;|')
    return _GROUPED_NUMBER_PATTERN.sub(remove_separators, text) if has_cell_boundaries else text


def detect_grouped_integers(sample: bytes) -> re.Pattern[bytes] | None:
    """Return a pattern for integers with one thousands separator, or None if `sample` has none.

    Such a cell is `1.238` in a table of decimal commas, or `1,238` in a table of decimal points.
    """
    for thousands_separator, decimal_separator in (".,", ",."):
        number = rf"[1-9]\d{{0,2}}[{thousands_separator}]\d{{3}}"
        pattern = re.compile((_CELL_TEMPLATE % number).encode())
        if (
            pattern.search(sample)
            and _is_decimal_separator(decimal_separator, sample)
            and not _is_decimal_separator(thousands_separator, sample)
        ):
            return pattern
    return None


def _is_decimal_separator(separator: str, sample: bytes) -> bool:
    """Return whether a cell of `sample` has `separator` where it cannot group thousands."""
    other_separator = ".,".replace(separator, "")
    integer_part = rf"0|\d{{4,}}|\d+[{other_separator}]\d{{3}}"
    number = rf"(?:{integer_part})[{separator}]\d+|\d+[{separator}](?:\d\d?|\d{{4,}})"
    return bool(re.search((_CELL_TEMPLATE % number).encode(), sample))
