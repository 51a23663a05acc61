"""The rules by which tessellation explains a distance between two registered meshes.

`transform` maps `source` to `target`, and `tolerance` is from `compute_pair_tolerance`.
"""

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.geometry.array_ops import dot_rows
from gluon_car.geometry.bvh import has_nearby_face, query_closest_points
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface, SamplePoints


def is_within_chord_error(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    tolerance: float,
    samples: SamplePoints,
    offsets: np.ndarray,
    target_faces: np.ndarray,
) -> np.ndarray:
    """Return a mask (N,) of the `samples` of `source` that are within chord error of `target`.

    `offsets` (N, 3) point to the samples, after `transform`, from their closest points on
    `target_faces` (N,). A distance may exceed a nearby facet's chord error by `tolerance`.
    """
    distances, is_on_surface = np.sqrt(dot_rows(offsets, offsets)), samples.is_on_surface
    points, tessellation = transform(samples.points), target.tessellation
    source_errors, target_errors, sample_errors = (
        np.minimum(owner.chord_errors, tolerances.MAX_CHORD_ERROR)
        for owner in (source.tessellation, tessellation, samples)
    )
    excess = distances - tolerance - is_on_surface * sample_errors
    is_explained = excess <= np.maximum(target_errors[target_faces], sample_errors * ~is_on_surface)
    # A flat face ends at the facets of a hole in it, so it inherits their chord error there.
    for surface, queries, face_errors, is_eligible in (
        (target, points, target_errors, True),
        (source, samples.points, source_errors, ~is_on_surface),
    ):
        rows = np.flatnonzero(~is_explained & is_eligible)
        is_explained[rows] = has_nearby_face(
            surface.bvh,
            queries[rows],
            query_radii=distances[rows] + tolerance,
            query_normals=np.zeros((len(rows), 3)),
            min_face_radii=excess[rows],
            face_radii=face_errors,
            face_normals=surface.face_normals,
            min_cosine=0.0,
        )
    # An on-surface vertex must be on the same side of the target's facet as the smooth surface.
    target_directions = tessellation.offset_directions[target_faces]
    target_directions = target_directions * ~tessellation.is_near_saddle[target_faces, None]
    depths = -dot_rows(offsets, target_directions)
    max_depths = tolerance + sample_errors + tessellation.face_tolerances[target_faces]
    is_explained &= ~is_on_surface | (depths <= max_depths)
    # A dimple in a sphere can be shallower than the chord error, but has the opposite curvature.
    source_directions = source.tessellation.offset_directions[samples.face_indices]
    cosines = dot_rows(source_directions @ transform.rotation.T, target_directions)
    is_explained &= is_on_surface | (cosines > tolerances.OPPOSITE_CURVATURE_COSINE)
    # The chord error vanishes toward the target's on-surface vertices.
    rows = np.flatnonzero(is_explained & is_on_surface & (excess > 0))
    vertex_distances = target.on_surface_vertex_tree.query(points[rows])[0]
    is_explained[rows] = excess[rows] <= vertex_distances * tolerances.MAX_CHORD_SLOPE
    # A chamfer or a groove can be shallower than the chord error, but its normals differ.
    normals = samples.normals @ transform.rotation.T
    cosines = np.abs(dot_rows(normals, target.face_normals[target_faces]))
    is_misaligned = (cosines < tolerances.SIMILAR_NORMAL_COSINE) & normals.any(axis=1)
    rows = np.flatnonzero(is_explained & is_misaligned)
    radius_factor = tolerances.NORMAL_SEARCH_RADIUS
    is_explained[rows] = has_nearby_face(
        target.bvh,
        points[rows],
        query_radii=radius_factor * np.maximum(distances[rows], sample_errors[rows]),
        query_normals=normals[rows],
        min_face_radii=np.zeros(len(rows)),
        face_radii=radius_factor * target_errors,
        face_normals=target.face_normals,
        min_cosine=tolerances.SIMILAR_NORMAL_COSINE,
    )
    return is_explained


def is_on_common_surface(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    tolerance: float,
    samples: SamplePoints,
    distances: np.ndarray,
    target_faces: np.ndarray,
) -> np.ndarray:
    """Return a mask (N,) of the `samples` at which the two meshes' fitted surfaces coincide.

    The samples are on `source`. After `transform`, they are at `distances` (N,) from the closest
    `target_faces` (N,) of `target`. Chord errors alone are insufficient: CAD programs mesh a
    trimmed face with long, skewed triangles, whose dihedral angles underestimate them.
    """
    min_error, max_error = tolerances.MIN_CURVED_CHORD_ERROR, tolerances.MAX_CHORD_ERROR
    adjacent_faces = target.fitted_surface.get_adjacent_faces(target_faces)
    points = transform(samples.points)
    normals = source.face_normals[samples.face_indices] @ transform.rotation.T
    # A flat face ends at a curved face's chords, so each mesh's flat face overhangs the other's.
    is_coplanar = np.zeros(len(distances), bool)
    for faces in adjacent_faces:
        face_normals = target.face_normals[faces]
        heights = np.abs(dot_rows(points - target.facets.face_centroids[faces], face_normals))
        is_parallel = np.abs(dot_rows(normals, face_normals)) > tolerances.COPLANAR_COSINE
        is_coplanar |= (faces >= 0) & is_parallel & (heights <= tolerance)
    displacements, source_errors = _project_to_fitted_surface(source, samples, is_coplanar)
    projected = transform(samples.points + displacements)
    source_offsets = np.sqrt(dot_rows(displacements, displacements))
    is_target_curved = _is_curved(target, target_faces)
    is_curved = _is_curved(source, samples.face_indices) & is_target_curved
    is_interior = samples.normals.any(axis=1)
    # Without this floor, `benchmarks.comparison.tessellations` misses a copy of `keyed_shaft`.
    is_explained = (distances <= tolerance + min_error) & (is_curved | is_coplanar) & is_interior
    # Quantization hides a chord error of its own size, because it merges the facets into a plane.
    # `test_quantized_duplicate_matches_finer_mesh` requires this rule.
    may_be_curved = ~is_interior | (samples.chord_errors > 0) | is_target_curved
    max_hidden_distance = tolerance + source.quantization_error + target.quantization_error
    is_explained |= may_be_curved & (distances <= max_hidden_distance)
    # The wall of a shallow step is near the target's surface too, but has no fit of its own.
    may_be_wall = is_interior & ~is_coplanar & (source_errors == 0)
    for faces in adjacent_faces:
        rows = np.flatnonzero(~is_explained & (faces >= 0))
        fits = target.fitted_surface.compute_local_fits(projected[rows], faces[rows])
        errors = source_errors[rows] + fits.standard_errors
        offsets = source_offsets[rows] + fits.facet_offsets
        is_reliable = errors <= offsets * tolerances.RELIABLE_FIT_FRACTION
        max_heights = np.maximum(
            offsets * tolerances.PROJECTION_RESIDUAL_FRACTION,
            np.where(is_reliable, tolerances.PROJECTION_STANDARD_ERRORS * errors, 0),
        )
        max_heights = np.maximum(max_heights, min_error * is_interior[rows])
        is_match = np.isfinite(errors) & (np.abs(fits.heights) <= tolerance + max_heights)
        cosines = np.abs(dot_rows(normals[rows], fits.normals))
        is_match &= (cosines > tolerances.SIMILAR_NORMAL_COSINE) | ~may_be_wall[rows]
        is_match |= is_coplanar[rows] & (cosines < tolerances.TRANSVERSE_COSINE) & fits.is_between
        max_distances = np.minimum(tolerance + tolerances.WEDGE_FACTOR * offsets, max_error)
        is_explained[rows] = is_match & (distances[rows] <= max_distances)
    # Where the target's surface is unknown, its facets substitute for it. Without this rule,
    # `benchmarks.comparison.tessellations` misses copies of `mug`, `clamp` and `manifold_block`.
    is_near = (source_offsets > 0) & (distances <= tolerances.WEDGE_FACTOR * source_offsets)
    rows = np.flatnonzero(~is_explained & is_interior & is_near)
    residuals = query_closest_points(target.bvh, projected[rows]).distances
    margins = np.maximum(source_offsets[rows] * tolerances.PROJECTION_RESIDUAL_FRACTION, min_error)
    is_explained[rows] = (residuals <= tolerance + margins) & (distances[rows] <= max_error)
    return is_explained


def _is_curved(surface: PreparedSurface, faces: np.ndarray) -> np.ndarray:
    has_chord_error = surface.tessellation.chord_errors[faces] > 0
    return (surface.fitted_surface.max_offsets[faces] > 0) | has_chord_error


def _project_to_fitted_surface(
    surface: PreparedSurface, samples: SamplePoints, is_coplanar: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Project `samples` onto the fitted surface of `surface`.

    Returns the displacements (N, 3) and their standard errors (N,), which are 0 for a sample that
    is not projected. Where `is_coplanar` (N,) is true, the fit of an adjacent face may be used.
    """
    fitted_surface, sample_count = surface.fitted_surface, len(samples.points)
    displacements, errors = np.zeros((sample_count, 3)), np.zeros(sample_count)
    is_pending = ~samples.is_on_surface
    for rank, faces in enumerate(fitted_surface.get_adjacent_faces(samples.face_indices)):
        is_own_face = rank == 0
        rows = np.flatnonzero(is_pending & (faces >= 0) & (is_coplanar | is_own_face))
        fits = fitted_surface.compute_local_fits(samples.points[rows], faces[rows])
        if is_own_face:
            is_known = np.isfinite(fits.standard_errors)
        else:
            # A sample of a flat face that lies between a hole's chord and its arc goes to the arc.
            normals = surface.face_normals[samples.face_indices[rows]]
            is_transverse = np.abs(dot_rows(normals, fits.normals)) < tolerances.TRANSVERSE_COSINE
            is_known = fits.is_between & is_transverse
        rows = rows[is_known]
        displacements[rows] = -fits.heights[is_known, None] * fits.normals[is_known]
        errors[rows], is_pending[rows] = fits.standard_errors[is_known], False
    return displacements, errors
