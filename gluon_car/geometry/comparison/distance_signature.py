"""A prefilter for shapes whose moments are nearly equal, such as plates with different text.

A signature holds the distances from shared probe points to a surface, in its principal frame. They
change by no more than the surface moves, so two duplicates have close signatures. Lengths are in
RMS radii.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.surface import PreparedSurface

_AXIS_SIGNS = np.array(list(product((1.0, -1.0), repeat=3)))


class DistanceSignature(NamedTuple):
    distances: np.ndarray  # (8 P,) float32
    surface_error: float  # upper bound on the distance to a duplicate's surface
    pose_gain: float  # max displacement of a point by the principal frame, per unit of moment error


def select_probes(surface: PreparedSurface, count: int) -> np.ndarray:
    """Return `count` random vertices (count, 3) of `surface`, in RMS radii, as probe points."""
    indices = np.random.default_rng(0).integers(len(surface.points), size=count)
    return surface.points[indices] / surface.rms_radius


def compute_distance_signature(surface: PreparedSurface, probes: np.ndarray) -> DistanceSignature:
    """Return the signature for `probes` (P, 3). It is invariant to pose, scale and reflection."""
    radius = surface.rms_radius
    # The principal axes have arbitrary signs, so each probe's eight reflections are sorted.
    queries = (_AXIS_SIGNS[:, None] * probes * radius).reshape(-1, 3)
    distances = query_closest_points(surface.bvh, queries).distances.reshape(8, -1)
    chord_error = tolerances.SIGNATURE_CHORD_ERROR_FACTOR * surface.tessellation.chord_errors.max()
    surface_error = chord_error + 2 * (surface.tolerance + 2 * surface.quantization_error)
    # Moving a fraction m of the area shifts the centroid by at most m |h|, where h holds the half
    # extents, and scales the shape by about as much. It rotates axes i and j by m h_i h_j over
    # their eigengap.
    extents, variances = np.abs(surface.points).max(axis=0), surface.principal_deviations**2
    pose_gain = 2 * np.linalg.norm(extents) + sum(
        extents[i] * extents[j] * np.hypot(*extents[[i, j]]) / (variances[i] - variances[j] + 1e-12)
        for i, j in ((0, 1), (0, 2), (1, 2))
    )
    return DistanceSignature(
        (np.sort(distances, axis=0).T.ravel() / radius).astype(np.float32),
        float(surface_error / radius),
        float(pose_gain / radius),
    )
