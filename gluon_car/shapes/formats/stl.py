"""Binary and ASCII STL. Stored normals are ignored."""

import re

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import validate_element_counts
from gluon_car.shapes.component_removal import make_filtered_mesh
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.tokenizer import (
    encode_keyword,
    has_long_comments,
    is_padding,
    strip_bom,
    tokenize_lines,
)
from gluon_car.shapes.structures import ExtraAttribute, Shape, attach_metadata

_FACET_DTYPE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("color", "<u2")])
_HEADER_BYTES, _FACET_BYTES = 84, _FACET_DTYPE.itemsize
_BLANK_ATTRIBUTES = (0, 0x2020)  # some exporters fill the attribute with spaces
_ASCII_KEYWORDS = ("solid", "facet", "outer", "vertex", "endloop", "endfacet", "endsolid", "end")


def read_stl(data: Buffer) -> Shape:
    """Parse the binary or ASCII STL content `data` as a mesh. Raises FormatError."""
    # A binary file may also start with "solid", but its facet count's high byte is never text.
    text = strip_bom(data)
    if len(text) < _HEADER_BYTES or ord("\t") <= text[_HEADER_BYTES - 1] < 0xFF:
        return _read_ascii_stl(text)
    facets = _parse_binary(data)
    mesh = _make_mesh_from_triangles(facets["vertices"].reshape(-1, 3))
    attributes = facets["color"]
    has_colors = (
        b"COLOR=" in data[:80]
        or attributes[0] not in _BLANK_ATTRIBUTES
        or bool((attributes != attributes[0]).any())
    )
    return attach_metadata(
        mesh,
        extras=[ExtraAttribute.COLORS] * has_colors,
        is_geometry_only=is_padding(data, _HEADER_BYTES + facets.nbytes),
    )


def _make_mesh_from_triangles(vertices: np.ndarray) -> Shape:
    """Return the mesh in which each three consecutive `vertices` (3F, 3) form a face."""
    return make_filtered_mesh(vertices, np.arange(len(vertices), dtype=np.int32).reshape(-1, 3))


def _parse_binary(data: Buffer) -> np.ndarray:
    """Return the facet records (F,) of the binary STL content `data`."""
    available_count = _count_available_facets(data, _HEADER_BYTES)
    # Streaming writers leave the count as 0 or -1.
    facet_count = _read_facet_count(data, 0) % 0xFFFFFFFF or available_count
    validate_element_counts(face_count=max(facet_count, available_count))
    if available_count < facet_count:
        raise FormatError(
            f"truncated STL file: expected {facet_count:,} facets, got {available_count:,}"
        )
    facets = np.frombuffer(data, _FACET_DTYPE, facet_count, _HEADER_BYTES)
    if available_count == facet_count:
        return facets
    trailing_facets = _parse_trailing_facets(data, _HEADER_BYTES + facets.nbytes, facets)
    return np.concatenate([facets, *trailing_facets])


def _read_facet_count(data: Buffer, header_offset: int) -> int:
    return int.from_bytes(data[header_offset + 80 : header_offset + _HEADER_BYTES], "little")


def _count_available_facets(data: Buffer, offset: int) -> int:
    return (len(data) - offset) // _FACET_BYTES


def _parse_trailing_facets(
    data: Buffer, start: int, declared_facets: np.ndarray
) -> list[np.ndarray]:
    """Return the facets from byte `start` on: concatenated STL files, or records with no header.

    Padding is ignored. It is text, or has coordinates far outside those of `declared_facets`.
    """
    facet_arrays, offset = [], start
    while (
        0
        < (facet_count := _read_facet_count(data, offset))
        <= _count_available_facets(data, offset + _HEADER_BYTES)
    ):
        facet_arrays.append(np.frombuffer(data, _FACET_DTYPE, facet_count, offset + _HEADER_BYTES))
        offset += _HEADER_BYTES + facet_arrays[-1].nbytes
    if offset == len(data):
        return facet_arrays
    facets = np.frombuffer(data, _FACET_DTYPE, _count_available_facets(data, start), start)
    is_text = (facets.view(np.uint8).reshape(len(facets), -1) >= ord("\t")).all(axis=1)
    with np.errstate(all="ignore"):  # arbitrary bytes decode to floats of any magnitude
        bound = 1e6 * np.abs(np.nan_to_num(declared_facets["vertices"])).max().astype(float)
        is_out_of_range = ~(np.abs(facets["vertices"]) <= bound).all(axis=(1, 2))
    return [] if is_text.all() or is_out_of_range.mean() > 0.5 else [facets[~is_out_of_range]]


def _read_ascii_stl(data: Buffer) -> Shape:
    if not re.match(rb"\s*(solid|facet)", data[:4096], re.IGNORECASE):
        raise FormatError(
            f"invalid STL header: expected a binary header or `solid`, got {data[:20]!r}"
        )
    lines = tokenize_lines(data)
    vertex_lines = lines.select_by_keyword("vertex")
    if not len(vertex_lines):
        raise FormatError("ASCII STL file contains no facets: expected `vertex` lines, got none")
    if len(vertex_lines) % 3:
        raise FormatError(
            f"truncated STL file: expected a multiple of 3 vertices, got {len(vertex_lines):,}"
        )
    last_line_number = vertex_lines.line_numbers[-1]
    trailing_keywords = lines.keywords[lines.line_numbers > last_line_number]
    if encode_keyword("endsolid") not in trailing_keywords and not re.search(
        rb"end\s+solid", data[-4096:], re.IGNORECASE
    ):
        raise FormatError(f"truncated STL file: expected `endsolid` after line {last_line_number}")
    mesh = _make_mesh_from_triangles(vertex_lines.extract_columns([0, 1, 2], "vertex"))
    is_geometry_only = (
        lines.has_only_keywords(*_ASCII_KEYWORDS)
        and vertex_lines.has_only_values(3)
        and len(lines.select_by_keyword("solid")) <= 1
        and not has_long_comments(data)
    )
    return attach_metadata(mesh, is_geometry_only=is_geometry_only)
