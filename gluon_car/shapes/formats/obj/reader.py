"""Wavefront OBJ reading. All objects in a file are merged into one shape."""

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import validate_element_counts
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.color_values import ignore_color_errors
from gluon_car.shapes.formats.obj.colors import attach_obj_appearance, resolve_indices
from gluon_car.shapes.formats.tokenizer import (
    TokenizedLines,
    count_keyword_lines,
    encode_keyword,
    has_long_comments,
    strip_bom,
    tokenize_lines,
)
from gluon_car.shapes.structures import ExtraAttribute, Shape, attach_metadata
from gluon_car.shapes.textures import TextureLoader
from gluon_car.shapes.triangulation import make_shape_from_polygons

# The statements of a geometry-only file. `mtllib` has no effect without `usemtl`.
_CLOUD_KEYWORDS = ("v", "o", "mtllib")
_MESH_KEYWORDS = (*_CLOUD_KEYWORDS, "f", "vn", "g", "s")
_POLYPAINT = b"#MRGB"  # ZBrush writes vertex colors in comments


def read_obj(data: Buffer, texture_loader: TextureLoader | None = None) -> Shape:
    """Parse the OBJ text `data` as a mesh, or as a cloud if it has no faces.

    Colors and textures are read only if `texture_loader` is given. Raises FormatError.
    """
    data = strip_bom(data)
    validate_element_counts(
        point_count=count_keyword_lines(data, "v"), face_count=count_keyword_lines(data, "f")
    )
    lines = tokenize_lines(data)
    vertex_lines, face_lines = lines.select_by_keyword("v"), lines.select_by_keyword("f")
    if not len(vertex_lines):
        raise FormatError("invalid OBJ file: expected at least one `v` line, got none")
    if not len(face_lines) and len(lines.select_by_keyword("surf")):
        raise FormatError("unsupported OBJ geometry: NURBS surfaces; export them as polygons")
    face_lines.require_values(1, "face")
    face_lines[-1:].require_values(3, "face")  # a short last face indicates truncation
    vertices = vertex_lines.extract_columns([0, 1, 2], "vertex")
    indices = resolve_indices(face_lines, vertex_lines)
    shape = make_shape_from_polygons(vertices, indices, face_lines.value_counts)
    if texture_loader:
        with ignore_color_errors():
            shape = attach_obj_appearance(shape, vertices, data, lines, texture_loader)
    has_materials = encode_keyword("usemtl") in lines.keywords
    is_present = {
        ExtraAttribute.COLORS: vertex_lines.value_counts[0] >= 6 or data.find(_POLYPAINT) >= 0,
        ExtraAttribute.MATERIALS: has_materials,
        ExtraAttribute.TEXTURES: has_materials and encode_keyword("vt") in lines.keywords,
    }
    is_geometry_only = (
        lines.has_only_keywords(*_MESH_KEYWORDS if len(face_lines) else _CLOUD_KEYWORDS)
        and vertex_lines.has_only_values(3)
        and not (face_lines.has_text.any() or has_long_comments(data))
        and _count_face_groups(lines, face_lines) <= 1
    )
    return attach_metadata(
        shape, extras=filter(is_present.get, is_present), is_geometry_only=is_geometry_only
    )


def _count_face_groups(lines: TokenizedLines, face_lines: TokenizedLines) -> int:
    """Return the number of `o` and `g` sections of `lines` that contain any of `face_lines`."""
    is_start = np.isin(lines.keywords, [encode_keyword("o"), encode_keyword("g")])
    boundaries = np.searchsorted(face_lines.line_numbers, lines.line_numbers[is_start])
    return len(np.unique([0, *boundaries, len(face_lines)])) - 1
