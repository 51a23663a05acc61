"""Initial rotations (3, 3) for registering one surface to another, the most likely first.

Principal axes suffice for most shapes. Where variances tie, as in a flange, a gear or a cube, the
most distinctive landmark of the source is matched to each similar landmark of the target, so that
a small notch selects among a gear's many equivalent poses. `handedness` is the determinant of the
result: +1, or -1 for a reflection.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.spatial.transform import Rotation

from gluon_car.geometry import tolerances
from gluon_car.geometry.surface import PreparedSurface

_AXIS_FLIPS = [
    np.diag(signs) for signs in ([1.0, 1, 1], [1.0, -1, -1], [-1.0, 1, -1], [-1.0, -1, 1])
]


def generate_axis_rotations(
    source: PreparedSurface, target: PreparedSurface, handedness: int
) -> list[np.ndarray]:
    """Return rotations of `handedness` that align the principal axes of `source` and `target`.

    For a positive `handedness`, the rotation that aligns the two files' axes comes first.
    """
    file_rotations = [target.axes.T @ source.axes] if handedness > 0 else []
    return file_rotations + [handedness * flip for flip in _AXIS_FLIPS]


def generate_vertex_rotations(
    source: PreparedSurface, target: PreparedSurface, handedness: int, tolerance: float
) -> Iterator[np.ndarray]:
    """Yield rotations of `handedness` that map vertices of `source` to vertices of `target`.

    The surfaces must have the same vertices. Descriptors match within a multiple of `tolerance`.
    """
    matches = _match_landmark_pairs(
        source.points / source.rms_radius,
        source.vertex_descriptors,
        target.points / target.rms_radius,
        target.vertex_descriptors,
        tolerances.LANDMARK_TOLERANCE * tolerance / source.rms_radius,
    )
    rotations = (solve_kabsch(*match, handedness) for match in matches)
    yield from islice(rotations, tolerances.MAX_LANDMARK_ROTATIONS)


def generate_crease_rotations(
    source: PreparedSurface,
    target: PreparedSurface,
    handedness: int,
    scale: float,
    tolerance: float,
) -> Iterator[np.ndarray]:
    """Yield rotations of `handedness` that align the creases of `source` and `target`.

    Crease junctions and loops do not depend on the tessellation. Those of `source` are multiplied
    by `scale`, and matched within a margin derived from `tolerance` and the chord error.
    """
    max_chord_error = max(surface.tessellation.chord_errors.max() for surface in (source, target))
    landmark_tolerance = (
        tolerances.LANDMARK_TOLERANCE * tolerance
        + tolerances.LANDMARK_CHORD_ERROR_FACTOR * max_chord_error
    )
    untied_axes = np.eye(3)[find_untied_axes(source, target)]
    axis_endpoints = np.concatenate([untied_axes, -untied_axes]) / 2

    def build_landmarks(surface: PreparedSurface, factor: float) -> tuple[np.ndarray, np.ndarray]:
        landmarks = surface.tessellation.landmarks * factor
        points, loop_lengths = np.concatenate([landmarks[:, :3], axis_endpoints]), landmarks[:, 3]
        # The type code is -1 for an axis endpoint, 0 for a junction, and for a loop 1 plus its
        # scaled log length, which tessellation changes by only a few percent.
        length_weight = tolerances.LOOP_LENGTH_WEIGHT * landmark_tolerance
        type_codes = np.full(len(points), -1.0)
        type_codes[: len(landmarks)] = np.where(
            loop_lengths, 1 + length_weight * np.log(loop_lengths + 1e-9), 0
        )
        return points, np.column_stack([np.linalg.norm(points, axis=1), type_codes])

    matches = _match_landmark_pairs(
        *build_landmarks(source, scale), *build_landmarks(target, 1), landmark_tolerance
    )
    rotations = (solve_kabsch(*match, handedness) for match in matches)
    yield from islice(rotations, tolerances.MAX_LANDMARK_ROTATIONS)


def generate_sweep_rotations(
    source: PreparedSurface, target: PreparedSurface, handedness: int
) -> Iterator[np.ndarray]:
    """Yield evenly spaced rotations of `handedness` about one axis of `source` and `target`.

    The axis is the untied principal axis, or the direction of a farthest vertex if all axes tie.
    """
    is_untied = find_untied_axes(source, target)
    if is_untied.all():
        return
    if is_untied.any():
        source_axis = np.eye(3)[is_untied][0]
        target_axes = [source_axis, -source_axis]
    else:
        source_axis = _find_farthest_directions(source)[0]
        target_axes = _find_farthest_directions(target)
    angles = np.linspace(0, 2 * np.pi, tolerances.SWEEP_STEP_COUNT, endpoint=False)
    for target_axis in target_axes:
        alignment = Rotation.align_vectors(target_axis, handedness * source_axis)[0].as_matrix()
        sweep = Rotation.from_rotvec(np.outer(angles, target_axis)).as_matrix()
        yield from sweep @ (handedness * alignment)


def find_untied_axes(source: PreparedSurface, target: PreparedSurface) -> np.ndarray:
    """Return a mask (3,) of the principal axes with distinct variance in `source` and `target`."""
    deviations = np.array([source.principal_deviations, target.principal_deviations])
    min_differences = tolerances.TIED_AXIS_TOLERANCE * deviations[:, :-1]
    is_distinct = (-np.diff(deviations) > min_differences).all(axis=0)
    return np.array([is_distinct[0], is_distinct.all(), is_distinct[1]])


def solve_kabsch(points: np.ndarray, targets: np.ndarray, handedness: int) -> np.ndarray:
    """Return the least-squares rotation about the origin from `points` (N, 3) to `targets`."""
    u, _, vt = np.linalg.svd(targets.T @ points)
    return u @ np.diag([1, 1, handedness * np.sign(np.linalg.det(u @ vt))]) @ vt


def _find_farthest_directions(surface: PreparedSurface) -> list[np.ndarray]:
    """Return well-separated unit directions to the farthest vertices of `surface`."""
    radii = np.linalg.norm(surface.points, axis=1)
    indices = np.flatnonzero(radii > tolerances.FARTHEST_RADIUS_FRACTION * radii.max())
    indices = indices[np.argsort(-radii[indices])]
    remaining = surface.points[indices] / radii[indices, None]
    directions: list[np.ndarray] = []
    while len(remaining) and len(directions) < tolerances.MAX_FARTHEST_DIRECTIONS:
        directions.append(remaining[0])
        remaining = remaining[remaining @ remaining[0] < tolerances.FARTHEST_SEPARATION_COSINE]
    return directions


def _match_landmark_pairs(
    source_points: np.ndarray,
    source_descriptors: np.ndarray,
    target_points: np.ndarray,
    target_descriptors: np.ndarray,
    tolerance: float,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield two distinctive `source_points` (2, 3) with each matching pair of `target_points`.

    Points match if their rows of `source_descriptors` and `target_descriptors` agree within
    `tolerance`. Column 0 of a descriptor is the distance from the origin.
    """
    order = np.argsort(target_descriptors.sum(axis=1))
    sorted_sums, source_sums = target_descriptors.sum(axis=1)[order], source_descriptors.sum(axis=1)
    window = tolerance * source_descriptors.shape[1]
    low, high = (np.searchsorted(sorted_sums, source_sums + sign * window) for sign in (-1, 1))

    def find_distinctive_landmark(
        lever_arms: np.ndarray, min_fraction: float
    ) -> tuple[int, np.ndarray] | None:
        """Return the index of the source point with the fewest matches, and its target indices.

        Only points whose `lever_arms` value is at least `min_fraction` of the largest are
        considered. Returns None if none of them has a match.
        """
        is_usable = (high > low) & (lever_arms > tolerances.MIN_LEVER_ARM * tolerance)
        min_lever_arm = min_fraction * lever_arms[is_usable].max(initial=0)
        indices = np.flatnonzero(is_usable & (lever_arms >= min_lever_arm))
        indices = indices[np.lexsort([-lever_arms[indices], (high - low)[indices]])]
        candidates = []
        for index in indices[: tolerances.MAX_LANDMARK_CANDIDATES]:
            matches = order[low[index] : high[index]]
            differences = np.abs(target_descriptors[matches] - source_descriptors[index])
            matches = matches[differences.max(axis=1) <= tolerance]
            if len(matches):
                candidates.append((index, matches))
        return min(candidates, key=lambda candidate: len(candidate[1]), default=None)

    radii = source_descriptors[:, 0]
    if not (first := find_distinctive_landmark(radii, tolerances.FIRST_LEVER_ARM_FRACTION)):
        return
    first_index, first_matches = first
    first_direction = source_points[first_index] / radii[first_index]
    axis_distances = np.linalg.norm(np.cross(source_points, first_direction), axis=1)
    if not (
        second := find_distinctive_landmark(axis_distances, tolerances.SECOND_LEVER_ARM_FRACTION)
    ):
        return
    second_index, second_matches = second
    source_pair = source_points[[first_index, second_index]]
    separation = np.linalg.norm(source_pair[1] - source_pair[0])
    second_targets = target_points[second_matches]
    for first_target in target_points[first_matches[: tolerances.MAX_FIRST_LANDMARK_MATCHES]]:
        errors = np.abs(np.linalg.norm(second_targets - first_target, axis=1) - separation)
        for index in np.argsort(errors)[: tolerances.MAX_SECOND_LANDMARK_MATCHES]:
            if errors[index] <= tolerance:
                yield source_pair, np.array([first_target, second_targets[index]])
