"""Formatting of duplicate groups as an HTML page, CSV rows or a one-line summary."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from gluon_car.reports.html_page import ThumbnailLoader, is_generated_page, write_html_page

_GENERATOR = "gluon-car duplicates"
_CSV_COLUMNS = ("group", "path", "relation", "scale", "deviation", "bytes", "freeable", "notes")


class MemberRow(Protocol):
    """The attributes of a group member that reports show. The retained file has no relation."""

    @property
    def id(self) -> int: ...
    @property
    def path(self) -> Path: ...
    @property
    def size(self) -> Sequence[float]: ...
    @property
    def relation(self) -> str | None: ...
    @property
    def scale(self) -> float: ...
    @property
    def deviation(self) -> float: ...
    @property
    def bytes(self) -> int: ...
    @property
    def freeable(self) -> int: ...
    @property
    def remeshed(self) -> int: ...
    @property
    def notes(self) -> Sequence[str]: ...


class DuplicateGroups(Protocol):
    """The attributes of a duplicate search's result that reports show."""

    @property
    def groups(self) -> Sequence[Sequence[MemberRow]]: ...
    @property
    def unchecked(self) -> Sequence[Exception]: ...
    @property
    def freeable(self) -> int: ...
    @property
    def remeshed(self) -> int: ...


def is_duplicates_page(path: Path) -> bool:
    """Return whether `write_duplicates_page` generated the file at `path`."""
    return is_generated_page(path, _GENERATOR)


def is_duplicates_csv(path: Path) -> bool:
    """Return whether the first line of `path` is the generated header, with no added column."""
    with path.open("rb") as file:
        return file.readline(4096) == f"{','.join(_CSV_COLUMNS)}\r\n".encode()


def generate_csv_rows(duplicates: DuplicateGroups) -> Iterator[tuple[Any, ...]]:
    """Yield the header, then one row per member of `duplicates`. Groups are numbered from 1."""
    yield _CSV_COLUMNS
    for group_number, group in enumerate(duplicates.groups, 1):
        for member in group:
            yield (
                group_number,
                str(member.path),
                member.relation or "keep",
                member.scale,
                member.deviation,
                member.bytes,
                member.freeable,
                "; ".join(member.notes),
            )


def format_summary(duplicates: DuplicateGroups) -> str:
    """Return one line with the group count, redundant copy count and size of `duplicates`."""
    redundant_count = sum(member.freeable > 0 for group in duplicates.groups for member in group)
    remeshed_text = (
        f" Remeshed copies, which can hide a difference, take {format_byte_count(byte_count)} more."
        if (byte_count := duplicates.remeshed)
        else ""
    )
    return (
        f"Groups: {len(duplicates.groups):,}. Redundant copies: {redundant_count:,}, "
        f"which take {format_byte_count(duplicates.freeable)}.{remeshed_text} Nothing was deleted."
    )


def format_byte_count(byte_count: int) -> str:
    """Return `byte_count` in decimal units, such as "1.2 MB"."""
    from jinja2.filters import do_filesizeformat

    return do_filesizeformat(byte_count)


def write_duplicates_page(
    path: Path, duplicates: DuplicateGroups, get_thumbnail: ThumbnailLoader
) -> None:
    """Write a page to `path` with a section per group. `get_thumbnail` maps an ID to a PNG."""
    write_html_page(
        path,
        "duplicates.html",
        _GENERATOR,
        duplicates=duplicates,
        summary=format_summary(duplicates),
        get_thumbnail=get_thumbnail,
    )
