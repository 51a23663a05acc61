"""Mesh decimation by vertex clustering, in time linear in the mesh's size."""

from dataclasses import replace

import numpy as np

from gluon_car.base.jit import jit
from gluon_car.geometry.vec3 import get_row, scale, subtract
from gluon_car.shapes.appearance import attach_appearance
from gluon_car.shapes.structures import Mesh, make_mesh

_FACES_PER_CELL_AREA = 3.2  # faces that remain per squared cell size of a smooth surface
_CELL_GROWTH = 1.25
_COORDINATE_BITS = 20
_CACHE_BITS = 17
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, with evenly mixed bits
_MIN_AREA_FRACTION = 0.25  # below it, the mesh consisted of separate faces smaller than a cell


def decimate_mesh(mesh: Mesh, max_face_count: int) -> Mesh:
    """Return `mesh` with at most `max_face_count` faces, and its metadata and appearance.

    The vertices in each cell of a grid merge at their mean, so the topology is not preserved.
    """
    if len(mesh.faces) <= max_face_count:
        return mesh
    area = mesh.surface.areas.sum()
    cell_size = np.sqrt(_FACES_PER_CELL_AREA * area / max_face_count)
    while True:
        vertices, cluster_indices = _cluster_vertices(mesh.vertices, cell_size)
        face_indices = _find_uncollapsed_faces(mesh.faces, cluster_indices)
        if len(face_indices) <= max_face_count:
            break
        cell_size *= _CELL_GROWTH
    faces = cluster_indices[mesh.faces[face_indices]]
    if Mesh(vertices, faces).surface.areas.sum() < _MIN_AREA_FRACTION * area:
        face_indices = np.linspace(0, len(mesh.faces) - 1, max_face_count).astype(np.int64)
        vertices, faces = mesh.vertices, mesh.faces[face_indices]

    geometry = make_mesh(vertices, faces)
    result = replace(mesh, vertices=geometry.vertices, faces=geometry.faces, appearance=None)
    if (appearance := mesh.appearance) is None:
        return result
    colors = appearance.colors[face_indices]
    if not appearance.textures:
        return attach_appearance(result, vertices, faces, colors)
    uv, texture_indices = appearance.uv[face_indices], appearance.texture_indices[face_indices]
    return attach_appearance(
        result, vertices, faces, colors, uv, texture_indices, appearance.textures
    )


@jit()
def _cluster_vertices(vertices: np.ndarray, cell_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (C, 3) of each occupied grid cell, and each vertex's index (V,) into them."""
    origin, max_offset = get_row(vertices, 0), 0.0
    for vertex in range(len(vertices)):
        x, y, z = subtract(get_row(vertices, vertex), origin)
        max_offset = max(max_offset, max(abs(x), abs(y), abs(z)))
    origin = subtract(origin, (max_offset, max_offset, max_offset))
    inverse_size = 1 / max(cell_size, 2 * max_offset / (1 << _COORDINATE_BITS))
    indices_by_cell, cluster_indices = {-1: -1}, np.empty(len(vertices), np.int32)
    # A direct-mapped cache of (cell, cluster), which avoids most dictionary lookups
    cluster_cache = np.full((1 << _CACHE_BITS, 2), -1, np.int64)
    for vertex in range(len(vertices)):
        x, y, z = scale(subtract(get_row(vertices, vertex), origin), inverse_size)
        cell = (int(x) << (_COORDINATE_BITS + 1) | int(y)) << (_COORDINATE_BITS + 1) | int(z)
        slot = (cell * _HASH_MULTIPLIER >> (64 - _CACHE_BITS)) & (len(cluster_cache) - 1)
        if cluster_cache[slot, 0] != cell:
            key = cell ^ cell >> 31  # invertible; an integer hashes to itself, so mix the axes
            cluster_cache[slot, 0] = cell
            cluster_cache[slot, 1] = indices_by_cell.setdefault(key, len(indices_by_cell) - 1)
        cluster_indices[vertex] = cluster_cache[slot, 1]
    sums = np.zeros((len(indices_by_cell) - 1, 4))  # of (x, y, z, 1), relative to `origin`
    for vertex in range(len(vertices)):
        cluster, (x, y, z) = cluster_indices[vertex], subtract(get_row(vertices, vertex), origin)
        sums[cluster, 0] += x
        sums[cluster, 1] += y
        sums[cluster, 2] += z
        sums[cluster, 3] += 1
    return sums[:, :3] / sums[:, 3:] + np.array(origin), cluster_indices


@jit()
def _find_uncollapsed_faces(faces: np.ndarray, cluster_indices: np.ndarray) -> np.ndarray:
    """Return the indices of the `faces` whose vertices lie in three different clusters."""
    face_indices, count = np.empty(len(faces), np.int64), 0
    for face in range(len(faces)):
        a, b = cluster_indices[faces[face, 0]], cluster_indices[faces[face, 1]]
        c = cluster_indices[faces[face, 2]]
        face_indices[count] = face
        count += (a != b) & (b != c) & (c != a)
    return face_indices[:count]
