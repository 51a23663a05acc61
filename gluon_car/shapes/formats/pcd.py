"""The Point Cloud Library's PCD: ASCII, binary or LZF-compressed. VIEWPOINT is not applied."""

import math
import re
import struct
from collections.abc import Callable

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.base.limits import validate_decompressed_size, validate_element_counts
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.color_values import attach_point_colors, ignore_color_errors
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.tokenizer import (
    has_long_comments,
    is_padding,
    strip_bom,
    tokenize_lines,
)
from gluon_car.shapes.outlier_removal import make_filtered_cloud
from gluon_car.shapes.structures import ExtraAttribute, PointCloud, attach_metadata
from gluon_car.shapes.textures import TextureLoader

_HEADER_KEYS = {
    "version", "fields", "columns", "size", "type", "count", "width", "height", "viewpoint",
    "points",
}  # fmt: skip
_DEFAULT_VIEWPOINT = [0, 0, 0, 1, 0, 0, 0]


def read_pcd(data: Buffer, texture_loader: TextureLoader | None = None) -> PointCloud:
    """Parse the PCD file content `data` as a point cloud.

    Colors are read only if `texture_loader` is given. Raises FormatError.
    """
    data = strip_bom(data)
    prefix = data[: 1 << 16].lower()
    data_line = re.search(rb"[\r\n][ \t]*data[ \t]+(\w+)[ \t]*\r?\n", prefix)
    if not data_line:
        raise FormatError(
            f"invalid PCD header: expected a `DATA` line in the first {len(prefix):,} bytes"
        )
    header_lines = prefix[: data_line.start()].decode("latin-1").splitlines()
    header = {key: values for key, *values in filter(None, map(str.split, header_lines))}
    encoding, body_offset = data_line[1].decode(), data_line.end()
    with wrap_parse_errors("PCD"):
        field_names = header.get("fields") or header["columns"]
        if not {"x", "y", "z"} <= set(field_names):
            raise FormatError(f"PCD fields must include x, y and z, got {field_names}")
        xyz_indices = [field_names.index(axis) for axis in "xyz"]
        field_counts = np.array(header.get("count", [1] * len(field_names)), np.int64)
        if len(field_counts) != len(field_names) or (field_counts < 0).any():
            raise FormatError(
                f"invalid PCD `COUNT` line: expected {len(field_names)} non-negative integers, "
                f"got {field_counts.tolist()}"
            )
        dimensions = header.get("points") or header["width"] + header["height"]
        point_count = math.prod(map(int, dimensions))
        validate_element_counts(point_count=point_count)
        if encoding == "ascii":
            lines = tokenize_lines(data, body_offset)
            _validate_point_count(len(lines), point_count)
            columns = [int(field_counts[:index].sum()) for index in xyz_indices]
            points = lines[:point_count].extract_columns(columns, "point")
            is_fully_read = len(lines) == point_count and lines.has_only_values(3)
        else:
            field_types = zip(header["type"], header["size"], strict=True)
            dtypes = [f"<{type_code}{size}" for type_code, size in field_types]
            body = memoryview(data)[body_offset:]
            get_field, body_size = _parse_binary(body, encoding, point_count, dtypes, field_counts)
            points = np.stack(list(map(get_field, xyz_indices)), axis=1, dtype=np.float64)
            is_fully_read = is_padding(data, body_offset + body_size)
        viewpoint = list(map(float, header.get("viewpoint", _DEFAULT_VIEWPOINT)))
    is_geometry_only = (
        is_fully_read
        and field_counts.sum() == 3
        and viewpoint == _DEFAULT_VIEWPOINT
        and all(key in _HEADER_KEYS or key.startswith("#") for key in header)
        and not has_long_comments(data if encoding == "ascii" else data[:body_offset])
    )
    cloud = make_filtered_cloud(points)
    color_indices = [index for index, name in enumerate(field_names) if name in ("rgb", "rgba")]
    if texture_loader and color_indices:
        with ignore_color_errors():
            if encoding == "ascii":
                column = int(field_counts[: color_indices[0]].sum())
                values = lines[:point_count].extract_columns([column], "point")[:, 0]
            else:
                values = get_field(color_indices[0])
            cloud = attach_point_colors(cloud, points, _unpack_colors(values))
    extras = [ExtraAttribute.COLORS] * bool(color_indices)
    return attach_metadata(cloud, extras=extras, is_geometry_only=is_geometry_only)


def _unpack_colors(values: np.ndarray) -> np.ndarray:
    """Unpack `values` (N,) to uint8 RGB colors (N, 3).

    Each value is 0xAARRGGBB, stored as an integer or as the bit pattern of a float32.
    """
    # Text is parsed as float64. As a float32, a packed color has a magnitude below 1e-37 if its
    # alpha is 0, and is NaN or below -1e38 if its alpha is 255.
    is_integer_text = (
        values.dtype == np.float64 and (values % 1 == 0).all() and values.min() >= -(2**31)
    )
    if values.dtype.kind == "f" and not is_integer_text:
        values = values.astype(np.float32, copy=False).view(np.uint32)
    return (values.astype(np.int64)[:, None] >> [16, 8, 0]).astype(np.uint8)


def _parse_binary(
    body: memoryview,
    encoding: str,
    point_count: int,
    dtypes: list[str],
    field_counts: np.ndarray,
) -> tuple[Callable[[int], np.ndarray], int]:
    """Return a function from a field's index to its values, and the byte count read from `body`.

    Field i has `field_counts[i]` values of `dtypes[i]`.
    """
    field_sizes = field_counts * [np.dtype(dtype).itemsize for dtype in dtypes]
    offsets = np.cumsum(field_sizes) - field_sizes
    strides = np.full(len(field_sizes), field_sizes.sum())
    body_size = point_count * int(field_sizes.sum())
    if encoding == "binary_compressed":  # stored by field, not by point
        compressed_size, decompressed_size = struct.unpack_from("<2I", body)
        validate_decompressed_size(decompressed_size, len(body))
        compressed = np.frombuffer(body[8 : 8 + compressed_size], np.uint8)
        body_size = 8 + compressed_size
        output = np.empty(decompressed_size, np.uint8)
        body = output[: _decompress_lzf(compressed, output)].data
        offsets, strides = offsets * point_count, field_sizes
    elif encoding != "binary":
        raise FormatError(
            f"PCD `DATA` must be ascii, binary or binary_compressed, got {encoding!r}"
        )
    _validate_point_count(len(body) // int(field_sizes.sum()), point_count)
    return lambda i: np.ndarray(point_count, dtypes[i], body, offsets[i], (strides[i],)), body_size


def _validate_point_count(actual_count: int, expected_count: int) -> None:
    if actual_count < expected_count:
        raise FormatError(
            f"truncated PCD file: expected {expected_count:,} points, got {actual_count:,}"
        )


@jit()
def _decompress_lzf(compressed: np.ndarray, output: np.ndarray) -> int:
    """Decompress the LZF data `compressed` into `output`, and return the bytes written.

    Decompression stops at the first invalid token.
    """
    i = output_size = 0
    while i + 1 < len(compressed):
        control = int(compressed[i])
        i += 1
        if control < 32:  # literal run
            source, start, length = compressed, i, control + 1
            if i + length > len(compressed):
                break
            i += length
        else:  # back-reference
            length = (control >> 5) + 2
            if length == 9:
                length += int(compressed[i])
                i += 1
            if i == len(compressed):
                break
            source, start = output, output_size - ((control & 31) << 8) - int(compressed[i]) - 1
            i += 1
        if start < 0 or output_size + length > len(output):
            break
        for j in range(length):
            output[output_size + j] = source[start + j]
        output_size += length
    return output_size
