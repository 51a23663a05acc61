"""Formatting of search results as text and as a self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from gluon_car.reports.html_page import ThumbnailLoader, is_generated_page, write_html_page

_GENERATOR = "gluon-car search"


class MatchRow(Protocol):
    """The attributes of a match that the page shows."""

    @property
    def id(self) -> int: ...
    @property
    def path(self) -> Path: ...
    @property
    def distance(self) -> float: ...
    @property
    def extents(self) -> Sequence[float]: ...
    @property
    def unit(self) -> str | None: ...
    @property
    def matched(self) -> Sequence[str]: ...
    @property
    def object(self) -> str | None: ...
    @property
    def missing(self) -> bool: ...


class SearchResultRow(Protocol):
    """The attributes of one query's result that the page shows."""

    @property
    def query(self) -> str: ...
    @property
    def matches(self) -> Sequence[MatchRow]: ...
    @property
    def close_count(self) -> int: ...
    @property
    def extents(self) -> Sequence[float] | None: ...
    @property
    def unit(self) -> str | None: ...
    @property
    def thumbnail(self) -> bytes | None: ...


def format_extents(extents: Sequence[float] | None, unit: str | None) -> str:
    """Return `extents` as in "40 x 20 x 10 mm", to 4 significant digits."""
    text = " x ".join(f"{float(f'{extent:.4g}'):g}" for extent in extents or ())
    return f"{text} {unit}" if unit else text


def format_match_note(match: MatchRow) -> str:
    """Return the notes "(object: NAME)" and "(missing)" that apply to `match`, or ""."""
    notes = [] if match.object is None else [f"(object: {match.object})"]
    return " ".join([*notes, "(missing)"] if match.missing else notes)


def is_search_page(path: Path) -> bool:
    """Return whether `write_search_page` generated the file at `path`."""
    return is_generated_page(path, _GENERATOR)


def write_search_page(
    path: Path, results: Sequence[SearchResultRow], get_thumbnail: ThumbnailLoader
) -> None:
    """Write a page to `path` with one row per result. `get_thumbnail` maps an ID to a PNG."""
    write_html_page(
        path,
        "search.html",
        _GENERATOR,
        results=results,
        get_thumbnail=get_thumbnail,
        format_extents=format_extents,
        format_match_note=format_match_note,
    )
