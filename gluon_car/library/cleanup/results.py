"""The result types of a cleanup. Field names and reason values appear in JSON."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal


class MoveReason(StrEnum):
    SAME_DIRECTORY = "same directory"  # as its keeper
    REVIEWED = "reviewed"  # the user chose the keeper of its group
    COPIED_DIRECTORY = "copied directory"  # a retained directory has a copy of all its siblings
    DEPENDENCY = "dependency"  # only files that move refer to it


@dataclass(frozen=True)
class FileMove:
    """One move to the trash. Paths are relative to the library, with forward slashes."""

    path: str
    reason: MoveReason
    bytes: int
    sha256: str  # as indexed
    keeper: str | None = None  # None for a dependency
    keeper_sha256: str | None = None
    used_by: list[str] = field(default_factory=list)  # the files that refer to a dependency


@dataclass(frozen=True)
class UnmovedFile:
    path: str  # relative to the library
    cause: str


@dataclass(frozen=True)
class CleanupResult:
    """The planned, applied or undone moves of one cleanup, and the files that were not moved."""

    action: Literal["plan", "apply", "undo"]
    library: Path
    trash: Path
    moves: list[FileMove]
    kept: list[UnmovedFile] = field(default_factory=list)  # freeable, but not part of the plan
    failed: list[UnmovedFile] = field(default_factory=list)  # planned, but not moved
    interrupted: bool = False  # whether a plan continues an unfinished cleanup

    @property
    def bytes(self) -> int:
        return sum(move.bytes for move in self.moves)

    def to_json(self) -> dict[str, Any]:
        paths = {"library": str(self.library), "trash": str(self.trash)}
        return asdict(self) | paths | {"bytes": self.bytes}
