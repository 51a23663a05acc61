"""Triangulation of convex and concave polygons, triangle strips and surfaces of revolution.

Polygons and strips are ragged arrays: item i has the next `sizes[i]` values of `indices`.
"""

from dataclasses import replace

import mapbox_earcut
import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.base.limits import validate_element_counts
from gluon_car.shapes.component_removal import make_filtered_mesh
from gluon_car.shapes.formats.tokenizer import concatenate_ranges
from gluon_car.shapes.outlier_removal import make_filtered_cloud
from gluon_car.shapes.structures import Shape, validate_vertex_indices


def make_shape_from_polygons(vertices: np.ndarray, indices: np.ndarray, sizes: np.ndarray) -> Shape:
    """Return a filtered mesh of the polygons (`indices`, `sizes`) over `vertices` (V, 3).

    If no polygon has 3 vertices, the result is a filtered cloud of `vertices`.
    """
    faces = triangulate_polygons(vertices, indices, sizes)
    shape = make_filtered_cloud(vertices) if faces is None else make_filtered_mesh(vertices, faces)
    has_loose_geometry = sizes.min(initial=3) < 3 or (
        faces is not None
        and len(shape.vertices) < len(vertices)
        and has_unreferenced_vertices(indices, len(vertices))
    )
    return replace(shape, has_removed_geometry=True) if has_loose_geometry else shape


def has_unreferenced_vertices(indices: np.ndarray, vertex_count: int) -> bool:
    """Return whether a value in the range [0, `vertex_count`) is missing from `indices`."""
    return not np.bincount(indices.astype(np.intp).ravel(), minlength=vertex_count).all()


def triangulate_polygons(
    vertices: np.ndarray, indices: np.ndarray, sizes: np.ndarray
) -> np.ndarray | None:
    """Triangulate the polygons (`indices`, `sizes`) over `vertices` (V, 3).

    Returns vertex indices (F, 3), or None if no polygon has 3 vertices. Raises FormatError if an
    index is fractional or out of range, or there are too many triangles.
    """
    has_only_triangles = (sizes == 3).all()
    face_count = len(sizes) if has_only_triangles else int(np.maximum(sizes - 2, 0).sum())
    validate_element_counts(face_count=face_count)
    if not face_count:
        return None
    validate_vertex_indices(indices, len(vertices))
    integer_indices = indices.astype(np.int32, copy=False)
    if indices.dtype.kind == "f" and (is_fractional := integer_indices != indices).any():
        raise FormatError(
            f"face vertex index must be an integer, got {indices[is_fractional.argmax()]}; "
            "check the counts in the header"
        )
    if has_only_triangles:
        return integer_indices.reshape(-1, 3)

    vertices = np.require(vertices, np.float64, ["C", "W"])
    integer_indices = np.require(integer_indices, requirements=["C", "W"])
    fan_triangles, concave_polygons = _triangulate_fans(
        vertices, integer_indices, sizes.astype(np.int64), face_count
    )
    triangle_arrays = [fan_triangles]
    for start, size, normal_axis in concave_polygons:
        ring = integer_indices[start : start + size]
        projected_ring = np.delete(vertices[ring] - vertices[ring[0]], normal_axis, axis=1)
        ears = mapbox_earcut.triangulate_float64(projected_ring, np.array([size], np.uint32))
        triangle_arrays.append(ring[ears].reshape(-1, 3))
    return np.concatenate(triangle_arrays)


def triangulate_strips(indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the consistently wound triangles (F, 3) of the strips (`indices`, `sizes`)."""
    face_counts = np.maximum(sizes - 2, 0)
    validate_element_counts(face_count=int(face_counts.sum()))
    strip_starts = np.cumsum(sizes) - sizes
    starts = concatenate_ranges(strip_starts, face_counts)
    is_odd = (starts - np.repeat(strip_starts, face_counts)) % 2
    return indices[np.stack([starts, starts + 1 + is_odd, starts + 2 - is_odd], axis=1)]


def revolve_profile(
    profile: list[tuple[float, float]], segment_count: int = 20
) -> tuple[np.ndarray, np.ndarray]:
    """Revolve the (radius, height) pairs of `profile` about the Z axis, and cap both ends.

    Returns vertices (V, 3) and faces (F, 3).
    """
    radii, heights = np.array([(0, profile[0][1]), *profile, (0, profile[-1][1])]).T
    angles = 2 * np.pi * (np.arange(segment_count) + 0.5) / segment_count
    coordinates = np.broadcast_arrays(
        np.outer(radii, np.cos(angles)), np.outer(radii, np.sin(angles)), heights[:, None]
    )
    ring, segment = np.divmod(np.arange((len(radii) - 1) * segment_count), segment_count)
    lower_left = ring * segment_count + segment
    lower_right = ring * segment_count + (segment + 1) % segment_count
    upper_left, upper_right = lower_left + segment_count, lower_right + segment_count
    faces = [
        np.stack([lower_left, lower_right, upper_right], axis=1),
        np.stack([lower_left, upper_right, upper_left], axis=1),
    ]
    return np.stack(coordinates, axis=-1).reshape(-1, 3), np.concatenate(faces)


@jit()
def _triangulate_fans(
    vertices: np.ndarray, indices: np.ndarray, sizes: np.ndarray, max_face_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fan-triangulate the polygons (`indices`, `sizes`) over `vertices` (V, 3).

    Returns at most `max_face_count` triangles (F, 3), and a row (start, size, dominant normal axis)
    for each polygon whose fan has a flipped triangle, which needs ear clipping instead.
    """
    faces, concave = np.empty((max_face_count, 3), np.int32), np.empty((len(sizes), 3), np.int64)
    normals, normal_sum = np.empty((sizes.max(), 3)), np.empty(3)
    start = face_count = concave_count = 0
    for size in sizes:
        normal_sum[:] = 0
        for i in range(size - 2):
            a, b, c = indices[start], indices[start + i + 1], indices[start + i + 2]
            faces[face_count + i, 0], faces[face_count + i, 1], faces[face_count + i, 2] = a, b, c
            for axis in range(3):
                p, q = (axis + 1) % 3, (axis + 2) % 3
                normals[i, axis] = (vertices[b, p] - vertices[a, p]) * (
                    vertices[c, q] - vertices[a, q]
                ) - (vertices[b, q] - vertices[a, q]) * (vertices[c, p] - vertices[a, p])
                normal_sum[axis] += normals[i, axis]
        has_flipped_triangle = False
        for i in range(size - 2):
            dot_product = (
                normals[i, 0] * normal_sum[0]
                + normals[i, 1] * normal_sum[1]
                + normals[i, 2] * normal_sum[2]
            )
            has_flipped_triangle = has_flipped_triangle or dot_product < 0
        if has_flipped_triangle:
            normal_axis = 0 if abs(normal_sum[0]) > abs(normal_sum[1]) else 1
            normal_axis = normal_axis if abs(normal_sum[normal_axis]) > abs(normal_sum[2]) else 2
            concave[concave_count, 0], concave[concave_count, 1] = start, size
            concave[concave_count, 2] = normal_axis
            concave_count += 1
        else:
            face_count += max(size - 2, 0)
        start += size
    return faces[:face_count], concave[:concave_count]
