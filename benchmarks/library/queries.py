"""Synthetic queries generated from a Y-up mesh: rotated copies, point clouds and images."""

import numpy as np
import trimesh
from PIL import Image, ImageDraw, ImageFilter
from scipy.spatial.transform import Rotation

from gluon_car import ViewSettings, read_shape, render
from gluon_car.shapes.structures import replace_vertices

IMAGE_STYLES = ("render", "silhouette", "cluttered")
_RENDER_SIZE = 384
_IMAGE_SIZE = (640, 480)
_CAMERA_DISTANCE = 3  # in bounding box diagonals
_FOCAL_LENGTH = 330  # in pixels


def write_rotated_mesh(source_path, output_path, rng, scale_and_subdivide=False):
    """Write the mesh at a random rotation, optionally also translated, scaled and subdivided."""
    shape = read_shape(source_path)
    vertices, faces = Rotation.random(rng=rng).apply(shape.vertices), shape.faces
    if scale_and_subdivide:
        vertices += np.ptp(vertices) * rng.normal(size=3)
        vertices, faces = trimesh.remesh.subdivide(vertices * 10 ** rng.uniform(-2, 2), faces)
    trimesh.Trimesh(vertices, faces, process=False).export(output_path)


def write_point_cloud(source_path, output_path, rng, point_count, noise=0.002):
    """Write noisy samples of the whole surface, randomly rotated and scaled.

    `noise` is the standard deviation as a fraction of the bounding box diagonal.
    """
    shape = read_shape(source_path)
    mesh = trimesh.Trimesh(shape.vertices, shape.faces, process=False)
    points = trimesh.sample.sample_surface(mesh, point_count, seed=int(rng.integers(1 << 30)))[0]
    points = points + rng.normal(0, noise * mesh.scale, points.shape)
    points = Rotation.random(rng=rng).apply(points) * 10 ** rng.uniform(-1, 1)
    trimesh.PointCloud(points).export(output_path)


def write_one_sided_scan(source_path, output_path, rng, has_floor=True, noise=0.002):
    """Write what a depth camera sees of the mesh in a stable pose, from 25 to 60 degrees above.

    The floor is a square of 1.5 to 2.5 times the diagonal. The scan has a random pose and scale.
    """
    shape = read_shape(source_path)
    mesh = trimesh.Trimesh(shape.vertices, shape.faces, process=False)
    points = trimesh.sample.sample_surface(mesh, 150_000, seed=int(rng.integers(1 << 30)))[0]
    hull = mesh.convex_hull
    down = hull.face_normals[rng.choice(len(hull.faces), p=hull.area_faces / hull.area)]
    points = Rotation.align_vectors([0, 0, -1], down)[0].apply(points) / mesh.scale
    points -= [*points[:, :2].mean(axis=0), points[:, 2].min()]
    if has_floor:
        floor = rng.uniform(-0.5, 0.5, (300_000, 3)) * rng.uniform(1.5, 2.5) * [1, 1, 0]
        points = np.concatenate([points, floor])
    angles = [rng.uniform(0, 360), -rng.uniform(30, 65)]
    points = Rotation.from_euler("zx", angles, degrees=True).apply(points) - [
        0,
        0,
        _CAMERA_DISTANCE,
    ]
    pixels = np.floor(points[:, :2] / -points[:, 2:] * _FOCAL_LENGTH).astype(int) @ [1, 1 << 16]
    nearest_first = np.argsort(-points[:, 2])
    points = points[nearest_first[np.unique(pixels[nearest_first], return_index=True)[1]]]
    points += rng.normal(0, noise, points.shape)
    points = Rotation.random(rng=rng).apply(points) * mesh.scale * 10 ** rng.uniform(-1, 1)
    trimesh.PointCloud(points).export(output_path)


def write_image(source_path, output_path, rng, style):
    """Write an off-center image with random colors and azimuth, at 0 to 40 degrees of elevation."""
    shape = read_shape(source_path)
    azimuth, elevation, roll = rng.uniform([0, 0, -6], [360, 40, 6])
    if style == "silhouette":  # silhouettes are usually drawn facing the widest side
        width, _, length = np.ptp(shape.vertices, axis=0)
        azimuth, elevation = rng.uniform(-25, 25) + 90 * (length > width), elevation / 3
    rotation = Rotation.from_euler("yxz", [azimuth, elevation, roll], degrees=True)
    # Cancel the 30 degrees of elevation of the rig's single camera.
    rotation = Rotation.from_euler("x", -30, degrees=True) * rotation
    settings = ViewSettings(views=1, image_size=_RENDER_SIZE, style="geometry", up="y", crop=True)
    rotated_shape = replace_vertices(shape, rotation.apply(shape.vertices))
    shading, depth, normal_up = render(rotated_shape, settings)[0] / 255
    mask = Image.fromarray(shading < 0.96).convert("L")
    if style == "silhouette":
        foreground = np.zeros((_RENDER_SIZE, _RENDER_SIZE, 3))
        image = Image.new("RGB", _IMAGE_SIZE, "white")
    else:
        weight = np.clip(3 * depth - 1, 0, 1)[..., None]
        color = weight * rng.uniform(0.1, 1, 3) + (1 - weight) * rng.uniform(0.1, 1, 3)
        foreground = color * (0.55 * shading + 0.65 * normal_up)[..., None]
        image = _draw_cluttered_background(rng) if style == "cluttered" else _draw_gradient(rng)
    offset = rng.integers([40, 10], [216, 86]).tolist()
    image.paste(Image.fromarray((255 * foreground.clip(0, 1)).astype(np.uint8)), offset, mask)
    image.save(output_path)


def _draw_gradient(rng):
    end_colors = rng.integers(20, 255) + rng.normal(0, 18, (2, 1, 3))
    return Image.fromarray(end_colors.clip(0, 255).astype(np.uint8)).resize(_IMAGE_SIZE)


def _draw_cluttered_background(rng):
    """Return slightly blurred rectangles, ellipses and lines in desaturated colors."""

    def sample_colors(*shape):
        values = rng.uniform(40, 220, (*shape, 1)) + rng.normal(0, 25, (*shape, 3))
        return values.clip(0, 255).astype(np.uint8)

    image = Image.fromarray(sample_colors(6, 8)).resize(_IMAGE_SIZE)
    canvas = ImageDraw.Draw(image)
    primitives = (canvas.rectangle, canvas.ellipse, canvas.line)
    for index, color in enumerate(sample_colors(60)):
        top_left = rng.uniform(-40, _IMAGE_SIZE)
        box = [*top_left, *(top_left + rng.uniform(10, 130, 2))]
        primitives[index % 3](box, tuple(color.tolist()), width=4)
    return image.filter(ImageFilter.GaussianBlur(1.5))
