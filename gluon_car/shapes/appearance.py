"""A shape's base colors and textures, and the helpers with which readers attach them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gluon_car.base.jit import jit
from gluon_car.shapes.structures import Appearance, Mesh, PointCloud, Shape
from gluon_car.shapes.triangulation import triangulate_polygons

NO_TEXTURE = -1
WHITE = np.full(3, 255, np.uint8)
# Exporters give a shape without a material one neutral gray, from 0.5 to 1.
_MIN_DEFAULT_GRAY, _MAX_DEFAULT_GRAY_CHROMA = 125, 4


def quantize_colors(colors: ArrayLike, *, is_linear: bool = False) -> np.ndarray:
    """Return RGB `colors` (..., 3) in [0, 1] as uint8 sRGB. Invalid values are clamped."""
    values = np.nan_to_num(np.asarray(colors, np.float32), nan=1).clip(0, 1)
    if is_linear:
        values = np.where(values <= 0.0031308, 12.92 * values, 1.055 * values ** (1 / 2.4) - 0.055)
    return (values * 255 + 0.5).astype(np.uint8)


def attach_appearance[S: Shape](
    shape: S,
    vertices: np.ndarray,
    faces: np.ndarray | None,
    colors: np.ndarray,
    uv: np.ndarray | None = None,
    texture_indices: ArrayLike = 0,
    textures: Sequence[np.ndarray | None] = (),
) -> S:
    """Return `shape` with an appearance, or unchanged if that would be one default gray.

    `vertices` (V, 3) and `faces` (F, 3) are the arrays from which `shape` was made, before
    degenerate faces and outliers were removed; the other arrays correspond to them. For a mesh,
    uint8 sRGB `colors` broadcast to (F, 3 corners, 3), `uv` is (F, 3 corners, 2), and
    `texture_indices` broadcast to (F,). For a cloud, `colors` broadcast to (V, 3). A face keeps
    its `colors` alone if its texture is None or its index is `NO_TEXTURE`.
    """
    if isinstance(shape, PointCloud):
        rows = _find_kept_rows(shape, vertices, np.arange(len(vertices))[:, None])
        appearance = Appearance(np.broadcast_to(colors, (len(vertices), 3))[rows])
    else:
        assert faces is not None, "`faces` must not be None when `shape` is a Mesh"
        rows = _find_kept_rows(shape, vertices, faces)
        appearance = Appearance(np.broadcast_to(colors, (len(faces), 3, 3))[rows])
        if uv is not None:
            face_textures = np.broadcast_to(texture_indices, len(faces))[rows]
            appearance = _add_textures(appearance, uv[rows], face_textures, textures)
    return shape if _is_default_gray(appearance) else replace(shape, appearance=appearance)


def triangulate_corners(
    vertices: np.ndarray, indices: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Triangulate polygons, keeping the indices needed to look up their attributes.

    Polygon i has the next `sizes[i]` values of `indices`, which index `vertices` (V, 3). Returns
    each triangle's positions in `indices` (F, 3), and its polygon's index (F,).
    """
    corners = triangulate_polygons(vertices[indices], np.arange(len(indices)), sizes)
    corners = np.empty((0, 3), np.int32) if corners is None else corners
    return corners, np.repeat(np.arange(len(sizes)), sizes)[corners[:, 0]]


def transfer_point_colors(cloud: PointCloud, mesh: Mesh) -> Mesh:
    """Return `mesh` with each vertex's color copied from the nearest point of `cloud`."""
    if cloud.appearance is None:
        return mesh
    from scipy.spatial import KDTree

    nearest_indices = KDTree(cloud.vertices, balanced_tree=False).query(mesh.vertices)[1]
    colors = cloud.appearance.colors[nearest_indices][mesh.faces]
    return replace(mesh, appearance=Appearance(colors))


def _add_textures(
    appearance: Appearance,
    uv: np.ndarray,
    texture_indices: np.ndarray,
    textures: Sequence[np.ndarray | None],
) -> Appearance:
    """Return `appearance` with `uv` and the non-None `textures` that `texture_indices` uses."""
    used_textures = {
        index: texture
        for index in np.unique(texture_indices).tolist()
        if 0 <= index < len(textures) and (texture := textures[index]) is not None
    }
    if not used_textures:
        return appearance
    index_map = np.full(len(textures) + 1, NO_TEXTURE, np.int32)  # the last is for invalid indices
    index_map[list(used_textures)] = np.arange(len(used_textures))
    return Appearance(
        appearance.colors,
        np.nan_to_num(uv.astype(np.float32), nan=0, posinf=0, neginf=0),
        index_map[texture_indices.clip(NO_TEXTURE, len(textures))],
        tuple(used_textures.values()),
    )


def _is_default_gray(appearance: Appearance) -> bool:
    darkest, brightest = int(appearance.colors.min()), int(appearance.colors.max())
    is_uniform_gray = brightest - darkest <= _MAX_DEFAULT_GRAY_CHROMA
    return not appearance.textures and is_uniform_gray and darkest >= _MIN_DEFAULT_GRAY


def _find_kept_rows(shape: Shape, vertices: np.ndarray, rows: np.ndarray) -> np.ndarray | slice:
    """Return the indices of the `rows` (vertex indices of faces or points) retained in `shape`."""
    kept_rows = shape.faces if isinstance(shape, Mesh) else np.arange(len(shape.vertices))[:, None]
    if len(kept_rows) == len(rows):
        return slice(None)
    return _match_subsequence(
        np.require(vertices, np.float64, ["C", "W"]),
        np.require(rows, np.int32, ["C", "W"]),
        np.require(shape.vertices, np.float64, ["C", "W"]),
        np.require(kept_rows, np.int32, ["C", "W"]),
    )


@jit()
def _match_subsequence(
    vertices: np.ndarray, rows: np.ndarray, kept_vertices: np.ndarray, kept_rows: np.ndarray
) -> np.ndarray:
    """Return the index in `rows` of each of `kept_rows`, which are a subsequence of them.

    Rows are compared by their coordinates in `vertices` and `kept_vertices`.
    """
    indices, match_count = np.zeros(len(kept_rows), np.int64), 0
    for row in range(len(rows)):
        is_equal = match_count < len(kept_rows)
        for corner in range(rows.shape[1]):
            for axis in range(3):
                is_equal = is_equal and (
                    vertices[rows[row, corner], axis]
                    == kept_vertices[kept_rows[match_count, corner], axis]
                )
        if is_equal:
            indices[match_count] = row
            match_count += 1
    return indices
