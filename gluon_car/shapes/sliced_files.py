"""Detection of sliced 3MF files, which hold a printer's G-code and no mesh."""

import zipfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gluon_car.base.errors import FormatError
from gluon_car.shapes import file_access, zip_archives

_MAX_EMPTY_MODEL_BYTES = 1 << 20


def is_sliced_3mf(path: Path) -> bool:
    """Return whether the 3MF file at `path` has G-code and no mesh; False if it is unreadable.

    An archive member requires decompression, so it is opened only if its name contains `.gcode`.
    """
    if file_access.is_archive_member(path) and ".gcode" not in path.name.lower():
        return False
    with suppress(OSError, FormatError, ValueError, NotImplementedError, zipfile.BadZipFile):
        file_access.validate_file_size(path)
        return _has_only_gcode_cached(path.absolute(), *file_access.get_stat_signature(path))
    return False


def has_only_gcode(zip_file: zipfile.ZipFile) -> bool:
    """Return whether the 3MF package `zip_file` has a G-code part, and no model with vertices."""
    entries = zip_file.infolist()
    if not any(entry.filename.lower().endswith((".gcode", ".bgcode")) for entry in entries):
        return False
    models = [entry for entry in entries if entry.filename.lower().endswith(".model")]
    if sum(entry.file_size for entry in models) > _MAX_EMPTY_MODEL_BYTES:
        return False
    for entry in models:
        with zip_archives.open_entry(zip_file, entry) as stream:
            if b"vertex" in stream.read():
                return False
    return True


@lru_cache(1 << 16)  # a watched library is listed repeatedly
def _has_only_gcode_cached(path: Path, *_stat_signature: int) -> bool:
    with file_access.extract_to_disk(path) as disk_path, zipfile.ZipFile(disk_path) as zip_file:
        return has_only_gcode(zip_file)
