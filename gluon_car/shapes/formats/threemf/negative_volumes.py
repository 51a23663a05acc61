"""Subtraction of a slicer's negative volumes, by manifold3d in a subprocess."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import validate_element_counts
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes.connected_components import label_connected_components
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.registry import import_optional_module
from gluon_car.shapes.formats.scene_graph import (
    GeometryArrays,
    Primitive,
    PrimitiveAppearance,
    SceneNode,
    count_instances,
    flatten_scene,
)
from gluon_car.shapes.structures import Mesh
from gluon_car.shapes.textures import TextureLoader

_INPUT_BYTES_PER_FACE = 50  # sets the subprocess's limits to those of a binary STL file


def subtract_negative_volumes(
    root: SceneNode,
    negative_nodes: Mapping[SceneNode, SceneNode],
    texture_loader: TextureLoader | None,
) -> None:
    """Subtract, in place, the children of `negative_nodes[node]` from each `node` under `root`.

    Each solid volume is processed separately, and is unchanged if no negative volume intersects it.
    Raises FormatError if no geometry remains.
    """
    if not negative_nodes:
        return
    _validate_operand_sizes(negative_nodes)
    for node in reversed(count_instances(root)):
        if node not in negative_nodes:
            continue
        cutters = [
            mesh for child in negative_nodes[node].children if (mesh := _flatten_instances(*child))
        ]
        if node.primitives:
            node.add_child(SceneNode(node.primitives))
            node.primitives = []
        node.children = [_cut_child(*child, cutters, texture_loader) for child in node.children]
    if not count_instances(root):
        raise FormatError(
            "the 3MF file's negative volumes remove all of its objects: expected at least one "
            "solid to remain"
        )


def _validate_operand_sizes(negative_nodes: Mapping[SceneNode, SceneNode]) -> None:
    """Raise FormatError if the Boolean operands exceed the instance or face limit.

    Each negative volume in `negative_nodes` counts once for each solid volume of its object.
    """
    operands = SceneNode()
    for node, negative_node in negative_nodes.items():
        operands.add_child(node)
        operands.add_child(negative_node, np.broadcast_to(np.eye(4), (len(node.children), 4, 4)))
    counts = count_instances(operands)
    validate_element_counts(
        face_count=sum(
            counts[node] * item.face_count for node in counts for item in node.primitives
        )
    )


def _flatten_instances(
    child: SceneNode, transforms: np.ndarray, texture_loader: TextureLoader | None = None
) -> Mesh | None:
    """Return the instances of `child` at `transforms` (N, 4, 4) as one mesh, or None if empty."""
    parent = SceneNode(children=[(child, transforms)])
    shape = flatten_scene(parent, 1, texture_loader) if count_instances(parent) else None
    return shape if isinstance(shape, Mesh) else None


def _cut_child(
    child: SceneNode,
    transforms: np.ndarray,
    cutters: list[Mesh],
    texture_loader: TextureLoader | None,
) -> tuple[SceneNode, np.ndarray]:
    """Return the instances of `child` minus `cutters`, as an item of `SceneNode.children`."""
    solid = _flatten_instances(child, transforms, texture_loader)
    if not solid or not (
        cutters := [mesh for mesh in cutters if _have_overlapping_bounds(solid, mesh)]
    ):
        return child, transforms
    operands = [(mesh.vertices, mesh.faces) for mesh in (solid, *cutters)]
    input_bytes = _INPUT_BYTES_PER_FACE * sum(len(faces) for _, faces in operands)
    result = run_in_subprocess(_compute_difference, operands, input_bytes=input_bytes)
    if result is None:
        return child, transforms
    vertices, faces = result
    if not len(faces):
        return SceneNode(), transforms
    primitive = Primitive.from_arrays(vertices, faces, _transfer_colors(solid, vertices[faces]))
    return SceneNode([primitive]), np.eye(4)[None]


def _transfer_colors(solid: Mesh, triangles: np.ndarray) -> PrimitiveAppearance | None:
    """Return for `triangles` (F, 3, 3) the colors of `solid`'s nearest faces, by centroid."""
    if solid.appearance is None:
        return None
    from scipy.spatial import KDTree

    _, indices = KDTree(solid.vertices[solid.faces].mean(axis=1)).query(triangles.mean(axis=1))
    return PrimitiveAppearance(solid.appearance.colors[indices, :1])


def _have_overlapping_bounds(first: Mesh, second: Mesh) -> bool:
    lower = np.maximum(first.vertices.min(axis=0), second.vertices.min(axis=0))
    upper = np.minimum(first.vertices.max(axis=0), second.vertices.max(axis=0))
    return bool((lower < upper).all())


def _compute_difference(operands: list[GeometryArrays]) -> GeometryArrays | None:
    """Return the first of `operands` minus the others, or None if they remove nothing."""
    manifold3d = import_optional_module("manifold3d", "a 3MF negative volume")
    with wrap_parse_errors("3MF"):
        solids = [_make_manifold(manifold3d, *arrays) for arrays in operands]
        difference = manifold3d.Manifold.batch_boolean(solids, manifold3d.OpType.Subtract)
        if np.isclose(difference.volume(), solids[0].volume(), rtol=1e-12, atol=0):
            return None
        mesh = difference.to_mesh64()
        return np.array(mesh.vert_properties), np.array(mesh.tri_verts, np.int32)


def _make_manifold(manifold3d: Any, vertices: np.ndarray, faces: np.ndarray) -> Any:
    """Return the `manifold3d.Manifold` bounded by `vertices` (V, 3) and `faces` (F, 3).

    Holes are closed, and the winding is reversed if the signed volume is negative.
    """
    if len(_find_unpaired_edges(faces)):
        vertices, vertex_indices = np.unique(vertices, axis=0, return_inverse=True)
        vertices, faces = _close_holes(vertices, vertex_indices[faces])
    if np.linalg.det((vertices - vertices[0])[faces]).sum() < 0:
        faces = faces[:, ::-1]
    return manifold3d.Manifold(manifold3d.Mesh64(vertices, np.ascontiguousarray(faces, np.uint64)))


def _find_unpaired_edges(faces: np.ndarray) -> np.ndarray:
    """Return the directed edges (E, 2) of `faces` that no opposite edge cancels."""
    starts, ends = (
        faces.ravel().astype(np.int64),
        np.roll(faces, -1, axis=1).ravel().astype(np.int64),
    )
    keys, key_indices = np.unique(
        np.minimum(starts, ends) << 32 | np.maximum(starts, ends), return_inverse=True
    )
    balances = np.bincount(key_indices, np.sign(ends - starts)).astype(np.int64)
    edges = np.stack([keys >> 32, keys & 0xFFFFFFFF], axis=1)
    return np.repeat(np.where(balances[:, None] > 0, edges, edges[:, ::-1]), abs(balances), axis=0)


def _close_holes(vertices: np.ndarray, faces: np.ndarray) -> GeometryArrays:
    """Return `vertices` (V, 3) and `faces` (F, 3) with a triangle fan added over each hole.

    A hole is a connected set of unpaired edges, and its fan is centered at their centroid.
    """
    edges = _find_unpaired_edges(faces)
    labels = label_connected_components(len(vertices), edges)[edges[:, 0]]
    _, hole_indices, edge_counts = np.unique(labels, return_inverse=True, return_counts=True)
    centroids = np.zeros((len(edge_counts), 3))
    np.add.at(centroids, hole_indices, vertices[edges[:, 0]] / edge_counts[hole_indices, None])
    fans = np.column_stack([edges[:, ::-1], len(vertices) + hole_indices])
    return np.concatenate([vertices, centroids]), np.concatenate([faces, fans])
