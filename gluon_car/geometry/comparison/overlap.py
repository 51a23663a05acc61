"""Measurement of the coincident fraction of two registered surfaces."""

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface, compute_pair_tolerance


def measure_overlap(
    source: PreparedSurface, target: PreparedSurface, transform: SimilarityTransform
) -> float:
    """Return the coincident fraction of the total area, or of the points of two point clouds.

    `transform` maps `source` to `target`. The result is estimated from samples of both.
    """
    tolerance = compute_pair_tolerance(source, target) + tolerances.OVERLAP_DISTANCE
    tolerance *= min(transform.scale, 1)  # in diameters of the smaller surface
    fractions = [
        _measure_covered_fraction(source, target, transform, tolerance),
        _measure_covered_fraction(target, source, transform.invert(), tolerance / transform.scale),
    ]
    if source.is_mesh and target.is_mesh:
        weights = [source.area * transform.scale**2, target.area]
    else:
        weights = (
            [1, 1] if source.is_mesh or target.is_mesh else [len(source.points), len(target.points)]
        )
    return float(np.average(fractions, weights=weights))


def _measure_covered_fraction(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    tolerance: float,
) -> float:
    """Return the fraction of `source` within `tolerance`, plus the chord error, of `target`."""
    count = tolerances.AREA_SAMPLE_COUNT
    stride = -(-len(source.points) // count)
    samples = source.sample_points.select_rows(
        np.s_[-count:] if source.is_mesh else np.s_[::stride]
    )
    distances, faces, _ = query_closest_points(target.bvh, transform(samples.points), tolerance)
    chord_errors = np.maximum(
        samples.chord_errors * transform.scale, target.tessellation.chord_errors[faces]
    )
    return float(np.mean(distances <= tolerance + chord_errors))
