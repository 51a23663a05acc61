"""Writes that are whole or absent."""

import csv
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gluon_car.base.errors import UserError, require

_PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes `path`'s place only if the block succeeds."""
    # A folder, since some writers make temporary files of their own beside the one they are given.
    with _scratch_beside(path) as folder:
        folder.mkdir()
        yield folder / "file"
        _put_in_place(folder / "file", path, durable)


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    with _scratch_beside(path) as scratch:
        scratch.write_bytes(data)
        _put_in_place(scratch, path, durable)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left. The caller must hold the folder's lock."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}{_PARTIAL}"):
        _remove(path)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    write_bytes(path, csv_bytes(rows))


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    """Rows in which a spreadsheet takes no name for a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell) else cell
         for cell in row]
        for row in rows
    )  # fmt: skip
    return text.getvalue().encode(errors="replace")


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        _remove(scratch)


def _put_in_place(scratch: Path, path: Path, durable: bool) -> None:
    if durable:
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
    scratch.replace(path)


def _remove(scratch: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()


# One rule for every output.
#
# An input is never replaced. A command may replace its own earlier report. Anything else needs
# `--force`.


type Recogniser = Callable[[Path], bool]  # whether this command wrote an existing file


def check_output(
    path: Path,
    is_ours: Recogniser | None = None,
    inputs: Iterable[str | Path] = (),
    force: bool = False,
) -> None:
    """Refuse to write `path` if that would lose something. Call it before the work starts."""
    if not path.exists():
        return
    require(path.is_file(), f"{path} is a folder or a device; give the name of a file")
    for source in map(Path, inputs):
        require(
            not (source.exists() and source.samefile(path)),
            f"{path} is an input of this command, and is never replaced; give another name",
        )
    require(
        force or (is_ours and is_ours(path)),
        f"{path} exists, and is not this command's earlier output; give another name, or add "
        "--force to replace it",
    )


def marked(mark: str) -> Recogniser:
    """Recognises a file that has this text near its start."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return mark.encode() in file.read(4096)

    return is_ours
