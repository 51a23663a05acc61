"""ASCII and binary PLY, including triangle strips and Gaussian splats."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.base.limits import validate_element_counts
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.color_values import ignore_color_errors
from gluon_car.shapes.formats.ply.colors import MAX_HEADER_BYTES, attach_ply_appearance
from gluon_car.shapes.formats.tokenizer import (
    MAX_COMMENT_BYTES,
    TokenizedLines,
    concatenate_ranges,
    has_long_comments,
    is_padding,
    parse_polygon_stream,
    strip_bom,
    tokenize_lines,
)
from gluon_car.shapes.structures import ExtraAttribute, Shape, attach_metadata
from gluon_car.shapes.textures import TextureLoader
from gluon_car.shapes.triangulation import make_shape_from_polygons, triangulate_strips

_DTYPES = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4",
    "int8": "i1", "uint8": "u1", "int16": "i2", "uint16": "u2", "int32": "i4", "uint32": "u4",
    "int64": "i8", "uint64": "u8", "float": "f4", "double": "f8", "float32": "f4", "float64": "f8",
}  # fmt: skip
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_EMPTY_ARRAY = np.empty(0, np.int64)
_SPLAT_PROPERTIES = {"f_dc_0", "scale_0", "rot_0"}
_MIN_OPACITY_LOGIT = np.log(0.1 / 0.9)  # a Gaussian splat stores its opacity as a logit
_EXTRA_PROPERTIES = {
    ExtraAttribute.COLORS: ("red", "diffuse_red", "f_dc_0"),
    ExtraAttribute.TEXTURES: ("texcoord", "texture_u"),
}
_PLAIN_HEADER_LINE_PATTERN = re.compile(
    rb"\s*(ply|format|element|property|end_header|obj_info|comment(?!\s+texturefile)|$)",
    re.IGNORECASE,
)

# For each element name, the concatenated vertex indices and the size of each list.
type _IndexLists = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass
class _Element:
    """An element of the header. The three lists have one item for each property."""

    name: str
    record_count: int
    property_names: list[str] = field(default_factory=list)
    dtypes: list[np.dtype] = field(default_factory=list)
    length_prefix_sizes: list[int] = field(default_factory=list)  # in bytes; 0 for a scalar
    # The location of the records, once they are parsed.
    byte_offset: int = 0
    lines: TokenizedLines | None = None

    def find_property(self, *names: str) -> int:
        """Return the index of the first of `names` that is a property, or raise FormatError."""
        for name in names:
            if name in self.property_names:
                return self.property_names.index(name)
        raise FormatError(
            f"PLY element `{self.name}` has no `{names[0]}` property; "
            f"its properties are {self.property_names}"
        )

    def find_geometry_properties(self) -> list[int]:
        """Return the indices of the coordinate, splat opacity or vertex index properties."""
        if self.name in ("face", "tristrips"):
            return [self.find_property("vertex_indices", "vertex_index")]
        if self.name != "vertex":
            return []
        names = self.property_names
        is_splat = "opacity" in names and not _SPLAT_PROPERTIES.isdisjoint(names)
        return [self.find_property(name) for name in ["x", "y", "z"] + ["opacity"] * is_splat]


def read_ply(data: Buffer, texture_loader: TextureLoader | None = None) -> Shape:
    """Parse the PLY file content `data` as a mesh, or as a cloud if it has no faces.

    Colors and textures are read only if `texture_loader` is given. Raises FormatError.
    """
    data = strip_bom(data)
    encoding, elements, body_offset = _parse_header(data)
    counts = {element.name: element.record_count for element in elements}
    validate_element_counts(point_count=counts.get("vertex", 0), face_count=counts.get("face", 0))
    if not counts.get("vertex"):
        raise FormatError("PLY header declares no vertices: expected `element vertex N` with N > 0")
    elements = [element for element in elements if element.record_count > 0]
    has_plain_header = _declares_only_geometry(data[:body_offset], elements)
    while not elements[-1].find_geometry_properties():
        elements.pop()
    is_big_endian = _BYTE_ORDERS[encoding] == ">"
    if encoding == "ascii":
        vertices, index_lists, is_fully_read = _parse_ascii(data, elements, body_offset)
    else:
        vertices, index_lists, end = _parse_binary(data, elements, body_offset, is_big_endian)
        is_fully_read = is_padding(data, end)

    indices, sizes = index_lists.get("face", (_EMPTY_ARRAY, _EMPTY_ARRAY))
    if "tristrips" in index_lists:
        triangles = _triangulate_strip_lists(*index_lists["tristrips"])
        indices = np.concatenate([indices, triangles.ravel()])
        sizes = np.concatenate([sizes, np.full(len(triangles), 3)])
    polygons = vertices[:, :3], indices, sizes
    if vertices.shape[1] > 3:
        is_visible = vertices[:, 3] > _MIN_OPACITY_LOGIT
        should_filter = is_visible.any() and not index_lists
        vertices = vertices[is_visible, :3] if should_filter else vertices[:, :3]
    present_names = {name for element in elements for name in element.property_names}
    extras = [extra for extra, names in _EXTRA_PROPERTIES.items() if present_names & set(names)]
    shape = make_shape_from_polygons(vertices, indices, sizes)
    if texture_loader:
        read_properties = partial(_read_properties, data, is_big_endian, elements)
        with ignore_color_errors():
            header = data[:body_offset]
            shape = attach_ply_appearance(shape, polygons, header, read_properties, texture_loader)
    is_geometry_only = has_plain_header and is_fully_read
    return attach_metadata(shape, extras=extras, is_geometry_only=is_geometry_only)


def _read_properties(
    data: Buffer,
    is_big_endian: bool,
    elements: list[_Element],
    element_name: str,
    names: Collection[str],
) -> np.ndarray | None:
    """Read the properties `names` of the element `element_name` from `data`, as columns.

    `elements` must already be parsed. Returns None if the element or a property is missing.
    """
    element = next((element for element in elements if element.name == element_name), None)
    if not element or not set(names) <= set(element.property_names):
        return None
    indices = list(map(element.find_property, names))
    if element.lines is None:
        buffer = np.frombuffer(data, np.uint8)
        properties, _ = _read_records(buffer, element.byte_offset, element, indices, is_big_endian)
        return np.stack([values for values, _ in properties], axis=1)
    lines, columns = element.lines, {}
    starts = np.zeros(len(lines), np.int64)
    for index, prefix_size in enumerate(element.length_prefix_sizes[: max(indices) + 1]):
        lengths = np.ones_like(starts)
        if prefix_size:
            lengths, starts = lines.extract_ranges(starts, lengths).astype(np.int64), starts + 1
        lines.require_values(starts + lengths, element_name)
        if index in indices:
            columns[index] = lines.extract_ranges(starts, lengths).astype(element.dtypes[index])
        starts = starts + lengths
    return np.stack([columns[index] for index in indices], axis=1)


def _declares_only_geometry(header: bytes, elements: list[_Element]) -> bool:
    """Return whether the non-empty `elements` have only positions, indices and a mesh's normals."""
    normal_names = {"nx", "ny", "nz"} if len(elements) > 1 else set()  # scan data in a cloud
    has_only_geometry = all(
        element.name in ("vertex", "face", "tristrips")
        and len(element.find_geometry_properties()) in (1, 3)
        and len(element.find_geometry_properties())
        == sum(name not in normal_names for name in element.property_names)
        for element in elements
    )
    return (
        has_only_geometry
        and len({element.name for element in elements}) == len(elements)
        and len(header) <= MAX_COMMENT_BYTES
        and all(map(_PLAIN_HEADER_LINE_PATTERN.match, header.strip().splitlines()))
    )


def _triangulate_strip_lists(indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the triangles (F, 3) of `tristrips` lists, in which -1 restarts the strip.

    List i has the next `sizes[i]` values of `indices`.
    """
    indices = np.insert(indices.astype(np.float64), np.cumsum(sizes), -1)
    is_restart = (indices == -1) | (indices == 0xFFFFFFFF)
    strip_sizes = np.diff(np.flatnonzero(is_restart), prepend=-1) - 1
    return triangulate_strips(indices[~is_restart], strip_sizes)


def _parse_header(data: Buffer) -> tuple[str, list[_Element], int]:
    """Return the encoding, the elements and the body's byte offset of the PLY file `data`."""
    prefix = data[:MAX_HEADER_BYTES].lower()
    start = re.match(rb"\s*ply[ \t]*(\r\n|\n|\r)", prefix)
    if not start:
        raise FormatError(f"invalid PLY header: expected a `ply` line, got {data[:20]!r}")
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r)", prefix)
    if not end:
        raise FormatError(
            f"truncated PLY header: expected `end_header` in the first {len(prefix):,} bytes"
        )
    # If lines end with CR alone, a following LF is the body's first byte.
    body_offset = end.start(1) + 1 if start[1] == b"\r" else end.end()
    encoding, byte_order, elements = "", "=", []
    for line in prefix[: end.start()].decode("latin-1").splitlines():
        try:
            match line.split():
                case ["format", encoding, *_]:
                    byte_order = _BYTE_ORDERS[encoding]
                case ["element", name, record_count]:
                    elements.append(_Element(name, int(record_count)))
                case ["property", *type_names, name]:
                    is_list = type_names[0] == "list"
                    prefix_size = np.dtype(_DTYPES[type_names[1]]).itemsize if is_list else 0
                    elements[-1].property_names.append(name)
                    elements[-1].dtypes.append(np.dtype(byte_order + _DTYPES[type_names[-1]]))
                    elements[-1].length_prefix_sizes.append(prefix_size)
        except LookupError, ValueError:
            raise FormatError(
                f"invalid PLY header line {line!r}: expected `format ENCODING`, "
                "`element NAME COUNT` or `property TYPE NAME`, with a standard encoding or type"
            ) from None
    if not encoding:
        raise FormatError("invalid PLY header: expected a `format` line, got none")
    return encoding, elements, body_offset


def _parse_ascii(
    data: Buffer, elements: list[_Element], offset: int
) -> tuple[np.ndarray, _IndexLists, bool]:
    """Parse the ASCII records of `elements`, which start at byte `offset` of `data`.

    Returns the vertices, (V, 3) or (V, 4) with opacity, the index lists, and whether the body has
    nothing but one value or list for each property.
    """
    remaining_lines, vertices = tokenize_lines(data, offset), _EMPTY_ARRAY
    is_fully_read = not (remaining_lines.keywords.any() or has_long_comments(data))
    index_lists: _IndexLists = {}
    for element in elements:
        record_count = element.record_count
        # Strips in the last element may wrap across lines.
        if element.name == "tristrips" and element is elements[-1]:
            strips = parse_polygon_stream(remaining_lines.get_all_values(), record_count)
            if strips:
                return vertices, index_lists | {element.name: strips}, False
        lines, remaining_lines = remaining_lines[:record_count], remaining_lines[record_count:]
        if len(lines) < record_count:
            raise _make_truncation_error(element, f"{len(lines):,}")
        element.lines = lines
        value_counts: int | np.ndarray = len(element.property_names)
        if element.name == "vertex":
            vertices = lines.extract_columns(element.find_geometry_properties(), "vertex")
        elif columns := element.find_geometry_properties():
            if any(element.length_prefix_sizes[: columns[0]]):
                raise FormatError(
                    f"unsupported ASCII PLY element `{element.name}`: expected the vertex indices "
                    f"to be its first list property, got {element.property_names}"
                )
            index_lists[element.name] = lines.extract_polygons(columns[0])
            value_counts += index_lists[element.name][1]
        is_fully_read = is_fully_read and lines.has_only_values(value_counts)
    return vertices, index_lists, is_fully_read and not len(remaining_lines)


def _parse_binary(
    data: Buffer, elements: list[_Element], offset: int, is_big_endian: bool
) -> tuple[np.ndarray, _IndexLists, int]:
    """Parse the binary records of `elements`, which start at byte `offset` of `data`.

    Returns the vertices, (V, 3) or (V, 4) with opacity, the index lists and the end offset.
    """
    buffer = np.frombuffer(data, np.uint8)
    vertices, index_lists = _EMPTY_ARRAY, {}
    for element in elements:
        element.byte_offset, indices = offset, element.find_geometry_properties()
        properties, offset = _read_records(buffer, offset, element, indices, is_big_endian)
        if element.name == "vertex":
            vertices = np.stack([values for values, _ in properties], axis=1, dtype=np.float64)
        elif properties:
            index_lists[element.name] = properties[0]
    return vertices, index_lists, offset


def _read_records(
    buffer: np.ndarray, offset: int, element: _Element, indices: list[int], is_big_endian: bool
) -> tuple[list[tuple[np.ndarray, np.ndarray]], int]:
    """Read the binary records of `element`, which start at byte `offset`.

    Returns (values, value count per record) for the properties at `indices`, and the end offset.
    """

    def validate_end_offset(end: int) -> None:
        if end > len(buffer):
            raise _make_truncation_error(element, f"only {len(buffer) - offset:,} bytes")

    record_count = element.record_count
    validate_end_offset(offset + record_count)  # before allocating for each record
    item_sizes = np.array([dtype.itemsize for dtype in element.dtypes], np.int64)
    prefix_sizes, properties = np.array(element.length_prefix_sizes, np.int64), []
    if not prefix_sizes.any():  # fixed-size records
        end = offset + record_count * int(item_sizes.sum())
        validate_end_offset(end)
        for index in indices:
            start, strides = offset + item_sizes[:index].sum(), (item_sizes.sum(),)
            values = np.ndarray(record_count, element.dtypes[index], buffer, start, strides)
            properties.append((values, np.broadcast_to(1, record_count)))
        return properties, end
    for index in indices or [-1]:  # -1 only finds the end offset
        starts, lengths = np.zeros((2, record_count), np.int64)
        end = _locate_property(
            buffer, offset, item_sizes, prefix_sizes, index, is_big_endian, starts, lengths
        )
        validate_end_offset(end)
        if index >= 0:
            dtype = element.dtypes[index]
            # Item i of this view is the value that starts at byte i.
            unaligned = np.ndarray(len(buffer) - dtype.itemsize + 1, dtype, buffer, strides=(1,))
            byte_offsets = concatenate_ranges(starts, lengths, dtype.itemsize)
            properties.append((unaligned[byte_offsets], lengths))
    return properties, end


def _make_truncation_error(element: _Element, actual: str) -> FormatError:
    return FormatError(
        f"truncated PLY element `{element.name}`: expected {element.record_count:,} records, "
        f"got {actual}"
    )


@jit()
def _locate_property(
    buffer: np.ndarray,
    offset: int,
    item_sizes: np.ndarray,
    prefix_sizes: np.ndarray,
    property_index: int,
    is_big_endian: bool,
    starts: np.ndarray,
    lengths: np.ndarray,
) -> int:
    """Fill `starts` and `lengths` with one property's byte offset and item count in each record.

    Returns the end offset of the records, which exceeds `len(buffer)` if they are truncated.
    """
    for record in range(len(starts)):
        for index in range(len(item_sizes)):
            prefix_size = prefix_sizes[index]
            if offset + prefix_size > len(buffer):
                return len(buffer) + 1
            length = 0 if prefix_size else 1
            for i in range(prefix_size):
                byte = np.int64(buffer[offset + (i if is_big_endian else prefix_size - 1 - i)])
                length = min(length * 256 + byte, len(buffer))  # type: ignore[assignment]
            if index == property_index:
                starts[record], lengths[record] = offset + prefix_size, length
            offset += prefix_size + length * item_sizes[index]
    return offset
