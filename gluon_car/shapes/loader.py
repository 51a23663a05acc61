"""Shape loading: dispatch to the reader of a file's format, and add the file name to errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gluon_car.base.errors import BadFileError, FormatError
from gluon_car.shapes import file_access
from gluon_car.shapes.formats.registry import (
    FORMATS,
    FormatSpec,
    get_format,
    get_format_suffix,
    import_function,
)
from gluon_car.shapes.sliced_files import is_sliced_3mf
from gluon_car.shapes.structures import Shape
from gluon_car.shapes.textures import TextureLoader
from gluon_car.shapes.unsupported_files import get_conversion_advice, get_extension
from gluon_car.shapes.zip_archives import is_archive, list_members

_AMBIGUOUS_SUFFIXES = (".txt", ".csv", ".asc")  # also used for notes, lists and PGP signatures
_SNIFF_BYTES = 1 << 16
_SIGNATURE_BYTES = 256


def is_shape_file(path: Path) -> bool:
    """Return whether `path` has a supported suffix and, for an ambiguous one, shape content."""
    suffix = get_format_suffix(path)
    if suffix == ".3mf":
        return not is_sliced_3mf(path)
    if suffix not in _AMBIGUOUS_SUFFIXES:
        return suffix in FORMATS
    from gluon_car.shapes.formats.tables.reader import is_point_table

    try:
        if not file_access.exists(path):
            return False
        return is_point_table(file_access.read_prefix(path, _SNIFF_BYTES))
    except OSError, FormatError:
        return True  # `read_shape` reports the error


@contextmanager
def wrap_file_errors(name: object) -> Iterator[None]:
    """Convert FormatError, OSError and MemoryError to a BadFileError for the file `name`."""
    try:
        yield
    except FormatError as error:
        raise BadFileError(name, error.message) from error
    except OSError as error:
        raise BadFileError(name, f"cannot read file: {error.strerror or error}") from error
    except MemoryError as error:
        raise BadFileError(name, "out of memory while processing the file") from error


def read_shape(path: str | Path) -> Shape:
    """Read the file at `path` and return a Mesh, or a PointCloud if it has no faces.

    `path` may name a member of a zip archive (`kit.zip/part.stl`), or an archive that contains
    exactly one shape. Raises BadFileError if the file is unreadable, invalid or too large.
    """
    return _read_file(Path(path), None)


def read_colored_shape(path: str | Path, library_root: str | Path | None = None) -> Shape:
    """Return `read_shape(path)` with its `appearance`, which is None if it has no colors.

    No texture outside `library_root`, by default the directory of `path`, is read. A missing or
    corrupt texture is omitted. Raises BadFileError as `read_shape` does.
    """
    path = Path(path)
    return _read_file(path, Path(library_root or file_access.get_disk_path(path).parent))


def _read_file(path: Path, library_root: Path | None) -> Shape:
    """Read the shape at `path`, with its appearance unless `library_root` is None."""
    with wrap_file_errors(path), np.errstate(all="ignore"):  # non-finite values are dropped
        if is_archive(path):
            return _read_file(_find_single_shape(path), library_root)
        format_spec = _require_format(path)
        source: Path | file_access.Buffer
        if format_spec.takes_path:
            validate_shape_file(source := path)
        else:
            source = file_access.read_bytes(path)
            _validate_signature(source[:_SIGNATURE_BYTES])
        reader = import_function(format_spec.reader)
        if library_root is None or not format_spec.has_colors:
            return reader(source)
        texture_loader = TextureLoader(path, library_root)
        shape = reader(source, texture_loader)
        return replace(shape, texture_paths=tuple(texture_loader.accessed_paths))


def validate_shape_file(path: Path) -> None:
    """Check the suffix, size and first bytes of `path`. Raises FormatError or OSError."""
    _require_format(path)
    file_access.validate_file_size(path)
    _validate_signature(file_access.read_prefix(path, _SIGNATURE_BYTES))


def _find_single_shape(archive_path: Path) -> Path:
    shape_paths = list(filter(is_shape_file, list_members(archive_path)))
    if not shape_paths:
        raise FormatError("archive contains no meshes or point clouds, expected 1")
    if len(shape_paths) > 1:
        raise FormatError(
            f"archive contains {len(shape_paths)} shapes, expected 1; "
            f"specify a member, such as {shape_paths[0]}"
        )
    return shape_paths[0]


def _require_format(path: Path) -> FormatSpec:
    if format_spec := get_format(path):
        return format_spec
    file_access.get_file_size(path)  # report a missing file before an unknown suffix
    extension = get_extension(path)
    if advice := get_conversion_advice(path):
        raise FormatError(f"unsupported format {extension!r}; {advice}")
    raise FormatError(f"unknown format {extension!r}: expected one of {' '.join(FORMATS)}")


def _validate_signature(prefix: bytes) -> None:
    """Raise FormatError if a file that starts with `prefix` is a common kind of non-shape file."""
    if not prefix:
        raise FormatError("file is empty: expected a mesh or a point cloud")
    if re.match(rb"\W*<(!doctype html|html)", prefix, re.IGNORECASE):
        raise FormatError(
            "file is an HTML page, probably from a failed download: expected a mesh or a point "
            "cloud; download it again"
        )
    if prefix.startswith(b"\x1f\x8b\x08"):
        raise FormatError("file is gzip-compressed; add .gz to its name")
    if prefix.startswith(b"version https://git-lfs"):
        raise FormatError("file is a Git LFS pointer; run `git lfs pull`")
