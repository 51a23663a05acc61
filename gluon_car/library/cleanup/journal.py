"""Cleanup journals. Each cleanup has a numbered subdirectory of the trash, with one journal file.

A journal is written before the first move, and each move is an atomic rename. After an
interruption, the completed moves are therefore those whose file exists in the trash.
"""

import json
import os
import stat
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Self

from gluon_car.base.atomic_write import remove_partial_files, write_json
from gluon_car.base.errors import UserError, require
from gluon_car.library.cleanup.results import FileMove, MoveReason

TRASH_DIRECTORY_NAME = ".gluon-car-trash"  # hidden, so it is never indexed
_FORMAT_VERSION = 1
_PENDING_NAME, _APPLIED_NAME = "pending.json", "applied.json"


@dataclass
class Journal:
    """The planned moves of one cleanup of `library`."""

    library: Path
    directory: Path
    moves: list[FileMove]
    file_ids: dict[str, str]  # of the moved shapes, by path
    is_pending: bool = True  # until the cleanup has finished

    @classmethod
    def create_next(cls, library: Path) -> Self:
        """Return an empty, unwritten journal for `library` with the next sequence number."""
        number = max(map(_get_sequence_number, _list_cleanup_directories(library)), default=0) + 1
        return cls(library, library / TRASH_DIRECTORY_NAME / str(number), [], {})

    @classmethod
    def load_latest(cls, library: Path) -> Self | None:
        """Return the newest journal of `library`, or None. Raise UserError if it is corrupt."""
        for directory in sorted(
            _list_cleanup_directories(library), key=_get_sequence_number, reverse=True
        ):
            for path in (directory / _PENDING_NAME, directory / _APPLIED_NAME):
                if path.exists():
                    return cls(library, directory, *_read_journal(path), path.name == _PENDING_NAME)
        return None

    def get_trash_path(self, move: FileMove) -> Path:
        return self.directory / "files" / move.path

    def list_trashed_moves(self) -> list[FileMove]:
        return [move for move in self.moves if os.path.lexists(self.get_trash_path(move))]

    def write_file(self) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)  # its files may have been private
        moves = list(map(asdict, self.moves))
        content = {"version": _FORMAT_VERSION, "moves": moves, "file_ids": self.file_ids}
        write_json(self.directory / _PENDING_NAME, content)
        if sys.platform == "win32":  # where a leading dot does not hide a directory
            import ctypes

            trash_directory = str(self.directory.parent)
            ctypes.windll.kernel32.SetFileAttributesW(trash_directory, stat.FILE_ATTRIBUTE_HIDDEN)

    def mark_applied(self) -> None:
        (self.directory / _PENDING_NAME).replace(self.directory / _APPLIED_NAME)

    def remove_file(self) -> None:
        """Delete the journal file, and the trash directories that are empty."""
        remove_partial_files(self.directory)
        for directory, _, _ in self.directory.walk(top_down=False):
            with suppress(OSError):
                directory.rmdir()
        (self.directory / (_PENDING_NAME if self.is_pending else _APPLIED_NAME)).unlink()
        with suppress(OSError):
            self.directory.rmdir()
            self.directory.parent.rmdir()


def _list_cleanup_directories(library: Path) -> list[Path]:
    return [path for path in (library / TRASH_DIRECTORY_NAME).glob("*/") if path.name.isdecimal()]


def _get_sequence_number(directory: Path) -> int:
    return int(directory.name)


def _read_journal(path: Path) -> tuple[list[FileMove], dict[str, str]]:
    try:
        content = json.loads(path.read_bytes())
        require(
            content["version"] <= _FORMAT_VERSION,
            f"the cleanup journal {path} has format version {content['version']}, from a newer "
            f"gluon-car; expected at most {_FORMAT_VERSION}",
            "upgrade gluon-car to open it",
        )
        moves = [
            FileMove(**move | {"reason": MoveReason(move["reason"])}) for move in content["moves"]
        ]
        for name in (PurePath(move.path) for move in moves):
            if name.anchor or ".." in name.parts:
                raise ValueError(f"expected a relative path inside the library, got {name}")
        return moves, dict(content["file_ids"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"the cleanup journal {path} is corrupt ({error})",
            f"move the files in {path.parent / 'files'} to the library, then delete the journal",
        ) from error
