"""Meshes and point clouds. Coordinates are float64, which preserves georeferenced scans."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.base.limits import validate_element_counts


class ExtraAttribute(StrEnum):
    """A kind of non-geometry data in a file. The values are stored, and appear in JSON."""

    COLORS = "colours"
    MATERIALS = "materials"
    TEXTURES = "textures"
    RIG = "a rig"
    ANIMATION = "animation"
    SLICER_SETTINGS = "slicer settings"
    EXACT_SURFACES = "exact CAD surfaces"


class SurfaceProperties(NamedTuple):
    """Quantities derived from a mesh's faces."""

    normals: np.ndarray  # (F, 3) float32, of unit length
    areas: np.ndarray  # (F,)
    centroid: np.ndarray  # (3,), weighted by area


@dataclass(frozen=True, eq=False)
class Appearance:
    """A shape's base color: `colors`, multiplied by a texture where a face has one."""

    colors: np.ndarray  # uint8 sRGB: (F, 3 corners, 3) for a mesh, (V, 3) for a cloud
    # (F, 3 corners, 2) float32, from a texture's bottom left. F is 0 if there are no textures.
    uv: np.ndarray = field(default_factory=lambda: np.empty((0, 3, 2), np.float32))
    # (F,) int32 into `textures`, or -1 for a face without one.
    texture_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    textures: tuple[np.ndarray, ...] = ()  # each (H, W, 3) uint8 sRGB, top row first


@dataclass(frozen=True, eq=False, kw_only=True)
class _FileMetadata:
    """The metadata that a file declares for its shape."""

    up_stated: bool = False  # whether the file or its format declares `up`; else it is a default
    unit: float | None = None  # meters per unit of `vertices`
    # Meters per unit of the file's own numbers, if the reader converted them to `unit`.
    source_unit: float | None = None
    # Set only by `read_colored_shape`: the colors, and the texture and material paths it tried.
    appearance: Appearance | None = None
    texture_paths: tuple[Path, ...] = ()
    extras: frozenset[ExtraAttribute] = field(default_factory=frozenset)
    # True only if the reader matched all of the file's content against an allow-list, and found
    # nothing but this geometry. `extras` names only the other content that it recognized.
    is_geometry_only: bool = False
    has_removed_geometry: bool = False  # whether outliers or unreferenced vertices were removed


@dataclass(frozen=True, eq=False)
class PointCloud(_FileMetadata):
    """A set of points, with the name of its up axis."""

    vertices: np.ndarray  # (V, 3) float64
    up: str = "z"

    def compute_centroid(self) -> np.ndarray:
        """Return the mean point (3,)."""
        return self.vertices.mean(axis=0)


@dataclass(frozen=True, eq=False)
class Mesh(_FileMetadata):
    """A triangle mesh, with the name of its up axis."""

    vertices: np.ndarray  # (V, 3) float64, each referenced by a face
    faces: np.ndarray  # (F, 3) int32
    up: str = "z"
    # The distinct objects of a 3MF project or a STEP assembly; empty if it has only one instance.
    parts: tuple[Part, ...] = field(default=(), kw_only=True, repr=False)

    @cached_property
    def surface(self) -> SurfaceProperties:
        """The face normals, the face areas and the centroid."""
        properties = SurfaceProperties(
            np.zeros(self.faces.shape, np.float32), np.empty(len(self.faces)), np.zeros(3)
        )
        _compute_surface_properties(self.vertices, self.faces, *properties)
        return properties

    def compute_centroid(self) -> np.ndarray:
        """Return the area-weighted centroid (3,) of the surface."""
        return self.surface.centroid


@dataclass(frozen=True, eq=False)
class Part:
    """One of the objects in a file, with the file's unit and up axis."""

    name: str  # as the file states it, or else `object N`; not necessarily unique
    mesh: Mesh


Shape = Mesh | PointCloud


def make_cloud(points: np.ndarray, up: str = "z") -> PointCloud:
    """Return a PointCloud of the finite rows of `points` (N, 3); NaN marks an invalid return.

    Raises FormatError if there are too many points, or fewer than two distinct ones.
    """
    validate_element_counts(point_count=len(points))
    points = np.ascontiguousarray(points, np.float64)
    if not np.isfinite(points).all():
        points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise FormatError("file contains no points or faces: expected at least 2 finite points")
    if (points[-1] == points[0]).all() and (points == points[0]).all():
        raise FormatError(
            f"expected at least 2 distinct points, got only {tuple(points[0].tolist())}"
        )
    return PointCloud(points, up)


def make_mesh(vertices: np.ndarray, faces: np.ndarray, up: str = "z") -> Mesh:
    """Return a Mesh of `vertices` (V, 3) and `faces` (F, 3).

    Degenerate faces and unreferenced vertices are removed. Raises FormatError if there are too
    many faces, an index is out of range, or no face remains.
    """
    mesh, _ = remove_degenerate_faces(vertices, faces)
    return Mesh(mesh.vertices, mesh.faces, up)


def remove_degenerate_faces(vertices: np.ndarray, faces: np.ndarray) -> tuple[Mesh, float]:
    """Return the mesh of `vertices` and the non-degenerate `faces`, and its relative variance.

    The relative variance is the area-weighted variance of position, divided by the max squared
    distance from the mean. It is near 0 if a few vertices are far from the rest.
    """
    validate_element_counts(face_count=len(faces))
    if not len(faces):
        raise FormatError("mesh has no faces: expected at least one triangle")
    validate_vertex_indices(faces, len(vertices))
    # The kernel converts float32 to float64 while it copies.
    dtype = np.float32 if vertices.dtype == np.float32 else np.float64
    vertices = np.require(vertices, dtype, ["C", "W"])
    faces = np.require(faces, np.int32, ["C", "W"])
    # NumPy requests huge pages and Numba does not, so the large arrays are allocated here.
    buffers = np.empty(vertices.shape), np.empty_like(faces), np.full(len(vertices), -1, np.int32)
    kept_vertices, kept_faces, relative_variance = _copy_valid_faces(vertices, faces, *buffers)
    if not len(kept_faces):
        raise FormatError(f"all {len(faces):,} faces are degenerate: expected a positive area")
    return Mesh(kept_vertices, kept_faces), relative_variance


def validate_vertex_indices(indices: np.ndarray, vertex_count: int) -> None:
    """Raise FormatError unless all `indices` are in the range [0, `vertex_count`)."""
    for index in (indices.min(), indices.max()):
        if not 0 <= index < vertex_count:
            raise FormatError(
                f"face vertex index {index:.0f} (zero-based) is out of range for "
                f"{vertex_count:,} vertices"
            )


def attach_metadata[S: Shape](
    shape: S,
    up: str | None = None,
    unit: float | None = None,
    extras: Iterable[ExtraAttribute] = (),
    *,
    is_geometry_only: bool | None = None,
) -> S:
    """Return a copy of `shape` with `extras` added, and the other arguments set unless None.

    `is_geometry_only` stays False for a shape that has extras or removed geometry.
    """
    extras = shape.extras.union(extras)
    if is_geometry_only is None:
        is_geometry_only = shape.is_geometry_only
    return replace(
        shape,
        up=up or shape.up,
        up_stated=bool(up) or shape.up_stated,
        unit=unit or shape.unit,
        extras=extras,
        is_geometry_only=bool(is_geometry_only) and not extras and not shape.has_removed_geometry,
    )


def replace_vertices[S: Shape](shape: S, vertices: np.ndarray) -> S:
    """Return a copy of `shape` with `vertices` (V, 3), and the same faces and metadata."""
    return replace(shape, vertices=np.ascontiguousarray(vertices))


def sample_points(shape: Shape, count: int) -> PointCloud:
    """Return `count` points sampled by area from a mesh `shape`, or at most `count` of a cloud.

    The random seed is fixed.
    """
    if isinstance(shape, PointCloud):
        if len(shape.vertices) <= count:
            return shape
        indices = np.random.default_rng(0).choice(len(shape.vertices), count, replace=False)
        appearance = shape.appearance and Appearance(shape.appearance.colors[indices])
        return replace(shape, vertices=shape.vertices[indices], appearance=appearance)
    points, _ = sample_surface(shape, count)
    return PointCloud(points, shape.up, up_stated=shape.up_stated, unit=shape.unit)


def sample_surface(mesh: Mesh, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points (count, 3) on `mesh`, stratified by area, and their normals (count, 3)."""
    normals, areas, _ = mesh.surface
    cumulative_areas = np.cumsum(areas)
    quantiles = (np.arange(count) + 0.5) / count
    face_indices = np.searchsorted(cumulative_areas, quantiles * cumulative_areas[-1])
    barycentric_weights = np.random.default_rng(0).dirichlet(np.ones(3), count)
    points = np.einsum("nc,ncd->nd", barycentric_weights, mesh.vertices[mesh.faces[face_indices]])
    return points, normals[face_indices]


@jit(forceinline=True)
def _compute_cross_product(
    vertices: np.ndarray, a: int, b: int, c: int
) -> tuple[float, float, float]:
    """Return (b - a) × (c - a) in float64, for the vertex indices `a`, `b` and `c`."""
    x, y, z = np.float64(vertices[a, 0]), np.float64(vertices[a, 1]), np.float64(vertices[a, 2])
    ux, uy, uz = vertices[b, 0] - x, vertices[b, 1] - y, vertices[b, 2] - z
    wx, wy, wz = vertices[c, 0] - x, vertices[c, 1] - y, vertices[c, 2] - z
    return uy * wz - uz * wy, uz * wx - ux * wz, ux * wy - uy * wx


@jit(forceinline=True)
def _subtract_first_vertex(
    vertices: np.ndarray, index: int, reference: np.ndarray
) -> tuple[float, float, float]:
    """Return `vertices[index] - reference[0]`."""
    return (
        vertices[index, 0] - reference[0, 0],
        vertices[index, 1] - reference[0, 1],
        vertices[index, 2] - reference[0, 2],
    )


@jit()
def _copy_valid_faces(
    vertices: np.ndarray,
    faces: np.ndarray,
    kept_vertices: np.ndarray,
    kept_faces: np.ndarray,
    index_map: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Copy the `faces` (F, 3) of finite, positive area to `kept_faces`, and reindex them.

    The `vertices` (V, 3) that they use are copied to `kept_vertices`. `index_map` (V,) must be
    filled with -1, and receives each vertex's new index. Returns the filled slices of
    `kept_vertices` and `kept_faces`, and the relative variance that `remove_degenerate_faces`
    defines.
    """
    vertex_count = face_count = 0
    # Area-weighted sums over each face's first vertex.
    total_area = sum_x = sum_y = sum_z = sum_squares = 0.0
    for face in range(len(faces)):
        x, y, z = _compute_cross_product(vertices, faces[face, 0], faces[face, 1], faces[face, 2])
        area = np.sqrt(x * x + y * y + z * z)
        if not 0 < area < np.inf:  # also true for NaN
            continue
        for corner in range(3):
            old_index = faces[face, corner]
            if index_map[old_index] < 0:
                index_map[old_index] = vertex_count
                for axis in range(3):
                    kept_vertices[vertex_count, axis] = vertices[old_index, axis]
                vertex_count += 1
            kept_faces[face_count, corner] = index_map[old_index]
        face_count += 1
        x, y, z = _subtract_first_vertex(vertices, faces[face, 0], kept_vertices)
        sum_x, sum_y, sum_z = sum_x + area * x, sum_y + area * y, sum_z + area * z
        total_area += area
        sum_squares += area * (x * x + y * y + z * z)
    if not face_count:
        return kept_vertices[:0], kept_faces[:0], 0.0
    mean_x, mean_y, mean_z = sum_x / total_area, sum_y / total_area, sum_z / total_area
    max_squared_distance = 1e-300
    for vertex in range(vertex_count):
        x, y, z = _subtract_first_vertex(kept_vertices, vertex, kept_vertices)
        squared_distance = (x - mean_x) ** 2 + (y - mean_y) ** 2 + (z - mean_z) ** 2
        max_squared_distance = max(max_squared_distance, squared_distance)
    variance = sum_squares / total_area - mean_x**2 - mean_y**2 - mean_z**2
    return kept_vertices[:vertex_count], kept_faces[:face_count], variance / max_squared_distance


@jit()
def _compute_surface_properties(
    vertices: np.ndarray,
    faces: np.ndarray,
    normals: np.ndarray,
    areas: np.ndarray,
    centroid: np.ndarray,
) -> None:
    """Fill `normals` (F, 3), `areas` (F,) and `centroid` (3,), which must start at zero."""
    total_weight = 0.0
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        x, y, z = _compute_cross_product(vertices, a, b, c)
        norm = np.sqrt(x * x + y * y + z * z)
        areas[face] = norm / 2
        if norm > 0:
            normals[face, 0], normals[face, 1], normals[face, 2] = x / norm, y / norm, z / norm
        total_weight += norm
        for axis in range(3):
            face_centroid = (vertices[a, axis] + vertices[b, axis] + vertices[c, axis]) / 3
            # Summing offsets from vertex 0 avoids rounding error far from the origin.
            centroid[axis] += norm * (face_centroid - vertices[0, axis])
    for axis in range(3):
        centroid[axis] = vertices[0, axis] + centroid[axis] / total_weight
