"""USD layers before composition: their file dependencies and their instance count."""

import os
import re
from pathlib import Path
from typing import Any

from gluon_car.base.errors import FormatError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes import file_access
from gluon_car.shapes.formats.parse_errors import truncate_detail, wrap_parse_errors
from gluon_car.shapes.formats.registry import get_format_suffix, import_optional_module
from gluon_car.shapes.formats.scene_graph import PLACEHOLDER_PRIMITIVE, SceneNode, count_instances

_LAYER_SUFFIXES = (".usd", ".usda", ".usdc", ".usdz")
_UDIM_TILES = range(1001, 1101)
_LAYER_PATTERN = re.compile(rb"@([^@\n\0]+\.usd[acz]?)[@\[]")
# Also matches the text between two asset paths, so that an unpaired @ does not skip a path.
_ASSET_PATTERN = re.compile(rb"@([^@\n\0]{1,1024})(?=@)")
_MATERIALX_PATTERN = re.compile(rb'(?:value|href)="([^"\n\0]+\.[A-Za-z]\w*)"')


def list_layer_files(path: Path) -> list[Path]:
    """Return the existing layer files that the layer `path` references, transitively."""
    return _collect_files(path, only_layers=True)


def list_referenced_files(path: Path) -> list[Path]:
    """Return the existing layers, clips, materials and textures that `path` references.

    References are followed transitively.
    """
    return _collect_files(path, only_layers=False)


def _collect_files(path: Path, only_layers: bool) -> list[Path]:
    queue = [Path(os.path.normpath(path))]
    visited_paths = set(queue)
    for layer_path in queue:
        for asset_path in dict.fromkeys(_list_asset_paths(layer_path, only_layers)):
            for tile in _UDIM_TILES if "<UDIM>" in asset_path else _UDIM_TILES[:1]:
                name = asset_path.partition("[")[0].replace("<UDIM>", str(tile))
                dependency = Path(os.path.normpath(layer_path.parent / name))
                is_listed = not only_layers or get_format_suffix(dependency) in _LAYER_SUFFIXES
                if is_listed and dependency not in visited_paths and file_access.exists(dependency):
                    visited_paths.add(dependency)
                    queue.append(dependency)
    return queue[1:]


def _list_asset_paths(path: Path, only_layers: bool) -> list[str]:
    suffix = get_format_suffix(path)
    if suffix == ".mtlx":
        return list(map(os.fsdecode, _MATERIALX_PATTERN.findall(file_access.read_bytes(path))))
    signature = file_access.read_prefix(path, 8) if suffix in _LAYER_SUFFIXES else b""
    if signature.startswith(b"#usda"):
        pattern = _LAYER_PATTERN if only_layers else _ASSET_PATTERN
        return list(map(os.fsdecode, pattern.findall(file_access.read_bytes(path))))
    if signature == b"PXR-USDC":
        with file_access.extract_to_disk(path) as disk_path:
            file_size = disk_path.stat().st_size
            return run_in_subprocess(
                _list_usdc_asset_paths, disk_path, only_layers, input_bytes=file_size
            )
    return []  # a USDZ package contains all of its layers


def _list_usdc_asset_paths(path: Path, only_layers: bool) -> list[str]:
    with wrap_parse_errors("USD"):
        layer = open_layer(path)
        if only_layers:
            return list(layer.GetCompositionAssetDependencies())
        from pxr import UsdUtils

        return [name for names in UsdUtils.ExtractExternalReferences(str(path)) for name in names]


def open_layer(path: Path) -> Any:
    """Return the `Sdf.Layer` at `path`. Raises FormatError if it is invalid or USD is missing."""
    sdf = import_optional_module("usd-core", "USD", "pxr.Sdf")
    from pxr import Tf

    try:
        if layer := sdf.Layer.FindOrOpen(str(path)):
            return layer
        detail = ""
    except Tf.ErrorException as error:  # `str(error)` is mostly a location in USD's source code
        detail = f" ({truncate_detail(error.args[0].commentary.replace(str(path), 'the file'))})"
    raise FormatError(f"corrupt, truncated or invalid USD file{detail}")


def validate_composition_size(root_layer: Any) -> None:
    """Raise FormatError if composing `root_layer` would exceed the instance limit.

    This must run before a stage is opened, which expands every nested reference and class.
    """
    from pxr import Sdf

    nodes, queue = {}, []

    def get_node(layer: Any, prim_path: Any) -> SceneNode:
        key = layer.identifier, prim_path
        if key not in nodes:
            nodes[key] = SceneNode([PLACEHOLDER_PRIMITIVE])
            queue.append((nodes[key], layer, layer.GetPrimAtPath(prim_path)))
        return nodes[key]

    def open_relative_layer(layer: Any, asset_path: str) -> Any:
        if Sdf.FileFormat.FindByExtension(asset_path):  # this build has none for MaterialX
            return Sdf.Layer.FindOrOpenRelativeToLayer(layer, asset_path)
        return None

    root = get_node(root_layer, Sdf.Path.absoluteRootPath)
    for node, layer, prim in queue:
        if not prim:
            continue
        for child in prim.nameChildren:
            if child.active and child.specifier != Sdf.SpecifierClass:
                node.add_child(get_node(layer, child.path))
        if prim.path == Sdf.Path.absoluteRootPath:
            for sublayer_path in layer.subLayerPaths:
                if sublayer := open_relative_layer(layer, sublayer_path):
                    node.add_child(get_node(sublayer, prim.path))
            continue
        for arcs in (prim.inheritPathList, prim.specializesList):
            for class_path in arcs.GetAppliedItems():
                node.add_child(get_node(layer, class_path))
        for arc in [*prim.referenceList.GetAppliedItems(), *prim.payloadList.GetAppliedItems()]:
            asset_path = arc.assetPath
            target = open_relative_layer(layer, asset_path) if asset_path else layer
            if target:
                node.add_child(get_node(target, arc.primPath or target.GetDefaultPrimAsPath()))
    count_instances(root)
