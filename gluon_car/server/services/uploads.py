"""Temporary storage and validation of uploaded query files."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from gluon_car.base.errors import BadFileError, FormatError, UserError
from gluon_car.base.messages import Interface
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes.file_access import get_external_dependencies
from gluon_car.shapes.formats.registry import get_format, get_format_suffix
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.zip_archives import is_archive

MAX_UPLOAD_BYTES = 256 << 20
_SUFFIX_PATTERN = re.compile(r"(\.[a-z0-9]{1,12})?(\.gz)?\Z", re.IGNORECASE | re.ASCII)


class UploadStore:
    """Stores each upload in a "<pid>-..." subdirectory of `directory` until its request ends."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(0o700, parents=True, exist_ok=True)
        for subdirectory in directory.glob("[0-9]*-*"):  # a killed server leaves its uploads
            if not psutil.pid_exists(int(subdirectory.name.partition("-")[0])):
                shutil.rmtree(subdirectory, ignore_errors=True)

    @contextmanager
    def reserve_path(self, upload_name: str) -> Iterator[Path]:
        """Yield a temporary path with the extension of `upload_name`, and delete it on exit.

        A BadFileError from the block is raised again with `upload_name` as its file name.
        """
        match = _SUFFIX_PATTERN.search(upload_name)
        with tempfile.TemporaryDirectory("", f"{os.getpid()}-", self._directory) as directory:
            path = Path(directory, f"upload{match[0] if match else ''}")
            try:
                yield path
            except BadFileError as error:
                _, cause, remediation = error.args
                text = UserError(cause, remediation).format(Interface.PAGE)
                # Third-party readers quote the path in their errors, so it must be redacted.
                raise BadFileError(upload_name, text.replace(str(path), upload_name)) from None


def validate_upload(path: Path) -> None:
    """Raise BadFileError if `path` is an archive or references external files."""
    with wrap_file_errors(path):
        if is_archive(path):
            raise FormatError("expected a single shape or image, got an archive; extract it first")
        format_spec = get_format(path)
        can_have_dependencies = format_spec and format_spec.dependency_finder
        if can_have_dependencies and (paths := run_in_subprocess(_list_referenced_files, path)):
            raise FormatError(
                f"expected no references to external files, got {len(paths):,}; "
                "upload a self-contained format such as GLB"
            )


def _list_referenced_files(path: Path) -> list[Path]:
    """Return the external files that reading `path` would open on the server's file system."""
    if get_format_suffix(path) in (".gltf", ".glb"):
        from gluon_car.shapes.formats.gltf_buffers import list_buffer_files

        return list_buffer_files(path)
    return get_external_dependencies(path)
