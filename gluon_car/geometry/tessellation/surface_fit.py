"""The smooth surface that a mesh approximates, fitted locally through its feature vertices."""

from typing import NamedTuple

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry import tolerances
from gluon_car.geometry.array_ops import dot_rows, to_mask
from gluon_car.geometry.tessellation.chord_error import Tessellation
from gluon_car.geometry.tessellation.facets import Facets
from gluon_car.geometry.tessellation.feature_edges import FacetEdges
from gluon_car.geometry.tessellation.quadrics import (
    FitSettings,
    allocate_buffers,
    compute_leverage,
    compute_residual,
    fit_quadric,
)
from gluon_car.geometry.vec3 import Vec3, cross, dot, get_row, scale, subtract

_FINITE_DIFFERENCE_STEP = 1e-6


class LocalFits(NamedTuple):
    """The positions of N query points relative to the fitted surface."""

    heights: np.ndarray  # (N,) signed distances above it
    normals: np.ndarray  # (N, 3)
    standard_errors: np.ndarray  # (N,) of `heights`; infinite where the surface is unknown
    facet_offsets: np.ndarray  # (N,) distances from the facet to the fitted surface
    is_between: np.ndarray  # (N,) bool: the query is between the facet and the fitted surface


class FittedSurface(NamedTuple):
    """The connectivity and vertex classes from which `compute_local_fits` fits the surface."""

    points: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3)
    facets: Facets
    quantization_error: float
    smooth_neighbors: np.ndarray  # (F, 3) the face across each edge, or -1 where the patch ends
    is_feature: np.ndarray  # (V,) bool
    is_on_surface: np.ndarray  # (V,) bool: a feature vertex that no later cut created
    vertex_to_curved_face: np.ndarray  # (V,) an incident curved face, or -1
    max_offsets: np.ndarray  # (F,) the largest plausible facet offset; 0 on a flat face
    is_uncut: np.ndarray  # (F,) bool: no cut was detected in the face's facet
    is_triangular: np.ndarray  # (F,) bool: the face's facet is a triangle

    def compute_local_fits(
        self, queries: np.ndarray, face_indices: np.ndarray, *, strict: bool = False
    ) -> LocalFits:
        """Fit the surface around each of `face_indices` (N,), and measure `queries` (N, 3).

        Returns each query's signed distance from its fit, with the normal and the standard error.
        `strict` excludes the vertices and facets that a cut may have created.
        """
        zeros = np.zeros(len(face_indices))
        fits = LocalFits(zeros.copy(), np.zeros((len(zeros), 3)), zeros + np.inf, zeros, zeros > 0)
        is_curved = self.max_offsets[face_indices] > 0
        rows = np.flatnonzero(is_curved & (self.is_uncut[face_indices] | (not strict)))
        queries, face_indices = queries[rows], face_indices[rows].astype(np.int64)
        centroids = self.facets.face_centroids[face_indices]
        face_normals = self.facets.normals[self.facets.face_to_facet[face_indices]]
        heights, normals, errors = _fit_neighborhoods(
            queries,
            face_indices,
            centroids,
            face_normals,
            self.points,
            self.faces,
            self.smooth_neighbors,
            self.is_on_surface if strict else self.is_feature,
            self.quantization_error,
            FitSettings.from_tolerances(),
        )
        offsets = np.abs(dot_rows(queries - heights[:, None] * normals - centroids, face_normals))
        # Three rings always fit a quadric, so the vertex residuals can underestimate the error.
        errors = np.clip(
            tolerances.MIN_ERROR_PER_OFFSET * offsets, errors, tolerances.MAX_ERROR_GAIN * errors
        )
        offset_factor = 1 if strict else tolerances.LENIENT_OFFSET_FACTOR
        errors[~(offsets <= self.max_offsets[face_indices] * offset_factor)] = np.inf
        distances = np.maximum(np.abs(dot_rows(queries - centroids, face_normals)), np.abs(heights))
        max_distances = tolerances.BETWEEN_OFFSET_FACTOR * offsets + self.quantization_error
        is_between = (distances <= max_distances) & np.isfinite(errors)
        columns = heights, normals, errors, offsets, is_between
        for column, values in zip(fits, columns, strict=True):
            column[rows] = values
        return fits

    def get_adjacent_faces(self, face_indices: np.ndarray) -> np.ndarray:
        """Return the face indices (7, N) around each of `face_indices` (N,).

        The rows are the face itself, its three edge neighbors, and a curved face at each of its
        three vertices. A negative index means that there is none.
        """
        vertex_neighbors = self.vertex_to_curved_face[self.faces[face_indices]]
        edge_neighbors = self.facets.face_neighbors[face_indices]
        return np.vstack([face_indices, edge_neighbors.T, vertex_neighbors.T])


def build_fitted_surface(
    points: np.ndarray,
    faces: np.ndarray,
    facets: Facets,
    edges: FacetEdges,
    tessellation: Tessellation,
    quantization_error: float,
) -> FittedSurface:
    """Classify the `faces` (F, 3) and `points` (V, 3) of a mesh for local surface fitting.

    Curved faces and cut vertices are inferred from its `facets`, their `edges`, and the chord
    errors in `tessellation`. `quantization_error` bounds the error of `points`.
    """
    face_to_facet = facets.face_to_facet
    is_feature = edges.find_feature_vertices(len(points))
    is_on_surface = ~np.isnan(tessellation.vertex_tolerances)
    feature_counts = _count_facet_vertices(is_feature, facets, edges)
    on_surface_counts = _count_facet_vertices(is_on_surface, facets, edges)
    own_faces = edges.half_edges // 3
    adjacent_faces = facets.face_neighbors.ravel()[edges.half_edges]
    # Any three points are coplanar, so a triangle may be curved whatever its neighbors indicate.
    has_normal = dot_rows(facets.normals, facets.normals) > 0
    is_triangular = (feature_counts == 3) & has_normal[face_to_facet]
    # The same holds for two coplanar triangles that are no wider than an adjacent triangle.
    borders_triangle = edges.is_smooth & is_triangular[adjacent_faces]
    borders_triangle &= edges.widths[0] <= tolerances.UNEVEN_WIDTH_RATIO * edges.widths[1]
    is_beside_triangle = to_mask(edges.facets[borders_triangle], len(facets.areas))[face_to_facet]
    is_triangular |= (feature_counts == 4) & is_beside_triangle & (tessellation.chord_errors == 0)
    max_offsets = np.where(
        is_triangular,
        tolerances.MAX_CHORD_ERROR,
        tessellation.chord_errors * (on_surface_counts <= tolerances.MAX_CURVED_FACET_VERTICES),
    )

    # A cut through a mesh leaves many non-triangular facets. A cut before meshing does not.
    is_at_patch_boundary = (max_offsets > 0) & (on_surface_counts < feature_counts)
    votes = is_at_patch_boundary * (~is_triangular - tolerances.CUT_FACET_FRACTION)
    votes = votes / np.bincount(face_to_facet)[face_to_facet]
    is_cut = (np.bincount(tessellation.patch_ids, votes) > 0)[tessellation.patch_ids]
    is_on_surface |= is_feature & ~to_mask(faces[is_cut], len(points))

    width_ratios = np.maximum(*edges.widths) / np.minimum(*edges.widths)
    is_own_triangular, is_adjacent_triangular = (
        is_triangular[own_faces],
        is_triangular[adjacent_faces],
    )
    borders_flat = edges.is_smooth & (max_offsets[adjacent_faces] == 0)
    is_continuous = edges.is_smooth & ~borders_flat & (max_offsets[own_faces] > 0)
    is_continuous &= (width_ratios <= tolerances.FLAT_WIDTH_RATIO) | (
        is_own_triangular & is_adjacent_triangular
    )
    is_uneven = is_continuous & (width_ratios > tolerances.UNEVEN_WIDTH_RATIO)
    is_uneven &= ~(is_own_triangular | is_adjacent_triangular)
    is_uncut = _find_uncut_faces(
        facets, edges, is_feature, is_on_surface, is_continuous, is_uneven, borders_flat
    )
    smooth_neighbors = facets.face_neighbors.copy()
    smooth_neighbors.ravel()[edges.half_edges[~is_continuous]] = -1
    vertex_to_curved_face, curved_faces = np.full(len(points), -1), np.flatnonzero(max_offsets)
    vertex_to_curved_face[faces[curved_faces]] = curved_faces[:, None]
    return FittedSurface(
        points,
        faces,
        facets,
        quantization_error,
        smooth_neighbors,
        is_feature,
        is_on_surface,
        vertex_to_curved_face,
        max_offsets,
        is_uncut,
        is_triangular,
    )


def _find_uncut_faces(
    facets: Facets,
    edges: FacetEdges,
    is_feature: np.ndarray,
    is_on_surface: np.ndarray,
    is_continuous: np.ndarray,
    is_uneven: np.ndarray,
    borders_flat: np.ndarray,
) -> np.ndarray:
    """Return a mask (F,) of the faces whose facet has no vertex that a cut may have created.

    `is_feature` and `is_on_surface` mask the vertices. `is_continuous`, `is_uneven` and
    `borders_flat` mask the `edges` of `facets`. A shallow cut leaves no crease. Along a shaft it
    leaves uneven strips, and on a dome it leaves a flat whose vertices lie on chords. Only across a
    cone's strips are its vertices on-surface.
    """
    is_on_uneven, is_on_flat, is_in_patch, is_on_patch_boundary = (
        to_mask(edges.vertices[edge_mask], len(is_feature))
        for edge_mask in (is_uneven, borders_flat, is_continuous, ~is_continuous)
    )
    may_be_cut_vertex = is_feature & (~is_on_surface | is_on_uneven | is_on_flat & ~is_in_patch)
    has_cut_vertex, has_flat, has_interior_vertex = (
        _count_facet_vertices(vertex_mask, facets, edges) > 0
        for vertex_mask in (may_be_cut_vertex, is_on_flat, is_feature & ~is_on_patch_boundary)
    )
    return ~(has_cut_vertex | has_flat & has_interior_vertex)


def _count_facet_vertices(vertex_mask: np.ndarray, facets: Facets, edges: FacetEdges) -> np.ndarray:
    """Return, for each face (F,), how many vertices in `vertex_mask` (V,) bound its facet.

    `edges` are the boundary edges of `facets`.
    """
    endpoints = vertex_mask[edges.vertices].view(np.uint8)
    totals = np.bincount(edges.facets, endpoints[:, 0] + endpoints[:, 1], len(facets.areas))
    return totals[facets.face_to_facet] / 2  # each vertex ends two of the facet's edges


@jit(error_model="numpy")
def _fit_neighborhoods(
    queries: np.ndarray,
    seed_faces: np.ndarray,
    seed_centroids: np.ndarray,
    seed_normals: np.ndarray,
    points: np.ndarray,
    faces: np.ndarray,
    smooth_neighbors: np.ndarray,
    is_usable: np.ndarray,
    quantization_error: float,
    settings: FitSettings,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit a local surface for each of `queries` (N, 3), around its face in `seed_faces` (N,).

    A fit uses the `points` in the mask `is_usable` whose `faces` are connected to the seed by
    `smooth_neighbors`, in a frame from `seed_centroids` and `seed_normals`. Returns each query's
    height above its fit (N,), the normal (N, 3), and the standard error (N,), which is infinite if
    there are too few points.
    """
    heights, errors = np.zeros(len(queries)), np.full(len(queries), np.inf)
    normals, point_buffer = np.zeros((len(queries), 3)), np.empty((settings.max_vertex_count, 3))
    face_visits, vertex_visits = np.zeros(len(faces), np.int32), np.zeros(len(points), np.int32)
    queue = np.empty(settings.max_face_count, np.int32)
    vertices = np.empty(settings.max_vertex_count, np.int32)
    terms, gram, solution = allocate_buffers(settings.max_vertex_count)
    step = _FINITE_DIFFERENCE_STEP
    for i in range(len(queries)):
        vertex_count = _collect_neighborhood(
            seed_faces[i],
            i + 1,
            faces,
            smooth_neighbors,
            is_usable,
            face_visits,
            vertex_visits,
            queue,
            vertices,
        )
        if vertex_count <= settings.min_degrees_of_freedom:
            continue
        neighborhood, origin = point_buffer[:vertex_count], get_row(seed_centroids, i)
        for k in range(vertex_count):
            offset = subtract(get_row(points, vertices[k]), origin)
            neighborhood[k, 0], neighborhood[k, 1], neighborhood[k, 2] = offset
        x_axis, y_axis, z_axis = _compute_whitening_axes(
            neighborhood, get_row(seed_normals, i), quantization_error
        )
        for k in range(vertex_count):
            offset = get_row(neighborhood, k)
            whitened = dot(offset, x_axis), dot(offset, y_axis), dot(offset, z_axis)
            neighborhood[k, 0], neighborhood[k, 1], neighborhood[k, 2] = whitened
        min_error = settings.quantization_weight * quantization_error * np.sqrt(dot(z_axis, z_axis))
        min_error = max(min_error, settings.min_error)
        point_error = fit_quadric(neighborhood, min_error, terms, gram, solution, settings)
        offset = subtract(get_row(queries, i), origin)
        u, v, w = dot(offset, x_axis), dot(offset, y_axis), dot(offset, z_axis)
        residual = compute_residual(solution, terms, (u, v, w))
        du = compute_residual(solution, terms, (u + step, v, w)) - residual
        dv = compute_residual(solution, terms, (u, v + step, w)) - residual
        dw = compute_residual(solution, terms, (u, v, w + step)) - residual
        gradient = subtract(subtract(scale(z_axis, dw), scale(x_axis, -du)), scale(y_axis, -dv))
        norm = np.sqrt(dot(gradient, gradient))
        if norm > 0:
            heights[i] = residual * step / norm
            errors[i] = point_error * compute_leverage(solution, terms, (u, v, w)) * step / norm
            normals[i, 0], normals[i, 1], normals[i, 2] = scale(gradient, 1 / norm)
    return heights, normals, errors


@jit()
def _collect_neighborhood(
    seed_face: int,
    visit_id: int,
    faces: np.ndarray,
    smooth_neighbors: np.ndarray,
    is_usable: np.ndarray,
    face_visits: np.ndarray,
    vertex_visits: np.ndarray,
    queue: np.ndarray,
    vertices: np.ndarray,
) -> int:
    """Fill `vertices` by breadth-first search from `seed_face`, and return their count.

    The search crosses `smooth_neighbors`, and collects the vertices of `faces` in the mask
    `is_usable`. It marks `face_visits` and `vertex_visits` with `visit_id`, which must differ in
    each call. The length of `queue` limits the number of faces.
    """
    count, head, tail = 0, 0, 1
    queue[0], face_visits[seed_face] = seed_face, visit_id
    while head < tail and count < len(vertices):
        face, head = queue[head], head + 1
        for side in range(3):
            vertex, neighbor = faces[face, side], smooth_neighbors[face, side]
            if is_usable[vertex] and vertex_visits[vertex] != visit_id and count < len(vertices):
                vertex_visits[vertex], vertices[count], count = visit_id, vertex, count + 1
            if neighbor >= 0 and face_visits[neighbor] != visit_id and tail < len(queue):
                face_visits[neighbor], queue[tail], tail = visit_id, neighbor, tail + 1
    return count


@jit(error_model="numpy")
def _compute_whitening_axes(
    points: np.ndarray, normal: Vec3, min_deviation: float
) -> tuple[Vec3, Vec3, Vec3]:
    """Return three scaled axes, the last along `normal`, on which `points` have an RMS of 1.

    Whitening conditions the fit of long, thin facets. `min_deviation` is added to each RMS.
    """
    x_axis = cross(normal, (1.0, 0.0, 0.0) if abs(normal[0]) < 0.6 else (0.0, 1.0, 0.0))
    y_axis, xx, xy, yy = cross(normal, x_axis), 0.0, 0.0, 0.0
    for k in range(len(points)):
        u, v = dot(get_row(points, k), x_axis), dot(get_row(points, k), y_axis)
        xx, xy, yy = xx + u * u, xy + u * v, yy + v * v
    angle = np.arctan2(2 * xy, xx - yy) / 2
    x_axis = subtract(scale(x_axis, np.cos(angle)), scale(y_axis, -np.sin(angle)))
    y_axis, xx, yy, zz = cross(normal, x_axis), 0.0, 0.0, 0.0
    for k in range(len(points)):
        point = get_row(points, k)
        xx += dot(point, x_axis) ** 2
        yy += dot(point, y_axis) ** 2
        zz += dot(point, normal) ** 2
    return (
        scale(x_axis, 1 / (np.sqrt(xx / len(points)) + min_deviation)),
        scale(y_axis, 1 / (np.sqrt(yy / len(points)) + min_deviation)),
        scale(normal, 1 / (np.sqrt(zz / len(points)) + min_deviation)),
    )
