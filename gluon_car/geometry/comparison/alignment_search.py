"""The multi-start search for a transform under which two surfaces match."""

from collections.abc import Iterable, Iterator
from itertools import compress, product
from operator import itemgetter

import numpy as np
from scipy.spatial.transform import Rotation

from gluon_car.geometry import tolerances
from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.comparison.exact_match import can_match_vertices, find_exact_match
from gluon_car.geometry.comparison.overlap import measure_overlap
from gluon_car.geometry.comparison.verification import (
    AttemptResult,
    Match,
    MatchLevel,
    MatchVerifier,
    Registration,
)
from gluon_car.geometry.registration.initialization import (
    find_untied_axes,
    generate_axis_rotations,
    generate_crease_rotations,
    generate_sweep_rotations,
    generate_vertex_rotations,
)
from gluon_car.geometry.registration.surface_to_surface import register_surfaces
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface


class AlignmentSearch:
    """Searches for the best match of `source` to `target`, and owns all state of the comparison.

    Each call of the verifier returns an `AttemptResult`, which `_record_attempt` accumulates.
    """

    def __init__(self, source: PreparedSurface, target: PreparedSurface) -> None:
        self.source, self.target = source, target
        self._verifier = MatchVerifier(source, target)
        self.tolerance = self._verifier.tolerance
        self._outliers: tuple[dict[int, float], dict[int, float]] = {}, {}
        self._has_same_tessellation = False  # if so, chord error explains no distance
        self._has_large_overlap = False  # if so, the scale is known
        self._registrations: list[Registration] = []
        self._remesh_transforms: list[SimilarityTransform] = []  # already given to verify_remeshed
        self._remaining_remesh_attempts = 0  # for the current scale and handedness

    def find_best_match(self, scales: list[float | None], *, related: bool) -> Match | None:
        """Return the best match over both handednesses and `scales`, or None.

        A scale of None is estimated. Without `related`, estimated scales and reflections are
        searched only to check whether they improve on an inexact match.
        """
        source, target = self.source, self.target
        if match := self._find_exact_match(scales, 1):
            return match
        list(self._verifier.map_tasks(PreparedSurface.precompute_properties, (source, target)))
        if match := self._find_exact_match(scales, -1):
            # Only a shape with exact mirror symmetry can also match without reflection.
            return self._search_rotations(1, match.transform.scale, exact_only=True) or match
        scales = [
            scale
            for scale in scales
            if source.moment_summary.is_compatible(target.moment_summary, scale)
        ]
        best: Match | None = None
        is_scale_known = False
        for handedness, scale in product((1, -1), scales):
            if not related and (handedness < 0 or scale is None) and not best:
                break
            if scale is None and is_scale_known and not best:
                continue
            # Chord error can hide a slight scale or chirality, so an exact match takes precedence.
            best = self._search_rotations(handedness, scale, exact_only=best is not None) or best
            is_scale_known |= handedness > 0 and scale is not None and self._has_large_overlap
            if best and best.level > MatchLevel.WITHIN_CHORD_ERROR:
                break
        if best and best.level == MatchLevel.WITHIN_CHORD_ERROR and best.transform.is_reflection:
            # A symmetric shape would also match without reflection, so this match is spurious.
            is_symmetric = any(
                AlignmentSearch(surface, surface)._search_rotations(-1, 1.0, exact_only=True)
                for surface in (source, target)
            )
            return None if is_symmetric else best
        return best

    def find_closest_transform(self, scale: float) -> SimilarityTransform:
        """Return the best unreflected transform at `scale`, after `find_best_match` has failed."""
        source, target = self.source, self.target
        candidates = [
            (registration.mean_distance, registration.transform)
            for registration in self._registrations
            if registration.transform.scale == scale and not registration.transform.is_reflection
        ]
        if candidates and self._has_large_overlap:
            return min(candidates, key=itemgetter(0))[1]
        rotations = [
            *generate_axis_rotations(source, target, 1),
            *Rotation.create_group("O").as_matrix(),
            *generate_crease_rotations(source, target, 1, scale, self.tolerance),
            *generate_sweep_rotations(source, target, 1),
        ]

        def run_icp(
            initial: SimilarityTransform, sample_count: int, iteration_count: int
        ) -> tuple[SimilarityTransform, np.ndarray]:
            # Cached outliers are excluded: they would bias the result toward the differences.
            samples = self._verifier.select_samples(sample_count, ({}, {}))
            return register_surfaces(
                source, target, initial, samples, self.tolerance, max_iterations=iteration_count
            )

        # An edit moves the centroid, but often leaves the file's origin and axes unchanged.
        origin_matrix = np.diag([*[scale * target.diameter / source.diameter] * 3, 1])
        initial_transforms = self._rank_rotations(rotations, scale)
        del initial_transforms[tolerances.FALLBACK_START_COUNT :]
        file_frame_transform = SimilarityTransform.from_matrix(origin_matrix, source, target)
        coarse_results = [
            run_icp(
                initial, tolerances.FALLBACK_SAMPLE_COUNT, tolerances.FALLBACK_COARSE_ITERATIONS
            )
            for initial in (*initial_transforms, file_frame_transform._replace(scale=scale))
        ]
        # Prefer the transform with the largest overlap to one with a lower mean distance.
        overlaps = [measure_overlap(source, target, transform) for transform, _ in coarse_results]
        min_overlap = max(overlaps) - tolerances.OVERLAP_TIE_MARGIN
        if max(overlaps) >= tolerances.MIN_REGISTRATION_OVERLAP:
            coarse_results = list(compress(coarse_results, np.array(overlaps) >= min_overlap))
        best = min(coarse_results, key=lambda result: result[1].mean())[0]
        sample_count = len(source.registration_indices)
        return run_icp(best, sample_count, tolerances.FALLBACK_FINE_ITERATIONS)[0]

    def _find_exact_match(self, scales: list[float | None], handedness: int) -> Match | None:
        for scale in scales:
            if result := find_exact_match(self.source, self.target, scale, handedness):
                transform, max_distance = result
                return Match(MatchLevel.SAME_VERTICES, max_distance, transform)
        return None

    def _search_rotations(
        self, handedness: int, fixed_scale: float | None, *, exact_only: bool
    ) -> Match | None:
        """Return the best match of one `handedness`, at `fixed_scale` or an estimated scale."""
        source, target = self.source, self.target
        scale = fixed_scale or target.rms_radius / source.rms_radius
        self._remaining_remesh_attempts = 0 if exact_only else tolerances.MAX_REMESH_ATTEMPTS
        attainable_level = self._estimate_attainable_level(scale)
        radii_agree = can_match_vertices(source, target, fixed_scale)
        # After a match within chord error, only a probable exact copy justifies a longer search.
        min_count, max_count = self._get_feature_vertex_counts()
        may_be_exact_copy = self._verifier.compute_moment_difference(scale) <= (
            tolerances.EXACT_COPY_MOMENT_TOLERANCE
            * (source.quantization_error + target.quantization_error)
        ) and (radii_agree or min_count >= tolerances.EXACT_COPY_VERTEX_RATIO * max_count)

        best: Match | None = None
        initial_transforms = self._generate_initial_transforms(handedness, scale)
        while True:
            needs_exact_match = exact_only or best is not None
            allows_chord_error = not needs_exact_match and (
                radii_agree or self._can_be_remeshed(scale)
            )
            baseline_level = best.level if best else MatchLevel.WITHIN_CHORD_ERROR
            can_improve = attainable_level > baseline_level and (
                may_be_exact_copy or not needs_exact_match
            )
            if not (allows_chord_error or can_improve):
                break
            if not (initial := next(initial_transforms, None)):
                break
            budget = self.tolerance + (self._verifier.max_chord_error if allows_chord_error else 0)
            match = self._try_transform(initial, budget, best, estimate_scale=fixed_scale is None)
            if match and (not needs_exact_match or match.level > baseline_level):
                best = match
        if best and best.assumes_remeshing and self._has_same_tessellation:
            return None
        return best

    def _try_transform(
        self,
        initial: SimilarityTransform,
        distance_budget: float,
        best: Match | None,
        *,
        estimate_scale: bool,
    ) -> Match | None:
        """Register from `initial`, and return the match of the highest verified level, or None.

        `distance_budget` is the distance that the tolerance and the chord error can explain.
        Verification is skipped where the result cannot improve on `best`.
        """
        verifier, outliers = self._verifier, self._outliers
        registration = verifier.refine_transform(initial, distance_budget, outliers, estimate_scale)
        if registration is None:
            return None
        self._registrations.append(registration)
        self._record_attempt(registration.result)
        transform, max_distance = registration.transform, registration.max_distance
        if max_distance > tolerances.MAX_BUDGET_MULTIPLE * distance_budget:
            return None

        has_same_vertices = verifier.has_same_vertices(transform)
        if best and best.level >= MatchLevel.SAME_SURFACE and not has_same_vertices:
            return None
        if max_distance <= self.tolerance * (1 + tolerances.ICP_DISTANCE_ERROR):
            level = MatchLevel.SAME_VERTICES if has_same_vertices else MatchLevel.SAME_SURFACE
            result = verifier.verify_coincident(transform, level, max_distance, outliers)
            self._record_attempt(result)
            if result.outlier is None:
                return result.match
        source, target = self.source, self.target
        if has_same_vertices and source.is_mesh and len(source.faces) == len(target.faces):
            return None  # only the connectivity differs, which chord error does not explain

        if not self._can_be_remeshed(transform.scale):
            return None
        if any(map(transform.is_close, self._remesh_transforms)):
            return None
        self._remesh_transforms.append(transform)
        result = verifier.verify_remeshed(transform, outliers, estimate_scale)
        self._record_attempt(result)
        # Above `distance_budget` a feature is misaligned, so the attempt is not counted.
        if max_distance <= distance_budget:
            remaining = self._remaining_remesh_attempts - 1
            self._remaining_remesh_attempts = 0 if result.has_different_surfaces else remaining
        return result.match

    def _record_attempt(self, result: AttemptResult) -> None:
        self._has_same_tessellation |= result.has_same_tessellation
        self._has_large_overlap |= result.has_large_overlap
        if outlier := result.outlier:
            self._outliers[outlier.side][outlier.sample_index] = outlier.distance

    def _can_be_remeshed(self, scale: float) -> bool:
        return (
            not self._has_same_tessellation
            and self._remaining_remesh_attempts > 0
            and self._verifier.can_be_remeshed(scale)
        )

    def _get_feature_vertex_counts(self) -> list[int]:
        """Return the two surfaces' feature vertex counts, ascending."""
        surfaces = self.source, self.target
        return sorted(surface.tessellation.feature_vertex_count for surface in surfaces)

    def _estimate_attainable_level(self, scale: float) -> MatchLevel:
        """Return the highest level that a match at `scale` can be expected to have."""
        moment_difference = self._verifier.compute_moment_difference(scale)
        if moment_difference > tolerances.SAME_SURFACE_MOMENT_TOLERANCE * self.tolerance:
            return MatchLevel.WITHIN_CHORD_ERROR
        if can_match_vertices(self.source, self.target, scale):
            return MatchLevel.SAME_VERTICES
        min_count, max_count = self._get_feature_vertex_counts()
        is_coarser = min_count < tolerances.SAME_SURFACE_VERTEX_RATIO * max_count
        if is_coarser and self._can_be_remeshed(scale):
            return MatchLevel.WITHIN_CHORD_ERROR
        return MatchLevel.SAME_SURFACE

    def _generate_initial_transforms(
        self, handedness: int, scale: float
    ) -> Iterator[SimilarityTransform]:
        source, target, tolerance = self.source, self.target, self.tolerance
        yield from self._rank_rotations(generate_axis_rotations(source, target, handedness), scale)
        if find_untied_axes(source, target).all():
            return
        if can_match_vertices(source, target, scale):
            for rotation in generate_vertex_rotations(source, target, handedness, tolerance):
                yield SimilarityTransform(rotation, scale)
        for rotation in generate_crease_rotations(source, target, handedness, scale, tolerance):
            yield SimilarityTransform(rotation, scale)
        # With coincident facets the surfaces are already aligned, so a sweep is unnecessary.
        if not self._has_same_tessellation:
            rotations = generate_sweep_rotations(source, target, handedness)
            yield from self._rank_rotations(rotations, scale)[: tolerances.MAX_SWEEP_STARTS]

    def _rank_rotations(
        self, rotations: Iterable[np.ndarray], scale: float
    ) -> list[SimilarityTransform]:
        """Return a transform at `scale` for each of `rotations`, by ascending mean distance."""
        indices = self.source.registration_indices[: tolerances.COARSE_SAMPLE_COUNT]
        points = self.source.sample_points.points[indices]

        def compute_mean_distance(transform: SimilarityTransform) -> float:
            return query_closest_points(
                self.target.bvh, transform(points), relative_error=tolerances.RANKING_DISTANCE_ERROR
            ).distances.mean()

        transforms = (SimilarityTransform(rotation, scale) for rotation in rotations)
        return sorted(transforms, key=compute_mean_distance)
