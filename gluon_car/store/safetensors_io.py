"""Versioned, checksummed safetensors files of named arrays and a description string.

Unlike pickle, the format cannot execute code when it is loaded.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from gluon_car.base.atomic_write import replace_atomically
from gluon_car.base.errors import UserError, require

FORMAT_VERSIONS = {"model": 2, "checkpoint": 1, "onnx model": 2}  # the current version, by kind


def create_metadata(kind: str, description: str) -> dict[str, str]:
    """Return the header entries for a file of `kind`, a key of FORMAT_VERSIONS."""
    return {
        "format": f"gluon-car {kind}",
        "version": str(FORMAT_VERSIONS[kind]),
        "description": description,
    }


def get_description(metadata: dict[str, str], kind: str, source_name: object) -> str:
    """Return the description in `metadata`.

    Raises UserError, naming `source_name`, unless the file is of `kind` and a supported version.
    """
    require(
        metadata.get("format") == f"gluon-car {kind}",
        f"{source_name} is not a gluon-car {kind}: expected the format 'gluon-car {kind}' in its "
        f"header, got {metadata.get('format')!r}",
    )
    version = metadata.get("version", "")
    require(
        version.isdecimal() and "description" in metadata,
        f"{source_name} is corrupt: expected an integer version and a description in its header, "
        f"got version {version!r} and the keys {', '.join(metadata)}",
    )
    require(
        int(version) <= FORMAT_VERSIONS[kind],
        f"{source_name} has format version {version}, from a newer gluon-car; "
        f"expected at most {FORMAT_VERSIONS[kind]}",
        "upgrade to open it",
    )
    return metadata["description"]


def write_tensor_file(
    path: Path, kind: str, description: str, arrays: dict[str, np.ndarray]
) -> None:
    """Write `arrays` and `description` to `path` atomically. Raises OSError on failure."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = create_metadata(kind, description)
    metadata["crc32"] = _compute_checksum(description, arrays)
    with replace_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # safetensors may restrict the permissions
        try:
            # A single entry keeps the file reproducible: safetensors orders several at random.
            safetensors.numpy.save_file(arrays, temporary_path, {"gluon-car": json.dumps(metadata)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        temporary_path.chmod(mode)


def read_tensor_file(
    path: Path, kind: str, *, load_arrays: bool = True, source_name: object = None
) -> tuple[str, dict[str, np.ndarray]]:
    """Return the description and the arrays in the file at `path`, which must be of `kind`.

    Without `load_arrays`, only the header is read and the checksum is not verified. Raises
    UserError, naming `source_name` (by default `path`), if the file is invalid.
    """
    source_name = source_name or path
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {}).get("gluon-car", "{}"))
            description = get_description(metadata, kind, source_name)
            if not load_arrays:
                return description, {}
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(
            f"{source_name} is corrupt, truncated or not a gluon-car {kind} ({error})"
        ) from error
    checksum = _compute_checksum(description, arrays)
    require(
        metadata.get("crc32") == checksum,
        f"{source_name} is corrupt: expected checksum {metadata.get('crc32')}, got {checksum}",
        "copy or download it again",
    )
    return description, arrays


def _compute_checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(description.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
