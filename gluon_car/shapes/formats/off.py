"""Object File Format (OFF), including ModelNet's headers with no line break after `OFF`."""

import re

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import validate_element_counts
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.tokenizer import (
    TokenizedLines,
    has_long_comments,
    parse_polygon_stream,
    strip_bom,
    tokenize_lines,
)
from gluon_car.shapes.structures import ExtraAttribute, Mesh, Shape, attach_metadata
from gluon_car.shapes.triangulation import make_shape_from_polygons

_SEPARATOR = rb"(?:\s|#[^\r\n]*[\r\n])"  # whitespace or a comment
# Groups: the keyword's prefix, the vertex count, the face count and the optional edge count.
_HEADER_PATTERN = re.compile(
    rb"%s*(?:((?:ST)?C?N?C?)OFF)?%s*(\d{1,18})%s+(\d{1,18})([ \t]+\d+)?(?![.\d])"
    % ((_SEPARATOR,) * 3),
    re.IGNORECASE,
)


def read_off(data: Buffer) -> Shape:
    """Parse the OFF text `data` as a mesh, or a cloud if it has no faces. Raises FormatError."""
    data = strip_bom(data)
    header = _HEADER_PATTERN.match(data[: 1 << 16])
    if not header:
        raise FormatError(
            f"invalid OFF header: expected `OFF` and the vertex and face counts, got {data[:20]!r}"
        )
    prefix, vertex_count, face_count = (header[1] or b"").upper(), int(header[2]), int(header[3])
    validate_element_counts(point_count=vertex_count, face_count=face_count)
    lines = tokenize_lines(data, header.end())
    # A vertex has a position, and optionally a normal, texture coordinates and RGBA or RGB.
    base_width = 3 + 3 * (b"N" in prefix) + 2 * (b"ST" in prefix)
    vertex_widths = [base_width + 4, base_width + 3] if b"C" in prefix else [base_width]

    record_count = vertex_count + face_count
    vertex_lines, face_lines = lines[:vertex_count], lines[vertex_count:record_count]
    has_enough_lines = len(lines) >= record_count
    has_vertex_per_line = any((vertex_lines.value_counts == width).all() for width in vertex_widths)
    face_sizes = face_lines.values.take(face_lines.offsets, mode="clip")
    has_face_per_line = (face_sizes + 1 == face_lines.value_counts).all()
    if has_enough_lines and has_vertex_per_line and has_face_per_line:
        shape = _parse_line_records(vertex_lines, face_lines)
        is_fully_read = len(lines) == record_count
    elif polygons := _parse_stream(lines, vertex_count, face_count, vertex_widths, not header[4]):
        shape, is_fully_read = make_shape_from_polygons(*polygons), True
    elif not has_enough_lines:
        raise FormatError(
            f"truncated OFF file: expected {record_count:,} vertex and face lines, "
            f"got {len(lines):,}"
        )
    elif has_vertex_per_line or not lines.value_counts[record_count:].any():
        shape = _parse_line_records(
            vertex_lines, face_lines
        )  # trailing colors have no declared length
        is_fully_read = False
    else:
        raise FormatError(
            f"corrupt or truncated OFF file: its {lines.value_counts.sum():,} numbers do not form "
            f"the declared {vertex_count:,} vertices and {face_count:,} faces"
        )
    has_face_colors = not is_fully_read and (face_lines.value_counts > face_sizes + 3).any()
    has_colors = b"C" in prefix or bool(has_face_colors)
    is_geometry_only = (
        is_fully_read
        and prefix in ((b"", b"N") if face_count else (b"",))
        and not (lines.keywords.any() or lines.has_text.any() or has_long_comments(data))
    )
    return attach_metadata(
        shape, extras=[ExtraAttribute.COLORS] * has_colors, is_geometry_only=is_geometry_only
    )


def _parse_line_records(vertex_lines: TokenizedLines, face_lines: TokenizedLines) -> Shape:
    vertices = vertex_lines.extract_columns([0, 1, 2], "vertex")
    return make_shape_from_polygons(vertices, *face_lines.extract_polygons(0))


def _parse_stream(
    lines: TokenizedLines,
    vertex_count: int,
    face_count: int,
    vertex_widths: list[int],
    allow_edge_count: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Parse the numbers of `lines` as one stream, trying each of `vertex_widths`.

    With `allow_edge_count`, an edge count may precede the vertices. Returns the vertices, polygon
    indices and polygon sizes, or None unless they consume all numbers.
    """
    values = lines.get_all_values()
    for width in vertex_widths:
        for start in range(1 + allow_edge_count):
            end = start + width * vertex_count
            if end <= len(values) and (polygons := parse_polygon_stream(values[end:], face_count)):
                return values[start:end].reshape(-1, width)[:, :3], *polygons
    return None


def write_off(mesh: Mesh) -> bytes:
    """Return `mesh` as the content of an OFF file, with 6 significant digits."""
    lines = ["OFF", f"{len(mesh.vertices)} {len(mesh.faces)} 0"]
    lines += [f"{x:.6g} {y:.6g} {z:.6g}" for x, y, z in mesh.vertices.tolist()]
    lines += [f"3 {a} {b} {c}" for a, b, c in mesh.faces.tolist()]
    return "\n".join([*lines, ""]).encode()
