"""A deferred rasterizer for colored shapes, with 2 x 2 supersampling, compiled with Numba.

The first pass stores the index of the nearest face or point for each sample. The second pass shades
each sample once, with perspective-correct colors and texture coordinates.
"""

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.rendering.rasterizer import project_vertices

# Brighter than the gray style, which would turn yellow into olive.
_AMBIENT, _DIFFUSE = 0.45, 0.52
_MIN_ALBEDO = 0.08  # keeps the shading of a black surface visible
_EDGE_TOLERANCE = 1e-7  # in samples; closes cracks between adjacent faces

_jit = jit(error_model="numpy")
_inline = jit(error_model="numpy", forceinline=True)


@_jit
def draw_colored_mesh(
    vertices: np.ndarray,
    faces: np.ndarray,
    normals: np.ndarray,
    colors: np.ndarray,
    uv: np.ndarray,
    texture_indices: np.ndarray,
    texture_table: np.ndarray,
    texels: np.ndarray,
    crop: bool,
    camera: np.ndarray,
    projected: np.ndarray,
    inverse_depths: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Draw a mesh in the unit sphere from `camera` (3, 3) into the zeroed RGBA `samples`.

    The mesh has `vertices` (V, 3), `faces` (F, 3), `normals` (F, 3) and corner `colors` (F, 3, 3).
    `texture_table` (T, 3) has each texture's height, width and first row in `texels` (N, 3); if it
    is empty, `uv` and `texture_indices` are not read. `crop` zooms to the silhouette. `samples` is
    (2S, 2S, 4) for S pixels per side. `projected` (V, 4) and the zeroed `inverse_depths` (2S, 2S)
    are scratch buffers.
    """
    side = len(samples)
    project_vertices(vertices, camera, side, crop, 0.0, projected)
    face_indices = samples.view(np.int32)  # holds index + 1 until the sample is shaded
    for face in range(len(faces)):
        _rasterize_face(projected, faces, face, inverse_depths, face_indices)
    for row in range(side):
        for column in range(side):
            face = face_indices[row, column, 0] - 1
            if face < 0:
                continue
            a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
            wa = _evaluate_edge(projected, b, c, column, row) / projected[a, 3]
            wb = _evaluate_edge(projected, c, a, column, row) / projected[b, 3]
            wc = _evaluate_edge(projected, a, b, column, row) / projected[c, 3]
            total = abs(wa) + abs(wb) + abs(wc)
            wa, wb, wc = abs(wa) / total, abs(wb) / total, abs(wc) / total
            texel, texture = -1, texture_indices[face] if len(texture_table) else -1
            if texture >= 0:
                u = wa * uv[face, 0, 0] + wb * uv[face, 1, 0] + wc * uv[face, 2, 0]
                v = wa * uv[face, 0, 1] + wb * uv[face, 1, 1] + wc * uv[face, 2, 1]
                height, width = texture_table[texture, 0], texture_table[texture, 1]
                texel_row = height - 1 - _wrap_coordinate(v, height)
                texel = texture_table[texture, 2] + texel_row * width + _wrap_coordinate(u, width)
            normal_z = 0.0
            for axis in range(3):
                normal_z += normals[face, axis] * camera[2, axis]
            for i in range(3):
                albedo = wa * colors[face, 0, i] + wb * colors[face, 1, i] + wc * colors[face, 2, i]
                if texel >= 0:
                    albedo *= texels[texel, i] / 255
                samples[row, column, i] = _shade_albedo(albedo, abs(normal_z))
            samples[row, column, 3] = 255


@_jit
def draw_colored_points(
    points: np.ndarray,
    radius: float,
    colors: np.ndarray,
    crop: bool,
    camera: np.ndarray,
    projected: np.ndarray,
    inverse_depths: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Draw `points` (P, 3) with `colors` (P, 3) as spheres of `radius` into `samples`.

    `crop`, `camera`, `projected`, `inverse_depths` and `samples` are as in `draw_colored_mesh`.
    """
    side = len(samples)
    _, scale = project_vertices(points, camera, side, crop, radius, projected)
    for point in range(len(points)):
        x, y, depth = projected[point, 0], projected[point, 1], projected[point, 3]
        extent = max(radius * scale / depth, 0.75)  # covers at least one sample
        for row in range(max(int(np.ceil(y - extent)), 0), min(int(y + extent) + 1, side)):
            for column in range(max(int(np.ceil(x - extent)), 0), min(int(x + extent) + 1, side)):
                normal_z = np.sqrt(1 - ((row - y) ** 2 + (column - x) ** 2) / extent**2)
                inverse_depth = 1 / (depth - radius * normal_z)  # NaN outside the sphere
                if inverse_depth > inverse_depths[row, column]:
                    inverse_depths[row, column] = inverse_depth
                    for i in range(3):
                        samples[row, column, i] = _shade_albedo(colors[point, i], normal_z)
                    samples[row, column, 3] = 255


@_inline
def _rasterize_face(
    projected: np.ndarray,
    faces: np.ndarray,
    face: int,
    inverse_depths: np.ndarray,
    face_indices: np.ndarray,
) -> None:
    """Write `face` + 1 to `face_indices` at each sample where it passes the depth test.

    `faces` (F, 3) index the `projected` vertices (V, 4). The depth buffer `inverse_depths` is
    updated in place.
    """
    a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
    side = len(inverse_depths)
    top = max(int(np.ceil(min(projected[a, 1], projected[b, 1], projected[c, 1]))), 0)
    bottom = min(int(max(projected[a, 1], projected[b, 1], projected[c, 1])) + 1, side)
    area = _evaluate_edge(projected, a, b, projected[c, 0], projected[c, 1])
    if area == 0:
        return
    for row in range(top, bottom):
        left, right = np.inf, -np.inf
        for start, end in ((a, b), (b, c), (c, a)):
            y0, y1 = np.float64(projected[start, 1]), np.float64(projected[end, 1])
            if y0 != y1 and min(y0, y1) <= row <= max(y0, y1):
                x0, x1 = np.float64(projected[start, 0]), np.float64(projected[end, 0])
                x = x0 + (row - y0) / (y1 - y0) * (x1 - x0)
                left, right = min(left, x - _EDGE_TOLERANCE), max(right, x + _EDGE_TOLERANCE)
        if left > right:
            continue
        for column in range(max(int(np.ceil(left)), 0), min(int(np.floor(right)) + 1, side)):
            inverse_depth = (
                _evaluate_edge(projected, b, c, column, row) / projected[a, 3]
                + _evaluate_edge(projected, c, a, column, row) / projected[b, 3]
                + _evaluate_edge(projected, a, b, column, row) / projected[c, 3]
            ) / area
            # The margin prevents z-fighting: the first of two coincident faces is always kept.
            if inverse_depth > inverse_depths[row, column] * (1 + 1e-6):
                inverse_depths[row, column] = inverse_depth
                face_indices[row, column, 0] = face + 1


@_inline
def _evaluate_edge(projected: np.ndarray, start: int, end: int, x: float, y: float) -> float:
    """Return twice the signed area of the triangle of vertices `start`, `end` and (`x`, `y`)."""
    x0, y0 = np.float64(projected[start, 0]), np.float64(projected[start, 1])
    return (projected[end, 0] - x0) * (y - y0) - (projected[end, 1] - y0) * (x - x0)


@_inline
def _wrap_coordinate(coordinate: float, size: int) -> int:
    """Return the texel index of `coordinate` on an axis of `size` texels.

    The texture repeats, except that 1 maps to the last texel.
    """
    if not -1e-6 <= coordinate <= 1 + 1e-6:
        coordinate -= np.floor(coordinate)
    return min(max(int(coordinate * size), 0), size - 1)


@_inline
def _shade_albedo(albedo: float, normal_z: float) -> int:
    shade = _AMBIENT + _DIFFUSE * normal_z
    return int((255 * _MIN_ALBEDO + (1 - _MIN_ALBEDO) * albedo) * shade + 0.5)
