"""Comparison of meshes of millions of faces, without welding, sorting or segmenting them.

This handles meshes that have the same triangles or differ by a local edit. Other pairs require
`compare_surfaces`. Lengths are in diameters, unless stated.
"""

from itertools import product
from typing import NamedTuple, TypeGuard

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry import tolerances
from gluon_car.geometry.bvh import build_bvh, compute_leaf_order, query_closest_points
from gluon_car.geometry.comparison.exact_match import fit_similarity_transform
from gluon_car.geometry.comparison.results import Comparison, Relation
from gluon_car.geometry.comparison.triangle_grid import build_triangle_grid, match_triangles
from gluon_car.geometry.moments import compute_surface_moments
from gluon_car.geometry.registration.initialization import solve_kabsch
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface, compute_pair_tolerance
from gluon_car.geometry.units import (
    SizeReference,
    estimate_quantization_error,
    find_unit_conversion_factor,
)
from gluon_car.geometry.vec3 import Vec3, add, dot, get_corners, scale, subtract
from gluon_car.shapes import Mesh, Shape
from gluon_car.shapes.structures import make_mesh

_AXIS_FLIPS = [np.diag(signs) for signs in product((1.0, -1.0), repeat=3)]
_SAMPLE_FACE_COUNT = 2000
_MAX_INVERSION_FRACTION = 0.25  # of consecutive sampled matches; 0.5 if the faces are shuffled


def is_large_mesh(shape: Shape) -> TypeGuard[Mesh]:
    return isinstance(shape, Mesh) and len(shape.faces) > tolerances.LARGE_MESH_FACE_COUNT


class LargeMesh:
    """A mesh with its principal frame. Unlike in `PreparedSurface`, its arrays are not copied."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, (_, areas, self.centroid) = mesh, mesh.surface
        covariance, self.face_radii, radius = _measure_faces(
            mesh.vertices, mesh.faces, areas, self.centroid
        )
        self.diameter = 2 * radius  # in file units, as `face_radii` (F,) are
        self.variances, self.axes = np.linalg.eigh(covariance / self.diameter**2)
        self.size_reference = SizeReference(self.diameter, mesh.unit, mesh.source_unit)
        self.quantization_error = max(
            estimate_quantization_error(mesh, self.diameter) / self.diameter,
            tolerances.MIN_QUANTIZATION_ERROR,
        )
        thickness = 2 * np.sqrt(max(self.variances[0], 0))  # at most the extent along that axis
        self.tolerance = min(
            tolerances.THICKNESS_TOLERANCE * thickness, tolerances.SURFACE_TOLERANCE
        )

    def get_triangles(self, face_indices: np.ndarray | slice) -> np.ndarray:
        """Return the corners (N, 3, 3) of the faces at `face_indices`, in file coordinates."""
        return self.mesh.vertices[self.mesh.faces[face_indices]]

    def estimate_tessellation_errors(self) -> tuple[float, float]:
        """Estimate the `relative_error` and the `mean_chord_error` of its `Tessellation`.

        The sample is a few shells about the centroid, which do not depend on the pose.
        """
        face_count, shell_count = len(self.face_radii), tolerances.TESSELLATION_SHELL_COUNT
        width = min(tolerances.TESSELLATION_SHELL_FACE_COUNT, face_count // shell_count)
        starts = (np.arange(shell_count) * 2 + 1) * face_count // (2 * shell_count) - width // 2
        order = np.argpartition(self.face_radii, [*starts, *(starts + width - 1)])
        face_indices = order[(starts[:, None] + np.arange(width)).ravel()]
        sample = PreparedSurface(make_mesh(self.mesh.vertices, self.mesh.faces[face_indices]))
        areas = self.mesh.surface.areas
        weight = areas[face_indices].mean() / areas.mean()
        tessellation, edges = sample.tessellation, sample.facet_edges
        # The shells' own boundaries count as creases, which the mesh does not have.
        boundary_errors = tessellation.chord_errors[edges.half_edges[edges.is_open] // 3]
        boundary_error = edges.lengths[edges.is_open] @ (
            boundary_errors + sample.quantization_error
        )
        relative_error = max(tessellation.relative_error - boundary_error / sample.area, 0)
        mean_chord_error = tessellation.mean_chord_error * sample.diameter / self.diameter
        return float(weight * relative_error), float(weight * mean_chord_error)


class _TransformAttempt(NamedTuple):
    """The outcome of one transform under which most faces coincide."""

    transform: SimilarityTransform  # between file coordinates
    deviation: float | None  # in the target's file units; None unless every face coincides
    is_edit: bool  # whether a vertex is off the other surface


def compare_large_meshes(first_shape: Shape, second_shape: Shape) -> Comparison | Relation | None:
    """Return the `Comparison` of `second_shape` to `first_shape` if their triangles correspond.

    Returns `Relation.DIFFERENT` if one is a local edit of the other, and None if the result is
    inconclusive or either is not a large mesh.
    """
    if not (is_large_mesh(first_shape) and is_large_mesh(second_shape)):
        return None
    first, second = LargeMesh(first_shape), LargeMesh(second_shape)
    tolerance = compute_pair_tolerance(first, second)
    rigid_scale = find_unit_conversion_factor(first.size_reference, second.size_reference)
    size_ratio = float(
        np.sqrt(first.variances.sum() / second.variances.sum()) * first.diameter / second.diameter
    )
    is_resized = abs(size_ratio / rigid_scale - 1) > tolerance
    start_scales = [rigid_scale, size_ratio] if is_resized else [rigid_scale]
    matcher, attempts = _TriangleMatcher(second, first, tolerance * first.diameter), []
    for rotation, start_scale in product(_list_rotations(second, first), start_scales):
        translation = first.centroid - start_scale * rotation @ second.centroid
        attempt = matcher.try_transform(SimilarityTransform(rotation, start_scale, translation))
        if attempt and attempt.deviation is not None:
            is_undecided = attempt.transform.is_reflection and not _is_chiral(first)
            return None if is_undecided else _build_match_comparison(attempt, rigid_scale)
        attempts += [attempt] if attempt else []
    # With distinct variances, no other rotation can match.
    is_edit = attempts and all(attempt.is_edit for attempt in attempts)
    return Relation.DIFFERENT if is_edit and _has_stable_axes(first) else None


class _TriangleMatcher:
    """Matches the faces of `source` to those of `target`, within `tolerance` in its file units."""

    def __init__(self, source: LargeMesh, target: LargeMesh, tolerance: float) -> None:
        self._source, self._target, self._tolerance = source, target, tolerance
        self._search_radius = tolerances.TRIANGLE_SEARCH_RADIUS * tolerance
        self._grid = build_triangle_grid(target.mesh, self._search_radius)
        self._attempts: dict[tuple[bytes, float, bool], _TransformAttempt] = {}

    def try_transform(self, transform: SimilarityTransform) -> _TransformAttempt | None:
        """Refine and verify `transform`. Returns None unless most sampled faces coincide."""
        source, target = self._source, self._target
        stride = -(-len(source.mesh.faces) // _SAMPLE_FACE_COUNT)
        # An edit moves the principal frame slightly, so the first search is as wide as a face.
        for radius in (self._grid.cell_size, self._search_radius):
            matches, _ = match_triangles(self._grid, source.mesh, transform, radius, stride)
            is_matched = matches >= 0
            if is_matched.mean() < tolerances.SAME_TESSELLATION_FRACTION:
                return None
            transform = fit_similarity_transform(
                source.get_triangles(np.s_[::stride])[is_matched].mean(axis=1),
                target.get_triangles(matches[is_matched]).mean(axis=1),
                transform.scale,
                -1 if transform.is_reflection else 1,
            )
        # Several initial transforms can converge to one, which is verified once.
        key = matches.tobytes(), transform.scale, transform.is_reflection
        if key not in self._attempts:
            is_reordered = np.mean(np.diff(matches[is_matched]) < 0) > _MAX_INVERSION_FRACTION
            self._attempts[key] = self._verify_transform(transform, bool(is_reordered))
        return self._attempts[key]

    def _verify_transform(
        self, transform: SimilarityTransform, is_reordered: bool
    ) -> _TransformAttempt:
        source, target = self._source, self._target
        matches, deviation = match_triangles(
            self._grid, source.mesh, transform, self._search_radius, is_reordered=is_reordered
        )
        unmatched_targets = np.ones(len(target.mesh.faces), bool)
        unmatched_targets[matches[matches >= 0]] = False
        unmatched = np.flatnonzero(matches < 0), np.flatnonzero(unmatched_targets)
        if deviation <= self._tolerance and not any(map(len, unmatched)):
            return _TransformAttempt(transform, deviation, False)
        limit = self._search_radius
        is_edit = _has_outlier(source, unmatched[0], target, transform, limit) or _has_outlier(
            target, unmatched[1], source, transform.invert(), limit / transform.scale
        )
        return _TransformAttempt(transform, None, is_edit)


def _list_rotations(source: LargeMesh, target: LargeMesh) -> list[np.ndarray]:
    """Return distinct candidate rotations from `source` to `target`, with reflections last.

    They align the file axes, the faces with equal indices, and the principal axes.
    """
    face_count = min(len(source.mesh.faces), len(target.mesh.faces))
    faces = np.s_[: face_count : -(-face_count // _SAMPLE_FACE_COUNT)]
    source_points, target_points = (
        mesh.get_triangles(faces).mean(axis=1) - mesh.centroid for mesh in (source, target)
    )
    rotations = [np.eye(3), solve_kabsch(source_points, target_points, 1)]
    rotations += [target.axes @ flip @ source.axes.T for flip in _AXIS_FLIPS]
    distinct: list[np.ndarray] = []
    for rotation in rotations:
        if not any(
            np.allclose(rotation, other, 0, tolerances.SURFACE_TOLERANCE) for other in distinct
        ):
            distinct.append(rotation)
    return sorted(distinct, key=lambda rotation: np.linalg.det(rotation) < 0)


def _has_outlier(
    source: LargeMesh,
    face_indices: np.ndarray,
    target: LargeMesh,
    transform: SimilarityTransform,
    max_distance: float,
) -> bool:
    """Return whether a sampled vertex of `face_indices` is beyond `max_distance` of `target`."""
    face_indices = face_indices[:: len(face_indices) // tolerances.COARSE_SAMPLE_COUNT + 1]
    points = transform(source.get_triangles(face_indices).reshape(-1, 3))
    if not len(points):
        return False
    faces = _select_nearby_faces(target.mesh.vertices, target.mesh.faces, points, max_distance)
    if not len(faces):
        return True
    faces = faces[compute_leaf_order(target.mesh.vertices, faces)]
    distances = query_closest_points(build_bvh(target.mesh.vertices, faces), points).distances
    return bool(distances.max() > max_distance)


def _has_stable_axes(mesh: LargeMesh) -> bool:
    return bool(np.diff(mesh.variances).min() > tolerances.MIN_EIGENGAP * mesh.variances.sum())


def _is_chiral(mesh: LargeMesh) -> bool:
    """Return whether the third moments of `mesh` exclude every mirror symmetry."""
    points = (mesh.mesh.vertices - mesh.centroid) @ (mesh.axes / mesh.diameter)
    third = compute_surface_moments(points, mesh.mesh.faces)[2] / mesh.variances.sum() ** 1.5
    changes = [
        np.abs(third - np.einsum("ijk,i,j,k->ijk", third, *[flip.diagonal()] * 3)).max()
        for flip in _AXIS_FLIPS
        if np.linalg.det(flip) < 0
    ]
    return _has_stable_axes(mesh) and min(changes) > tolerances.MIN_CHIRAL_SKEWNESS


def _build_match_comparison(attempt: _TransformAttempt, rigid_scale: float) -> Comparison:
    transform, size_ratio = attempt.transform, rigid_scale / attempt.transform.scale
    relation = Relation.IDENTICAL if size_ratio == 1 else Relation.SCALED
    matrix = np.eye(4)
    matrix[:3] = np.c_[transform.scale * transform.rotation, transform.translation]
    relation = Relation.MIRRORED if transform.is_reflection else relation
    return Comparison(relation, size_ratio, attempt.deviation or 0.0, True, matrix)


@jit()
def _measure_faces(
    vertices: np.ndarray, faces: np.ndarray, areas: np.ndarray, centroid: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the covariance (3, 3), each face centroid's radius (F,) and the largest radius."""
    radii, origin = np.empty(len(faces), np.float32), (centroid[0], centroid[1], centroid[2])
    x_row = y_row = z_row = 0.0, 0.0, 0.0
    max_squared_radius = 0.0
    for face in range(len(faces)):
        a, b, c = get_corners(vertices, faces, face)
        a, b, c = subtract(a, origin), subtract(b, origin), subtract(c, origin)
        total = add(add(a, b), c)
        max_squared_radius = max(max_squared_radius, max(dot(a, a), dot(b, b), dot(c, c)))
        radii[face] = np.sqrt(dot(total, total)) / 3
        x_row = add(x_row, scale(_sum_products(a, b, c, total, 0), areas[face]))
        y_row = add(y_row, scale(_sum_products(a, b, c, total, 1), areas[face]))
        z_row = add(z_row, scale(_sum_products(a, b, c, total, 2), areas[face]))
    covariance = np.array((x_row, y_row, z_row)) / (12 * areas.sum())
    return covariance, radii, np.sqrt(max_squared_radius)


@jit(forceinline=True)
def _sum_products(a: Vec3, b: Vec3, c: Vec3, d: Vec3, axis: int) -> Vec3:
    """Return row `axis` of the sum of the four vectors' outer products with themselves."""
    return add(add(scale(a, a[axis]), scale(b, b[axis])), add(scale(c, c[axis]), scale(d, d[axis])))


@jit()
def _select_nearby_faces(
    vertices: np.ndarray, faces: np.ndarray, points: np.ndarray, margin: float
) -> np.ndarray:
    """Return the `faces` whose bounding box, widened by `margin`, contains one of `points`."""
    points = points[np.argsort(points[:, 0])]
    x_values, is_selected = points[:, 0].copy(), np.zeros(len(faces), np.bool_)
    low, high = np.empty(3), np.empty(3)
    for face, (a, b, c) in enumerate(faces):
        for i in range(3):
            low[i] = min(vertices[a, i], vertices[b, i], vertices[c, i]) - margin
            high[i] = max(vertices[a, i], vertices[b, i], vertices[c, i]) + margin
        row = np.searchsorted(x_values, low[0])
        while row < len(points) and x_values[row] <= high[0]:
            y, z = points[row, 1], points[row, 2]
            is_selected[face] |= low[1] <= y <= high[1] and low[2] <= z <= high[2]
            row += 1
    return faces[is_selected]
