"""The appearance of a PLY file: vertex and face colors, splat colors and MeshLab's textures."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from gluon_car.shapes.appearance import (
    NO_TEXTURE,
    WHITE,
    attach_appearance,
    quantize_colors,
    triangulate_corners,
)
from gluon_car.shapes.file_access import Buffer, read_prefix
from gluon_car.shapes.formats.color_values import normalize_colors
from gluon_car.shapes.formats.obj.materials import decode_name, locate_file
from gluon_car.shapes.structures import Mesh, Shape
from gluon_car.shapes.textures import TextureLoader

# Returns the named properties of an element as columns, or None unless it has them all.
type PropertyReader = Callable[[str, Collection[str]], np.ndarray | None]

MAX_HEADER_BYTES = 1 << 20
_COLOR_PROPERTIES = (
    ("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b"),
)  # fmt: skip
_SPLAT_COLOR_PROPERTIES = ("f_dc_0", "f_dc_1", "f_dc_2")
_UV_PROPERTIES = (("texture_u", "texture_v"), ("s", "t"), ("u", "v"))
_SPHERICAL_HARMONIC_0 = 0.5 / np.sqrt(np.pi)
_TEXTURE_COMMENT_PATTERN = re.compile(rb"comment[ \t]+texturefile[ \t]+([^\r\n]+)", re.IGNORECASE)


def list_texture_files(path: Path) -> list[Path]:
    """Return the texture paths that the header of the PLY file `path` references."""
    header = read_prefix(path, MAX_HEADER_BYTES).partition(b"\nend_header")[0]
    names = _list_texture_names(header)
    return [texture_path for name in names for texture_path in locate_file(path.parent, name)]


def attach_ply_appearance(
    shape: Shape,
    polygons: tuple[np.ndarray, np.ndarray, np.ndarray],
    header: Buffer,
    read_properties: PropertyReader,
    texture_loader: TextureLoader,
) -> Shape:
    """Return `shape` with the colors that `read_properties` reads, and its textures.

    `polygons` are the vertices, indices and sizes from which `shape` was made. `texture_loader`
    loads the textures that `header` names.
    """
    vertices, indices, sizes = polygons
    vertex_colors = _read_colors("vertex", read_properties)
    if not isinstance(shape, Mesh):
        return (
            shape
            if vertex_colors is None
            else attach_appearance(shape, vertices, None, vertex_colors)
        )
    face_colors = _read_colors("face", read_properties)
    textures = [texture_loader.load_texture(name) for name in _list_texture_names(header)]
    is_loaded = np.array([*(texture is not None for texture in textures), False])
    if vertex_colors is None and face_colors is None and not is_loaded.any():
        return shape

    indices = indices.astype(np.int32)
    corners, polygon_indices = triangulate_corners(vertices, indices, sizes)
    faces, colors = indices[corners], WHITE
    # MeshLab writes both kinds, of which the unused one is uniform.
    if face_colors is not None and (
        vertex_colors is None or not np.ptp(vertex_colors, axis=0).any()
    ):
        colors = face_colors[polygon_indices, None]
    elif vertex_colors is not None:
        colors = vertex_colors[faces]
    uv = _read_texture_coordinates(indices, read_properties) if is_loaded.any() else None
    if uv is None:
        return attach_appearance(shape, vertices, faces, colors)
    numbers = read_properties("face", ["texnumber"])
    texture_indices = np.zeros(len(sizes), int) if numbers is None else numbers[:, 0].astype(int)
    texture_indices = texture_indices[polygon_indices].clip(NO_TEXTURE, len(textures))
    colors = np.where(is_loaded[texture_indices, None, None], WHITE, colors)
    return attach_appearance(shape, vertices, faces, colors, uv[corners], texture_indices, textures)


def _list_texture_names(header: Buffer) -> list[str]:
    return list(map(decode_name, _TEXTURE_COMMENT_PATTERN.findall(header)))


def _read_colors(element_name: str, read_properties: PropertyReader) -> np.ndarray | None:
    """Return the uint8 colors (N, 3) that `read_properties` finds in `element_name`, or None."""
    for names in _COLOR_PROPERTIES:
        if (values := read_properties(element_name, names)) is not None:
            return normalize_colors(values)
    if (values := read_properties(element_name, _SPLAT_COLOR_PROPERTIES)) is not None:
        return quantize_colors(0.5 + _SPHERICAL_HARMONIC_0 * values)
    return None


def _read_texture_coordinates(
    indices: np.ndarray, read_properties: PropertyReader
) -> np.ndarray | None:
    """Return the coordinates (N, 2) of each polygon corner in `indices` (N,), or None."""
    values = read_properties("face", ["texcoord"])
    if values is not None and values.size == 2 * len(indices):
        return values.reshape(-1, 2)
    for names in _UV_PROPERTIES:
        if (values := read_properties("vertex", names)) is not None:
            return values[indices]
    return None
