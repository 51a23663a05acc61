"""A shape normalized for comparison, with lazily computed acceleration structures and samples."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy.spatial import KDTree

from gluon_car.base.concurrency import get_cpu_count
from gluon_car.geometry import tolerances
from gluon_car.geometry.array_ops import compute_group_max, dot_rows, to_mask
from gluon_car.geometry.bvh import TriangleBVH, build_bvh, compute_leaf_order, query_closest_points
from gluon_car.geometry.moments import (
    MomentSummary,
    compute_surface_moments,
    get_unique_faces,
    hash_points,
    normalize_vertices,
)
from gluon_car.geometry.tessellation.chord_error import Tessellation, estimate_chord_errors
from gluon_car.geometry.tessellation.facets import (
    OPEN_EDGE,
    Facets,
    find_face_neighbors,
    find_facets,
    measure_triangles,
)
from gluon_car.geometry.tessellation.feature_edges import FacetEdges, find_facet_edges
from gluon_car.geometry.tessellation.surface_fit import FittedSurface, build_fitted_surface
from gluon_car.geometry.units import SizeReference, estimate_quantization_error
from gluon_car.shapes import Mesh, Shape

_MIN_POINTS_FOR_THREADS = 10_000


class SamplePoints(NamedTuple):
    """Points on a surface at which its distance to another surface is measured."""

    points: np.ndarray  # (N, 3)
    face_indices: np.ndarray  # (N,) a face that contains each point
    chord_errors: np.ndarray  # (N,) bounds on the distance to the smooth surface
    is_on_surface: np.ndarray  # (N,) bool: the bound holds even beside a coarser facet
    normals: np.ndarray  # (N, 3); zero at vertices

    def select_rows(self, indices: np.ndarray | slice) -> SamplePoints:
        return SamplePoints(*(column[indices] for column in self))


class PreparedSurface:
    """A welded shape whose `points` are centered, in principal axes, and divided by `diameter`.

    `diameter` is twice the largest distance from `centroid`. These two are in file units, and all
    other lengths are in diameters. A point cloud has one degenerate face for each point.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape, self.is_mesh = shape, isinstance(shape, Mesh)
        points, max_magnitude = normalize_vertices(shape)
        points, faces = _weld_vertices(points, get_unique_faces(shape), self.is_mesh)
        centroid, covariance, _, _, area = compute_surface_moments(points, faces)
        variances, axes = np.linalg.eigh(covariance)
        self.axes = axes[:, ::-1] * np.sign(np.linalg.det(axes[:, ::-1]))
        points = (points - centroid) @ self.axes
        diameter = 2 * np.sqrt(dot_rows(points, points).max())
        points /= diameter
        self.centroid = shape.vertices[0] + centroid * max_magnitude
        self.diameter = float(diameter * max_magnitude)
        self.principal_deviations = np.sqrt(variances[::-1].clip(0)) / diameter
        self.rms_radius = float(np.linalg.norm(self.principal_deviations))
        self.size_reference = SizeReference(self.diameter, shape.unit, shape.source_unit)
        self.area = area / diameter**2
        self.quantization_error = max(
            estimate_quantization_error(shape, self.diameter) / self.diameter,
            tolerances.MIN_QUANTIZATION_ERROR,
        )
        self.tolerance = min(
            float(tolerances.THICKNESS_TOLERANCE * np.ptp(points[:, 2])),
            tolerances.SURFACE_TOLERANCE,
        )
        if self.is_mesh:
            # A duplicate may retain a needle that is removed here, so stay within the tolerance.
            max_height = min(
                tolerances.NEEDLE_QUANTIZATION_FACTOR * self.quantization_error,
                tolerances.NEEDLE_TOLERANCE_FRACTION * self.tolerance,
            )
            points, faces = _remove_needles(points, faces, max_height)
        self.points, self.faces = _sort_mesh_spatially(points, faces)

    def precompute_properties(self) -> None:
        """Compute the cached properties that every registration uses, for example on a thread."""
        _ = self.bvh, self.registration_indices, self.edge_chord_errors

    @cached_property
    def bvh(self) -> TriangleBVH:
        return build_bvh(self.points, self.faces)

    @cached_property
    def vertex_tree(self) -> KDTree:
        return KDTree(self.points, balanced_tree=False)

    @cached_property
    def sorted_radii(self) -> np.ndarray:
        """(V,) the vertices' distances from their mean, ascending."""
        return np.sort(np.linalg.norm(self.points - self.points.mean(axis=0), axis=1))

    @cached_property
    def vertex_descriptors(self) -> np.ndarray:
        """(V, D) the distances to the centroid and to the nearest vertices, in RMS radii."""
        vertex_count = len(self.points)
        worker_count = get_cpu_count() if vertex_count > _MIN_POINTS_FOR_THREADS else 1
        ranks = range(2, min(tolerances.DESCRIPTOR_NEIGHBOR_COUNT + 1, vertex_count) + 1)
        distances = self.vertex_tree.query(self.points, ranks, workers=worker_count)[0]
        return np.column_stack([np.linalg.norm(self.points, axis=1), distances]) / self.rms_radius

    @cached_property
    def facets(self) -> Facets:
        return find_facets(self.points, self.faces, self.quantization_error)

    @cached_property
    def facet_edges(self) -> FacetEdges:
        return find_facet_edges(self.points, self.faces, self.facets)

    @cached_property
    def face_normals(self) -> np.ndarray:
        """(F, 3) of either sign; zero where the direction is unknown."""
        if not self.is_mesh:
            return np.zeros(self.faces.shape)
        return self.facets.normals[self.facets.face_to_facet]

    @cached_property
    def tessellation(self) -> Tessellation:
        if not self.is_mesh:
            return Tessellation.from_point_count(len(self.points))
        return estimate_chord_errors(
            self.points, self.facets, self.facet_edges, self.quantization_error
        )

    @cached_property
    def fitted_surface(self) -> FittedSurface:
        return build_fitted_surface(
            self.points,
            self.faces,
            self.facets,
            self.facet_edges,
            self.tessellation,
            self.quantization_error,
        )

    @cached_property
    def edge_chord_errors(self) -> np.ndarray:
        """(F,) the chord error at each face's edges. A flat face inherits that of a hole in it."""
        corner_errors = self.tessellation.chord_errors.repeat(3)
        vertex_errors = compute_group_max(self.faces.ravel(), corner_errors, len(self.points))
        return vertex_errors[self.faces.T].max(axis=0)

    @cached_property
    def on_surface_vertex_tree(self) -> KDTree:
        is_on_surface = ~np.isnan(self.tessellation.vertex_tolerances)
        return KDTree(self.points[is_on_surface], balanced_tree=False)

    @cached_property
    def sample_points(self) -> SamplePoints:
        """Every vertex, then, for a mesh, every face centroid and more points on large faces.

        The smallest feature therefore has its own samples, however large the shape is.
        """
        chord_errors = self.tessellation.chord_errors
        vertex_tolerances = self.tessellation.vertex_tolerances
        vertex_faces = np.zeros(len(self.points), int)
        vertex_faces[self.faces] = np.arange(len(self.faces))[:, None]
        is_on_surface = ~np.isnan(vertex_tolerances)
        vertex_errors = np.where(is_on_surface, vertex_tolerances, chord_errors[vertex_faces])
        vertex_samples = SamplePoints(
            self.points, vertex_faces, vertex_errors, is_on_surface, np.zeros(self.points.shape)
        )
        if not self.is_mesh:
            return vertex_samples
        triangles, count = self.points.take(self.faces, axis=0), tolerances.AREA_SAMPLE_COUNT
        cumulative_areas = np.cumsum(self.facets.face_areas)
        quantiles = (np.arange(count) + 0.5) / count
        sampled_faces = np.searchsorted(cumulative_areas, quantiles * cumulative_areas[-1])
        large_faces = np.unique(sampled_faces)
        barycentrics = np.random.default_rng(0).dirichlet(np.ones(3), count)
        points = [
            self.facets.face_centroids,
            (triangles[large_faces] + triangles[large_faces][:, [1, 2, 0]]).reshape(-1, 3) / 2,
            np.einsum("nc,ncd->nd", barycentrics, triangles[sampled_faces]),
        ]
        faces = np.concatenate([np.arange(len(triangles)), large_faces.repeat(3), sampled_faces])
        face_samples = SamplePoints(
            np.concatenate(points),
            faces,
            chord_errors[faces],
            np.zeros(len(faces), bool),
            self.face_normals[faces],
        )
        return SamplePoints(*map(np.concatenate, zip(vertex_samples, face_samples, strict=True)))

    @cached_property
    def registration_indices(self) -> np.ndarray:
        """A subset of `sample_points` that interleaves three strata: by area, face and vertex."""
        rng, vertex_count = np.random.default_rng(0), len(self.points)
        count = tolerances.SAMPLES_PER_STRATUM
        if not self.is_mesh:
            return rng.integers(vertex_count, size=3 * count)
        on_surface_indices = np.flatnonzero(self.sample_points.is_on_surface)
        last_index = len(self.sample_points.points) - 1
        strata = [
            last_index - rng.permutation(tolerances.AREA_SAMPLE_COUNT)[:count],
            vertex_count + rng.integers(len(self.faces), size=count),
            rng.choice(on_surface_indices if len(on_surface_indices) else vertex_count, count),
        ]
        return np.stack(strata, axis=1).ravel()

    @cached_property
    def moment_summary(self) -> MomentSummary:
        errors = np.array([self.tessellation.relative_error, self.quantization_error])
        return MomentSummary(self.principal_deviations, self.area, errors)

    def sample_beyond_boundaries(self, tolerance: float) -> np.ndarray:
        """Return points (N, 3) a multiple of `tolerance` outside the open boundary edges.

        There is one point for each edge, except for the edges of cracks.
        """
        if not self.tessellation.open_boundary_length:
            return np.empty((0, 3))
        faces, sides = np.nonzero(self.facets.face_neighbors == OPEN_EDGE)
        a, b, c = (self.points[self.faces[faces, (sides + corner) % 3]] for corner in range(3))
        outward = np.cross(b - a, np.cross(b - a, c - a))
        outward /= np.sqrt(dot_rows(outward, outward))[:, None] + 1e-300
        points = (a + b) / 2 + tolerances.BOUNDARY_SAMPLE_OFFSET * tolerance * outward
        clearance = tolerances.BOUNDARY_SAMPLE_CLEARANCE * tolerance
        return points[query_closest_points(self.bvh, points, clearance).distances > clearance]


class _SurfaceErrors(Protocol):
    tolerance: float
    quantization_error: float


def compute_pair_tolerance(first: _SurfaceErrors, second: _SurfaceErrors) -> float:
    """Return the distance, in diameters, within which `first` and `second` are coincident."""
    tolerance = min(first.tolerance, second.tolerance)
    tolerance = tolerance + first.quantization_error + second.quantization_error
    return min(tolerance, tolerances.MAX_PAIR_TOLERANCE)


def _weld_vertices(
    points: np.ndarray, faces: np.ndarray, is_mesh: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return `points` (V, 3) with coincident ones merged, and the reindexed `faces` (F, 3).

    With `is_mesh`, collapsed faces are removed. Otherwise each point gets one degenerate face.
    """
    hashes = hash_points(np.round(points / tolerances.WELD_GRID_STEP))
    _, first_indices, new_indices = np.unique(hashes, return_index=True, return_inverse=True)
    points, faces = points[first_indices], new_indices.astype(np.int32)[faces]
    if not is_mesh:
        return points, np.arange(len(points), dtype=np.int32).repeat(3).reshape(-1, 3)
    is_valid = (faces != faces[:, [1, 2, 0]]).all(axis=1)
    return points, faces[is_valid] if is_valid.any() else faces


def _remove_needles(
    points: np.ndarray, faces: np.ndarray, max_height: float
) -> tuple[np.ndarray, np.ndarray]:
    """Remove needle faces of height at most `max_height` that have two or more open edges.

    Whether a reader retains such a face depends on rounding. A needle between other faces is kept,
    because it may be a thin wall or close a crack. Returns the new `points` and `faces`.
    """
    _, areas, heights, _ = measure_triangles(points, faces)
    is_needle = (heights <= max_height) & (2 * areas > tolerances.NEEDLE_ASPECT_RATIO * heights**2)
    if is_needle.any():
        is_needle &= (find_face_neighbors(faces, len(points)) == OPEN_EDGE).sum(axis=1) > 1
    if is_needle.all() or not is_needle.any():
        return points, faces
    is_used = to_mask(faces[~is_needle], len(points))
    return points[is_used], (np.cumsum(is_used, dtype=np.int32) - 1)[faces[~is_needle]]


def _sort_mesh_spatially(points: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `points` and `faces` in BVH leaf order, for memory locality."""
    faces = faces[compute_leaf_order(points, faces)]
    last_uses = np.zeros(len(points), np.int64)
    last_uses[faces.ravel()] = np.arange(faces.size)
    order = np.argsort(last_uses)
    new_indices = np.empty(len(points), np.int32)
    new_indices[order] = np.arange(len(points))
    return points[order], new_indices[faces]
