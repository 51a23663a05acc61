"""Estimation of chord errors: the distances from facets to the smooth surface they approximate.

The chord error of a facet that spans an arc follows from its width and the angles to its
neighbors. A flat face has none. An on-surface vertex is one that the tessellator put on the smooth
surface, unlike the vertices of a later cut. Lengths are in diameters.
"""

from typing import NamedTuple

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.geometry.array_ops import compute_group_max, dot_rows
from gluon_car.geometry.tessellation.facets import Facets
from gluon_car.geometry.tessellation.feature_edges import FacetEdges
from gluon_car.shapes.connected_components import label_connected_components


class Tessellation(NamedTuple):
    """The chord errors and features of a mesh with F faces and V vertices."""

    chord_errors: np.ndarray  # (F,)
    offset_directions: np.ndarray  # (F, 3) toward the smooth surface; zero on a saddle
    is_near_saddle: np.ndarray  # (F,) bool: another tessellation may be offset the opposite way
    face_tolerances: np.ndarray  # (F,) how far the smooth surface may be on the opposite side
    patch_ids: np.ndarray  # (F,) equal for curved facets that are connected by smooth edges
    vertex_tolerances: np.ndarray  # (V,) error bounds of on-surface vertices; NaN for the others
    feature_vertex_count: int
    landmarks: np.ndarray  # (L, 4) crease junctions (x, y, z, 0) and loops (centroid, length)
    open_boundary_length: float
    mean_chord_error: float
    relative_error: float  # bound on the relative change of area or moments by remeshing

    @classmethod
    def from_point_count(cls, point_count: int) -> Tessellation:
        """Return the tessellation of a cloud of `point_count` points, with no chord error."""
        zeros, directions = np.zeros(point_count), np.zeros((point_count, 3))
        patch_ids, landmarks = zeros.astype(int), np.empty((0, 4))
        return cls(zeros, directions, zeros > 0, zeros, patch_ids, zeros, 0, landmarks, 0, 0, 0)


def estimate_chord_errors(
    points: np.ndarray, facets: Facets, edges: FacetEdges, quantization_error: float
) -> Tessellation:
    """Estimate the `Tessellation` of a mesh from its `points` (V, 3), facets and facet edges."""
    facet_count = len(facets.areas)
    is_arc = edges.is_smooth & (edges.widths[0] <= tolerances.FLAT_WIDTH_RATIO * edges.widths[1])
    errors, is_doubly_curved, directions = _estimate_arc_errors(edges, is_arc, facet_count)
    cylinder_errors = _estimate_cylinder_errors(points, facets, edges, errors, quantization_error)
    errors = tolerances.CHORD_ERROR_MARGIN * np.maximum(errors, cylinder_errors)
    errors = errors.clip(max=tolerances.MAX_CHORD_ERROR)
    # Simplifying a free-form mesh moves its vertices slightly off the surface.
    free_form_tolerances = np.minimum(
        errors * tolerances.FREE_FORM_VERTEX_TOLERANCE, tolerances.MAX_FREE_FORM_VERTEX_TOLERANCE
    )
    facet_tolerances = np.maximum(
        is_doubly_curved * free_form_tolerances, errors / tolerances.VERTEX_TOLERANCE_DIVISOR
    )
    is_saddle = is_doubly_curved & ~directions.any(axis=1)
    saddle_neighbors = edges.facets[is_arc & is_saddle[edges.adjacent_facets]]
    is_near_saddle = np.bincount(saddle_neighbors, minlength=facet_count) > 0
    is_in_patch = edges.is_smooth & (errors[edges.facets] > 0) & (errors[edges.adjacent_facets] > 0)
    patch_edges = np.stack([edges.facets[is_in_patch], edges.adjacent_facets[is_in_patch]], axis=1)
    patch_ids = label_connected_components(facet_count, patch_edges)
    is_feature = edges.find_feature_vertices(len(points))
    area, is_crease = facets.areas.sum(), ~edges.is_smooth
    max_angles = compute_group_max(edges.facets[is_arc], edges.angles[is_arc], facet_count)
    area_error = (
        facets.areas @ max_angles**2 * tolerances.ANGLE_AREA_ERROR_WEIGHT
        + edges.lengths[is_crease] @ errors[edges.facets[is_crease]]
        + facets.areas @ errors
        + quantization_error * edges.lengths[is_crease].sum()
    )
    return Tessellation(
        chord_errors=errors[facets.face_to_facet],
        offset_directions=directions[facets.face_to_facet],
        is_near_saddle=is_near_saddle[facets.face_to_facet],
        face_tolerances=facet_tolerances[facets.face_to_facet],
        patch_ids=patch_ids[facets.face_to_facet],
        vertex_tolerances=_compute_vertex_tolerances(
            edges, is_feature, facet_tolerances, is_doubly_curved
        ),
        feature_vertex_count=int(is_feature.sum()),
        landmarks=_find_landmarks(points, edges),
        open_boundary_length=float(edges.lengths[edges.is_open].sum()),
        mean_chord_error=float(facets.areas @ errors / area),
        relative_error=float(area_error / area),
    )


def _estimate_arc_errors(
    edges: FacetEdges, is_arc: np.ndarray, facet_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimate the chord errors of `facet_count` facets from the `edges` where `is_arc` is true.

    Returns, for each facet, its chord error, whether it is doubly curved, and the direction toward
    the smooth surface.
    """
    facets, adjacent_facets = edges.facets[is_arc], edges.adjacent_facets[is_arc]
    edge_directions = edges.directions[is_arc]
    widths, adjacent_widths = edges.widths[:, is_arc]
    # Two chords and the angle between them determine a circle, and so the chord error.
    edge_errors = edges.angles[is_arc] * widths**2 / (4 * (widths + adjacent_widths))
    major_errors = compute_group_max(facets, edge_errors, facet_count)
    major_directions = np.zeros((facet_count, 3))
    is_major = edge_errors == major_errors[facets]
    major_directions[facets[is_major]] = edge_directions[is_major]
    squared_sines = 1 - dot_rows(edge_directions, major_directions[facets]) ** 2
    minor_errors = compute_group_max(facets, edge_errors * squared_sines, facet_count)
    # A single bend between two facets is a ridge. An arc needs a facet with two smooth neighbors.
    any_neighbor = np.zeros(facet_count, adjacent_facets.dtype)
    any_neighbor[facets] = adjacent_facets
    has_two_neighbors = (
        np.bincount(facets[adjacent_facets != any_neighbor[facets]], minlength=facet_count) > 0
    )
    errors = (major_errors + tolerances.MINOR_CURVATURE_WEIGHT * minor_errors) * has_two_neighbors
    # A facet much wider than the rest of its arc is a designed flat, as on a motor shaft.
    neighbor_errors = compute_group_max(facets, errors[adjacent_facets], facet_count)
    max_errors = tolerances.MAX_NEIGHBOR_ERROR_RATIO * neighbor_errors
    errors = np.where(neighbor_errors > 0, np.minimum(errors, max_errors), errors)
    # A facet at the end of an arc, or trimmed by a hole, inherits its neighbor's chord error.
    errors = np.maximum(errors, compute_group_max(facets, errors[adjacent_facets], facet_count))
    bisector_sums = [
        np.bincount(facets, edge_errors * column, facet_count)
        for column in edges.bisectors[is_arc].T
    ]
    weight_sums = np.bincount(facets, edge_errors, facet_count)[:, None] + 1e-300
    mean_bisectors = np.stack(bisector_sums, axis=1) / weight_sums
    is_convex = dot_rows(mean_bisectors, mean_bisectors) > tolerances.MIN_BISECTOR_COHERENCE
    is_doubly_curved = minor_errors > tolerances.DOUBLE_CURVATURE_RATIO * major_errors
    return errors, is_doubly_curved, -mean_bisectors * is_convex[:, None]


def _estimate_cylinder_errors(
    points: np.ndarray,
    facets: Facets,
    edges: FacetEdges,
    arc_errors: np.ndarray,
    quantization_error: float,
) -> np.ndarray:
    """Return the chord error of each of `facets` on an interrupted cylinder, else 0.

    Teeth or slots can cut a cylinder into pieces too short to be detected as arcs, so that their
    `arc_errors` are 0. Three equal ridges among `edges` whose bisectors meet on one axis, at one
    distance, identify the cylinder. It comprises all facets that are as far from that axis as the
    ridges' facets, within a margin for the `quantization_error` of `points`.
    """
    errors = np.zeros(len(arc_errors))
    is_ridge = edges.is_smooth & (edges.facets < edges.adjacent_facets)
    is_ridge &= edges.angles > tolerances.CYLINDER_MIN_RIDGE_ANGLE
    is_ridge &= np.minimum(arc_errors[edges.facets], arc_errors[edges.adjacent_facets]) == 0
    ridges = np.flatnonzero(is_ridge)
    ridges = ridges[np.argsort(-edges.lengths[ridges] * edges.widths[:, ridges].min(axis=0))]
    margin = tolerances.CYLINDER_QUANTIZATION_FACTOR * quantization_error
    for _ in range(tolerances.CYLINDER_MAX_ATTEMPTS):
        if len(ridges) < 3:
            break
        axis, angle = edges.directions[ridges[0]], edges.angles[ridges[0]]
        is_similar = np.abs(edges.directions[ridges] @ axis) > tolerances.CYLINDER_PARALLEL_COSINE
        is_similar &= np.abs(edges.angles[ridges] / angle - 1) < tolerances.CYLINDER_ANGLE_TOLERANCE
        similar_ridges = ridges[is_similar]
        ridges = ridges[1:] if len(similar_ridges) >= 3 else ridges[~is_similar]
        projection = np.eye(3) - np.outer(axis, axis)
        ridge_points = points[edges.vertices[similar_ridges, 0]] @ projection
        circle = _fit_circle(ridge_points, edges.bisectors[similar_ridges])
        if circle is None:
            continue
        center, is_inlier = circle
        inliers = similar_ridges[is_inlier]
        seed_facets = np.concatenate([edges.facets[inliers], edges.adjacent_facets[inliers]])
        offsets = facets.centroids @ projection - center
        normals = facets.normals * np.sign(dot_rows(facets.normals, offsets))[:, None]
        design_matrix = np.column_stack(
            [normals[seed_facets] @ projection, np.ones(len(seed_facets))]
        )
        *center_correction, apothem = np.linalg.lstsq(
            design_matrix, dot_rows(normals, offsets)[seed_facets], tolerances.CYLINDER_RCOND
        )[0]
        offsets, radius = offsets - center_correction, apothem / np.cos(angle / 2)
        max_residual = margin + (radius - apothem) / tolerances.CYLINDER_MARGIN_DIVISOR
        is_member = np.abs(dot_rows(normals, offsets) - apothem) < max_residual
        is_member &= np.linalg.norm(offsets, axis=1) < radius + margin
        is_member &= np.abs(normals @ axis) < tolerances.CYLINDER_MAX_AXIAL_COSINE
        if is_member[seed_facets].mean() > tolerances.CYLINDER_MIN_MEMBER_FRACTION:
            errors[is_member] = radius - apothem
            ridges = ridges[~is_member[edges.facets[ridges]]]
    return errors


def _fit_circle(points: np.ndarray, bisectors: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the center and the inlier mask of a circle through `points` (N, 3), or None.

    The center is where the first of `bisectors` (N, 3) intersects at least two others.
    """
    direction_changes, offsets = bisectors[0] - bisectors, points - points[0]
    squared_changes = dot_rows(direction_changes, direction_changes)
    radii = dot_rows(offsets, direction_changes) / (squared_changes + 1e-12)
    residuals = np.linalg.norm(offsets - radii[:, None] * direction_changes, axis=1)
    is_candidate = residuals < tolerances.CIRCLE_TOLERANCE * radii
    is_candidate &= squared_changes > tolerances.CIRCLE_MIN_SQUARED_SEPARATION
    for radius in radii[is_candidate][: tolerances.CIRCLE_MAX_CANDIDATES]:
        residuals = np.linalg.norm(offsets - radius * direction_changes, axis=1)
        is_inlier = residuals < tolerances.CIRCLE_TOLERANCE * radius
        directions = bisectors[is_inlier].round(tolerances.CIRCLE_DIRECTION_DECIMALS)
        if len(np.unique(directions, axis=0)) >= 3:
            return points[0] + radius * bisectors[0], is_inlier
    return None


def _compute_vertex_tolerances(
    edges: FacetEdges,
    is_feature: np.ndarray,
    facet_tolerances: np.ndarray,
    is_doubly_curved: np.ndarray,
) -> np.ndarray:
    """Return the error bound (V,) of each on-surface vertex, and NaN for the other vertices.

    The bound is the largest `facet_tolerances` value among the vertex's facets. A vertex is
    on-surface if `is_feature` (V,) marks it and no cut created it, which is inferred from `edges`
    and the facet mask `is_doubly_curved`.
    """
    vertices, facets = edges.vertices.ravel(), edges.facets.repeat(2)
    is_smooth, vertex_count = edges.is_smooth.repeat(2), len(is_feature)
    pair_keys = vertices.astype(np.int64) * len(facet_tolerances) + facets
    crease_ends = np.flatnonzero(~is_smooth & (facet_tolerances[facets] > 0))
    is_on_crease = np.bincount(vertices[crease_ends], minlength=vertex_count) > 0
    # A cut makes vertices inside a facet, or on an edge of a doubly curved one, which is a chord.
    smooth_keys = pair_keys[is_smooth & is_on_crease[vertices]]
    is_between_facets = np.isin(pair_keys[crease_ends], smooth_keys, kind="sort")
    cut_vertices = vertices[crease_ends[~is_between_facets | is_doubly_curved[facets[crease_ends]]]]
    max_tolerances = compute_group_max(vertices, facet_tolerances[facets], vertex_count)
    vertex_tolerances = np.where(is_feature, max_tolerances, np.nan)
    vertex_tolerances[cut_vertices] = np.nan
    return vertex_tolerances


def _find_landmarks(points: np.ndarray, edges: FacetEdges) -> np.ndarray:
    """Return (L, 4): the crease junctions (x, y, z, 0) and loops (centroid, length) of `edges`."""
    edge_keys, first_indices = np.unique(
        np.sort(edges.vertices[~edges.is_smooth]).astype(np.int64) @ [len(points), 1],
        return_index=True,
    )
    starts, ends = np.divmod(edge_keys, len(points))
    lengths = edges.lengths[~edges.is_smooth][first_indices]
    junctions = points[np.bincount(np.concatenate([starts, ends]), minlength=len(points)) > 2]
    component_ids = label_connected_components(len(points), np.stack([starts, ends], axis=1))[
        starts
    ]
    loop_ids = np.unique(component_ids, return_inverse=True)[1]
    loop_lengths, midpoints = np.bincount(loop_ids, lengths), (points[starts] + points[ends]) / 2
    centroids = [np.bincount(loop_ids, lengths * column) / loop_lengths for column in midpoints.T]
    loops = np.stack([*centroids, loop_lengths], axis=1)
    return np.concatenate([np.pad(junctions, [(0, 0), (0, 1)]), loops])
