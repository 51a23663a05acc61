"""Entry filters by directory, format, label and extents, for browsing and for all query types."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import PurePath
from typing import TypedDict

from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.library.types import Entry, require_non_negative

_MAX_LISTED_VALUES = 12


class FilterKeywords(TypedDict, total=False):
    """The fields of `ShapeFilter`, as keyword arguments of a search."""

    folder: str
    format: str
    label: str | None
    smallest: float | None
    largest: float | None


@dataclass(frozen=True)
class ShapeFilter:
    """A conjunction of conditions on a shape. The default accepts every shape.

    Raises UserError if a bound is negative, or if `smallest` exceeds `largest`.
    """

    folder: str = ""  # a directory relative to the library; includes its subdirectories
    format: str = ""  # a file extension, in any case, with or without the dot
    label: str | None = None  # the user's label; "" selects the shapes marked as in no category
    smallest: float | None = None  # inclusive bounds on `get_longest_extent`
    largest: float | None = None

    def __post_init__(self) -> None:
        require_non_negative("smallest", self.smallest)
        require_non_negative("largest", self.largest)
        require(
            self.smallest is None or self.largest is None or self.smallest <= self.largest,
            t"{Option('smallest')} must not exceed {Option('largest')}, "
            t"got {self.smallest} and {self.largest}",
        )

    @property
    def is_active(self) -> bool:
        """Whether any condition is set."""
        return astuple(self) != astuple(ShapeFilter())

    def select_entries(self, entries: Iterable[Entry], labels: Mapping[int, str]) -> list[Entry]:
        """Return the `entries` that meet every condition, in order. `labels` is by entry ID."""
        if prefix := to_directory_prefix(self.folder):
            entries = (entry for entry in entries if _normalize_name(entry.name).startswith(prefix))
        if extension := self.format.lower().removesuffix(".gz").removeprefix("."):
            entries = (entry for entry in entries if entry.format == extension)
        if self.label is not None:
            label_key = _fold_label(self.label)
            accepted = {label for label in set(labels.values()) if _fold_label(label) == label_key}
            entries = (entry for entry in entries if labels.get(entry.id) in accepted)
        if self.smallest is not None:
            entries = (entry for entry in entries if get_longest_extent(entry) >= self.smallest)
        if self.largest is not None:
            entries = (entry for entry in entries if get_longest_extent(entry) <= self.largest)
        return list(entries)

    def require_applicable(self, entries: Sequence[Entry], labels: Mapping[int, str]) -> None:
        """Raise UserError if none of `entries` has the directory, the format or the label."""
        for name in ("folder", "format", "label"):
            value = getattr(self, name)
            if entries and not ShapeFilter(**{name: value}).select_entries(entries, labels):
                values = sorted(_collect_values(name, entries, labels))
                listing = ", ".join(values[:_MAX_LISTED_VALUES]) or "none"
                suffix = ", ..." if len(values) > _MAX_LISTED_VALUES else ""
                raise UserError(
                    t"{Option(name)} {value!r} matches no indexed shape; "
                    t"the library has: {listing}{suffix}",
                )


def get_longest_extent(entry: Entry) -> float:
    """Return the longest of `entry.extents`, rounded to 5 digits to remove float32 error."""
    return float(f"{max(entry.extents):.5g}")


def to_directory_prefix(directory: str) -> str:
    """Return `directory` in NFC with a trailing slash and no leading one, or "" for the root."""
    path = PurePath(unicodedata.normalize("NFC", directory)).as_posix().strip("/")
    return "" if path in ("", ".") else f"{path}/"


def _normalize_name(name: str) -> str:
    """Return `name` as valid Unicode in NFC, the form of user input. macOS stores NFD."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _fold_label(label: str) -> str:
    return unicodedata.normalize("NFC", " ".join(label.split())).casefold()


def _collect_values(name: str, entries: Sequence[Entry], labels: Mapping[int, str]) -> set[str]:
    """Return the values of the filter `name` that occur in `entries`. Directories are top-level."""
    if name == "folder":
        return {_normalize_name(e.name).partition("/")[0] for e in entries if "/" in e.name}
    if name == "format":
        return {entry.format for entry in entries}
    return {label for entry in entries if (label := labels.get(entry.id))}
