"""Colored views: textures sampled per pixel, occlusion and framing."""

import numpy as np

from gluon_car import ViewSettings, render
from gluon_car.rendering.cameras import CAMERA_DISTANCE, FOCAL_LENGTH, compute_camera_axes
from gluon_car.rendering.renderer import fill_background, render_color_view
from gluon_car.shapes import synthetic
from gluon_car.shapes.appearance import WHITE, attach_appearance
from gluon_car.shapes.structures import make_cloud, make_mesh
from tests.support.textured_gltf import BLUE, GREEN, RED, YELLOW

RIGHT, UP, BACK = compute_camera_axes(1)[0]
SETTINGS = ViewSettings(views=1, image_size=100)
QUAD_FACES = np.array([[0, 1, 2], [0, 2, 3]])
QUAD_UV = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def create_textured_square(right, texture, repeat_count=1):
    vertices = (2 * QUAD_UV - 1) @ np.array([right, UP])
    mesh, uv = make_mesh(vertices, QUAD_FACES), repeat_count * QUAD_UV[QUAD_FACES]
    return attach_appearance(mesh, vertices, QUAD_FACES, WHITE, uv, 0, [np.uint8(texture)])


def render_primaries(shape):
    """Return the RGB view of `shape` with each channel thresholded to 0 or 255."""
    return 255 * (np.asarray(fill_background(render_color_view(shape, SETTINGS), 0)) > 100)


def test_texture_is_upright_and_sampled_within_faces():
    pixels = render_primaries(create_textured_square(RIGHT, [[RED, GREEN], [BLUE, YELLOW]]))
    np.testing.assert_array_equal(pixels[30::40, 30::40], [[RED, GREEN], [BLUE, YELLOW]])


def test_texture_repeats():
    pixels = render_primaries(create_textured_square(RIGHT, [[RED, GREEN]], repeat_count=2))
    np.testing.assert_array_equal(pixels[50, [25, 42, 58, 75]], [RED, GREEN, RED, GREEN])


def test_texture_coordinates_are_perspective_correct():
    right = 0.6 * RIGHT + 0.8 * BACK
    pixels = render_primaries(create_textured_square(right, [[RED, RED, RED, GREEN]]))
    boundary = 0.5 * right / 2**0.5  # u = 0.75, in the unit sphere
    expected_column = 50 + 50 * FOCAL_LENGTH * (boundary @ RIGHT) / (
        CAMERA_DISTANCE - boundary @ BACK
    )
    assert abs(pixels[50, :, 1].argmax() - expected_column) <= 1


def test_nearest_face_or_point_is_visible_in_either_order():
    square = (2 * QUAD_UV - 1) @ np.array([RIGHT, UP])
    for sign, expected_color in ((1, RED), (-1, BLUE)):
        vertices = np.concatenate([square + sign * BACK, square - sign * BACK])
        faces = np.concatenate([QUAD_FACES, QUAD_FACES + 4])
        colors = np.uint8([RED, RED, BLUE, BLUE])
        mesh = attach_appearance(make_mesh(vertices, faces), vertices, faces, colors[:, None])
        points = np.array([sign * BACK, -sign * BACK])
        cloud = attach_appearance(make_cloud(points), points, None, colors[1:3])
        for shape in (mesh, cloud):
            assert tuple(render_primaries(shape)[50, 50]) == expected_color


def test_color_view_has_gray_silhouette_and_gray_view_ignores_color():
    chair = synthetic.generate_shape("chair", "arm", 0)
    red_chair = attach_appearance(chair, chair.vertices, chair.faces, np.uint8(RED))
    settings = ViewSettings(views=12, image_size=64, crop=True)
    gray_views = render(chair, settings)
    np.testing.assert_array_equal(render(red_chair, settings), gray_views)
    alpha = np.asarray(render_color_view(red_chair, settings, 1))[..., 3]
    np.testing.assert_array_equal(alpha > 0, gray_views[1, 0] < 255)
