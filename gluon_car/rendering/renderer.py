"""Normalizing a shape to the unit sphere, and rendering its views in parallel."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
from PIL import Image

from gluon_car.base.concurrency import get_cpu_count
from gluon_car.base.errors import FormatError
from gluon_car.base.messages import Option
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP, compute_camera_axes
from gluon_car.rendering.rasterizer import allocate_buffers, draw_mesh, draw_points
from gluon_car.rendering.settings import ViewSettings
from gluon_car.shapes.structures import Appearance, Mesh, PointCloud, Shape, sample_points

# Part of the view cache's key. Increment it when the same shape and settings give different pixels.
RENDERER_VERSION = 1

_thread_pool = ThreadPoolExecutor(get_cpu_count())


def render(shape: Shape, settings: ViewSettings, only: np.ndarray | None = None) -> np.ndarray:
    """Return uint8 views (views, channels, size, size) of `shape`, rendered with `settings`.

    The grey style has 1 channel, and the geometry style has 3. `only` selects cameras by index.
    Raises FormatError if the shape's type does not match `settings.source`, or its bounding radius
    is zero or not finite.
    """
    shape = _convert_to_source_type(shape, settings)
    side, channel_count = settings.image_size, 1 if settings.style == "grey" else 3
    axes = _select_cameras(shape, settings, only)
    views = np.full((len(axes), channel_count, side, side), 255, np.uint8)

    vertices, point_radius = _normalize_vertices(shape, settings)
    if isinstance(shape, Mesh):
        draw = partial(draw_mesh, vertices, shape.faces, shape.surface.normals, settings.crop)
    else:
        draw = partial(draw_points, vertices, point_radius, settings.crop)

    chunk_count = min(get_cpu_count(), len(axes))
    first_chunk, *other_chunks = zip(
        np.array_split(axes, chunk_count), np.array_split(views, chunk_count), strict=True
    )
    futures = [
        _thread_pool.submit(draw, *chunk, *allocate_buffers(vertices, side))
        for chunk in other_chunks
    ]
    draw(*first_chunk, *allocate_buffers(vertices, side))
    for future in futures:
        future.result()
    return views


def render_color_view(shape: Shape, settings: ViewSettings, view_index: int = 0) -> Image.Image:
    """Return view `view_index` of `shape` in its colors, as RGBA with a transparent background.

    `settings` determines the framing, as in `render`. A shape without an appearance is white.
    Raises FormatError as `render` does.
    """
    from gluon_car.rendering.color_rasterizer import draw_colored_mesh, draw_colored_points

    shape = _convert_to_source_type(shape, settings)
    (camera,) = _select_cameras(shape, settings, np.array([view_index]))
    vertices, point_radius = _normalize_vertices(shape, settings)
    side = 2 * settings.image_size
    samples = np.zeros((side, side, 4), np.uint8)
    buffers = np.empty((len(vertices), 4), np.float32), np.zeros((side, side)), samples
    color_shape = (len(shape.faces), 3, 3) if isinstance(shape, Mesh) else vertices.shape
    appearance = shape.appearance or Appearance(np.full(color_shape, 255, np.uint8))
    # The kernels do not check bounds.
    assert appearance.colors.shape == color_shape, (
        f"expected colors of shape {color_shape}, got {appearance.colors.shape}"
    )
    colors = np.require(appearance.colors, np.uint8, ["C", "W"])
    if isinstance(shape, Mesh):
        geometry = vertices, shape.faces, shape.surface.normals
        textures = _pack_textures(appearance)
        draw_colored_mesh(*geometry, colors, *textures, settings.crop, camera, *buffers)
    else:
        draw_colored_points(vertices, point_radius, colors, settings.crop, camera, *buffers)
    return Image.fromarray(samples).reduce(2)  # averages with premultiplied alpha


def fill_background(image: Image.Image, gray_level: int) -> Image.Image:
    """Return the RGBA `image` as RGB, over a background of `gray_level` from 0 to 255."""
    background = Image.new("RGB", image.size, (gray_level,) * 3)
    background.paste(image, mask=image)
    return background


def _pack_textures(appearance: Appearance) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Convert `appearance` to the four texture arguments of `draw_colored_mesh`.

    Returns `uv`, `texture_indices`, `texture_table` and `texels`.
    """
    sizes = np.array([texture.shape[:2] for texture in appearance.textures], np.int64)
    texel_counts = sizes.reshape(-1, 2).prod(axis=1)
    texels = [texture.reshape(-1, 3) for texture in appearance.textures]
    return (
        np.require(appearance.uv, np.float32, ["C", "W"]),
        np.require(appearance.texture_indices, np.int32, ["C", "W"]),
        np.column_stack([sizes.reshape(-1, 2), np.cumsum(texel_counts) - texel_counts]),
        np.concatenate([np.empty((0, 3), np.uint8), *texels]),
    )


def _normalize_vertices(shape: Shape, settings: ViewSettings) -> tuple[np.ndarray, float]:
    """Return the vertices (V, 3) of `shape` scaled into the unit sphere, and the point radius.

    The radius is 0 for a mesh, and otherwise `settings.point_radius` or a default.
    """
    vertices = shape.vertices - shape.compute_centroid()
    bounding_radius = np.sqrt(np.einsum("vd,vd->v", vertices, vertices).max())
    if not 0 < bounding_radius < np.inf:
        raise FormatError(
            "coordinates are too large or too small to render: expected a positive, finite "
            f"bounding radius, got {bounding_radius}"
        )
    vertices /= bounding_radius
    if isinstance(shape, Mesh):
        return vertices, 0.0
    # The default radius is about the smallest that leaves no holes in a uniformly sampled surface.
    point_radius = settings.point_radius or min(1.4 / np.sqrt(len(vertices)), 0.1)
    vertices *= 1 - point_radius
    return vertices, point_radius


def _select_cameras(shape: Shape, settings: ViewSettings, only: np.ndarray | None) -> np.ndarray:
    axes = _get_camera_axes(settings.views, shape.up if settings.up == "auto" else settings.up)
    return axes if only is None else axes[only]


@cache
def _get_camera_axes(view_count: int, up_axis: str) -> np.ndarray:
    """Return the axes (view_count, 3, 3) of the cameras, rotated to `up_axis`.

    Rotating the cameras is cheaper than rotating the shape.
    """
    return compute_camera_axes(view_count) @ ROTATIONS_TO_Z_UP[up_axis]


def _convert_to_source_type(shape: Shape, settings: ViewSettings) -> Shape:
    """Return `shape` as the type of input that the model was trained on, or raise FormatError."""
    if settings.source == "images":
        raise FormatError(
            "the model was trained on pre-rendered views: expected images, "
            f"got a {'mesh' if isinstance(shape, Mesh) else 'point cloud'}"
        )
    if settings.source == "meshes" and isinstance(shape, PointCloud):
        raise FormatError(
            t"the model expects a mesh, got a point cloud; use a model trained on points, "
            t"which accepts both: {Option('params', 'modelnet40-points')}, or train one with "
            t"{Option('points', 1024)}"
        )
    return sample_points(shape, settings.points) if settings.points else shape
