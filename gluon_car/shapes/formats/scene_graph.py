"""A scene graph with instancing, and its conversion to one shape.

Instances are counted before any geometry is loaded, since a small file can declare billions.
"""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import MAX_INSTANCES, validate_element_counts
from gluon_car.shapes.appearance import NO_TEXTURE, WHITE, attach_appearance
from gluon_car.shapes.component_removal import make_filtered_mesh
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.outlier_removal import make_filtered_cloud
from gluon_car.shapes.structures import Shape, validate_vertex_indices
from gluon_car.shapes.textures import TextureLoader, TextureSource

type GeometryArrays = tuple[np.ndarray, np.ndarray]  # vertices (V, 3); faces (F, 3), F may be 0
# A selection of K vertices, their joint matrices (K, 4, 4) or (4, 4), and their weights (K,).
type JointInfluence = tuple[np.ndarray | slice, np.ndarray, np.ndarray]

METERS_PER_MILLIMETER = 0.001
NO_FACES = np.empty((0, 3), np.int32)


class PrimitiveAppearance(NamedTuple):
    """A primitive's base color, with the arrays that `attach_appearance` takes."""

    colors: np.ndarray = WHITE
    uv: np.ndarray | None = None
    texture_indices: np.ndarray | int = 0
    textures: Sequence[TextureSource] = ()
    is_per_vertex: bool = False  # whether `colors` and `uv` have a row per vertex, not per face


@dataclass(frozen=True, eq=False)
class Primitive:
    """A mesh or a point set, with its declared counts and a function that loads it on demand."""

    point_count: int
    face_count: int
    load_geometry: Callable[[], GeometryArrays]
    load_appearance: Callable[[], PrimitiveAppearance] = PrimitiveAppearance

    @classmethod
    def from_arrays(
        cls,
        vertices: np.ndarray,
        faces: np.ndarray = NO_FACES,
        appearance: PrimitiveAppearance | None = None,
    ) -> Primitive:
        """Return a picklable primitive of `vertices` (V, 3) and `faces` (F, 3)."""
        load_appearance = partial(PrimitiveAppearance, *(appearance or ()))
        return cls(
            len(vertices), len(faces), partial(_pack_arrays, vertices, faces), load_appearance
        )


def _pack_arrays(vertices: np.ndarray, faces: np.ndarray) -> GeometryArrays:
    return vertices, faces


class _InstanceGroup(NamedTuple):
    """The instances of one primitive in a flattened scene."""

    primitive: Primitive
    vertex_count: int
    faces: np.ndarray  # (F, 3), into the primitive's own vertices
    is_reflection: np.ndarray  # (N,), for each instance


PLACEHOLDER_PRIMITIVE = Primitive.from_arrays(np.empty((0, 3)))  # for scenes that are only counted


@dataclass(eq=False)
class SceneNode:
    """A node with primitives and child instances. A child can have several parents."""

    primitives: list[Primitive] = field(default_factory=list)
    children: list[tuple[SceneNode, np.ndarray]] = field(default_factory=list, repr=False)

    def add_child(self, child: SceneNode, transforms: np.ndarray | None = None) -> None:
        """Add an instance of `child` for each of `transforms`, by default the identity.

        `transforms` is (4, 4) or (N, 4, 4), and acts on column vectors.
        """
        transforms = np.eye(4) if transforms is None else np.asarray(transforms, np.float64)
        self.children.append((child, transforms.reshape(-1, 4, 4)))


def make_scale_matrix(factor: float) -> np.ndarray:
    """Return the transform (4, 4) that scales uniformly by `factor`."""
    return np.diag([factor, factor, factor, 1.0])


def flatten_scene(
    root: SceneNode, scale: float = 1.0, texture_loader: TextureLoader | None = None
) -> Shape:
    """Merge all instances under `root`, scaled by `scale`, into a mesh; a cloud if none has faces.

    With `texture_loader`, the result has the primitives' appearance. Raises FormatError if the
    scene is empty, cyclic or too large.
    """
    instance_counts = count_instances(root)
    references = [(node, primitive) for node in instance_counts for primitive in node.primitives]
    mesh_references = [(node, primitive) for node, primitive in references if primitive.face_count]
    references = mesh_references or references
    point_count = face_count = 0
    for node, primitive in references:
        point_count += instance_counts[node] * primitive.point_count
        face_count += instance_counts[node] * primitive.face_count
    validate_element_counts(point_count=point_count, face_count=face_count)
    if not references:
        raise FormatError("file contains no points or faces: expected a mesh or a point set")

    node_transforms = defaultdict(list, {root: [make_scale_matrix(scale)[None]]})
    primitive_transforms = defaultdict(list)
    for node in instance_counts:
        world_transforms = np.concatenate(node_transforms.pop(node))
        for child, local_transforms in node.children:
            if child in instance_counts:
                child_transforms = world_transforms[:, None] @ local_transforms
                node_transforms[child].append(child_transforms.reshape(-1, 4, 4))
        for primitive in node.primitives:
            primitive_transforms[primitive].append(world_transforms)

    vertex_arrays, face_arrays, groups, vertex_offset = [], [], [], 0
    for primitive in dict.fromkeys(primitive for _, primitive in references):
        transforms = np.concatenate(primitive_transforms[primitive])
        vertices, faces = primitive.load_geometry()
        is_reflection = np.linalg.det(transforms[:, :3, :3]) < 0
        if texture_loader:
            groups.append(_InstanceGroup(primitive, len(vertices), faces, is_reflection))
        vertices, faces = _transform_instances(
            vertices, faces, transforms, is_reflection, vertex_offset
        )
        vertex_arrays.append(vertices)
        face_arrays.append(faces)
        vertex_offset += len(vertices)
    vertices, faces = _concatenate_and_clear(vertex_arrays), _concatenate_and_clear(face_arrays)
    shape = make_filtered_mesh(vertices, faces) if len(faces) else make_filtered_cloud(vertices)
    if texture_loader:
        return _attach_scene_appearance(shape, vertices, faces, groups, texture_loader)
    return shape


def attach_source_unit(shape: Shape, source_unit: float | None) -> Shape:
    """Return `shape`, which is in millimeters, with its `unit` and `source_unit` set.

    `source_unit` is the file's meters per unit. If it is None, `shape` is returned unchanged.
    """
    if source_unit is None:
        return shape
    return replace(shape, unit=METERS_PER_MILLIMETER, source_unit=source_unit)


def count_instances(root: SceneNode) -> dict[SceneNode, int]:
    """Return the instance count of each node under `root` whose subtree has a primitive.

    Parents precede their children in the result. Raises FormatError if the graph has a cycle or
    more than MAX_INSTANCES instances.
    """
    children_by_node, stack = {}, [root]
    while stack:
        if (node := stack.pop()) not in children_by_node:
            children = [child for child, transforms in node.children if len(transforms)]
            children_by_node[node] = children
            stack += children
    try:
        children_first = list(graphlib.TopologicalSorter(children_by_node).static_order())
    except graphlib.CycleError:
        raise FormatError("scene graph has a cycle: a node is its own descendant") from None
    nonempty_nodes: set[SceneNode] = set()
    for node in children_first:
        if node.primitives or not nonempty_nodes.isdisjoint(children_by_node[node]):
            nonempty_nodes.add(node)

    nodes = [node for node in reversed(children_first) if node in nonempty_nodes]
    instance_counts, total_count = Counter({root: 1}), 0
    for node in nodes:
        total_count += instance_counts[node] * max(len(node.primitives), 1)
        validate_instance_count(total_count)
        for child, transforms in node.children:
            instance_counts[child] += instance_counts[node] * len(transforms)
    return {node: instance_counts[node] for node in nodes}


def validate_instance_count(instance_count: int) -> None:
    """Raise FormatError if the running total `instance_count` exceeds MAX_INSTANCES."""
    if instance_count > MAX_INSTANCES:
        raise FormatError(
            f"scene instance count of at least {instance_count:,} exceeds the limit of "
            f"{MAX_INSTANCES:,}"
        )


def apply_skinning(vertices: np.ndarray, influences: Iterator[JointInfluence]) -> np.ndarray:
    """Return `vertices` (V, 3) after linear blend skinning. Unweighted vertices are unchanged."""
    weighted_sums, total_weights = np.zeros(vertices.shape), np.zeros((len(vertices), 1))
    for selection, matrices, weights in influences:
        rotated = np.einsum("...ij,...j->...i", matrices[..., :3, :3], vertices[selection])
        weighted_sums[selection] += weights[:, None] * (rotated + matrices[..., :3, 3])
        total_weights[selection] += weights[:, None]
    return np.where(total_weights > 0, weighted_sums / total_weights, vertices)


def _transform_instances(
    vertices: np.ndarray,
    faces: np.ndarray,
    transforms: np.ndarray,
    is_reflection: np.ndarray,
    vertex_offset: int,
) -> GeometryArrays:
    """Return one copy of `vertices` (V, 3) and `faces` (F, 3) for each of `transforms`.

    `transforms` is (N, 4, 4), and `is_reflection` (N,) marks those with a negative determinant.
    `vertex_offset` is added to the resulting face indices.
    """
    validate_element_counts(
        point_count=vertex_offset + len(transforms) * len(vertices),
        face_count=len(transforms) * len(faces),
    )
    world_vertices = vertices @ transforms[:, :3, :3].transpose(0, 2, 1)
    world_vertices += transforms[:, None, :3, 3]
    if not len(faces):
        return world_vertices.reshape(-1, 3), NO_FACES
    validate_vertex_indices(faces, len(vertices))
    offsets = vertex_offset + len(vertices) * np.arange(len(transforms), dtype=np.int32)
    instance_faces = faces.astype(np.int32) + offsets[:, None, None]
    # Reversing the winding of reflected instances keeps their normals outward.
    instance_faces[is_reflection] = instance_faces[is_reflection, :, ::-1]
    return world_vertices.reshape(-1, 3), instance_faces.reshape(-1, 3)


def _attach_scene_appearance(
    shape: Shape,
    vertices: np.ndarray,
    faces: np.ndarray,
    groups: list[_InstanceGroup],
    texture_loader: TextureLoader,
) -> Shape:
    """Return `shape` with the appearance of `groups`, from which `vertices` and `faces` came."""
    appearances: dict[int, PrimitiveAppearance] = {}
    for index, group in enumerate(groups):
        with suppress(FormatError), wrap_parse_errors("material"):  # on error, omit the color
            appearance = group.primitive.load_appearance()
            if appearance.textures or (appearance.colors != WHITE).any():
                appearances[index] = _broadcast_appearance(appearance, group)
    if not appearances:
        return shape

    colors = np.full((len(faces), 3, 3) if len(faces) else vertices.shape, 255, np.uint8)
    uv = np.zeros((len(faces), 3, 2), np.float32)  # its pages are allocated only when written
    texture_indices = np.full(len(faces), NO_TEXTURE, np.int32)
    indices_by_source: dict[TextureSource, int] = {}
    end = 0
    for index, group in enumerate(groups):
        instance_count = len(group.is_reflection)
        start, end = (
            end,
            end + instance_count * (len(group.faces) if len(faces) else group.vertex_count),
        )
        if index not in appearances or (len(faces) and not len(group.faces)):
            continue
        appearance = appearances[index]
        _copy_to_instances(colors[start:end], appearance.colors, group.is_reflection)
        if appearance.uv is not None:
            _copy_to_instances(uv[start:end], appearance.uv, group.is_reflection)
            index_map = [
                indices_by_source.setdefault(source, len(indices_by_source))
                for source in appearance.textures
            ]
            face_textures = np.array([*index_map, NO_TEXTURE])[appearance.texture_indices]
            texture_indices[start:end] = np.tile(face_textures, instance_count)
    textures = list(map(texture_loader.load_texture, indices_by_source))
    return attach_appearance(
        shape, vertices, faces, colors, uv if textures else None, texture_indices, textures
    )


def _broadcast_appearance(
    appearance: PrimitiveAppearance, group: _InstanceGroup
) -> PrimitiveAppearance:
    """Broadcast `appearance` to the faces of `group`, or to the points of a faceless `group`."""
    colors, uv, face_count = appearance.colors, appearance.uv, len(group.faces)
    if not face_count:
        return PrimitiveAppearance(np.broadcast_to(colors, (group.vertex_count, 3)))
    if appearance.is_per_vertex:
        colors = colors[group.faces] if colors.ndim == 2 else colors
        uv = None if uv is None else uv[group.faces]
    return PrimitiveAppearance(
        np.broadcast_to(colors, (face_count, 3, 3)),
        None if uv is None else np.broadcast_to(uv, (face_count, 3, 2)),
        np.broadcast_to(appearance.texture_indices, face_count),
        appearance.textures,
    )


def _copy_to_instances(target: np.ndarray, values: np.ndarray, is_reflection: np.ndarray) -> None:
    """Tile one primitive's `values` into `target`, once for each of its N instances.

    `values` is (F, 3 corners, C) for faces or (V, C) for points. The corner order is reversed for
    the instances where `is_reflection` (N,) is true, as their faces' winding is.
    """
    instances = target.reshape(len(is_reflection), *values.shape)
    instances[:] = values
    if values.ndim == 3:
        instances[is_reflection] = values[:, ::-1]


def _concatenate_and_clear(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays` and clear the list, so that a large scene is not in memory twice."""
    concatenated = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    arrays.clear()
    return concatenated
