"""Conversion of arbitrary parser and library exceptions to FormatError."""

from collections.abc import Iterator
from contextlib import contextmanager

from gluon_car.base.errors import FormatError

_MAX_DETAIL_LENGTH = 200


@contextmanager
def wrap_parse_errors(format_name: str) -> Iterator[None]:
    """Convert any exception but MemoryError and OSError to a FormatError for `format_name`.

    A corrupt file can cause a KeyError, a TypeError or any exception of a third-party library.
    """
    try:
        yield
    except FormatError, MemoryError, OSError:
        raise
    except Exception as error:
        detail = f"{type(error).__name__}: {truncate_detail(str(error))}"
        raise FormatError(f"corrupt, truncated or invalid {format_name} file ({detail})") from error


def truncate_detail(text: str) -> str:
    """Return a library's error `text` as one line of limited length."""
    return " ".join(text.split())[:_MAX_DETAIL_LENGTH]
