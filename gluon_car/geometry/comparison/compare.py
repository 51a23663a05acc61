"""The entry points of surface comparison, which classify the best match as a `Relation`."""

from gluon_car.geometry.comparison.alignment_search import AlignmentSearch
from gluon_car.geometry.comparison.overlap import measure_overlap
from gluon_car.geometry.comparison.results import Comparison, Relation
from gluon_car.geometry.comparison.verification import MatchLevel
from gluon_car.geometry.registration.surface_to_surface import compute_hausdorff_distance
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.geometry.units import find_unit_conversion_factor


def compare_surfaces(first: PreparedSurface, second: PreparedSurface) -> Comparison:
    """Return the relation of `second` to `first`.

    For different shapes, the deviation and the matrix are those of the best rigid registration.
    """
    search = AlignmentSearch(second, first)
    if comparison := _classify_best_match(search, related=True):
        return comparison
    transform = search.find_closest_transform(_compute_rigid_scale(second, first))
    return _build_different_comparison(
        first, second, transform, measure_overlap(second, first, transform)
    )


def find_large_overlap(
    first: PreparedSurface, second: PreparedSurface, min_overlap: float
) -> Comparison | None:
    """Rigidly register `second` to `first`, and return a `Relation.DIFFERENT` comparison.

    Returns None if the coincident fraction of the surfaces is below `min_overlap`.
    """
    search = AlignmentSearch(second, first)
    transform = search.find_closest_transform(_compute_rigid_scale(second, first))
    overlap = measure_overlap(second, first, transform)
    return (
        _build_different_comparison(first, second, transform, overlap)
        if overlap >= min_overlap
        else None
    )


def _build_different_comparison(
    first: PreparedSurface, second: PreparedSurface, transform: SimilarityTransform, overlap: float
) -> Comparison:
    deviation = compute_hausdorff_distance(second, first, transform) * first.diameter
    matrix = transform.to_matrix(second, first)
    return Comparison(Relation.DIFFERENT, 1.0, deviation, False, matrix, overlap)


def find_relation(
    first: PreparedSurface, second: PreparedSurface, *, related: bool
) -> Comparison | None:
    """Return the relation of `second` to `first`, or None if the shapes are different.

    Without `related`, scaled and mirrored shapes count as different.
    """
    return _classify_best_match(AlignmentSearch(second, first), related=related)


def _classify_best_match(search: AlignmentSearch, *, related: bool) -> Comparison | None:
    source, target, tolerance = search.source, search.target, search.tolerance
    if source.is_mesh != target.is_mesh:
        return None
    rigid_scale = _compute_rigid_scale(source, target)
    is_resized = abs(source.rms_radius * rigid_scale / target.rms_radius - 1) > tolerance
    scales: list[float | None] = [rigid_scale, None] if is_resized else [rigid_scale]
    match = search.find_best_match(scales, related=related)
    if not match:
        return None
    scale = rigid_scale / match.transform.scale
    scale = scale if abs(scale - 1) > tolerance else 1.0
    if match.transform.is_reflection:
        relation = Relation.MIRRORED
    elif scale != 1:
        relation = Relation.SCALED
    elif match.level == MatchLevel.SAME_VERTICES:
        relation = Relation.IDENTICAL
    else:
        relation = Relation.REMESHED
    if not related and not relation.is_copy:
        return None
    return Comparison(
        relation,
        scale,
        deviation=match.max_distance * target.diameter,
        exact=match.level > MatchLevel.WITHIN_CHORD_ERROR,
        matrix=match.transform.to_matrix(source, target),
    )


def _compute_rigid_scale(source: PreparedSurface, target: PreparedSurface) -> float:
    """Return the scale from normalized `source` to `target` that preserves physical size."""
    unit_factor = find_unit_conversion_factor(target.size_reference, source.size_reference)
    return source.diameter * unit_factor / target.diameter
