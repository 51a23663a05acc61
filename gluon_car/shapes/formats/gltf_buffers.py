"""glTF's container, buffers and accessors, with Draco and meshopt compression."""

import base64
import json
import os
import re
import struct
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import MAX_POINTS, validate_decompressed_size
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes import file_access
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.registry import is_gzipped
from gluon_car.shapes.formats.scene_graph import NO_FACES
from gluon_car.shapes.textures import TextureSource

type JsonObject = dict[str, Any]

DRACO_EXTENSION = "KHR_draco_mesh_compression"
MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")
_GLB_HEADER_BYTES = 20  # of the file and of its JSON chunk
_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
# Summed over all reads, since a small file can reference one large accessor many times.
_MAX_VALUE_COUNT = 10 * MAX_POINTS


class GltfAsset:
    """The parsed `data` of a .gltf or .glb file. Buffer URIs are relative to `directory`."""

    def __init__(self, data: Buffer, directory: Path) -> None:
        self.json, self._binary_chunk = _parse_container(data)
        self._directory = directory
        self._buffers: dict[int, memoryview] = {}
        self._buffer_views: dict[int, memoryview] = {}
        self._texture_sources: dict[int, TextureSource | None] = {}
        self._images: dict[int | str, bytes] = {}
        self._value_count = 0

    def get_object(self, array_name: str, index: int) -> JsonObject:
        """Return item `index` of the top-level array `array_name`, or raise FormatError."""
        objects = self.json.get(array_name, [])
        if not 0 <= index < len(objects):
            raise FormatError(
                f"glTF reference {array_name}[{index}] is out of range for {len(objects)} items"
            )
        return objects[index]

    def get_accessor_count(self, accessor_index: int) -> int:
        """Return the element count of `accessor_index`. Raises FormatError if it is negative."""
        count = int(self.get_object("accessors", accessor_index)["count"])
        if count < 0:
            raise FormatError(
                f"count of glTF accessor {accessor_index} must be non-negative, got {count}"
            )
        return count

    def read_accessor(self, accessor_index: int) -> np.ndarray:
        """Return the values (count, components) of the accessor `accessor_index`.

        Normalized integers are converted to floats.
        """
        accessor = self.get_object("accessors", accessor_index)
        count = self.get_accessor_count(accessor_index)
        width, component_type = _COMPONENT_COUNTS[accessor["type"]], accessor["componentType"]
        self._value_count += count * width
        if self._value_count > _MAX_VALUE_COUNT:
            raise FormatError(
                f"glTF accessor value count of at least {self._value_count:,} exceeds the limit "
                f"of {_MAX_VALUE_COUNT:,}"
            )
        if "bufferView" in accessor:
            values = self._read_array(accessor, count, width, component_type)
        else:
            values = np.zeros((count, width), _COMPONENT_DTYPES[component_type])
        if sparse := accessor.get("sparse"):
            indices, sparse_count = sparse["indices"], sparse["count"]
            rows = self._read_array(indices, sparse_count, 1, indices["componentType"])[:, 0]
            values = values.copy()
            values[rows] = self._read_array(sparse["values"], sparse_count, width, component_type)
        return _normalize_integers(values, accessor)

    def read_texture_source(self, texture_index: int) -> TextureSource | None:
        """Return the encoded image or file name of `texture_index`, or None if it is invalid."""
        if texture_index not in self._texture_sources:
            self._texture_sources[texture_index] = None
            with suppress(FormatError), wrap_parse_errors("glTF"):
                texture = self.get_object("textures", texture_index)
                webp_texture = texture.get("extensions", {}).get("EXT_texture_webp", {})
                image = self.get_object("images", (webp_texture | texture)["source"])
                self._texture_sources[texture_index] = self._read_image(image)
        return self._texture_sources[texture_index]

    def count_loaded_bytes(self) -> int:
        """Return the size of the binary chunk and of the other buffers that have been read."""
        return len(self._binary_chunk) + sum(
            len(data)
            for index, data in self._buffers.items()
            if "uri" in self.json["buffers"][index]
        )

    def read_draco(
        self, primitive: JsonObject, element_count: int, name_prefixes: tuple[str, ...]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return a Draco primitive's attributes with `name_prefixes`, and its faces (F, 3).

        `element_count`, its declared number of points and faces, increases the decoder's limits.
        """
        extension = primitive["extensions"][DRACO_EXTENSION]
        attribute_ids = {
            name: attribute_id
            for name, attribute_id in extension["attributes"].items()
            if name.startswith(name_prefixes)
        }
        data = bytes(self._read_buffer_view(extension["bufferView"]))
        attributes, faces = run_in_subprocess(
            _decode_draco, data, attribute_ids, input_bytes=len(data) + element_count
        )
        for name, values in attributes.items():
            accessor = self.get_object("accessors", primitive["attributes"][name])
            attributes[name] = _normalize_integers(values, accessor)
        return attributes, faces

    def _read_image(self, image: JsonObject) -> TextureSource:
        if "bufferView" in image:
            view_index = image["bufferView"]
            if view_index not in self._images:  # many textures can share one image
                self._images[view_index] = bytes(self._read_buffer_view(view_index))
            return self._images[view_index]
        uri = image["uri"]
        if uri.startswith("data:"):
            if uri not in self._images:
                self._images[uri] = bytes(self._load_buffer(uri))
            return self._images[uri]
        return decode_uri(self._directory, uri)

    def _read_array(
        self, accessor: JsonObject, count: int, width: int, component_type: int
    ) -> np.ndarray:
        """Return a strided view (count, width) at the buffer view and offset of `accessor`."""
        view_index, offset = accessor["bufferView"], accessor.get("byteOffset", 0)
        data = self._read_buffer_view(view_index)
        dtype = np.dtype(_COMPONENT_DTYPES[component_type])
        row_bytes = width * dtype.itemsize
        stride = self.get_object("bufferViews", view_index).get("byteStride") or row_bytes
        if min(offset, stride) < 0 or offset + (count - 1) * stride + row_bytes > len(data):
            raise FormatError(
                f"corrupt glTF accessor: {count:,} elements at offset {offset:,} with stride "
                f"{stride} do not fit in the {len(data):,} bytes of buffer view {view_index}"
            )
        return np.ndarray((count, width), dtype, data, offset, (stride, dtype.itemsize))

    def _read_buffer_view(self, view_index: int) -> memoryview:
        if view_index not in self._buffer_views:
            view = self.get_object("bufferViews", view_index)
            extensions = view.get("extensions", {})
            meshopt_view = next(filter(None, map(extensions.get, MESHOPT_EXTENSIONS)), None)
            data = self._slice_buffer(meshopt_view or view)
            if meshopt_view:
                data = _decode_meshopt(data, meshopt_view)
            self._buffer_views[view_index] = data
        return self._buffer_views[view_index]

    def _slice_buffer(self, view: JsonObject) -> memoryview:
        buffer_index, offset, length = view["buffer"], view.get("byteOffset", 0), view["byteLength"]
        if buffer_index not in self._buffers:
            uri = self.get_object("buffers", buffer_index).get("uri")
            self._buffers[buffer_index] = memoryview(self._load_buffer(uri))
        data = self._buffers[buffer_index][offset : offset + length]
        if len(data) < length:
            raise FormatError(
                f"truncated glTF buffer {buffer_index}: expected {length:,} bytes at offset "
                f"{offset:,}, got {len(data):,}"
            )
        return data

    def _load_buffer(self, uri: str | None) -> Buffer | memoryview:
        if uri is None:
            return self._binary_chunk
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        path = _resolve_buffer_uri(self._directory, uri)
        if not file_access.exists(path):
            raise FormatError(
                f"missing glTF buffer file {unquote(uri)}: expected it at that path, relative to "
                "the glTF file"
            )
        return file_access.read_bytes(path)


def list_buffer_files(path: Path) -> list[Path]:
    """Return the external buffer files that the glTF file `path` references. Raises FormatError."""
    with wrap_parse_errors("glTF"):
        uris = [buffer.get("uri") for buffer in read_document(path).get("buffers", [])]
        file_uris = [uri for uri in uris if uri and not uri.startswith("data:")]
        return [_resolve_buffer_uri(path.parent, uri) for uri in file_uris]


def read_document(path: Path) -> JsonObject:
    """Return the JSON document of the glTF file `path`. A GLB's binary chunk is not loaded."""
    header = file_access.read_prefix(path, _GLB_HEADER_BYTES)
    if is_gzipped(path) or not header.startswith(b"glTF\2"):
        return _parse_container(file_access.read_bytes(path))[0]
    json_end = _GLB_HEADER_BYTES + struct.unpack_from("<I", header, 12)[0]
    json_end = min(json_end, file_access.validate_file_size(path))
    return _parse_container(file_access.read_prefix(path, json_end)[_GLB_HEADER_BYTES:])[0]


def decode_uri(directory: Path, uri: str) -> str:
    """Return the file name in `uri`. Some exporters do not percent-encode, so % may be literal."""
    is_literal = (
        "%" in uri
        and not re.search(r"[/\\]", unquote(uri))
        and not file_access.exists(directory / unquote(uri))
        and file_access.exists(directory / uri)
    )
    return uri if is_literal else unquote(uri)


def _resolve_buffer_uri(directory: Path, uri: str) -> Path:
    """Return the path that `uri` names, relative to `directory`.

    An untrusted file must not read arbitrary files. So this raises FormatError for a URL, an
    absolute path, or a path outside `directory` whose suffix is not `.bin`.
    """
    relative_path = Path(os.path.normpath(decode_uri(directory, uri).replace("\\", "/")))
    is_outside = relative_path.parts[:1] == ("..",) and relative_path.suffix.lower() != ".bin"
    if "://" in uri or PureWindowsPath(relative_path).anchor or is_outside:
        raise FormatError(
            f"glTF buffer URI {uri!r} is outside the file's directory: expected a relative path "
            "inside it or to a .bin file; export the file as GLB"
        )
    return directory / relative_path


def _parse_container(data: Buffer) -> tuple[JsonObject, memoryview]:
    """Return the JSON document and the binary chunk, which is empty unless `data` is GLB."""
    view = memoryview(data)
    json_chunk, binary_chunk = view, view[:0]
    if view[:4] == b"glTF":
        version, total_length, json_length = struct.unpack_from("<3I", view, 4)
        if version != 2:
            raise FormatError(f"unsupported glTF version {version}; convert the file to glTF 2")
        if total_length > len(view):
            raise FormatError(
                f"truncated GLB file: expected {total_length:,} bytes, got {len(view):,}"
            )
        json_chunk, binary_chunk = view[20 : 20 + json_length], view[28 + json_length :]
    document = json.loads(str(json_chunk, "utf-8-sig", "replace").rstrip("\0"))
    if isinstance(document.get("meshes"), dict):
        raise FormatError("unsupported glTF version 1; convert the file to glTF 2")
    return document, binary_chunk


def _normalize_integers(values: np.ndarray, accessor: JsonObject) -> np.ndarray:
    """Map integer `values` to [0, 1] or [-1, 1] if `accessor` is normalized."""
    if accessor.get("normalized") and values.dtype.kind in "iu":
        return np.maximum(values / np.iinfo(_COMPONENT_DTYPES[accessor["componentType"]]).max, -1)
    return values


def _decode_meshopt(data: memoryview, view: JsonObject) -> memoryview:
    """Decode a meshopt buffer `view`. The decoder is bounds-checked, so it runs in this process."""
    import meshopt

    count, stride = view["count"], view["byteStride"]
    validate_decompressed_size(count * stride, len(data))
    rows = meshopt.decode_gltf_buffer(data, count, stride, view["mode"], view.get("filter"))
    return memoryview(rows.tobytes())


def _decode_draco(
    data: bytes, attribute_ids: dict[str, int]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    import DracoPy

    with wrap_parse_errors("Draco-compressed glTF"):
        mesh = DracoPy.decode(data)
        attributes = {
            name: mesh.get_attribute_by_unique_id(attribute_id)["data"]
            for name, attribute_id in attribute_ids.items()
        }
        return attributes, np.reshape(getattr(mesh, "faces", NO_FACES), (-1, 3))
