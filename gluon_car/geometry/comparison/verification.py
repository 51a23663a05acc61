"""Registration and verification of one candidate transform between two surfaces.

Distances are in diameters. A `side` is 0 for the source and 1 for the target.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter, call
from typing import NamedTuple

import numpy as np

from gluon_car.base.concurrency import map_in_threads
from gluon_car.geometry import tolerances
from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.comparison import edit_detection
from gluon_car.geometry.comparison.tessellation_tolerance import (
    is_on_common_surface,
    is_within_chord_error,
)
from gluon_car.geometry.registration.surface_to_surface import register_surfaces
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface, SamplePoints, compute_pair_tolerance

_MIN_FACES_FOR_THREADS = 10_000

# For each side, the distances of the samples that failed earlier attempts, by sample index.
type OutlierCache = tuple[Mapping[int, float], Mapping[int, float]]


class MatchLevel(IntEnum):
    WITHIN_CHORD_ERROR = 1
    SAME_SURFACE = 2
    SAME_VERTICES = 3


class Match(NamedTuple):
    level: MatchLevel
    max_distance: float
    transform: SimilarityTransform
    assumes_remeshing: bool = False  # if true, the match is invalid for equal tessellations


class Outlier(NamedTuple):
    """The sample point whose distance caused a transform to be rejected."""

    side: int
    sample_index: int
    distance: float


class AttemptResult(NamedTuple):
    """The match of one verification attempt, or None, and results that later attempts reuse."""

    match: Match | None = None
    outlier: Outlier | None = None
    has_same_tessellation: bool = False  # most curved facets are in both surfaces
    has_large_overlap: bool = False  # most samples coincide
    has_different_surfaces: bool = False  # the fitted surfaces differ under any transform


class Registration(NamedTuple):
    """A transform refined by ICP, with the distances of the samples that were registered."""

    transform: SimilarityTransform
    mean_distance: float
    max_distance: float
    result: AttemptResult


class MatchVerifier:
    """Registers and verifies transforms from `source` to `target`. Calls are independent."""

    def __init__(self, source: PreparedSurface, target: PreparedSurface) -> None:
        self._surfaces = source, target
        self.tolerance = compute_pair_tolerance(source, target)

    @cached_property
    def max_chord_error(self) -> float:
        return max(surface.tessellation.chord_errors.max() for surface in self._surfaces)

    def compute_moment_difference(self, scale: float) -> float:
        """Return the largest difference of principal standard deviations at `scale`."""
        source, target = self._surfaces
        return np.abs(source.principal_deviations * scale - target.principal_deviations).max()

    def can_be_remeshed(self, scale: float) -> bool:
        """Return whether, at `scale`, the moments and boundaries are consistent with remeshing."""
        source, target = self._surfaces
        if not self.max_chord_error or self._has_different_boundaries:
            return False
        # The more similar two tessellations are, the more similar is the bias of their moments.
        source_count = source.tessellation.feature_vertex_count
        target_count = target.tessellation.feature_vertex_count
        count_difference = abs(source_count - target_count) / max(source_count, 1)
        if count_difference > tolerances.SIMILAR_VERTEX_COUNT_TOLERANCE:
            return True
        if count_difference > tolerances.EQUAL_VERTEX_COUNT_TOLERANCE:
            return source.moment_summary.is_compatible(
                target.moment_summary, scale, is_similar_tessellation=True
            )
        return bool(self.compute_moment_difference(scale) <= self.tolerance)

    def has_same_vertices(self, transform: SimilarityTransform) -> bool:
        """Return whether each vertex of either surface has a coincident one under `transform`."""
        source_count, target_count = (len(surface.points) for surface in self._surfaces)
        if abs(source_count - target_count) > tolerances.MERGED_VERTEX_FRACTION * source_count:
            return False
        radius = tolerances.SAME_VERTEX_DISTANCE * self.tolerance
        directions = self._get_directions(transform)
        for stride in (64, 1):  # a subset first, for an early exit
            for moving, fixed, moving_to_fixed in directions:
                points = moving_to_fixed(moving.points[::stride])
                if np.isinf(fixed.vertex_tree.query(points, distance_upper_bound=radius)[0]).any():
                    return False
        return True

    def refine_transform(
        self,
        transform: SimilarityTransform,
        distance_budget: float,
        outliers: OutlierCache,
        estimate_scale: bool,
    ) -> Registration | None:
        """Refine `transform` by coarse-to-fine ICP, and return the `Registration`.

        Returns None if a coarse stage's max distance exceeds its limit, which depends on
        `distance_budget`, or if one of `outliers` has its cached distance again.
        """
        run_icp = partial(
            register_surfaces,
            *self._surfaces,
            tolerance=self.tolerance,
            estimate_scale=estimate_scale,
        )
        coarse_limit = tolerances.MAX_BUDGET_MULTIPLE * distance_budget + tolerances.COARSE_MARGIN
        for iteration_count, max_distance in (
            (0, tolerances.MAX_INITIAL_DISTANCE),
            (tolerances.COARSE_ITERATIONS, coarse_limit),
        ):
            if self._has_repeated_outlier(transform, outliers, 0):
                return None
            samples = self.select_samples(tolerances.COARSE_SAMPLE_COUNT, outliers)
            transform, distances = run_icp(transform, samples, max_iterations=iteration_count)
            if distances.max() > max_distance:
                return None

        if self._has_repeated_outlier(transform, outliers, distance_budget):
            return None
        sample_count = len(self._surfaces[0].registration_indices)
        samples = self.select_samples(sample_count, outliers)
        transform, distances = run_icp(
            transform, samples, max_iterations=tolerances.FINE_ITERATIONS
        )
        source_count = len(samples[0].points)
        # Statistics exclude the cached outliers, which precede each side's regular samples.
        regular_errors = np.concatenate([side.chord_errors[-sample_count:] for side in samples])
        regular_distances = np.concatenate(
            [side[-sample_count:] for side in np.split(distances, [source_count])]
        )
        # Curved facets of two tessellations seldom coincide, but an edit leaves most unchanged.
        has_same_tessellation = edit_detection.is_true_for_most_curved_samples(
            regular_distances <= self.tolerance, regular_errors, self.tolerance
        )
        max_distance, outlier = float(distances.max()), None
        if (
            max_distance > tolerances.OUTLIER_BUDGET_MULTIPLE * distance_budget
            and np.mean(distances <= distance_budget) > tolerances.OUTLIER_MIN_INLIER_FRACTION
        ):
            row = int(distances.argmax())
            side = int(row >= source_count)
            indices = self._get_sample_indices(side, sample_count, outliers)
            outlier = Outlier(side, int(indices[row - side * source_count]), max_distance)
        result = AttemptResult(
            outlier=outlier,
            has_same_tessellation=has_same_tessellation,
            has_large_overlap=has_same_tessellation or outlier is not None,
        )
        return Registration(transform, float(regular_distances.mean()), max_distance, result)

    def verify_coincident(
        self,
        transform: SimilarityTransform,
        level: MatchLevel,
        known_distance: float,
        outliers: OutlierCache,
    ) -> AttemptResult:
        """Return a match at `level` if all samples are within tolerance and no hole is covered.

        Distances below `known_distance` are not measured exactly.
        """
        stop_distance = min(self.tolerance, known_distance)
        distances = self._measure_distances(transform, outliers, stop_distance)
        if isinstance(distances, Outlier):
            return AttemptResult(outlier=distances)
        if any(self._map_directions(edit_detection.has_covered_hole, transform)):
            return AttemptResult()
        return AttemptResult(Match(level, _get_max_distance(distances), transform))

    def verify_remeshed(
        self, initial: SimilarityTransform, outliers: OutlierCache, estimate_scale: bool
    ) -> AttemptResult:
        """Register the fitted surfaces from `initial`, and verify the refined transform.

        The result has a match if the two meshes are tessellations of one smooth surface. The cached
        `outliers` are added to the samples, and `estimate_scale` lets ICP change the scale.
        """
        (source, target), tolerance = self._surfaces, self.tolerance
        list(self.map_tasks(attrgetter("fitted_surface"), self._surfaces))
        transform, fit_distances = register_surfaces(
            source,
            target,
            initial,
            self.select_samples(tolerances.FITTED_SAMPLE_COUNT, outliers),
            tolerance,
            max_iterations=tolerances.FITTED_ITERATIONS,
            estimate_scale=estimate_scale,
            use_fitted_surfaces=True,
        )
        overlap = np.mean(fit_distances <= tolerance)
        result = AttemptResult(has_large_overlap=bool(overlap > tolerances.LARGE_OVERLAP_FRACTION))
        outlier_fraction = max(
            self._map_directions(edit_detection.compute_outlier_fraction, transform)
        )
        if outlier_fraction >= tolerances.DIFFERENT_SURFACE_OUTLIER_FRACTION:
            return result._replace(has_different_surfaces=True)
        # A few outliers may only mean a wrong initial transform, which the distances then show.
        distances = self._measure_distances(transform, outliers, tolerance, allow_chord_error=True)
        if isinstance(distances, Outlier):
            return result._replace(outlier=distances)
        checks = (
            partial(edit_detection.has_same_triangles, source, target, transform.scale, tolerance),
            partial(edit_detection.is_local_edit, source, target, transform, distances, tolerance),
        )
        has_same_triangles, is_edit = self.map_tasks(call, checks)
        if has_same_triangles or is_edit:
            return result._replace(has_same_tessellation=has_same_triangles)
        if (
            outlier_fraction
            or any(self._map_directions(edit_detection.has_shallow_flat, transform))
            or any(self._map_directions(edit_detection.has_outlier_vertex, transform))
        ):
            return result._replace(has_different_surfaces=True)
        max_distance = _get_max_distance(distances)
        match = Match(
            MatchLevel.WITHIN_CHORD_ERROR, max_distance, transform, assumes_remeshing=True
        )
        return result._replace(match=match)

    def select_samples(
        self, sample_count: int, outliers: OutlierCache
    ) -> tuple[SamplePoints, SamplePoints]:
        """Return each side's most recent `outliers`, followed by `sample_count` regular samples."""
        source_samples, target_samples = (
            surface.sample_points.select_rows(
                self._get_sample_indices(side, sample_count, outliers)
            )
            for side, surface in enumerate(self._surfaces)
        )
        return source_samples, target_samples

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Map `function` over `items`, on threads if the surfaces are large enough to benefit."""
        is_large = sum(len(surface.faces) for surface in self._surfaces) > _MIN_FACES_FOR_THREADS
        return map_in_threads(function, items) if is_large else map(function, items)

    def _get_sample_indices(
        self, side: int, sample_count: int, outliers: OutlierCache
    ) -> np.ndarray:
        recent_outliers = list(outliers[side])[-tolerances.RECENT_OUTLIER_COUNT :]
        regular_indices = self._surfaces[side].registration_indices[:sample_count]
        return np.r_[recent_outliers, regular_indices].astype(int)

    def _get_directions(
        self, transform: SimilarityTransform
    ) -> list[tuple[PreparedSurface, PreparedSurface, SimilarityTransform]]:
        """Return (source, target, `transform`), then (target, source, its inverse)."""
        source, target = self._surfaces
        return [(source, target, transform), (target, source, transform.invert())]

    def _map_directions[R](
        self,
        check: Callable[[PreparedSurface, PreparedSurface, SimilarityTransform, float], R],
        transform: SimilarityTransform,
    ) -> list[R]:
        directions = self._get_directions(transform)
        return list(self.map_tasks(lambda direction: check(*direction, self.tolerance), directions))

    def _has_repeated_outlier(
        self, transform: SimilarityTransform, outliers: OutlierCache, chord_error: float
    ) -> bool:
        """Return whether one of `outliers` has its cached distance again under `transform`.

        This occurs for symmetric poses, such as those of a gear. Differently aligned facets may
        have changed the distance by `chord_error`.
        """
        directions = self._get_directions(transform)
        for (moving, fixed, moving_to_fixed), cached in zip(directions, outliers, strict=True):
            if not cached:
                continue
            points = moving_to_fixed(moving.sample_points.points[list(cached)])
            distances = query_closest_points(fixed.bvh, points).distances
            previous = np.array(list(cached.values()))
            is_large = distances > tolerances.OUTLIER_BUDGET_MULTIPLE * chord_error
            margins = tolerances.REPEATED_OUTLIER_TOLERANCE * previous + chord_error * is_large
            if ((np.abs(distances - previous) < margins) & (distances > self.tolerance)).any():
                return True
        return False

    def _measure_distances(
        self,
        transform: SimilarityTransform,
        outliers: OutlierCache,
        stop_distance: float,
        *,
        allow_chord_error: bool = False,
    ) -> list[np.ndarray] | Outlier:
        """Return each side's sample distances under `transform`, or the first outlier found.

        An outlier is a sample whose distance exceeds the tolerance and, with `allow_chord_error`,
        is not explained by tessellation. The cached `outliers` are tested first. Distances below
        `stop_distance` are not exact.
        """
        distances = [np.zeros(len(surface.sample_points.points)) for surface in self._surfaces]
        directions, tolerance = self._get_directions(transform), self.tolerance

        def find_unexplained_samples(block: tuple[int, np.ndarray]) -> tuple[int, np.ndarray]:
            side, indices = block
            moving, fixed, moving_to_fixed = direction = directions[side]
            points = moving_to_fixed(moving.sample_points.points[indices])
            block_distances, faces, offsets = query_closest_points(fixed.bvh, points, stop_distance)
            distances[side][indices] = block_distances
            rows = np.flatnonzero(block_distances > tolerance)
            if allow_chord_error and len(rows):
                samples = moving.sample_points.select_rows(indices[rows])
                is_explained = is_within_chord_error(
                    *direction, tolerance, samples, offsets[rows], faces[rows]
                )
                rows = rows[~is_explained]
            if allow_chord_error and len(rows):
                samples = moving.sample_points.select_rows(indices[rows])
                is_explained = is_on_common_surface(
                    *direction, tolerance, samples, block_distances[rows], faces[rows]
                )
                rows = rows[~is_explained]
            return side, indices[rows]

        # Registration samples and cached outliers come first, because they end most comparisons.
        priority_blocks = [
            (side, np.r_[surface.registration_indices, list(outliers[side])].astype(int))
            for side, surface in enumerate(self._surfaces)
        ]
        blocks = [(side, block) for side in (0, 1) for block in _split_range(len(distances[side]))]
        for side, indices in chain(
            map(find_unexplained_samples, priority_blocks),
            self.map_tasks(find_unexplained_samples, blocks),
        ):
            if len(indices):
                index = int(indices[distances[side][indices].argmax()])
                return Outlier(side, index, float(distances[side][index]))
        return distances

    @cached_property
    def _has_different_boundaries(self) -> bool:
        """Whether the open boundaries differ, ignoring cracks left by collapsed slivers."""
        source, target = self._surfaces
        if np.isclose(
            source.tessellation.open_boundary_length,
            target.tessellation.open_boundary_length,
            tolerances.BOUNDARY_LENGTH_TOLERANCE,
            tolerances.MAX_CRACK_LENGTH * (source.quantization_error + target.quantization_error),
        ):
            return False
        return any(
            len(surface.sample_beyond_boundaries(self.tolerance)) for surface in self._surfaces
        )


def _split_range(count: int) -> list[np.ndarray]:
    block_count = -(-count // tolerances.VERIFICATION_BLOCK_SIZE)
    return np.array_split(np.arange(count), min(block_count, tolerances.MAX_VERIFICATION_BLOCKS))


def _get_max_distance(distances: list[np.ndarray]) -> float:
    return max(float(side.max()) for side in distances)
