"""The retention policy: which file of a group to suggest retaining."""

import math
from typing import Any

from gluon_car.library.duplicates.files import Candidate, GeometryMetadata
from gluon_car.shapes import ExtraAttribute

_ERROR_BUCKET_RATIO = 1.05  # surface errors in the same bucket tie, so that later rules decide


def compute_retention_key(candidate: Candidate) -> tuple[Any, ...]:
    """Return the sort key of `candidate`; the smallest is retained. See docs/duplicates.md."""
    file, metadata = candidate
    return (
        file.is_symlink,
        ExtraAttribute.EXACT_SURFACES not in metadata.extra_attributes,
        -len(metadata.extra_attributes),
        _compute_error_bucket(metadata),
        round(math.log10(metadata.quantization_error)),
        not metadata.has_outward_winding,
        file.is_archive_member,
        file.has_symlink_parent,
        metadata.is_geometry_only,
        metadata.unit is None,
        not metadata.is_axis_aligned,
        len(file.path.name),  # `part.stl` before `part (1).stl`
        len(file.path.parts),
        len(file.entry.name),  # `kit/part.stl` before `kit copy/part.stl`
        file.entry.name,
    )


def is_finer(candidate: Candidate, other: Candidate) -> bool:
    """Return whether `candidate` has a smaller surface error than `other`."""
    return _compute_error_bucket(candidate.metadata) < _compute_error_bucket(other.metadata)


def _compute_error_bucket(metadata: GeometryMetadata) -> int:
    """Return the logarithmic bucket of `metadata`'s surface error (subdivision invariant)."""
    surface_error = metadata.mean_chord_error + metadata.quantization_error
    return round(math.log(surface_error, _ERROR_BUCKET_RATIO))
