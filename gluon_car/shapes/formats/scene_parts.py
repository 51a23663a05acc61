"""Extraction of a scene's distinct objects as `Part`s, for part-level search."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.shapes.formats.scene_graph import SceneNode, count_instances, flatten_scene
from gluon_car.shapes.structures import Mesh, Part, Shape

type PartInstance = tuple[str, SceneNode, np.ndarray]  # a name, a node and its transform (4, 4)

MAX_PART_COUNT = 256
_MAX_EXAMINED_INSTANCE_COUNT = 16 * MAX_PART_COUNT
_MAX_SCALE_COUNT = 8  # the scales and reflections of one node that count as different objects
_RELATIVE_TOLERANCE = 1e-4


def attach_parts(shape: Shape, instances: Iterable[PartInstance], scale: float) -> Shape:
    """Return `shape` with the first MAX_PART_COUNT distinct `instances`, scaled by `scale`.

    An instance is omitted if it is the whole shape, or a rigid transform of an earlier instance.
    """
    if not isinstance(shape, Mesh):
        return shape
    parts: list[Part] = []
    radii_by_topology = defaultdict[int, list[np.ndarray]](list)
    for name, node, transform in itertools.islice(instances, _MAX_EXAMINED_INSTANCE_COUNT):
        try:
            mesh = flatten_scene(SceneNode(children=[(node, transform[None])]), scale)
        except FormatError:  # all of its faces are degenerate
            continue
        if not isinstance(mesh, Mesh) or len(mesh.faces) >= len(shape.faces):
            continue
        radii = _compute_vertex_radii(mesh)
        known_radii = radii_by_topology[hash(mesh.faces.tobytes())]
        if any(
            abs(radii - other).max() <= _RELATIVE_TOLERANCE * radii.max() for other in known_radii
        ):
            continue
        known_radii.append(radii)
        mesh = replace(mesh, up=shape.up, up_stated=shape.up_stated, unit=shape.unit)
        parts.append(Part(name.strip() or f"object {len(parts) + 1}", mesh))
        if len(parts) == MAX_PART_COUNT:
            break
    return replace(shape, parts=tuple(parts))


def find_part_instances(root: SceneNode, names: Mapping[SceneNode, str]) -> Iterator[PartInstance]:
    """Yield the children of `root`, then the other nodes with primitives, once for each scale.

    A node that has no name in `names` takes that of its parent.
    """
    instance_counts = count_instances(root)
    if sum(count * len(node.primitives) for node, count in instance_counts.items()) < 2:
        return
    object_nodes = {child for child, _ in root.children}
    variants = defaultdict[SceneNode, dict[bytes, PartInstance]](dict)
    variants[root][b""] = "", root, np.eye(4)
    for node in instance_counts:  # parents first
        for (name, _, transform), (child, child_transforms) in itertools.product(
            variants[node].values(), node.children
        ):
            for world_transform in transform @ child_transforms:
                if child in instance_counts and len(variants[child]) < _MAX_SCALE_COUNT:
                    instance = names.get(child) or name, child, world_transform
                    variants[child].setdefault(_make_scale_key(world_transform), instance)
    for node in sorted(variants, key=lambda node: node not in object_nodes):
        if node in object_nodes or node.primitives:
            yield from variants[node].values()


def _make_scale_key(transform: np.ndarray) -> bytes:
    """Return a key for `transform` (4, 4) that is invariant to rotation and translation."""
    linear = transform[:3, :3]
    gram_matrix = np.sign(np.linalg.det(linear)) * (linear.T @ linear)
    return (gram_matrix.round(6) + 0.0).tobytes()


def _compute_vertex_radii(mesh: Mesh) -> np.ndarray:
    """Return the distances (2, V) of the vertices of `mesh` from their mean and vertex 0."""
    origins = np.stack([mesh.vertices.mean(axis=0), mesh.vertices[0]])
    return np.linalg.norm(mesh.vertices - origins[:, None], axis=2)
