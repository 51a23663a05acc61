"""FBX reading: selects visible models, and detects the unit, textures and non-geometry content."""

import base64
import itertools
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from gluon_car.shapes.file_access import Buffer, read_bytes
from gluon_car.shapes.formats.assimp.fbx_records import Record, is_binary, parse_records
from gluon_car.shapes.formats.assimp.importer import (
    Edit,
    PreparedFile,
    apply_edits,
    get_base_name,
    read_with_assimp,
)
from gluon_car.shapes.formats.assimp.node_filter import NodeInfo, find_excluded_meshes
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.structures import Shape
from gluon_car.shapes.textures import TextureLoader, find_texture_files

_ROOT_ID = 0
_METERS_PER_CENTIMETER = 0.01
_FILE_NAME_RECORDS = (b"FileName", b"Filename", b"RelativeFilename", b"RelativeFileName")
# The allow-lists of a file that contains only geometry.
_HEADER_RECORDS = b"FBXHeaderExtension FileId CreationTime Creator GlobalSettings Documents".split()
_ALLOWED_RECORDS = {*_HEADER_RECORDS, b"Definitions", b"Objects", b"Connections", b"Takes"}
_MODEL_RECORDS = b"Version Properties70 MultiLayer MultiTake Shading Culling"
_ALLOWED_CHILDREN = {
    (b"Geometry", b"Mesh"): b"Properties70 GeometryVersion Vertices PolygonVertexIndex Edges Layer "
    b"LayerElementNormal LayerElementSmoothing",
    (b"Model", b"Mesh"): _MODEL_RECORDS,
    (b"Model", b"Null"): _MODEL_RECORDS,
    (b"NodeAttribute", b"Null"): b"Properties70 TypeFlags",
}


def read_fbx(path: Path, texture_loader: TextureLoader | None = None) -> Shape:
    """Read the FBX file at `path` as a +Y-up mesh in millimeters. Raises FormatError."""
    return read_with_assimp(path, "FBX", _prepare_file, texture_loader)


def list_referenced_files(path: Path) -> list[Path]:
    """Return the textures and other files that the FBX file `path` names. Raises FormatError."""
    with wrap_parse_errors("FBX"):
        objects = parse_records(read_bytes(path)).find_child(b"Objects").children
        names = [name for record in objects for name in _list_file_names(record)]
    return find_texture_files(path.parent, names)


def _prepare_file(data: Buffer) -> PreparedFile:
    root = parse_records(data)
    objects = {
        record.values[0]: record
        for record in root.find_child(b"Objects").children
        if len(record.values) > 2
    }
    # A connection's values are its type, the child's ID and the parent's ID.
    connections = [
        record
        for record in root.find_child(b"Connections").children
        if len(record.values) > 2 and record.values[0] == b"OO" and record.values[1] in objects
    ]
    children: dict[int, list[Record]] = defaultdict(list)
    for connection in connections:
        children[connection.values[2]].append(objects[connection.values[1]])
    excluded_ids = find_excluded_meshes(_build_node_infos(objects, children))

    # Assimp ignores a connection from an object that does not exist.
    unused_id = next(number for number in itertools.count(1) if number not in objects)
    edits = []
    for connection in connections:
        _, child_id, parent_id = connection.values[:3]
        if parent_id in excluded_ids and objects[child_id].name == b"Geometry":
            text = unused_id.to_bytes(8, "little") if is_binary(data) else b"%d " % unused_id
            edits.append(Edit(*connection.spans[1], text))

    centimeters = root.find_child(b"GlobalSettings").get_property(b"UnitScaleFactor", 1)
    creator = root.find_child(b"FBXHeaderExtension").find_child(b"Creator")
    return PreparedFile(
        apply_edits(data, edits),
        centimeters * _METERS_PER_CENTIMETER,
        is_geometry_only=not edits and _is_geometry_only(root, children),
        texture_sources=_read_embedded_textures(objects, is_binary(data)),
        has_linear_colors="Blender" in str(creator.values),
    )


def _build_node_infos(
    objects: dict[int, Record], children: dict[int, list[Record]]
) -> dict[int, NodeInfo[int]]:
    models = {key: record for key, record in objects.items() if record.name == b"Model"}
    child_ids = {
        key: [child.values[0] for child in children[key] if child.name == b"Model"]
        for key in models
    }
    lod_group_ids = [key for key, model in models.items() if model.values[2] == b"LodGroup"]
    coarse_ids = {child_id for key in lod_group_ids for child_id in child_ids[key][1:]}
    return {
        key: NodeInfo(
            # A name is `Model::name` in a text file, and `name\0\1Model` in a binary one.
            model.values[1].removeprefix(b"Model::").partition(b"\0")[0].decode(errors="replace"),
            child_ids[key],
            has_mesh=any(_get_type(child) == (b"Geometry", b"Mesh") for child in children[key]),
            is_hidden=0 in (model.get_property(b"Visibility", 1), model.get_property(b"Show", 1)),
            is_coarse_lod=key in coarse_ids,
        )
        for key, model in models.items()
    }


def _is_geometry_only(root: Record, children: dict[int, list[Record]]) -> bool:
    """Return whether `root` has only allowed records, and all its objects are in the scene.

    `children` maps each object ID to the objects connected to it.
    """
    objects = root.find_child(b"Objects").children
    reachable_ids = {_ROOT_ID}
    queue = [_ROOT_ID]
    for object_id in queue:
        child_ids = {child.values[0] for child in children[object_id]} - reachable_ids
        reachable_ids |= child_ids
        queue += child_ids
    scene_info = root.find_child(b"FBXHeaderExtension").find_child(b"SceneInfo")
    metadata = scene_info.find_child(b"MetaData").children
    return (
        all(record.name in _ALLOWED_RECORDS or not record.children for record in root.children)
        and not root.find_child(b"Takes").find_child(b"Take").values
        and not any(any(record.values) for record in metadata if record.name != b"Version")
        and len(objects) == len(reachable_ids) - 1
        and all(map(_is_allowed_object, objects))
    )


def _is_allowed_object(record: Record) -> bool:
    allowed_names = _ALLOWED_CHILDREN.get(_get_type(record), b"").split()
    properties = record.find_child(b"Properties70").children
    has_user_property = any(b"U" in entry.values[3] for entry in properties if entry.values[3:])
    return (
        bool(allowed_names)
        and all(child.name in allowed_names for child in record.children)
        and not has_user_property
    )


def _get_type(record: Record) -> tuple[bytes, bytes]:
    return record.name, record.values[2]


def _list_file_names(record: Record) -> list[str]:
    return [
        value.decode(errors="replace")
        for child in record.children
        if child.name in _FILE_NAME_RECORDS
        for value in child.values
        if isinstance(value, bytes)
    ]


def _read_embedded_textures(objects: dict[int, Record], is_raw: bool) -> dict[str, bytes]:
    """Return the images embedded in `objects`, by base name. Unless `is_raw`, they are Base64."""
    textures: dict[str, bytes] = {}
    for record in objects.values():
        pieces = record.find_child(b"Content").values if record.name == b"Video" else []
        with suppress(ValueError, TypeError):
            if content := b"".join(pieces if is_raw else map(base64.b64decode, pieces)):
                textures |= dict.fromkeys(map(get_base_name, _list_file_names(record)), content)
    return textures
