"""Previews for the page: images with a transparent background, and geometry for the 3D viewer."""

import base64
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from gluon_car.base.cache import get_or_create_bytes
from gluon_car.base.errors import FormatError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.geometry.decimation import decimate_mesh
from gluon_car.shapes import Mesh, Shape, get_reader_version, read_colored_shape, read_shape
from gluon_car.shapes.file_access import get_stat_signature
from gluon_car.shapes.structures import Appearance, replace_vertices, sample_points

# Evenly spaced stops from a distance of 0 to the maximum. They also differ in lightness and on the
# blue-yellow axis, for color-blind users.
DISTANCE_COLORS = ("#a9bfd4", "#ffd83d", "#f0701a", "#b3123c")
_PREVIEW_VERSION = 1  # part of the cache key; increment it when the encoded output changes
_BACKGROUND_THRESHOLD = 253  # rendered pixels at or above this value are background
_MAX_FACES = 500_000
_MAX_POINTS = 500_000


def encode_transparent_png(image: np.ndarray) -> bytes:
    """Encode the 2D grayscale `image` as a PNG in which the white background is transparent."""
    neighborhoods = sliding_window_view(np.pad(image, 1, mode="edge"), image.shape)
    darkest = neighborhoods.min(axis=(0, 1))
    is_edge = neighborhoods.max(axis=(0, 1)) >= _BACKGROUND_THRESHOLD
    # An antialiased edge pixel is treated as a blend of white and its darkest neighbor.
    coverage = (255 - image) / np.maximum(255 - darkest, 1)
    alpha = np.where(image >= _BACKGROUND_THRESHOLD, 0, np.where(is_edge, 255 * coverage, 255))
    pixels = np.dstack([np.where(is_edge, darkest, image), alpha.astype(np.uint8)])
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def remove_png_background(png: bytes) -> bytes:
    """Return `png` with its white background made transparent. An RGBA image is unchanged."""
    image = Image.open(io.BytesIO(png))
    return png if image.mode == "RGBA" else encode_transparent_png(np.asarray(image.convert("L")))


def to_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def load_viewer_geometry(
    path: Path, upright_rotation: np.ndarray, library_root: Path | None = None
) -> bytes:
    """Return the cached `encode_viewer_geometry` of `path`, rotated by `upright_rotation`.

    A cache miss is computed in a subprocess. Colors are included if `library_root` is given.
    """
    key = [_PREVIEW_VERSION, get_reader_version(path), str(path), str(library_root)]
    key += [get_stat_signature(path), upright_rotation.tolist()]
    create = partial(run_in_subprocess, _encode_cache_entry, path, upright_rotation, library_root)
    while True:
        # Texture paths are known only after a read, so each entry stores their stat signatures.
        header, _, geometry = get_or_create_bytes("previews", key, create).partition(b"\n")
        stored_signatures = json.loads(header)
        signatures = _get_stat_signatures(stored_signatures)
        if signatures == stored_signatures:
            return geometry
        key.append(signatures)


def encode_viewer_geometry(shape: Shape, bounds: np.ndarray | None = None) -> bytes:
    """Serialize the +Z-up `shape`, scaled so that it or the box `bounds` (2, 3) has radius 1.

    The layout is little-endian: uint32 counts V and F, float32 vertices (V, 3), then uint32 faces
    (F, 3). A colored shape appends uint8 sRGB colors (V, 4), whose last byte is padding. A textured
    shape then appends float32 texture coordinates (V, 2), with the origin at the bottom left, and
    for each texture, in face order, a uint32 face count, a uint32 byte count and a PNG.
    """
    vertices = shape.vertices
    faces = shape.faces if isinstance(shape, Mesh) else np.empty((0, 3))
    extreme_points = vertices if bounds is None else bounds
    center = (extreme_points.min(axis=0) + extreme_points.max(axis=0)) / 2
    vertices = (vertices - center) / np.linalg.norm(extreme_points - center, axis=1).max()
    color_sections: Iterable[bytes] = ()
    if appearance := shape.appearance:
        order: np.ndarray | slice = slice(None)
        if appearance.textures:  # faces without a texture come last
            order = np.argsort(appearance.texture_indices.astype(np.uint32), kind="stable")
        if len(faces):  # colors are per face corner, so vertices cannot be shared
            vertices = vertices[faces[order].ravel()]
            faces = np.arange(len(vertices)).reshape(-1, 3)
        color_sections = _encode_appearance(appearance, order)
    counts = np.array([len(vertices), len(faces)], "<u4")
    arrays = (counts, vertices.astype("<f4"), faces.astype("<u4"))
    return b"".join([*(array.tobytes() for array in arrays), *color_sections])


def simplify_shape(shape: Shape) -> Shape:
    """Return `shape`, decimated if it is a large mesh or subsampled if it is a large cloud."""
    if isinstance(shape, Mesh):
        return decimate_mesh(shape, _MAX_FACES)
    return sample_points(shape, _MAX_POINTS)


def encode_distance_preview(
    shape: Shape, distances: np.ndarray, max_distance: float, bounds: np.ndarray | None = None
) -> bytes:
    """Return `encode_viewer_geometry(shape, bounds)`, colored by the per-vertex `distances`.

    `DISTANCE_COLORS` spans the distances from 0 to `max_distance`.
    """
    fractions = distances / max_distance if max_distance > 0 else np.zeros(len(distances))
    stops = np.array([list(bytes.fromhex(color[1:])) for color in DISTANCE_COLORS])
    channels = [np.interp(fractions, np.linspace(0, 1, len(stops)), values) for values in stops.T]
    colors = np.stack(channels, axis=1).round().astype(np.uint8)
    geometry = encode_viewer_geometry(replace(shape, appearance=None), bounds)
    return geometry + _encode_rgba_colors(colors)


def _encode_cache_entry(
    path: Path, upright_rotation: np.ndarray, library_root: Path | None
) -> bytes:
    """Return the preview cache entry of the shape at `path`, rotated by `upright_rotation`.

    The entry is a JSON line of the textures' stat signatures, then `encode_viewer_geometry`. Colors
    are included if `library_root` is given.
    """
    shape = read_colored_shape(path, library_root) if library_root else read_shape(path)
    header = json.dumps(_get_stat_signatures(map(str, shape.texture_paths))).encode()
    shape = simplify_shape(shape)
    shape = replace_vertices(shape, (shape.vertices - shape.vertices[0]) @ upright_rotation.T)
    return header + b"\n" + encode_viewer_geometry(shape)


def _get_stat_signatures(paths: Iterable[str]) -> dict[str, list[int] | None]:
    signatures: dict[str, list[int] | None] = dict.fromkeys(paths)
    for path in signatures:
        with suppress(OSError, FormatError):
            signatures[path] = get_stat_signature(Path(path))
    return signatures


def _encode_appearance(appearance: Appearance, order: np.ndarray | slice) -> Iterator[bytes]:
    yield _encode_rgba_colors(appearance.colors[order].reshape(-1, 3))
    if appearance.textures:
        yield appearance.uv[order].astype("<f4").tobytes()
    for index, texture in enumerate(appearance.textures):
        buffer = io.BytesIO()
        Image.fromarray(texture).save(buffer, "PNG", compress_level=1)
        face_count = np.count_nonzero(appearance.texture_indices == index)
        yield np.array([face_count, buffer.tell()], "<u4").tobytes() + buffer.getvalue()


def _encode_rgba_colors(colors: np.ndarray) -> bytes:
    """Return the uint8 RGB `colors` (vertices, 3) as RGBA bytes, with an alpha of 255."""
    return np.pad(colors, [(0, 0), (0, 1)], constant_values=255).tobytes()
