"""Validation of a candidate's file against its entry, and measurement of its geometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from gluon_car.base.errors import BadFileError
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.geometry import tolerances
from gluon_car.geometry.comparison.large_meshes import LargeMesh, is_large_mesh
from gluon_car.geometry.decimation import decimate_mesh
from gluon_car.geometry.moments import compute_moment_invariants
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.geometry.units import SizeReference, compute_axis_aligned_fraction
from gluon_car.geometry.winding import measure_winding
from gluon_car.library.types import Entry
from gluon_car.shapes import Mesh, Shape, get_reader_version, read_shape
from gluon_car.shapes.file_access import (
    compute_content_hash,
    get_disk_path,
    get_file_size,
    get_stat_signature,
)
from gluon_car.shapes.formats.registry import get_format_suffix
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.memory_budget import estimate_working_bytes, reserve_memory

MIN_AXIS_ALIGNED_FRACTION = 0.02
_MODIFIED_MESSAGE = "file has changed since it was indexed"
_SURFACE_BYTES_PER_FACE = 600  # peak, to prepare and compare a surface


class IndexView(Protocol):
    """The members of `Index` that duplicate detection uses."""

    @property
    def folder(self) -> Path: ...

    @property
    def library(self) -> Path: ...

    def list_entries(self) -> Sequence[Entry]: ...

    def list_skipped_files(self) -> list[BadFileError]: ...

    def compute_distances(self, entry: Entry, other_entries: Sequence[Entry]) -> np.ndarray: ...


class GeometryMetadata(NamedTuple):
    """Properties that depend only on a file's content. They are cached in this field order."""

    moment_invariants: list[float]
    unit: float | None  # meters per file unit, if declared
    source_unit: float | None  # see `Shape`
    extra_attributes: Sequence[str]
    is_geometry_only: bool
    tessellation_error: float  # `Tessellation.relative_error`
    mean_chord_error: float  # as a fraction of the diameter
    quantization_error: float  # of the coordinates, as a fraction of the diameter
    is_axis_aligned: bool  # whether some of its faces are perpendicular to the coordinate axes
    repeated_edge_count: int  # see `measure_winding`
    relative_volume: float  # the signed volume, over the area and the bounding radius

    @property
    def has_outward_winding(self) -> bool:
        is_inverted = self.relative_volume <= -tolerances.WINDING_VOLUME_TOLERANCE
        return not (self.repeated_edge_count or is_inverted)


def compute_file_key(name: str, sha256: str) -> str:
    """Return a cache key from `sha256`, and the format and reader version of the file `name`."""
    path = Path(name)
    return compute_fingerprint([sha256, get_format_suffix(path), get_reader_version(path)])


def compute_content_key(entry: Entry) -> str:
    return compute_file_key(entry.name, entry.sha256)


@dataclass(frozen=True, slots=True)
class VerifiedFile:
    """A library file whose content matched its entry when it had `stat_signature`."""

    entry: Entry
    path: Path
    content_key: str
    stat_signature: list[int]
    size_bytes: int
    modified_ns: int
    inode_key: tuple[int, int, str]  # device, inode and archive member; equal for all links
    is_symlink: bool
    has_symlink_parent: bool
    has_hard_links: bool
    is_archive_member: bool

    @classmethod
    def from_entry(cls, library: Path, entry: Entry) -> Self:
        """Verify the file of `entry`. Raises BadFileError if it is missing or has changed."""
        path = library / entry.name
        with wrap_file_errors(path):
            disk_path = get_disk_path(path)
            if not disk_path.exists():
                raise BadFileError(path, "file is missing")
            signature, status = get_stat_signature(path), disk_path.stat()
            if signature != entry.stat_signature and compute_content_hash(path) != entry.sha256:
                raise BadFileError(path, _MODIFIED_MESSAGE)
            return cls(
                entry=entry,
                path=path,
                content_key=compute_content_key(entry),
                stat_signature=signature,
                size_bytes=get_file_size(path),
                modified_ns=status.st_mtime_ns,
                inode_key=(status.st_dev, status.st_ino, str(path).removeprefix(str(disk_path))),
                is_symlink=disk_path.is_symlink(),
                has_symlink_parent=disk_path.parent.resolve() != disk_path.parent,
                has_hard_links=status.st_nlink > 1,
                is_archive_member=disk_path != path,
            )

    def require_unchanged(self) -> None:
        """Raise BadFileError if the file has changed since it was verified."""
        with wrap_file_errors(self.path):
            if get_stat_signature(self.path) != self.stat_signature:
                raise BadFileError(self.path, _MODIFIED_MESSAGE)

    @property
    def is_large(self) -> bool:
        return (self.entry.face_count or 0) > tolerances.LARGE_MESH_FACE_COUNT

    def estimate_working_bytes(self) -> int:
        """Return the approximate peak memory to read the file and compare its surface."""
        face_count = self.entry.face_count or 0
        return max(estimate_working_bytes(self.path), face_count * _SURFACE_BYTES_PER_FACE)

    def load_shape(self) -> Shape:
        """Return the file's shape. Raises BadFileError if the file is unreadable or has changed."""
        shape = read_shape(self.path)
        self.require_unchanged()  # otherwise results would be cached under the wrong content key
        return shape

    def load_surface(self, max_face_count: int | None = None) -> PreparedSurface:
        """Return the file's surface, decimated to `max_face_count` faces. Raises BadFileError."""
        with reserve_memory(self.estimate_working_bytes()), wrap_file_errors(self.path):
            shape = self.load_shape()
            if max_face_count and isinstance(shape, Mesh):
                shape = decimate_mesh(shape, max_face_count)
            return PreparedSurface(shape)

    def measure_geometry(self) -> GeometryMetadata:
        """Read the file and return its metadata. Raises BadFileError."""
        # A MemoryError for one file must not end the run.
        with reserve_memory(self.estimate_working_bytes()), wrap_file_errors(self.path):
            shape = self.load_shape()
            if is_large_mesh(shape):
                mesh = LargeMesh(shape)
                errors = *mesh.estimate_tessellation_errors(), mesh.quantization_error
            else:
                surface = PreparedSurface(shape)
                errors = (
                    surface.tessellation.relative_error,
                    surface.tessellation.mean_chord_error,
                    surface.quantization_error,
                )
            is_axis_aligned = compute_axis_aligned_fraction(shape) > MIN_AXIS_ALIGNED_FRACTION
            stored_invariants = self.entry.moment_invariants if self.is_large else None
            repeated_edge_count, volume_per_area = measure_winding(shape)
            return GeometryMetadata(
                moment_invariants=stored_invariants or compute_moment_invariants(shape),
                unit=shape.unit,
                source_unit=shape.source_unit,
                extra_attributes=sorted(shape.extras),
                is_geometry_only=shape.is_geometry_only,
                tessellation_error=errors[0],
                mean_chord_error=errors[1],
                quantization_error=errors[2],
                is_axis_aligned=is_axis_aligned,
                repeated_edge_count=repeated_edge_count,
                relative_volume=volume_per_area / self.entry.radius,
            )


class Candidate(NamedTuple):
    """A measured file that may have a duplicate."""

    file: VerifiedFile
    metadata: GeometryMetadata

    @property
    def size_reference(self) -> SizeReference:
        return SizeReference(self.file.entry.radius, self.metadata.unit, self.metadata.source_unit)
