"""The rules that reject a match as an edit, although chord error could explain its distances.

`transform` maps `source` to `target`, and `tolerance` is from `compute_pair_tolerance`.
"""

import numpy as np
from scipy.spatial import KDTree

from gluon_car.base.jit import jit
from gluon_car.geometry import tolerances
from gluon_car.geometry.array_ops import compute_group_max, dot_rows
from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.geometry.vec3 import dot, get_row, subtract


def is_local_edit(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    distances: list[np.ndarray],
    tolerance: float,
) -> bool:
    """Return whether `source` and `target`, under `transform`, differ on only a few faces.

    `distances` has one array for each surface: its sample points' distances to the other surface. A
    distance above `tolerance` is a difference.
    """
    return (
        _has_localized_distances(source, distances[0], tolerance)
        or _has_localized_distances(target, distances[1], tolerance)
        or _has_few_moved_vertices(source, target, transform, distances, tolerance)
    )


def _has_localized_distances(
    surface: PreparedSurface, distances: np.ndarray, tolerance: float
) -> bool:
    """Return whether `distances` exceed `tolerance` on only a small part of a curved patch.

    Remeshing, unlike an edit, affects the whole patch.
    """
    patch_ids, face_to_facet = surface.tessellation.patch_ids, surface.facets.face_to_facet
    face_distances = np.maximum(
        compute_group_max(surface.sample_points.face_indices, distances, len(face_to_facet)),
        distances[surface.faces.T].max(axis=0),
    )
    min_distance = tolerances.SIGNIFICANT_CHORD_ERROR * tolerance
    is_curved = surface.tessellation.chord_errors > min_distance
    face_weights = is_curved / np.bincount(face_to_facet)[face_to_facet]  # sum to 1 in each facet
    facet_counts = np.bincount(patch_ids, face_weights)
    moved_counts = np.bincount(patch_ids, face_weights * (face_distances > tolerance))
    depths = compute_group_max(patch_ids, face_distances * is_curved, len(facet_counts))
    is_sparse = moved_counts < facet_counts * tolerances.MIN_MOVED_FACET_FRACTION
    if ((depths > min_distance) & is_sparse).any():
        return True
    # A flat cut on a sphere resembles one more facet, but is deeper than the others.
    facet_distances = compute_group_max(face_to_facet, face_distances, len(surface.facets.areas))
    areas = face_weights * surface.facets.areas[face_to_facet]
    is_polygon = is_curved & ~surface.fitted_surface.is_triangular
    depths = compute_group_max(patch_ids, face_distances * is_polygon, len(facet_counts))
    is_deep = facet_distances[face_to_facet] > depths[patch_ids] * tolerances.SIMILAR_DEPTH_FRACTION
    min_areas = tolerances.MIN_DEEP_AREA_FRACTION * np.bincount(patch_ids, areas)
    is_sparse = np.bincount(patch_ids, areas * is_deep) < min_areas
    return bool(((depths > tolerances.DEEP_FACET_DISTANCE) & is_sparse).any())


def _has_few_moved_vertices(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    distances: list[np.ndarray],
    tolerance: float,
) -> bool:
    """Return whether most curved vertices of `source` and `target` coincide under `transform`.

    The two counts of unmatched vertices must also be similar, since remeshing changes the vertex
    count or moves most vertices. `distances` and `tolerance` are as in `is_local_edit`.
    """
    radius = tolerances.SAME_VERTEX_DISTANCE * tolerance
    total_count, unmatched_counts = 0, []
    for moving, fixed, moving_to_fixed, side_distances in (
        (source, target, transform, distances[0]),
        (target, source, transform.invert(), distances[1]),
    ):
        indices = np.flatnonzero(moving.tessellation.vertex_tolerances > 0)
        points = moving_to_fixed(moving.points[indices[side_distances[indices] <= radius]])
        vertex_distances = fixed.vertex_tree.query(points, distance_upper_bound=radius)[0]
        total_count += len(indices)
        unmatched_counts.append(len(indices) - int(np.isfinite(vertex_distances).sum()))
    is_balanced = max(unmatched_counts) <= (
        tolerances.MOVED_VERTEX_RATIO * min(unmatched_counts) + tolerances.MOVED_VERTEX_MARGIN
    )
    return is_balanced and sum(unmatched_counts) < total_count * tolerances.MOVED_VERTEX_FRACTION


def has_same_triangles(
    source: PreparedSurface, target: PreparedSurface, scale: float, tolerance: float
) -> bool:
    """Return whether most curved triangles of `source` have a congruent triangle in `target`.

    An edited sphere can be rotated until no triangles coincide, and would then pass as remeshed.
    """
    if source.tessellation.feature_vertex_count == target.tessellation.feature_vertex_count:
        return False  # for example, a cylinder whose seam alone has moved
    faces = source.sample_points.face_indices[source.registration_indices]
    source_lengths = _compute_edge_lengths(source.points, source.faces[faces]) * scale
    target_lengths = _compute_edge_lengths(target.points, target.faces)
    # The size may differ slightly too, so estimate it from the most similar triangles.
    descriptor_tree = _build_unbalanced_tree(_compute_triangle_descriptors(target_lengths))
    similar_faces = descriptor_tree.query(_compute_triangle_descriptors(source_lengths))[1]
    size_ratio = np.median(target_lengths[similar_faces, 2] / source_lengths[:, 2])
    max_change = tolerances.MAX_TRIANGLE_SCALE_CHANGE
    source_lengths *= size_ratio.clip(1 - max_change, 1 + max_change)
    differences = _build_unbalanced_tree(target_lengths).query(
        source_lengths, distance_upper_bound=tolerances.CONGRUENT_EDGE_TOLERANCE
    )[0]
    chord_errors = source.tessellation.chord_errors[faces]
    return is_true_for_most_curved_samples(np.isfinite(differences), chord_errors, tolerance)


def is_true_for_most_curved_samples(
    mask: np.ndarray, chord_errors: np.ndarray, tolerance: float
) -> bool:
    """Return whether `mask` holds for most curved samples of both the area and face strata.

    `mask` and `chord_errors` (3N,) are interleaved like `PreparedSurface.registration_indices`.
    """
    is_curved = chord_errors > tolerances.SIGNIFICANT_CHORD_ERROR * tolerance
    is_curved = is_curved.reshape(-1, 3)[:, :2]
    true_counts = (mask.reshape(-1, 3)[:, :2] & is_curved).sum(axis=0)
    curved_counts = is_curved.sum(axis=0).clip(tolerances.MIN_CURVED_SAMPLE_COUNT)
    return bool((true_counts > tolerances.SAME_TESSELLATION_FRACTION * curved_counts).all())


@jit()
def _compute_edge_lengths(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the ascending edge lengths (F, 3) of `faces` (F, 3), which index `points`."""
    lengths = np.empty(faces.shape)
    for face in range(len(faces)):
        for k in range(3):
            edge = subtract(get_row(points, faces[face, k]), get_row(points, faces[face, k - 1]))
            lengths[face, k] = np.sqrt(dot(edge, edge))
        a, b, c = get_row(lengths, face)
        shortest, longest = min(a, b, c), max(a, b, c)
        lengths[face, 0], lengths[face, 2] = shortest, longest
        lengths[face, 1] = a + b + c - shortest - longest
    return lengths


def _compute_triangle_descriptors(edge_lengths: np.ndarray) -> np.ndarray:
    """Return descriptors (F, 3) of sorted `edge_lengths`: two ratios and a weighted log size."""
    log_sizes = tolerances.TRIANGLE_SIZE_WEIGHT * np.log(edge_lengths[:, 2])
    return np.column_stack([edge_lengths[:, :2] / edge_lengths[:, 2:], log_sizes])


def _build_unbalanced_tree(points: np.ndarray) -> KDTree:
    """Return a k-d tree of `points` that is fast to build but slow to query."""
    return KDTree(points, 256, balanced_tree=False, compact_nodes=False)


def has_covered_hole(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    tolerance: float,
) -> bool:
    """Return whether `target` continues past an open boundary of `source`.

    A hole in a sheet has no walls, so the regular sample points can miss it.
    """
    points = source.sample_beyond_boundaries(tolerance)
    source_distances = query_closest_points(source.bvh, points).distances
    target_distances = query_closest_points(target.bvh, transform(points)).distances
    margin = tolerances.COVERED_HOLE_MARGIN * tolerance
    return bool((source_distances - target_distances > margin).any())


def compute_outlier_fraction(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    tolerance: float,
    max_vertex_count: int | None = None,
) -> float:
    """Return the fraction of on-surface vertices of `source` that deviate from `target`.

    A vertex deviates if, after `transform`, its distance to the fitted surface significantly
    exceeds `tolerance`. At most `max_vertex_count` vertices are tested, by default
    `COARSE_VERTEX_COUNT`.
    """
    fitted_surface = source.fitted_surface
    vertex_faces = fitted_surface.vertex_to_curved_face
    vertices = np.flatnonzero(fitted_surface.is_on_surface & (vertex_faces >= 0))
    stride = len(vertices) // (max_vertex_count or tolerances.COARSE_VERTEX_COUNT) + 1
    vertices = vertices[::stride]
    points, faces = transform(source.points[vertices]), vertex_faces[vertices]
    # Moving toward the face centroid selects the correct side of a crease.
    centroids = transform(source.facets.face_centroids[faces])
    lookup_points = points + tolerances.VERTEX_INSET_FRACTION * (centroids - points)
    normals = source.face_normals[faces] @ transform.rotation.T
    is_outlier = _is_off_fitted_surface(target, points, lookup_points, normals, tolerance)
    return np.count_nonzero(is_outlier) / max(len(vertices), 1)


def has_outlier_vertex(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    tolerance: float,
) -> bool:
    """Return whether `transform` puts a vertex of `source` off the fitted surface of `target`.

    This runs `compute_outlier_fraction` with `tolerance` on up to `FINE_VERTEX_COUNT` vertices, to
    detect a dent that moved a single vertex.
    """
    mean_chord_error = max(surface.tessellation.mean_chord_error for surface in (source, target))
    if mean_chord_error <= tolerances.NEGLIGIBLE_MEAN_CHORD_ERROR:
        return False
    if np.count_nonzero(source.fitted_surface.is_on_surface) < tolerances.COARSE_VERTEX_COUNT:
        return False  # all vertices have been tested
    vertex_count = tolerances.FINE_VERTEX_COUNT
    return compute_outlier_fraction(source, target, transform, tolerance, vertex_count) > 0


def has_shallow_flat(
    source: PreparedSurface,
    target: PreparedSurface,
    transform: SimilarityTransform,
    tolerance: float,
) -> bool:
    """Return whether `source` has a flat facet where the fitted surface of `target` is curved.

    After `transform`, the facet's center must be farther from that surface than `tolerance` plus
    its chord error. Vertices are not tested, because a CAD program puts them on the curved surface.
    """
    facets, edges, fitted_surface = source.facets, source.facet_edges, source.fitted_surface
    facet_count = len(facets.areas)
    max_areas = compute_group_max(facets.face_to_facet, facets.face_areas, facet_count)
    is_largest = facets.face_areas == max_areas[facets.face_to_facet]
    largest_faces = np.zeros(facet_count, int)
    largest_faces[facets.face_to_facet[is_largest]] = np.flatnonzero(is_largest)

    def sum_by_facet(edge_values: np.ndarray) -> np.ndarray:
        return np.bincount(edges.facets, edge_values, facet_count)

    smooth_counts = sum_by_facet(edges.is_smooth)
    is_flat = fitted_surface.max_offsets[largest_faces] == 0
    is_triangular = fitted_surface.is_triangular[largest_faces]
    borders_triangle = sum_by_facet(edges.is_smooth & is_triangular[edges.adjacent_facets]) > 0
    max_accidental_counts = tolerances.MAX_ACCIDENTAL_FACET_EDGES * borders_triangle
    candidates = np.flatnonzero(~is_triangular & (smooth_counts > max_accidental_counts))
    order = np.lexsort([-facets.areas[candidates], ~is_flat[candidates]])
    candidates = candidates[order[: tolerances.MAX_FLAT_CANDIDATES]]
    inradii = 2 * facets.areas / sum_by_facet(edges.lengths)
    smooth_lengths = sum_by_facet(edges.is_smooth * edges.lengths)
    is_designed_flat = is_flat & (
        inradii * smooth_counts > tolerances.MAX_FACET_INRADIUS * smooth_lengths
    )
    faces, centroids = largest_faces[candidates], facets.centroids[candidates]
    # The centroid of an annular facet is not on it.
    is_on_facet = query_closest_points(source.bvh, centroids, tolerance).distances <= tolerance
    points = transform(np.where(is_on_facet[:, None], centroids, facets.face_centroids[faces]))
    chord_errors = source.tessellation.chord_errors[faces] * ~is_designed_flat[candidates]
    chord_errors = chord_errors.clip(tolerances.MIN_FLAT_DEPTH)
    normals = source.face_normals[faces] @ transform.rotation.T
    is_outlier = _is_off_fitted_surface(target, points, points, normals, tolerance, chord_errors)
    return bool(is_outlier.any())


def _is_off_fitted_surface(
    target: PreparedSurface,
    points: np.ndarray,
    lookup_points: np.ndarray,
    normals: np.ndarray,
    tolerance: float,
    chord_errors: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Return a mask (N,) of the `points` that are significantly off the target's fitted surface.

    The surface is fitted at the faces closest to `lookup_points` (N, 3).
    """
    faces = query_closest_points(target.bvh, lookup_points).face_indices
    fits = target.fitted_surface.compute_local_fits(points, faces, strict=True)
    margins = tolerances.OUTLIER_STANDARD_ERRORS * fits.standard_errors
    is_outlier = np.abs(fits.heights) > tolerance + chord_errors + margins
    # A mesh that was derived from the target has its vertices on the target's facets instead.
    offsets = points - target.facets.face_centroids[faces]
    is_outlier &= np.abs(dot_rows(offsets, target.face_normals[faces])) > tolerance
    return is_outlier & (np.abs(dot_rows(normals, fits.normals)) > tolerances.OUTLIER_NORMAL_COSINE)
