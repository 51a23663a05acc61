"""Detection of a glTF file's non-geometry content and of the files that it references."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gluon_car.shapes.formats.gltf_buffers import (
    DRACO_EXTENSION,
    MESHOPT_EXTENSIONS,
    GltfAsset,
    JsonObject,
    decode_uri,
    read_document,
)
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.structures import ExtraAttribute
from gluon_car.shapes.textures import find_texture_files

_EXTRAS_BY_KEY = {
    "materials": ExtraAttribute.MATERIALS,
    "textures": ExtraAttribute.TEXTURES,
    "skins": ExtraAttribute.RIG,
    "animations": ExtraAttribute.ANIMATION,
}
# The properties that describe only geometry, by the name of the property that holds their object.
_ALLOWED_PROPERTIES = {
    "": "asset scene scenes nodes meshes accessors bufferViews buffers extensionsUsed "
    "extensionsRequired",
    "asset": "version minVersion generator",
    "scenes": "name nodes",
    "nodes": "name children mesh matrix translation rotation scale",
    "meshes": "name primitives",
    "primitives": "attributes indices mode extensions",
    "attributes": "POSITION NORMAL",
    "accessors": "name bufferView byteOffset componentType normalized count type min max",
    "bufferViews": "name buffer byteOffset byteLength byteStride target extensions",
    "buffers": "name uri byteLength extensions",
    "extensions": " ".join([DRACO_EXTENSION, *MESHOPT_EXTENSIONS]),
    DRACO_EXTENSION: "bufferView attributes",
    **dict.fromkeys(
        MESHOPT_EXTENSIONS, "buffer byteOffset byteLength byteStride count mode filter fallback"
    ),
}
_MAX_PADDING_BYTES = 16  # after each buffer view


def find_extras(document: JsonObject) -> Iterator[ExtraAttribute]:
    """Yield the recognized kinds of non-geometry content in `document`."""
    yield from (extra for key, extra in _EXTRAS_BY_KEY.items() if document.get(key))
    if any("COLOR_0" in primitive["attributes"] for primitive in _list_primitives(document)):
        yield ExtraAttribute.COLORS


def is_geometry_only(asset: GltfAsset) -> bool:
    """Return whether `asset` has only allowed properties, and its scene uses every object."""
    document = asset.json
    if not _has_only_allowed_properties("", document) or len(document.get("scenes", [])) > 1:
        return False
    nodes, primitives = document.get("nodes", []), _list_primitives(document)
    modes = {primitive.get("mode", 4) for primitive in primitives}
    if not (modes <= {4, 5, 6} or modes == {0}):  # triangles, or else points
        return False
    if any("POSITION" not in primitive["attributes"] for primitive in primitives):
        return False
    if root_indices := (document.get("scenes") or [{}])[0].get("nodes"):
        child_indices = [index for node in nodes for index in node.get("children", [])]
        if sorted(root_indices + child_indices) != list(range(len(nodes))):
            return False
        reachable_indices = list(root_indices)
        for index in reachable_indices:  # terminates, because each node has one parent
            reachable_indices += nodes[index].get("children", [])
        if len(reachable_indices) < len(nodes):
            return False
    references = {
        "meshes": [node.get("mesh") for node in nodes] or range(len(document["meshes"])),
        "accessors": [
            index
            for primitive in primitives
            for index in (primitive.get("indices"), *primitive["attributes"].values())
        ],
        "bufferViews": _find_values(document, "bufferView"),
        "buffers": _find_values(document, "buffer"),
    }
    return _has_no_unused_bytes(asset) and all(
        set(indices).issuperset(range(len(document.get(name, []))))
        for name, indices in references.items()
    )


def list_referenced_files(path: Path) -> Iterable[Path]:
    """Return the files that any `uri` in the glTF file `path` names. Raises FormatError."""
    with wrap_parse_errors("glTF"):
        uris = {uri for uri in _find_values(read_document(path), "uri") if isinstance(uri, str)}
        names = [decode_uri(path.parent, uri) for uri in sorted(uris) if uri[:5] != "data:"]
        return find_texture_files(path.parent, names)


def _list_primitives(document: JsonObject) -> list[JsonObject]:
    meshes = document.get("meshes", [])
    return [primitive for mesh in meshes for primitive in mesh.get("primitives", [])]


def _has_only_allowed_properties(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_has_only_allowed_properties(name, item) for item in value)
    if not isinstance(value, dict):
        return True
    allowed_names = _ALLOWED_PROPERTIES.get(name, "").split()
    return all(
        item in ([], {}) or (key in allowed_names and _has_only_allowed_properties(key, item))
        for key, item in value.items()
    )


def _has_no_unused_bytes(asset: GltfAsset) -> bool:
    """Return whether the buffer views of `asset` cover its buffers and its GLB binary chunk."""
    views = asset.json.get("bufferViews", [])
    views = views + [view for name in MESHOPT_EXTENSIONS for view in _find_values(views, name)]
    ranges = {(view["buffer"], view.get("byteOffset", 0), view["byteLength"]) for view in views}
    used_bytes = sum(length + _MAX_PADDING_BYTES for *_, length in ranges)
    buffers = asset.json.get("buffers", [])
    declared_bytes = sum(buffer.get("byteLength", 0) for buffer in buffers)
    return max(declared_bytes, asset.count_loaded_bytes()) <= used_bytes


def _find_values(value: Any, key: str) -> Iterator[Any]:
    """Yield the value of each property named `key`, at any depth of `value`."""
    if isinstance(value, dict):
        if key in value:
            yield value[key]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _find_values(item, key)
