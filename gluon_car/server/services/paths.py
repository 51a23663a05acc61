"""The locations of a library's index and other state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.base.paths import get_canonical_path, get_data_directory
from gluon_car.library.annotations.location import get_state_directory
from gluon_car.library.index import Index


@dataclass(frozen=True)
class WorkspacePaths:
    library_directory: Path
    index_directory: Path
    state_directory: Path  # this library's subdirectory of the user's data directory

    @classmethod
    def resolve_directories(cls, library: str | Path | None, index: str | Path | None) -> Self:
        """Resolve and validate the `library` and `index` directories, without writing to disk.

        If `library` is None, its path is read from `index`, and it need not be mounted.
        """
        library_directory = get_canonical_path(_resolve_library_directory(library, index))
        state_directory = get_state_directory(library_directory)
        require(
            not get_canonical_path(state_directory).is_relative_to(library_directory),
            f"the data directory {get_data_directory()} is inside the library {library_directory}, "
            "which is read-only",
            "serve a subdirectory, or set GLUON_CAR_DATA to a directory outside the library",
        )
        index_directory = (
            state_directory / "index"
            if index is None
            else get_canonical_path(Path(index).expanduser())
        )
        require(
            not index_directory.is_relative_to(library_directory),
            t"{Option('index')} {index} is inside the library {library_directory}, "
            t"which is read-only",
            "choose a directory outside it",
        )
        require(
            not index_directory.is_file(),
            t"{Option('index')} must be a directory, got the file {index}",
        )
        return cls(library_directory, index_directory, state_directory)


def _resolve_library_directory(library: str | Path | None, index: str | Path | None) -> Path:
    if library is not None:
        directory = Path(library).expanduser().resolve()
        require(
            directory.is_dir(),
            f"expected the library to be an existing directory, got {library}",
            "check that it is mounted",
        )
        return directory
    if index is None:
        raise UserError(t"expected a library directory or {Option('index')}, got neither")
    with Index(index) as opened_index:
        directory = opened_index.library
    require(
        directory.is_absolute(),
        f"expected a library directory, got none, and the index {index} does not store one yet",
        "specify the library directory",
    )
    return directory
