"""COLLADA reading: selects the visible nodes, and detects the unit and non-geometry content."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from gluon_car.base.errors import FormatError
from gluon_car.shapes.file_access import Buffer, read_bytes
from gluon_car.shapes.formats.assimp.collada_elements import Element, parse_elements
from gluon_car.shapes.formats.assimp.collada_geometry import GeometryEditor
from gluon_car.shapes.formats.assimp.importer import (
    NO_MESH_MESSAGE,
    Edit,
    PreparedFile,
    apply_edits,
    read_with_assimp,
)
from gluon_car.shapes.formats.assimp.node_filter import NodeInfo, find_excluded_meshes
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.scene_graph import PLACEHOLDER_PRIMITIVE, SceneNode, count_instances
from gluon_car.shapes.formats.tokenizer import strip_bom
from gluon_car.shapes.structures import ExtraAttribute, Shape
from gluon_car.shapes.textures import TextureLoader, find_texture_files

_MESH_INSTANCE_TAGS = ("instance_geometry", "instance_controller")
_FALSE_PATTERN = re.compile(rb"\s*(false|0\.?0*)\s*")
# The allow-lists of a file that contains only geometry.
_ALLOWED_TAGS = frozenset(
    """asset contributor authoring_tool created modified unit up_axis geometry mesh source
    float_array technique_common accessor param vertices input triangles polylist polygons tristrips
    trifans vcount p ph h visual_scene node matrix translate rotate scale instance_geometry
    instance_node scene instance_visual_scene""".split()  # noqa: SIM905
)
_ALLOWED_SEMANTICS = ("POSITION", "VERTEX", "NORMAL")

type _ChildNodes = dict[Element, list[Element]]  # by node or visual scene, with instanced nodes


def read_dae(path: Path, texture_loader: TextureLoader | None = None) -> Shape:
    """Read the COLLADA file at `path` as a +Y-up mesh in millimeters. Raises FormatError."""
    return read_with_assimp(path, "COLLADA", _prepare_file, texture_loader)


def list_referenced_files(path: Path) -> list[Path]:
    """Return the images and documents that the COLLADA file `path` references."""
    with wrap_parse_errors("COLLADA"):
        data, urls = strip_bom(read_bytes(path)), []
        for element in parse_elements(data).find_descendants():
            if element.tag in ("init_from", "ref") and not element.children:
                urls.append(element.get_text(data).decode(errors="replace"))
            elif element.attributes:
                urls += [
                    element.get_attribute(name).partition("#")[0] for name in ("url", "source")
                ]
    return find_texture_files(path.parent, (unquote(html.unescape(url)) for url in urls))


def _prepare_file(data: Buffer) -> PreparedFile:
    data = strip_bom(data)
    root = parse_elements(data)
    child_nodes = _link_nodes(root)
    scene_nodes = _validate_scenes(child_nodes)
    editor = GeometryEditor(data, root)
    edits = [
        *_remove_excluded_meshes(data, child_nodes),
        *editor.apply_morphs(),
        # Animation is not read, and Assimp rejects a file whose channels have no target.
        *(
            Edit(library.start, library.end, b"")
            for library in root.find_children("library_animations", "library_animation_clips")
            if library.children
        ),
    ]
    assets = root.find_children("asset")
    units = [unit.get_attribute("meter") for item in assets for unit in item.find_children("unit")]
    return PreparedFile(
        apply_edits(data, [*edits, *editor.triangulate_holes()]),
        float((units and units[0].replace(",", ".")) or 1),
        is_geometry_only=not edits and _is_geometry_only(root, child_nodes, scene_nodes),
        extras=[ExtraAttribute.ANIMATION] if any(root.find_descendants("channel")) else [],
        has_linear_colors=any(b"Blender" in asset.get_text(data) for asset in assets),
    )


def _link_nodes(root: Element) -> _ChildNodes:
    nodes = list(root.find_descendants("node", "visual_scene"))
    nodes_by_id = {node.get_attribute("id"): node for node in reversed(nodes)}
    return {
        node: node.find_children("node")
        + [
            nodes_by_id[node_id]
            for instance in node.find_children("instance_node")
            if (node_id := _get_target_id(instance)) and node_id in nodes_by_id
        ]
        for node in nodes
    }


def _get_target_id(instance: Element) -> str:
    return instance.get_attribute("url").removeprefix("#")


def _validate_scenes(child_nodes: _ChildNodes) -> list[Element]:
    """Return the scene nodes whose subtree has a mesh, given the `child_nodes` of each node.

    Raises FormatError if there is none or the instance count exceeds its limit. Assimp would expand
    every nested instance, and generates a placeholder mesh for an empty scene.
    """
    root = SceneNode()
    graph = {
        node: SceneNode([PLACEHOLDER_PRIMITIVE] * len(node.find_children(*_MESH_INSTANCE_TAGS)))
        for node in child_nodes
    }
    for node, children in child_nodes.items():
        if node.tag == "visual_scene":
            root.add_child(graph[node])
        for child in children:
            graph[node].add_child(graph[child])
    if not (instance_counts := count_instances(root)):
        raise FormatError(NO_MESH_MESSAGE)
    return [node for node in child_nodes if graph[node] in instance_counts]


def _remove_excluded_meshes(data: Buffer, child_nodes: _ChildNodes) -> Iterator[Edit]:
    """Yield edits of `data` that remove the meshes of hidden, collider and coarse LOD nodes.

    `child_nodes` maps each node to its children. An instance of a library node counts as its
    parent's mesh, since visible nodes may share it.
    """
    instance_tags = (*_MESH_INSTANCE_TAGS, "instance_node")
    instanced_nodes = {
        child
        for node, children in child_nodes.items()
        for child in children[len(node.find_children("node")) :]
    }
    nodes = {
        node: NodeInfo(
            node.get_attribute("name") or node.get_attribute("id"),
            node.find_children("node"),
            has_mesh=bool(node.find_children(*instance_tags)),
            is_hidden=node not in instanced_nodes  # a hidden prototype has visible instances
            and any(
                _FALSE_PATTERN.fullmatch(visibility.get_text(data))
                for extra in node.find_children("extra")
                for visibility in extra.find_descendants("visibility")
            ),
        )
        for node in child_nodes
        if node.tag == "node"
    }
    for node in find_excluded_meshes(nodes):
        for instance in node.find_children(*instance_tags):
            yield Edit(instance.start, instance.end, b"")


def _is_geometry_only(root: Element, child_nodes: _ChildNodes, scene_nodes: list[Element]) -> bool:
    """Return whether the document `root` has only allowed elements, all used by one scene.

    `child_nodes` has every node as a key, and `scene_nodes` are those whose subtree has a mesh.
    """
    used_ids = {
        _get_target_id(instance)
        for node in scene_nodes
        for instance in node.find_children("instance_geometry")
    }
    geometry_ids = [element.get_attribute("id") for element in root.find_descendants("geometry")]
    return (
        all(
            element.tag in _ALLOWED_TAGS or element.tag.startswith("library_")
            for element in root.find_descendants()
        )
        and all(
            element.get_attribute("semantic") in _ALLOWED_SEMANTICS
            for element in root.find_descendants("input")
        )
        and sum(node.tag == "visual_scene" for node in child_nodes) == 1
        and len(scene_nodes) == len(child_nodes)
        and sorted(geometry_ids) == sorted(used_ids)
    )
