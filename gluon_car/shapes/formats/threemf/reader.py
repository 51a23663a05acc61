"""3MF reading: the build's objects minus their negative volumes, without supports and modifiers.

lib3mf is not used because it rejects a whole file for one triangle that repeats a vertex.
"""

import zipfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.shapes.file_access import extract_to_disk
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.scene_graph import (
    METERS_PER_MILLIMETER,
    Primitive,
    SceneNode,
    count_instances,
    flatten_scene,
    make_scale_matrix,
)
from gluon_car.shapes.formats.scene_parts import attach_parts, find_part_instances
from gluon_car.shapes.formats.threemf import content
from gluon_car.shapes.formats.threemf.colors import ColorReader
from gluon_car.shapes.formats.threemf.model_xml import ModelPart, get_local_name
from gluon_car.shapes.formats.threemf.negative_volumes import subtract_negative_volumes
from gluon_car.shapes.formats.threemf.package import Package, normalize_part_name
from gluon_car.shapes.formats.threemf.slicer_settings import (
    ObjectSettings,
    Role,
    Volume,
    find_role,
    read_object_settings,
)
from gluon_car.shapes.sliced_files import has_only_gcode
from gluon_car.shapes.structures import Shape, attach_metadata, validate_vertex_indices
from gluon_car.shapes.textures import TextureLoader
from gluon_car.shapes.unsupported_files import SLICED_3MF_ADVICE

_PATH_ATTRIBUTE = "{http://schemas.microsoft.com/3dmanufacturing/production/2015/06}path"
_UNSUPPORTED_GEOMETRY_BY_TAG = {
    "beamlattice": "beam lattice",
    "booleanshape": "Boolean operation",
    "displacementmesh": "displacement map",
    "levelset": "implicit surface",
    "mirrormesh": "mirrored mesh",
}
_DEFAULT_VOLUME = Volume(None)

type _NodeKey = tuple[str, int, int]  # a part name, an object ID and the inherited extruder, or 0


def read_3mf(path: Path, texture_loader: TextureLoader | None = None) -> Shape:
    """Read the 3MF file at `path` as a +Z-up mesh in millimeters. Raises FormatError."""
    with (
        wrap_parse_errors("3MF"),
        extract_to_disk(path) as disk_path,
        zipfile.ZipFile(disk_path) as zip_file,
    ):
        if has_only_gcode(zip_file):
            raise FormatError(f"unsupported format '.gcode.3mf'; {SLICED_3MF_ADVICE}")
        package = Package(zip_file)
        builder = _SceneBuilder(package, apply_roles=True)
        if not count_instances(builder.root):  # the file contains only supports or modifiers
            builder = _SceneBuilder(package, apply_roles=False)
        subtract_negative_volumes(builder.root, builder.negative_nodes, texture_loader)
        scale = package.get_millimeters_per_unit(package.root_part_name)
        shape = flatten_scene(builder.root, scale, texture_loader)
        shape = attach_metadata(
            replace(shape, source_unit=scale * METERS_PER_MILLIMETER),
            "z",
            METERS_PER_MILLIMETER,
            content.find_extras(package),
            is_geometry_only=content.is_geometry_only(package, disk_path, len(builder.nodes)),
        )
        return attach_parts(shape, find_part_instances(builder.root, builder.names), scale)


class _SceneBuilder:
    """Converts a build to the scene graph `root`. Without `apply_roles`, every mesh is solid."""

    def __init__(self, package: Package, apply_roles: bool) -> None:
        self.root = SceneNode()
        self.nodes: dict[_NodeKey, SceneNode] = {}
        self.names: dict[SceneNode, str] = {}
        self.negative_nodes = defaultdict[SceneNode, SceneNode](SceneNode)  # by their object's node
        self._package, self._apply_roles = package, apply_roles
        self._settings = read_object_settings(package)
        self._pending_keys: list[_NodeKey] = []
        self._color_reader = ColorReader(package)
        for item in _list_build_items(package.load_model(package.root_part_name)):
            self._add_instance(self.root, package.root_part_name, item, _DEFAULT_VOLUME, 0)
        while self._pending_keys:
            self._fill_node(*self._pending_keys.pop())

    def _select_parent(self, node: SceneNode, role: Role) -> SceneNode | None:
        """Return the parent for a volume with `role` in the object `node`, or None to omit it."""
        if role is Role.SOLID or not self._apply_roles:
            return node
        return self.negative_nodes[node] if role is Role.NEGATIVE else None

    def _add_instance(
        self, node: SceneNode, part_name: str, reference: Element, volume: Volume, extruder: int
    ) -> None:
        """Add to `node` an instance of the object that `reference` refers to.

        `reference` is a build item or a component in the model part `part_name`.
        """
        target_part_name = normalize_part_name(reference.get(_PATH_ATTRIBUTE, part_name))
        object_id = int(reference.attrib["objectid"])
        element = self._package.load_model(target_part_name).objects.get(object_id)
        if element is None:
            raise FormatError(f"3MF object {object_id} is not defined in part {target_part_name}")
        if not (parent := self._select_parent(node, volume.role or find_role(element))):
            return
        key = target_part_name, object_id, volume.extruder or extruder
        if key not in self.nodes:
            self.nodes[key] = SceneNode()
            self.names[self.nodes[key]] = volume.name or element.get("name", "")
            self._pending_keys.append(key)
        transform = np.eye(4)
        if values := reference.get("transform", "").split():
            transform[:3] = np.array(values, np.float64).reshape(4, 3).T
        target_unit = self._package.get_millimeters_per_unit(target_part_name)
        unit_ratio = target_unit / self._package.get_millimeters_per_unit(part_name)
        parent.add_child(self.nodes[key], transform @ make_scale_matrix(unit_ratio))

    def _fill_node(self, part_name: str, object_id: int, extruder: int) -> None:
        """Add the components and mesh of object `object_id` in `part_name` to its scene node."""
        model, node = (
            self._package.load_model(part_name),
            self.nodes[part_name, object_id, extruder],
        )
        element = model.objects[object_id]
        tags = {get_local_name(child.tag) for child in element.iter()}
        for tag in _UNSUPPORTED_GEOMETRY_BY_TAG.keys() & tags:
            raise FormatError(
                f"unsupported geometry in 3MF object {object_id}: "
                f"{_UNSUPPORTED_GEOMETRY_BY_TAG[tag]}; export it as a mesh"
            )
        is_root_part = part_name == self._package.root_part_name
        settings = (is_root_part and self._settings.get(object_id)) or ObjectSettings()
        self.names[node] = settings.name or self.names[node]
        extruder = extruder or settings.extruder

        volumes_by_id = defaultdict(list)  # one mesh can be referenced twice, in different roles
        for volume in reversed(settings.volumes):
            volumes_by_id[volume.component_id].append(volume)
        for component in element.iterfind("{*}components/{*}component"):
            volumes = volumes_by_id[int(component.attrib["objectid"])]
            self._add_instance(
                node, part_name, component, volumes.pop() if volumes else _DEFAULT_VOLUME, extruder
            )
        if arrays := model.get_mesh_arrays(element.find("{*}mesh")):
            mesh_volumes = _split_mesh(*arrays, volumes_by_id[None][::-1])
            for volume, face_indices, primitive in mesh_volumes:
                if not (parent := self._select_parent(node, volume.role or Role.SOLID)):
                    continue
                if len(mesh_volumes) > 1 or parent is not node:
                    parent.add_child(volume_node := SceneNode())
                    parent = volume_node
                    self.names[parent] = volume.name
                volume_extruder = volume.extruder or extruder or 1
                if volume.role is not Role.NEGATIVE:
                    self._color_reader.used_extruders.add(volume_extruder)
                load_appearance = partial(
                    self._color_reader.read_appearance,
                    model,
                    element,
                    face_indices,
                    volume_extruder,
                )
                parent.primitives.append(replace(primitive, load_appearance=load_appearance))


def _split_mesh(
    vertices: np.ndarray, faces: np.ndarray, volumes: list[Volume]
) -> list[tuple[Volume, np.ndarray | slice, Primitive]]:
    """Split `vertices` (V, 3) and `faces` (F, 3) by the face ranges of `volumes`.

    Returns each non-empty volume with its face indices and its primitive. Faces in no range form a
    solid volume.
    """
    if not volumes or (len(volumes) == 1 and volumes[0].role is Role.SOLID):
        volume = volumes[0] if volumes else _DEFAULT_VOLUME
        return [(volume, slice(None), Primitive.from_arrays(vertices, faces))]
    validate_vertex_indices(faces, len(vertices))
    volumes = [Volume(Role.SOLID, face_range=slice(None)), *volumes]
    volume_indices = np.empty(len(faces), np.int32)
    for index, volume in enumerate(volumes):
        volume_indices[volume.face_range] = index
    boundaries = np.bincount(volume_indices, minlength=len(volumes)).cumsum()
    face_groups = np.split(np.argsort(volume_indices, stable=True), boundaries)

    def extract_primitive(face_indices: np.ndarray) -> Primitive:
        vertex_indices, volume_faces = np.unique(faces[face_indices], return_inverse=True)
        return Primitive.from_arrays(vertices[vertex_indices.astype(int)], volume_faces)

    return [
        (volume, face_indices, extract_primitive(face_indices))
        for volume, face_indices in zip(volumes, face_groups, strict=False)
        if len(face_indices)
    ]


def _list_build_items(model: ModelPart) -> list[Element]:
    """Return the build items of `model`, or else an item for each non-component object."""
    if items := model.tree.findall("{*}build/{*}item"):
        return items
    component_ids = {
        int(component.attrib["objectid"])
        for component in model.tree.iterfind(".//{*}component")
        if _PATH_ATTRIBUTE not in component.attrib
    }
    return [
        Element("item", objectid=str(object_id))
        for object_id in model.objects
        if object_id not in component_ids
    ]
