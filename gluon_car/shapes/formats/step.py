"""STEP reading. Open CASCADE tessellates the file to glTF, in meters and with unchanged axes."""

import copy
import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes.file_access import Buffer
from gluon_car.shapes.formats.gltf import build_gltf_scene
from gluon_car.shapes.formats.gltf_buffers import GltfAsset
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.scene_graph import (
    METERS_PER_MILLIMETER,
    PLACEHOLDER_PRIMITIVE,
    SceneNode,
    count_instances,
    flatten_scene,
)
from gluon_car.shapes.formats.scene_parts import PartInstance, attach_parts
from gluon_car.shapes.structures import ExtraAttribute, Shape, attach_metadata

_RELATIVE_DEFLECTION = 0.002  # max chord error, as a fraction of each edge's size
_STRING_PARAMETER = rb"\s*(?:'(?:[^']|'')*+'|\$)\s*,"
# Groups: the entity IDs of the assembly and of its component.
_OCCURRENCE_PATTERN = re.compile(
    rb"NEXT_ASSEMBLY_USAGE_OCCURRENCE\s*\(" + 3 * _STRING_PARAMETER + rb"\s*#(\d+)\s*,\s*#(\d+)"
)
_UNIT_CONTEXT_PATTERN = re.compile(rb"GLOBAL_UNIT_ASSIGNED_CONTEXT\s*\(\s*\(([\s#,\d]*)")
# Groups: the entity ID, and the name of a conversion-based unit or the prefix of an SI unit.
_UNIT_ENTITY_PATTERN = re.compile(
    rb"(#\d+)\s*=.*?(?:CONVERSION_BASED_UNIT\s*\(\s*'(\w+)|SI_UNIT\s*\(\s*(\$|\.\w+\.))", re.DOTALL
)
_MAX_UNIT_ENTITY_BYTES = 256
_METERS_BY_UNIT_NAME = {
    b"$": 1.0, b".CENTI.": 0.01, b".MILLI.": 0.001, b".MICRO.": 1e-6,
    b"METRE": 1.0, b"MILLIMETRE": 0.001, b"CENTIMETRE": 0.01, b"INCH": 0.0254, b"FOOT": 0.3048,
}  # fmt: skip
_EXTERNAL_FILE_PATTERN = re.compile(rb"DOCUMENT_FILE\s*\(\s*'([^']*\.(?i:stp|step))'")


def read_step(data: Buffer) -> Shape:
    """Tessellate the STEP text `data` to a mesh in millimeters. Raises FormatError."""
    if not importlib.util.find_spec("cascadio"):
        raise FormatError(
            "reading STEP requires the `step` extra; run pip install '.[step]' in the checkout"
        )
    if data.rfind(b"END-ISO-10303-21") < 0:
        raise FormatError(
            "truncated or invalid STEP file: expected the terminator `END-ISO-10303-21`"
        )
    if external_file := _EXTERNAL_FILE_PATTERN.search(data):
        raise FormatError(
            f"STEP assembly references the external file {external_file[1].decode('latin-1')}; "
            "export the assembly as one file"
        )
    _validate_assembly(data)
    # Tessellation takes far longer than parsing, so it gets the limits of a file 10 times the size.
    glb_data = run_in_subprocess(_convert_to_glb, data[:], input_bytes=10 * len(data))
    if not glb_data:
        raise FormatError("corrupt or empty STEP file: tessellation found no solids or surfaces")
    with wrap_parse_errors("STEP"):
        asset, scale = GltfAsset(glb_data, Path()), 1 / METERS_PER_MILLIMETER
        shape = attach_metadata(
            replace(flatten_scene(build_gltf_scene(asset), scale), source_unit=_find_unit(data)),
            unit=METERS_PER_MILLIMETER,
            extras=[ExtraAttribute.EXACT_SURFACES],
        )
        return attach_parts(shape, _find_part_instances(asset), scale)


def _find_unit(data: Buffer) -> float | None:
    """Return the meters per length unit in the STEP text `data`; None if unknown or mixed."""
    assigned_ids = set(re.findall(rb"#\d+", b"".join(_UNIT_CONTEXT_PATTERN.findall(data))))
    names = set()
    for match in re.finditer(rb"LENGTH_UNIT\s*\(", data):
        start = max(match.start() - _MAX_UNIT_ENTITY_BYTES, 0)
        entities = data[start : match.start() + _MAX_UNIT_ENTITY_BYTES].split(b";")
        entity = entities[data[start : match.start()].count(b";")]
        unit = _UNIT_ENTITY_PATTERN.search(entity)
        if unit and unit[1] in assigned_ids:
            names.add((unit[2] or unit[3]).upper())
    sizes = set(map(_METERS_BY_UNIT_NAME.get, names))
    return sizes.pop() if len(sizes) == 1 else None


def _find_part_instances(asset: GltfAsset) -> Iterator[PartInstance]:
    """Yield each mesh of `asset` in its local coordinates, if the scene has several instances."""
    if sum("mesh" in node for node in asset.json.get("nodes", ())) < 2:
        return
    for index, mesh in enumerate(asset.json["meshes"]):
        part_asset = copy.copy(asset)
        part_asset.json = asset.json | {"nodes": [{"mesh": index}], "scenes": []}
        yield mesh.get("name", ""), build_gltf_scene(part_asset), np.eye(4)


def _validate_assembly(data: Buffer) -> None:
    """Raise FormatError if the assembly in `data` exceeds the instance limit.

    This must run before Open CASCADE, which expands every nested instance.
    """
    products: dict[bytes, SceneNode] = defaultdict(lambda: SceneNode([PLACEHOLDER_PRIMITIVE]))
    root, occurrences = SceneNode(), _OCCURRENCE_PATTERN.findall(data)
    for assembly_id, component_id in occurrences:
        products[assembly_id].add_child(products[component_id])
    for root_id in products.keys() - {component_id for _, component_id in occurrences}:
        root.add_child(products[root_id])
    count_instances(root)


def _convert_to_glb(data: bytes) -> bytes:
    import cascadio

    with wrap_parse_errors("STEP"):
        return cascadio.load(data, tol_linear=_RELATIVE_DEFLECTION, tol_relative=True)
