"""The result types of duplicate detection. Field names and flag values appear in JSON and CSV."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from gluon_car.base.errors import BadFileError
from gluon_car.geometry.comparison.results import Relation
from gluon_car.geometry.units import find_unit_conversion_name, format_scale
from gluon_car.library.duplicates.references import list_dependencies
from gluon_car.library.types import Match
from gluon_car.shapes import ExtraAttribute
from gluon_car.shapes.file_access import exists


class DuplicateFlag(StrEnum):
    """A reason why deleting a duplicate can lose data, or frees no disk space."""

    LINK = "link"
    LINKED_TO = "linked to"  # by a symbolic link in the group, or by a hard link anywhere
    IN_ARCHIVE = "in archive"
    REFERENCED = "used by another file"
    HAS_UNIQUE_ATTRIBUTES = "holds more"
    UNVERIFIED = "may hold more"  # its reader did not verify that it contains only geometry
    FINER = "finer than the keeper"
    WINDING = "other winding"  # its faces are oriented differently, as after a repair
    CHOSEN = "also kept"  # the user chose to retain it as well as the group's first file
    REMESHED = "remeshed"  # given only if no other flag applies


@dataclass(frozen=True, slots=True, kw_only=True)
class DuplicateMember(Match):
    """One file of a group. Its measurements are relative to the retained file, which is first."""

    relation: Relation | None  # None for the retained file
    scale: float
    deviation: float  # Hausdorff distance, in the retained file's units
    overlap: float  # the fraction of the two surfaces that coincides
    marks: tuple[DuplicateFlag, ...]
    holds: tuple[ExtraAttribute, ...]  # attributes that the retained file lacks or may differ in
    bytes: int
    is_chosen: bool = False  # whether the user chose to retain it

    @property
    def is_link(self) -> bool:
        """Whether `path` is, or contains, a symbolic link to another file."""
        return DuplicateFlag.LINK in self.marks

    @property
    def freeable(self) -> int:
        """The file's size in bytes if it is an identical copy with no flags, and otherwise 0."""
        return self.bytes if self.relation == Relation.IDENTICAL and not self.marks else 0

    @property
    def remeshed(self) -> int:
        """The file's size in bytes if it has the `REMESHED` flag, and otherwise 0."""
        return self.bytes if DuplicateFlag.REMESHED in self.marks else 0

    @property
    def dependencies(self) -> tuple[Path, ...]:
        """The existing files that `path` refers to, read from disk. Raises BadFileError."""
        return tuple(filter(exists, list_dependencies(self.path)))

    @property
    def units(self) -> str | None:
        """The name of the unit conversion that equals `scale`, if there is one."""
        return find_unit_conversion_name(self.scale)

    @property
    def notes(self) -> list[str]:
        """The member's scale, overlap and flags, as display text."""
        texts = {
            DuplicateFlag.HAS_UNIQUE_ATTRIBUTES: f"holds its own: {', '.join(self.holds)}",
            DuplicateFlag.UNVERIFIED: "may hold more than its geometry",
            DuplicateFlag.REMESHED: "another tessellation can hide a difference",
        }
        flag_notes = [texts.get(flag, str(flag)) for flag in self.marks]
        if self.relation == Relation.SIMILAR:
            flag_notes.insert(0, f"{math.floor(100 * self.overlap)}% coincides")
        return [format_scale(self.scale), *flag_notes] if self.scale != 1 else flag_notes

    def to_json(self) -> dict[str, Any]:
        keys: tuple[str, ...] = (
            "relation",
            "scale",
            "units",
            "deviation",
            "overlap",
            "marks",
            "holds",
        )
        keys += ("bytes", "freeable", "remeshed")
        return Match.to_json(self) | {key: getattr(self, key) for key in keys}


@dataclass(frozen=True)
class DuplicateReport:
    """The duplicate groups of a library."""

    groups: list[list[DuplicateMember]]  # largest first
    unchecked: list[BadFileError]  # candidates that are missing, changed or unreadable
    stopped: bool = False  # if True, the groups are valid but incomplete

    @property
    def freeable(self) -> int:
        """The total bytes that can be freed without losing data."""
        return sum(member.freeable for group in self.groups for member in group)

    @property
    def remeshed(self) -> int:
        """The total bytes of remeshed copies, which must be inspected before they are deleted."""
        return sum(member.remeshed for group in self.groups for member in group)
