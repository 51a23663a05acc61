"""glTF 2.0 reading: the default scene in its initial pose, with morphs and skins applied."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.shapes.file_access import read_bytes
from gluon_car.shapes.formats.gltf_buffers import (
    DRACO_EXTENSION,
    MESHOPT_EXTENSIONS,
    GltfAsset,
    JsonObject,
)
from gluon_car.shapes.formats.gltf_content import find_extras, is_geometry_only
from gluon_car.shapes.formats.gltf_materials import read_primitive_appearance
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.scene_graph import (
    NO_FACES,
    GeometryArrays,
    JointInfluence,
    Primitive,
    PrimitiveAppearance,
    SceneNode,
    apply_skinning,
    flatten_scene,
    validate_instance_count,
)
from gluon_car.shapes.structures import Shape, attach_metadata
from gluon_car.shapes.textures import TextureLoader
from gluon_car.shapes.triangulation import triangulate_strips

_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6  # primitive modes; the others are lines
_INSTANCING_EXTENSION, _VISIBILITY_EXTENSION = "EXT_mesh_gpu_instancing", "KHR_node_visibility"
_SUPPORTED_EXTENSIONS = {
    DRACO_EXTENSION,
    *MESHOPT_EXTENSIONS,
    _INSTANCING_EXTENSION,
    _VISIBILITY_EXTENSION,
    "KHR_mesh_quantization",
}
_NON_GEOMETRY_EXTENSION_PATTERN = re.compile(
    r"(KHR|EXT|MSFT)_(materials|texture|lights|techniques?|packing|xmp|animation)(_\w+)?|CESIUM_RTC"
)
_GEOMETRY_ATTRIBUTES = "POSITION", "JOINTS_", "WEIGHTS_"
_APPEARANCE_ATTRIBUTES = "COLOR_0", "TEXCOORD_"


def read_gltf(path: Path, texture_loader: TextureLoader | None = None) -> Shape:
    """Read the glTF, GLB or VRM file at `path` as a +Y-up shape in meters. Raises FormatError."""
    with wrap_parse_errors("glTF"):
        asset = GltfAsset(read_bytes(path), path.parent)
        shape = flatten_scene(build_gltf_scene(asset), texture_loader=texture_loader)
        extras = find_extras(asset.json)
        return attach_metadata(shape, "y", 1.0, extras, is_geometry_only=is_geometry_only(asset))


def build_gltf_scene(asset: GltfAsset) -> SceneNode:
    """Return the root node of `asset`'s default scene.

    Raises FormatError if `asset` requires an unsupported extension.
    """
    for name in asset.json.get("extensionsRequired", []):
        if not (name in _SUPPORTED_EXTENSIONS or _NON_GEOMETRY_EXTENSION_PATTERN.fullmatch(name)):
            raise FormatError(
                f"unsupported required glTF extension {name}; export the file without it"
            )
    return _SceneBuilder(asset).build_scene()


class _SceneBuilder:
    """Converts the nodes of a glTF asset to a scene graph whose geometry is loaded on demand."""

    def __init__(self, asset: GltfAsset) -> None:
        self._asset, self._root = asset, SceneNode()
        definitions = asset.json.get("nodes") or [
            {"mesh": index} for index in range(len(asset.json.get("meshes", [])))
        ]
        # Dictionaries, unlike lists, reject a negative index.
        self._node_definitions = dict(enumerate(definitions))
        self._local_transforms = dict(enumerate(map(_compute_local_transform, definitions)))
        self._parent_indices = {
            child_index: index
            for index, definition in enumerate(definitions)
            for child_index in definition.get("children", [])
        }
        self._world_transforms: dict[int, np.ndarray] = {}
        self._get_mesh_nodes = cache(self._build_mesh_nodes)
        self._get_joint_matrices = cache(self._compute_joint_matrices)
        self._instance_count = 0

    def build_scene(self) -> SceneNode:
        """Add the visible nodes breadth-first, and return the root."""
        nodes: dict[int, SceneNode] = {}
        queue = [(self._root, index) for index in self._find_root_indices()]
        for parent, index in queue:
            definition = self._node_definitions[index]
            visibility = definition.get("extensions", {}).get(_VISIBILITY_EXTENSION, {})
            if not visibility.get("visible", True):
                continue
            if index not in nodes:
                nodes[index] = self._build_node(definition)
                queue += [(nodes[index], child) for child in definition.get("children", [])]
            parent.add_child(nodes[index], self._local_transforms[index])
        return self._root

    def _find_root_indices(self) -> list[int]:
        if self._asset.json.get("scenes"):
            scene = self._asset.get_object("scenes", self._asset.json.get("scene", 0))
            if scene.get("nodes"):
                return scene["nodes"]
        return [index for index in self._node_definitions if index not in self._parent_indices]

    def _build_node(self, definition: JsonObject) -> SceneNode:
        node = SceneNode()
        if "mesh" in definition:
            mesh = self._asset.get_object("meshes", definition["mesh"])
            morph_weights = tuple(definition.get("weights") or mesh.get("weights", ()))
            self._record_instances(len(mesh.get("primitives", [])))
            rigid_node, skinned_node = self._get_mesh_nodes(
                definition["mesh"], morph_weights, definition.get("skin")
            )
            node.add_child(rigid_node, self._read_instance_transforms(definition))
            if skinned_node.primitives:  # positioned by its joints; the node's transform is ignored
                self._root.add_child(skinned_node)
        return node

    def _read_instance_transforms(self, definition: JsonObject) -> np.ndarray | None:
        """Return the GPU instance transforms (N, 4, 4) of the node `definition`, or None."""
        extension = definition.get("extensions", {}).get(_INSTANCING_EXTENSION, {})
        accessor_indices = extension.get("attributes")
        if not accessor_indices:
            return None
        instance_count = max(map(self._asset.get_accessor_count, accessor_indices.values()))
        self._record_instances(instance_count)
        components = {
            name.lower(): self._asset.read_accessor(accessor_indices[name])
            for name in ("TRANSLATION", "ROTATION", "SCALE")
            if name in accessor_indices
        }
        return _compose_transforms(components, instance_count)

    def _record_instances(self, instance_count: int) -> None:
        self._instance_count += instance_count
        validate_instance_count(self._instance_count)

    def _build_mesh_nodes(
        self, mesh_index: int, morph_weights: tuple[float, ...], skin_index: int | None
    ) -> tuple[SceneNode, SceneNode]:
        """Return one node for the rigid and one for the skinned primitives of `mesh_index`.

        `morph_weights` and the skin `skin_index` are applied when a primitive is loaded.
        """
        rigid_node, skinned_node = SceneNode(), SceneNode()
        for primitive in self._asset.get_object("meshes", mesh_index).get("primitives", []):
            mode, attributes = primitive.get("mode", _TRIANGLES), primitive["attributes"]
            if "POSITION" not in attributes or mode not in (_POINTS, _TRIANGLES, _STRIP, _FAN):
                continue
            point_count = self._asset.get_accessor_count(attributes["POSITION"])
            index_accessor = primitive.get("indices", attributes["POSITION"])
            index_count = self._asset.get_accessor_count(index_accessor)
            face_counts = {_POINTS: 0, _TRIANGLES: index_count // 3}
            face_count = face_counts.get(mode, max(index_count - 2, 0))
            active_skin = skin_index if "JOINTS_0" in attributes else None
            load_geometry = partial(
                self._load_geometry, primitive, morph_weights, active_skin, point_count + face_count
            )
            load_appearance = partial(self._load_appearance, primitive, point_count + face_count)
            node = rigid_node if active_skin is None else skinned_node
            node.primitives.append(
                Primitive(point_count, face_count, load_geometry, load_appearance)
            )
        return rigid_node, skinned_node

    def _decode_primitive(
        self, primitive: JsonObject, element_count: int, name_prefixes: tuple[str, ...]
    ) -> tuple[Callable[[str], np.ndarray], np.ndarray | None]:
        """Return a function that reads an attribute of `primitive` by name, and its Draco faces.

        Only Draco attributes that start with one of `name_prefixes` are decoded; the faces are None
        if nothing is decoded. `element_count` is the declared number of points and faces.
        """
        draco_attributes, draco_faces = (
            self._asset.read_draco(primitive, element_count, name_prefixes)
            if DRACO_EXTENSION in primitive.get("extensions", {})
            and any(name.startswith(name_prefixes) for name in primitive["attributes"])
            else ({}, None)
        )

        def read_attribute(name: str) -> np.ndarray:
            if name in draco_attributes:
                return draco_attributes[name]
            return self._asset.read_accessor(primitive["attributes"][name])

        return read_attribute, draco_faces

    def _load_appearance(self, primitive: JsonObject, element_count: int) -> PrimitiveAppearance:
        read_attribute, draco_faces = self._decode_primitive(
            primitive, element_count, _APPEARANCE_ATTRIBUTES
        )
        appearance = read_primitive_appearance(self._asset, primitive, read_attribute)
        has_point_indices = primitive.get("mode") == _POINTS and "indices" in primitive
        if has_point_indices and draco_faces is None and appearance.colors.ndim == 2:
            indices = self._asset.read_accessor(primitive["indices"]).ravel()
            return PrimitiveAppearance(appearance.colors[indices])
        return appearance

    def _load_geometry(
        self,
        primitive: JsonObject,
        morph_weights: tuple[float, ...],
        skin_index: int | None,
        element_count: int,
    ) -> GeometryArrays:
        """Return the vertices and faces of `primitive`, with `morph_weights` and its skin applied.

        `element_count` is its declared number of points and faces.
        """
        read_attribute, draco_faces = self._decode_primitive(
            primitive, element_count, _GEOMETRY_ATTRIBUTES
        )

        def read_influences(joint_matrices: np.ndarray) -> Iterator[JointInfluence]:
            for name in primitive["attributes"]:
                if name.startswith("JOINTS_"):
                    weight_slots = read_attribute(name.replace("JOINTS", "WEIGHTS")).T
                    for joints, weights in zip(read_attribute(name).T, weight_slots, strict=True):
                        # A slot with zero weight may have an invalid joint index.
                        joint_indices = np.where(weights > 0, joints, 0).astype(int)
                        yield slice(None), joint_matrices[joint_indices], weights

        vertices = read_attribute("POSITION").astype(np.float64)
        for weight, target in zip(morph_weights, primitive.get("targets", []), strict=False):
            if weight and "POSITION" in target:
                vertices += np.float64(weight) * self._asset.read_accessor(target["POSITION"])
        if skin_index is not None:
            influences = read_influences(self._get_joint_matrices(skin_index))
            vertices = apply_skinning(vertices, influences)
        if draco_faces is not None:
            return vertices, draco_faces
        if "indices" in primitive:
            indices = self._asset.read_accessor(primitive["indices"]).ravel()
        else:
            indices = np.arange(len(vertices))
        mode = primitive.get("mode", _TRIANGLES)
        if mode == _POINTS:
            return vertices[indices], NO_FACES
        return vertices, _assemble_faces(mode, indices)

    def _compute_joint_matrices(self, skin_index: int) -> np.ndarray:
        """Return the skinning matrices (J, 4, 4) of the J joints of the skin `skin_index`.

        Each is the joint's world transform times its inverse bind matrix.
        """
        skin = self._asset.get_object("skins", skin_index)
        transforms = np.array([self._compute_world_transform(joint) for joint in skin["joints"]])
        if "inverseBindMatrices" not in skin:
            return transforms
        inverse_binds = self._asset.read_accessor(skin["inverseBindMatrices"])[: len(transforms)]
        return transforms @ inverse_binds.reshape(-1, 4, 4).transpose(0, 2, 1)

    def _compute_world_transform(self, node_index: int) -> np.ndarray:
        uncached_indices, ancestor = [], node_index
        while ancestor in self._node_definitions and ancestor not in self._world_transforms:
            uncached_indices.append(ancestor)
            ancestor = self._parent_indices.get(ancestor, -1)
            if len(uncached_indices) > len(self._node_definitions):
                raise FormatError(f"scene graph has a cycle among ancestors of node {node_index}")
        transform = self._world_transforms.get(ancestor, np.eye(4))
        for index in reversed(uncached_indices):
            transform = self._world_transforms[index] = transform @ self._local_transforms[index]
        return self._world_transforms[node_index]


def _assemble_faces(mode: int, indices: np.ndarray) -> np.ndarray:
    """Return the triangles (F, 3) of `indices`, read as a list, strip or fan by `mode`."""
    if mode == _STRIP:
        return triangulate_strips(indices, np.array([len(indices)]))
    if mode == _FAN:
        return np.stack(np.broadcast_arrays(indices[1:-1], indices[2:], indices[:1]), axis=1)
    return indices[: len(indices) // 3 * 3].reshape(-1, 3)


def _compute_local_transform(definition: JsonObject) -> np.ndarray:
    if "matrix" in definition:
        return np.reshape(definition["matrix"], (4, 4)).T.astype(np.float64)
    return _compose_transforms(definition, 1)[0]


def _compose_transforms(components: JsonObject, count: int) -> np.ndarray:
    """Return transforms (count, 4, 4) that apply `scale`, then `rotation`, then `translation`.

    Each key of `components` is optional. A rotation is a quaternion (x, y, z, w) of any norm.
    """
    transforms = np.tile(np.eye(4), (count, 1, 1))
    if "rotation" in components:
        # SciPy's Rotation takes 0.4 s to import, and rejects the zero quaternion (identity here).
        x, y, z, w = np.reshape(components["rotation"], (-1, 4)).astype(np.float64).T
        zero, squared_norm = np.zeros_like(w), x * x + y * y + z * z + w * w
        skew = np.stack([zero, -z, y, z, zero, -x, -y, x, zero], axis=1).reshape(-1, 3, 3)
        divisor = np.where(squared_norm > 0, squared_norm, 1)[:, None, None]
        transforms[:, :3, :3] += 2 * (w[:, None, None] * skew + skew @ skew) / divisor
    if "scale" in components:
        transforms[:, :3, :3] *= np.reshape(components["scale"], (-1, 1, 3))
    if "translation" in components:
        transforms[:, :3, 3] = components["translation"]
    return transforms
