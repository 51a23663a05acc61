"""Value types of an index: entries, features, queries and results."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from gluon_car.base.errors import require
from gluon_car.base.messages import Option

_SIZE_RATIO_EPSILON = 1e-5  # absorbs rounding error in the radii of equal shapes


class Entry(NamedTuple):
    """The metadata of one indexed shape file."""

    id: int  # follows the file through renames and edits, and is never given to another
    name: str  # path relative to the library, with forward slashes
    sha256: str
    stat_signature: list[int]
    size: list[float]  # oriented bounding box extents, longest first, in the file's units
    radius: float  # largest distance from the centroid, which is rotation invariant
    # The remaining fields are None in a version 1 index, until its next update.
    unit: float | None  # meters per file unit, if the file declares one
    face_count: int | None  # 0 for a point cloud
    moment_invariants: list[float] | None  # see `geometry.moments`
    # Along the file's X, Y and Z, in its units. None in an older index, until its next update.
    file_extents: list[float] | None = None
    is_missing: bool = False  # its directory is unavailable; it stays until the index is pruned

    @property
    def extents(self) -> list[float]:
        """The extents in `extents_unit`: `file_extents`, or `size` if they are not stored."""
        return convert_extents(self.file_extents or self.size, self.unit)

    @property
    def extents_unit(self) -> str | None:
        """The unit of `extents`: "mm", or None if the file declares no unit."""
        return "mm" if self.unit else None

    @property
    def format(self) -> str:
        """The lowercase file extension, without the dot or a trailing `.gz`."""
        return self.name.lower().removesuffix(".gz").rpartition(".")[2]


class SourceFile(NamedTuple):
    """The identity of a library file at the time it was read."""

    name: str
    sha256: str
    stat_signature: list[int]
    reader_key: str | None  # see `get_reader_key`


class PartFeatures(NamedTuple):
    """One distinct object of a multi-object file. See `Entry` for the shared fields."""

    name: str
    embeddings: dict[str, np.ndarray]
    radius: float
    file_extents: list[float]


@dataclass(frozen=True)
class ShapeFeatures:
    """One shape's embeddings, geometry metadata and preview. See `Entry` for the shared fields."""

    embeddings: dict[str, np.ndarray]  # (V, D) for each encoder name
    size: list[float]
    radius: float
    unit: float | None
    face_count: int
    moment_invariants: list[float]
    upright_rotation: np.ndarray  # (3, 3), from the file's axes to +Z up
    surface_points: np.ndarray  # int8 (P, 3) in the canonical pose, for scan registration
    thumbnail: bytes = field(repr=False)  # PNG
    file_extents: list[float]
    parts: list[PartFeatures] | None = None  # None if they were not extracted
    color_embedding: np.ndarray | None = None  # (D,), SigLIP embedding of the color view
    # The stat signature of each other file that was read or sought, by its path relative to the
    # shape's directory. It is None for a file that does not exist.
    dependencies: dict[str, list[int] | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Words:
    """A text query, such as `Words("office chair")`."""

    text: str


type Query = Path | Words | Entry  # a path names a mesh, a point cloud or an image
type MatchReason = Literal["name", "label", "appearance", "part"]


@dataclass(frozen=True)
class SearchOptions:
    """The result count and the filters of a query."""

    top: int = 10
    size_within: float | None = None  # only for a shape query, since no other has a size
    among: Collection[int] | None = None  # entry IDs to search; None searches all
    labels: Mapping[int, str] = field(default_factory=dict)  # the user's, by entry ID

    def __post_init__(self) -> None:
        require(self.top >= 1, t"{Option('top')} must be at least 1, got {self.top}")
        require_non_negative("size_within", self.size_within)


@dataclass(frozen=True, slots=True)
class Match:
    """An indexed shape, with its distance (0 to 2) from a query."""

    path: Path
    distance: float
    size: list[float]  # as in `Entry`
    id: int  # the entry ID
    extents: list[float] = field(default_factory=list)  # along the file's X, Y and Z
    unit: str | None = None  # of `extents`: "mm", or None if the file declares no unit
    matched: list[MatchReason] = field(default_factory=list)
    object: str | None = None  # the name of the matching object in a multi-object file
    missing: bool = False  # whether the file is no longer at `path`

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "distance": self.distance,
            "size": self.size,
            "extents": self.extents,
            "unit": self.unit,
            "matched": self.matched,
            **({} if self.object is None else {"object": self.object}),
            "missing": self.missing,
        }


@dataclass(frozen=True)
class SearchResult:
    """The matches of one query."""

    query: str  # the query's path or text
    matches: list[Match]  # nearest first
    close_count: int  # the number of leading matches that pass the similarity threshold
    precision: str  # the encoder's inference precision, such as "int8"
    size: list[float] | None = None  # of a shape query, as are `extents` and `unit`
    thumbnail: bytes | None = field(default=None, repr=False)  # PNG of a shape or image query
    extents: list[float] | None = None
    unit: str | None = None

    @property
    def close(self) -> bool:
        """Whether the best match passes the similarity threshold."""
        return self.close_count > 0

    def to_json(self) -> dict[str, Any]:
        return {
            "query": self.query,
            "size": self.size,
            "extents": self.extents,
            "unit": self.unit,
            "precision": self.precision,
            "close": self.close,
            "close_count": self.close_count,
            "matches": [match.to_json() for match in self.matches],
        }


class Embeddings(NamedTuple):
    """One encoder's embeddings of every indexed shape."""

    paths: list[Path]
    array: np.ndarray  # float32 (shapes, vectors per shape, dimension), L2-normalized


def convert_extents(file_extents: list[float], unit: float | None) -> list[float]:
    """Return `file_extents` in millimeters, given `unit` in meters per file unit.

    If `unit` is None, the extents are unchanged.
    """
    return [extent * (unit * 1000 if unit else 1) for extent in file_extents]


def require_non_negative(option_name: str, value: float | None) -> None:
    """Raise UserError unless `value`, of the keyword `option_name`, is None or at least 0."""
    require(value is None or value >= 0, t"{Option(option_name)} must be non-negative, got {value}")


def compute_size_mask(radii: np.ndarray, radius: float, size_within: float | None) -> np.ndarray:
    """Return a mask (N,) of the `radii` within a factor of 1 + `size_within` of `radius`.

    A `size_within` of None accepts every radius.
    """
    if size_within is None:
        return np.ones(len(radii), bool)
    require_non_negative("size_within", size_within)
    max_ratio = (1 + size_within) * (1 + _SIZE_RATIO_EPSILON)
    return np.maximum(radii / radius, radius / radii) <= max_ratio
