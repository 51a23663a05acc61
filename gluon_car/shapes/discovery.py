"""Discovery of the shape files in a directory tree, including the members of zip archives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gluon_car.base.errors import BadFileError
from gluon_car.base.paths import walk_files
from gluon_car.shapes.loader import is_shape_file, wrap_file_errors
from gluon_car.shapes.unsupported_files import UnsupportedFiles
from gluon_car.shapes.zip_archives import is_archive, list_members


@dataclass
class ShapeListing:
    """The shape files in a directory tree, and counts of its other files."""

    shapes: list[Path] = field(default_factory=list)  # in natural sort order
    unsupported_files: UnsupportedFiles = field(default_factory=UnsupportedFiles)


def list_shapes(root: Path, errors: list[BadFileError] | None = None) -> ShapeListing:
    """List the shape files under `root`, recursively.

    A directory or archive that cannot be listed adds a BadFileError to `errors`. If `errors` is
    None, the error is raised.
    """
    listing = ShapeListing()
    for file_path in walk_files(root, errors):
        try:
            paths = list(expand_archive(file_path)) if is_archive(file_path) else [file_path]
        except BadFileError as error:
            if errors is None:
                raise
            errors.append(error)
            continue
        for path in paths:
            if is_shape_file(path):
                listing.shapes.append(path)
            else:
                listing.unsupported_files.add(path)
    return listing


def expand_archive(path: Path) -> Iterator[Path]:
    """Yield the members of the zip archive `path`, or `path` itself if it is not an archive.

    Raises BadFileError if the archive cannot be listed.
    """
    with wrap_file_errors(path):
        yield from list_members(path) if is_archive(path) else [path]
