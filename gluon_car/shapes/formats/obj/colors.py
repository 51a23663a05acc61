"""The appearance of an OBJ file: material colors, diffuse textures and vertex colors."""

import re

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.shapes.appearance import NO_TEXTURE, WHITE, attach_appearance, triangulate_corners
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.color_values import normalize_colors
from gluon_car.shapes.formats.obj.materials import Material, decode_name, read_materials
from gluon_car.shapes.formats.tokenizer import TokenizedLines, tokenize_lines
from gluon_car.shapes.structures import Mesh, Shape
from gluon_car.shapes.textures import TextureLoader

_USE_MATERIAL_PATTERN = re.compile(rb"usemtl(?![^\s])([^\r\n]*)")
_SPACE, _MINUS, _SLASH, _ZERO, _NINE = b" -/09"


def resolve_indices(face_lines: TokenizedLines, target_lines: TokenizedLines) -> np.ndarray:
    """Return the concatenated zero-based indices into `target_lines` on all `face_lines`."""
    sizes = face_lines.value_counts
    indices = face_lines.extract_ranges(0, sizes)
    if (indices < 0).any():  # a negative index is relative to the lines that precede the face
        preceding_counts = np.searchsorted(target_lines.line_numbers, face_lines.line_numbers)
        indices = np.where(indices < 0, indices + np.repeat(preceding_counts, sizes) + 1, indices)
    return indices - 1


def attach_obj_appearance(
    shape: Shape,
    vertices: np.ndarray,
    data: Buffer,
    lines: TokenizedLines,
    texture_loader: TextureLoader,
) -> Shape:
    """Return `shape`, made from `vertices`, with the appearance in the OBJ text `data` or `lines`.

    A face takes its material's texture, or else its vertex colors, or else its material's color.
    """
    vertex_lines, face_lines = lines.select_by_keyword("v"), lines.select_by_keyword("f")
    vertex_colors = None
    if (vertex_lines.value_counts >= 6).all():
        vertex_colors = normalize_colors(vertex_lines.extract_columns([3, 4, 5], "vertex"))
    if not isinstance(shape, Mesh):
        return (
            shape
            if vertex_colors is None
            else attach_appearance(shape, vertices, None, vertex_colors)
        )
    use_lines = lines.select_by_keyword("usemtl")
    materials = _list_used_materials(data, len(use_lines), texture_loader)
    if vertex_colors is None and not any(materials):
        return shape

    indices = resolve_indices(face_lines, vertex_lines).astype(np.int32)
    corners, polygon_indices = triangulate_corners(vertices, indices, face_lines.value_counts)
    faces = indices[corners]
    use_indices = np.searchsorted(use_lines.line_numbers, face_lines.line_numbers)[polygon_indices]
    indices_by_material = {
        material: index for index, material in enumerate(dict.fromkeys(materials))
    }
    material_indices = np.array([indices_by_material[item] for item in materials])[use_indices]
    distinct_materials = [material or Material() for material in indices_by_material]
    if vertex_colors is None:
        colors = np.array([material.color for material in distinct_materials])[
            material_indices, None
        ]
    else:
        colors = vertex_colors[faces]

    textures = [material.load_texture(texture_loader) for material in distinct_materials]
    has_texture = np.array([texture is not None for texture in textures])[material_indices]
    if not has_texture.any():
        return attach_appearance(shape, vertices, faces, colors)
    uv = _read_texture_coordinates(data, lines)[corners]
    has_texture &= np.isfinite(uv).all(axis=(1, 2))
    scales, offsets = np.array([material.uv_transform for material in distinct_materials]).swapaxes(
        0, 1
    )
    return attach_appearance(
        shape,
        vertices,
        faces,
        # Exporters leave any `Kd` beside a texture, even black, so it does not tint the texture.
        np.where(has_texture[:, None, None], WHITE, colors),
        uv * scales[material_indices, None] + offsets[material_indices, None],
        np.where(has_texture, material_indices, NO_TEXTURE),
        textures,
    )


def _list_used_materials(
    data: Buffer, use_count: int, texture_loader: TextureLoader
) -> list[Material | None]:
    """Return the material of each of the `use_count` `usemtl` statements in `data`.

    An undefined material is None. A leading None is for faces before the first statement.
    """
    if not use_count:
        return [None]
    materials = read_materials(data, texture_loader)
    return [
        None,
        *(
            materials.get(decode_name(match[1]))
            for match in _USE_MATERIAL_PATTERN.finditer(data)
            if re.search(rb"(^|[\r\n])[ \t]*\Z", data[max(match.start() - 64, 0) : match.start()])
        ),
    ]


def _read_texture_coordinates(data: Buffer, lines: TokenizedLines) -> np.ndarray:
    """Return the UV coordinates (N, 2) of the N polygon corners in the OBJ text `data`.

    `lines` is the tokenized `data`. A corner without coordinates has NaN.
    """
    coordinate_lines = lines.select_by_keyword("vt")
    coordinates = np.full((len(coordinate_lines) + 1, 2), np.nan, np.float32)
    is_complete = coordinate_lines.value_counts >= 2
    coordinates[:-1][is_complete] = coordinate_lines[is_complete].extract_columns([0, 1], "vt")
    text = np.frombuffer(data, np.uint8).copy()
    _remove_vertex_indices(text)
    indices = resolve_indices(
        tokenize_lines(text.tobytes()).select_by_keyword("f"), coordinate_lines
    )
    is_valid = (indices >= 0) & (indices < len(coordinate_lines))
    return coordinates[np.where(is_valid, indices, -1).astype(np.intp)]


@jit()
def _remove_vertex_indices(text: np.ndarray) -> None:
    """Rewrite each `v/vt/vn` token of `text` in place to parse as `vt`, or as 0 without one."""
    i = 0
    while i < len(text):
        start = i
        while i < len(text) and (_ZERO <= text[i] <= _NINE or text[i] == _MINUS):
            i += 1
        if i > start:
            has_index = i + 1 < len(text) and text[i] == _SLASH
            if has_index and (_ZERO <= text[i + 1] <= _NINE or text[i + 1] == _MINUS):
                i += 1
                text[start:i] = _SPACE
            else:
                text[start:i] = _ZERO
        while i < len(text) and text[i] > _SPACE:
            i += 1
        i += 1
