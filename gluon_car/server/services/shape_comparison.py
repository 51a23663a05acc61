"""A shape's revisions, and the comparison of any two shapes in the viewer."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.library.types import Entry
from gluon_car.server.services import previews
from gluon_car.server.services.duplicates import DuplicateService
from gluon_car.server.services.shape_files import ShapeFileService
from gluon_car.server.services.shapes import ShapeRepository, ShapeSummary, get_millimeters_per_unit
from gluon_car.shapes import read_shape
from gluon_car.shapes.file_access import get_disk_path
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.structures import replace_vertices

if TYPE_CHECKING:
    from gluon_car.geometry.comparison.results import Comparison


@dataclass(frozen=True)
class ShapeRevision:
    shape: ShapeSummary
    modified: float | None  # the file's modification time, in seconds since 1970
    overlap: float | None  # with the requested shape; None for that shape itself
    deviation: float | None  # in the `unit` of the requested shape


@dataclass(frozen=True)
class ShapeRevisions:
    revisions: list[ShapeRevision]  # newest first, including the requested shape; or empty


@dataclass(frozen=True)
class ShapeComparison:
    """The result of `compare`. Lengths are in the `unit` of `first`."""

    first: ShapeSummary
    second: ShapeSummary
    relation: str
    scale: float
    deviation: float
    overlap: float
    color_range: float  # the distance at the end of the color scale
    colors: list[str]  # evenly spaced stops from a distance of 0


class _RenderedComparison(NamedTuple):
    comparison: Comparison
    color_range: float  # in the first file's units
    geometries: list[bytes]  # of the first and the second shape


class ComparisonService:
    """Compares indexed shapes by key. Each method raises NotFoundError for an unknown key."""

    def __init__(
        self, repository: ShapeRepository, files: ShapeFileService, duplicates: DuplicateService
    ) -> None:
        self._repository, self._files, self._duplicates = repository, files, duplicates
        self._lock = threading.Lock()  # concurrent requests for a pair share one computation
        self._compute_comparison_cached = lru_cache(2)(self._compute_comparison)

    def list_revisions(self, key: str) -> ShapeRevisions:
        from gluon_car.library.duplicates.revisions import find_revisions

        entry, stack_ids = self._repository.get_entry(key), self._duplicates.get_stack_ids()
        # Only each stack's representative is a candidate. The shape's own stack is excluded.
        others = [
            other
            for other in self._repository.get_listing().entries
            if stack_ids.get(other.id, other.id) == other.id != stack_ids.get(entry.id)
            and not other.is_missing
        ]
        if not (matches := find_revisions(self._repository.index, entry, others)):
            return ShapeRevisions([])
        own_summary, *summaries = self._repository.summarize_entries(
            [entry, *(revision.entry for revision in matches)]
        )
        revisions = [ShapeRevision(own_summary, self._get_modification_time(entry), None, None)]
        for summary, (other, overlap, deviation) in zip(summaries, matches, strict=True):
            modified, factor = self._get_modification_time(other), get_millimeters_per_unit(entry)
            revisions.append(ShapeRevision(summary, modified, overlap, deviation * factor))
        return ShapeRevisions(sorted(revisions, key=lambda revision: -(revision.modified or 0)))

    def compare_shapes(self, first_key: str, second_key: str) -> ShapeComparison:
        comparison, color_range, _ = self._load_comparison(first_key, second_key)
        entries = [self._repository.get_entry(key) for key in (first_key, second_key)]
        first, second = self._repository.summarize_entries(entries)
        factor = get_millimeters_per_unit(entries[0])
        return ShapeComparison(
            first=first,
            second=second,
            relation=comparison.relation,
            scale=comparison.scale,
            deviation=comparison.deviation * factor,
            overlap=comparison.overlap,
            color_range=color_range * factor,
            colors=list(previews.DISTANCE_COLORS),
        )

    def read_geometry(self, first_key: str, second_key: str, side: int) -> bytes:
        """Return the viewer geometry of `first_key` if `side` is 0, or of `second_key` if it is 1.

        The two shapes are registered, and each is colored by its distance to the other.
        """
        return self._load_comparison(first_key, second_key).geometries[side]

    def _get_modification_time(self, entry: Entry) -> float | None:
        with suppress(OSError):
            return get_disk_path(self._repository.index.get_path(entry)).stat().st_mtime
        return None

    def _load_comparison(self, *keys: str) -> _RenderedComparison:
        paths = tuple(map(self._files.get_verified_path, keys))
        entries = list(map(self._repository.get_entry, keys))
        with self._lock:
            return self._compute_comparison_cached(
                paths, entries[0].id, *(entry.sha256 for entry in entries)
            )

    def _compute_comparison(
        self, paths: tuple[Path, ...], first_id: int, *_hashes: str
    ) -> _RenderedComparison:
        rotation = self._repository.index.get_upright_rotation(first_id)
        with wrap_file_errors(" or ".join(map(str, paths))):
            return run_in_subprocess(_render_comparison, paths, rotation)


def _render_comparison(paths: tuple[Path, ...], rotation: np.ndarray) -> _RenderedComparison:
    """Compare the two `paths`, and encode both in the first one's frame, rotated by `rotation`."""
    from gluon_car.base.concurrency import limit_blas_threads
    from gluon_car.geometry.comparison.compare import compare_surfaces
    from gluon_car.geometry.comparison.distance_maps import (
        compute_color_range,
        compute_distance_map,
    )
    from gluon_car.geometry.surface import PreparedSurface

    with limit_blas_threads():
        first, second = (PreparedSurface(read_shape(path)) for path in paths)
        comparison = compare_surfaces(first, second)
        matrix, color_range = comparison.matrix, compute_color_range(first, second, comparison)
        (first_shape, first_distances), (second_shape, second_distances) = (
            compute_distance_map(previews.simplify_shape(own.shape), own.diameter, other, to)
            for own, other, to in ((first, second, np.linalg.inv(matrix)), (second, first, matrix))
        )
        first_distances *= np.linalg.norm(matrix[:3, 0])
        point_sets = first_shape.vertices, second_shape.vertices @ matrix[:3, :3].T + matrix[:3, 3]
        upright_sets = [(points - first.centroid) @ rotation.T for points in point_sets]
    all_points = np.concatenate(upright_sets)
    bounds = np.array([all_points.min(axis=0), all_points.max(axis=0)])
    color_range *= first.diameter
    geometries = [
        previews.encode_distance_preview(
            replace_vertices(shape, points), distances, color_range, bounds
        )
        for shape, points, distances in zip(
            (first_shape, second_shape),
            upright_sets,
            (first_distances, second_distances),
            strict=True,
        )
    ]
    return _RenderedComparison(comparison, color_range, geometries)
