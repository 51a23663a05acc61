"""A z-buffer rasterizer with 2 x 2 supersampling, compiled with Numba.

A sample is one int32: the encoded inverse depth in the high 16 bits, then one byte of shade and one
byte of the normal's vertical component. The depth test is therefore an integer maximum, which
vectorizes and does not depend on the order of the faces.
"""

from typing import Any

import numba
import numpy as np

from gluon_car.base.jit import jit
from gluon_car.rendering.cameras import CAMERA_DISTANCE, FOCAL_LENGTH

AMBIENT, DIFFUSE = 0.3, 0.6
# Inverse depth is linear across a face. It is mapped to 15 bits, with a margin for rounding errors.
_MIN_INVERSE_DEPTH, _MAX_INVERSE_DEPTH = 1 / (CAMERA_DISTANCE + 1), 1 / (CAMERA_DISTANCE - 1)
_DEPTH_MARGIN, _DEPTH_RANGE = 64.0, 32640.0
_CROP_FILL_FRACTION, _MAX_CROP_ZOOM = 0.9, 4.0

_jit = jit(error_model="numpy")
_inline = jit(error_model="numpy", forceinline=True)
# Explicit casts: Numba would otherwise promote to 64 bits, which halves the SIMD throughput.
f32: Any = numba.float32
i32: Any = numba.int32
u64: Any = numba.uint64


def allocate_buffers(vertices: np.ndarray, image_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a z-buffer for `image_size`, and an array (V, 4) for the projected `vertices`.

    They are allocated here because allocation inside a kernel slows its compilation.
    """
    z_buffer = np.zeros(4 * image_size * image_size + 16, np.int32)
    return z_buffer, np.empty((len(vertices), 4), np.float32)


@_jit
def draw_mesh(
    vertices: np.ndarray,
    faces: np.ndarray,
    normals: np.ndarray,
    crop: bool,
    axes: np.ndarray,
    views: np.ndarray,
    z_buffer: np.ndarray,
    projected: np.ndarray,
) -> None:
    """Draw a mesh in the unit sphere from the M cameras `axes` (M, 3, 3) into `views`.

    The mesh has `vertices` (V, 3), `faces` (F, 3) and `normals` (F, 3). `views` is (M, channels,
    size, size), and `crop` zooms each to the silhouette. `z_buffer` and `projected` are from
    `allocate_buffers`.
    """
    side = 2 * views.shape[2]
    for view_index in range(len(axes)):
        camera = axes[view_index]
        bounds, _ = project_vertices(vertices, camera, side, crop, 0.0, projected)
        for face in range(len(faces)):
            a, b, c = u64(faces[face, 0]), u64(faces[face, 1]), u64(faces[face, 2])
            xa, xb, xc = projected[a, 0], projected[b, 0], projected[c, 0]
            ya, yb, yc = projected[a, 1], projected[b, 1], projected[c, 1]
            misses_rows = np.ceil(min(ya, yb, yc)) == np.ceil(max(ya, yb, yc))
            if misses_rows | (np.ceil(min(xa, xb, xc)) == np.ceil(max(xa, xb, xc))):
                continue  # most small faces cover no sample
            nx, ny, nz = normals[face, 0], normals[face, 1], normals[face, 2]
            normal_z = nx * camera[2, 0] + ny * camera[2, 1] + nz * camera[2, 2]
            normal_y = nx * camera[1, 0] + ny * camera[1, 1] + nz * camera[1, 2]
            # Flip the normal toward the camera. Under perspective, the winding order decides.
            if (xb - xa) * (yc - ya) > (xc - xa) * (yb - ya):
                normal_y = -normal_y
            if ya > yb:
                a, b, ya, yb = b, a, yb, ya
            if yb > yc:
                b, c, yb, yc = c, b, yc, yb
            if ya > yb:
                a, b = b, a
            attributes = _pack_attributes(AMBIENT + DIFFUSE * abs(normal_z), normal_y)
            _rasterize_triangle(z_buffer, side, projected, a, b, c, attributes)
        _resolve_samples(z_buffer, bounds, views[view_index])


@_jit
def draw_points(
    points: np.ndarray,
    radius: float,
    crop: bool,
    axes: np.ndarray,
    views: np.ndarray,
    z_buffer: np.ndarray,
    projected: np.ndarray,
) -> None:
    """Draw `points` (P, 3) as spheres of `radius` into `views`.

    If `views` has one channel, the shade encodes the depth. `crop`, `axes`, `z_buffer` and
    `projected` are as in `draw_mesh`.
    """
    side = 2 * views.shape[2]
    for view_index in range(len(axes)):
        bounds, scale = project_vertices(points, axes[view_index], side, crop, radius, projected)
        for point in range(len(points)):
            x, y, depth = projected[point, 0], projected[point, 1], projected[point, 3]
            sample_radius = max(radius * scale / depth, 0.75)  # covers at least one sample
            left = max(int(np.ceil(x - sample_radius)), 0)
            right = min(int(x + sample_radius) + 1, side)
            top = max(int(np.ceil(y - sample_radius)), 0)
            bottom = min(int(y + sample_radius) + 1, side)
            for row in range(top, bottom):
                normal_y = (y - row) / sample_radius
                for column in range(left, right):
                    normal_z_squared = 1 - normal_y * normal_y - ((column - x) / sample_radius) ** 2
                    if normal_z_squared < 0:
                        continue
                    normal_z = np.sqrt(normal_z_squared)
                    surface_depth = max(depth - radius * normal_z, CAMERA_DISTANCE - 1)
                    shade = AMBIENT + DIFFUSE * normal_z
                    if views.shape[1] == 1:
                        shade = 0.9 * (surface_depth - CAMERA_DISTANCE + 1) / 2
                    attributes = _pack_attributes(shade, normal_y)
                    sample = i32(i32(_encode_depth(surface_depth)) << 16 | attributes)
                    z_buffer[row * side + column] = max(z_buffer[row * side + column], sample)
        _resolve_samples(z_buffer, bounds, views[view_index])


@_inline
def _encode_depth(depth: float) -> float:
    """Map `depth` to 15 bits. A nearer surface has a larger value."""
    scale = _DEPTH_RANGE / (_MAX_INVERSE_DEPTH - _MIN_INVERSE_DEPTH)
    return _DEPTH_MARGIN + (1 / depth - _MIN_INVERSE_DEPTH) * scale


@_inline
def _pack_attributes(shade: float, normal_y: float) -> int:
    # Axis-aligned faces give values of exactly n + 0.5. The offsets avoid that rounding boundary,
    # where the result would depend on the last bit of the normal.
    return i32(i32(shade * 255 + 0.47) << 8 | i32(normal_y * 127 + 127.53))


@_jit
def project_vertices(
    vertices: np.ndarray,
    camera: np.ndarray,
    side: int,
    crop: bool,
    radius: float,
    projected: np.ndarray,
) -> tuple[tuple[int, int, int, int], float]:
    """Project `vertices` (V, 3) through `camera` (3, 3) onto a grid of `side` × `side` samples.

    Each row of `projected` (V, 4) receives the column, row, encoded depth and depth. `crop` zooms
    to the bounds of the vertices, padded by `radius`. Returns the pixel bounds (top, bottom, left,
    right), and the samples per unit at a depth of 1.
    """
    left = top = np.inf
    right = bottom = -np.inf
    for vertex in range(len(vertices)):
        x, y, z = vertices[vertex, 0], vertices[vertex, 1], vertices[vertex, 2]
        depth = CAMERA_DISTANCE - (x * camera[2, 0] + y * camera[2, 1] + z * camera[2, 2])
        image_x = (x * camera[0, 0] + y * camera[0, 1] + z * camera[0, 2]) / depth
        image_y = -(x * camera[1, 0] + y * camera[1, 1] + z * camera[1, 2]) / depth
        projected[vertex, 0], projected[vertex, 1] = image_x, image_y
        projected[vertex, 2], projected[vertex, 3] = _encode_depth(depth), depth
        left, right = min(left, image_x - radius / depth), max(right, image_x + radius / depth)
        top, bottom = min(top, image_y - radius / depth), max(bottom, image_y + radius / depth)

    scale, x0, y0 = FOCAL_LENGTH * side / 2, (side - 1) / 2, (side - 1) / 2
    if crop:
        scale = min(
            _CROP_FILL_FRACTION * side / max(right - left, bottom - top), _MAX_CROP_ZOOM * scale
        )
        x0, y0 = x0 - scale * (left + right) / 2, y0 - scale * (top + bottom) / 2
    for vertex in range(len(vertices)):
        projected[vertex, 0] = x0 + scale * projected[vertex, 0]
        projected[vertex, 1] = y0 + scale * projected[vertex, 1]
    bounds = (
        max(int(y0 + scale * top) // 2 - 1, 0),
        min(int(y0 + scale * bottom) // 2 + 2, side // 2),
        max(int(x0 + scale * left) // 2 - 1, 0),
        min(int(x0 + scale * right) // 2 + 2, side // 2),
    )
    return bounds, scale


@_inline
def _rasterize_triangle(
    z_buffer: np.ndarray, side: int, projected: np.ndarray, a: int, b: int, c: int, attributes: int
) -> None:
    """Scan-convert the triangle `a`, `b`, `c`, sorted by row, into `z_buffer`.

    Faces that share an edge compute it from the same values, so there are no cracks between them.
    """
    xa, ya, za = projected[a, 0], projected[a, 1], projected[a, 2]
    long_dx = (projected[c, 0] - xa) / (projected[c, 1] - ya)
    long_dz = (projected[c, 2] - za) / (projected[c, 1] - ya)
    for half in range(2):
        start, end = (a, b) if half == 0 else (b, c)
        xs, ys, zs = projected[start, 0], projected[start, 1], projected[start, 2]
        short_dx = (projected[end, 0] - xs) / (projected[end, 1] - ys)
        short_dz = (projected[end, 2] - zs) / (projected[end, 1] - ys)
        for row in range(max(int(np.ceil(ys)), 0), min(int(np.ceil(projected[end, 1])), side)):
            x0, x1 = xa + (f32(row) - ya) * long_dx, xs + (f32(row) - ys) * short_dx
            first_column = max(int(np.ceil(min(x0, x1))), 0)
            column_count = min(int(np.ceil(max(x0, x1))), side) - first_column
            if column_count <= 0:
                continue
            z0, z1 = za + (f32(row) - ya) * long_dz, zs + (f32(row) - ys) * short_dz
            slope = (z1 - z0) / (x1 - x0)
            z = z0 + (f32(first_column) - x0) * slope
            offset = u64(row * side + first_column)
            for i in range(column_count):
                sample = i32(i32(z + f32(i32(i)) * slope) << 16 | attributes)
                z_buffer[offset + u64(i)] = max(z_buffer[offset + u64(i)], sample)


@_jit
def _resolve_samples(
    z_buffer: np.ndarray, bounds: tuple[int, int, int, int], image: np.ndarray
) -> None:
    """Downsample `z_buffer` within `bounds` into `image` (C, S, S) on white, and clear it."""
    top, bottom, left, right = bounds
    side, width = 2 * image.shape[1], right - left
    for row in range(top, bottom):
        start = 2 * row * side + 2 * left
        upper = z_buffer[start : start + 2 * width]
        lower = z_buffer[start + side : start + side + 2 * width]
        for channel in range(len(image)):
            # The channels are shade, depth (near is dark) and the normal's vertical component.
            shift, xor_mask = (8, 0) if channel == 0 else (23, 255) if channel == 1 else (0, 0)
            pixels = image[channel, row, left:right]
            for x in range(width):
                pixels[x] = (
                    _extract_channel(upper[2 * x], shift, xor_mask)
                    + _extract_channel(upper[2 * x + 1], shift, xor_mask)
                    + _extract_channel(lower[2 * x], shift, xor_mask)
                    + _extract_channel(lower[2 * x + 1], shift, xor_mask)
                    + 2
                ) >> 2
        upper[:] = 0
        lower[:] = 0


@_inline
def _extract_channel(sample: int, shift: int, xor_mask: int) -> int:
    return i32(255) if sample == 0 else i32((sample >> shift & 255) ^ xor_mask)
