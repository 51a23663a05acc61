"""Camera rigs and rasterized pixels, checked against analytically computed values."""

import numpy as np
import pytest

from gluon_car import ViewSettings, render
from gluon_car.base.errors import FormatError
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP, compute_camera_axes, compute_viewpoints
from gluon_car.shapes import synthetic
from gluon_car.shapes.structures import make_cloud, make_mesh, replace_vertices, sample_points

RIGHT, UP, BACK = compute_camera_axes(1)[0]
QUAD_FACES = np.array([[0, 1, 2], [0, 2, 3]])
CHAIR = synthetic.generate_shape("chair", "arm", 0)


def create_square(right, up):
    return np.array([-right - up, right - up, right + up, up - right])


def test_12_cameras_lie_on_elevated_circle():
    np.testing.assert_allclose(
        compute_viewpoints(12)[[0, 3]], [[0, -(0.75**0.5), 0.5], [0.75**0.5, 0, 0.5]], atol=1e-12
    )


def test_20_cameras_lie_on_dodecahedron():
    viewpoints, phi = compute_viewpoints(20), (1 + 5**0.5) / 2
    expected = {
        0: (1, -1, 1),
        1: (1, -1, -1),
        8: (1 / phi, 0, phi),
        13: (0, -phi, -1 / phi),
        17: (phi, 1 / phi, 0),
    }
    for index, camera in expected.items():
        np.testing.assert_allclose(viewpoints[index] * 3**0.5, camera, atol=1e-12)
    assert (np.isclose(viewpoints @ viewpoints.T, 5**0.5 / 3).sum(axis=1) == 3).all()


def test_square_facing_camera_has_expected_size_and_shade():
    # With corners at radius 1 its half side is 1/sqrt(2), seen from 3 at focal length sqrt(8):
    # 2/3 of the half image, or 32 of 48 pixels. Its shade is 0.3 + 0.6.
    image = render(make_mesh(create_square(RIGHT, UP) * 5 + 100, QUAD_FACES), ViewSettings(1, 96))[
        0, 0
    ]
    expected = np.full((96, 96), 255)
    expected[16:80, 16:80] = 229
    np.testing.assert_array_equal(image, expected)


def test_edges_are_antialiased():
    # At 100 px the edge falls at 16.67, so one of the pixel's two sample columns is covered.
    image = render(make_mesh(create_square(RIGHT, UP), QUAD_FACES), ViewSettings(1, 100))[0, 0]
    assert image[50, 15:18].tolist() == [255, (255 + 229) // 2, 229]


@pytest.mark.parametrize("faces", [QUAD_FACES, QUAD_FACES[:, ::-1]])
def test_tilted_square_has_expected_shade_depth_and_normal(faces):
    # Tilted back by 60 degrees, so its normal is 0.5 toward the camera and 0.866 upward.
    tilted_up = 0.5 * UP - 0.75**0.5 * BACK
    shade, depth, normal = render(
        make_mesh(create_square(RIGHT, tilted_up), faces), ViewSettings(1, 128, "geometry")
    )[0]
    assert shade[64, 64] == round(255 * 0.6)
    assert normal[64, 64] == round(127.5 + 127 * 0.75**0.5)
    assert depth[63:65, 64].mean() == pytest.approx(
        255 * (1 / 2 - 1 / 3) / (1 / 2 - 1 / 4), abs=1.5
    )
    assert depth[52, 64] > depth[76, 64]
    widths = (shade < 255).sum(axis=1)
    near, far = 3 - (3 / 8) ** 0.5, 3 + (3 / 8) ** 0.5
    assert widths.max() == pytest.approx(128 * 2 / near, abs=2)
    assert widths[widths > 0].min() == pytest.approx(128 * 2 / far, abs=2)


def test_depth_test_is_independent_of_face_order():
    front, behind = (
        create_square(RIGHT, 0.5 * UP - 0.75**0.5 * BACK) * 0.3 + BACK,
        create_square(RIGHT, UP),
    )
    vertices, faces = np.concatenate([front, behind]), np.concatenate([QUAD_FACES, QUAD_FACES + 4])
    images = [
        render(make_mesh(vertices, ordered_faces), ViewSettings(1, 64))[0, 0]
        for ordered_faces in (faces, faces[::-1])
    ]
    assert (images[0][32, 32], images[0][20, 20]) == (153, 229)
    np.testing.assert_array_equal(*images)


def test_images_are_neither_mirrored_nor_upside_down():
    marker = create_square(RIGHT, UP) * 0.1 + 2 * RIGHT + 2 * UP
    mesh = make_mesh(
        np.concatenate([create_square(RIGHT, UP), marker]),
        np.concatenate([QUAD_FACES, QUAD_FACES + 4]),
    )
    rows, columns = np.nonzero(render(mesh, ViewSettings(1, 64))[0, 0] < 255)
    assert columns[rows.argmin()] > 48 and rows.min() < 16


@pytest.mark.parametrize("seed", range(5))
def test_adjacent_faces_leave_no_cracks(seed):
    from scipy.spatial import Delaunay

    interior_points = np.random.default_rng(seed).uniform(-1, 1, (3000, 2))
    planar_points = np.concatenate([[[-1, -1], [1, -1], [1, 1], [-1, 1]], interior_points])
    mesh = make_mesh(planar_points @ np.stack([RIGHT, UP]), Delaunay(planar_points).simplices)
    assert (render(mesh, ViewSettings(1, 96))[0, 0, 16:80, 16:80] == 229).all()


def test_centroid_is_independent_of_tessellation():
    mesh = make_mesh(
        np.concatenate([create_square(RIGHT, UP), [0.9 * RIGHT + 0.9 * UP]]),
        np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]]),
    )
    np.testing.assert_allclose(mesh.compute_centroid(), 0, atol=1e-12)


@pytest.mark.parametrize("up", ROTATIONS_TO_Z_UP)
def test_up_axis_setting_undoes_rotation(up):
    assert np.linalg.det(ROTATIONS_TO_Z_UP[up]) == 1
    assert ROTATIONS_TO_Z_UP[up][2, "xyz".index(up[-1])] == (-1 if up[0] == "-" else 1)
    rotated_views = render(
        replace_vertices(CHAIR, CHAIR.vertices @ ROTATIONS_TO_Z_UP[up]), ViewSettings(20, 32, up=up)
    )
    assert np.abs(rotated_views - render(CHAIR, ViewSettings(20, 32)).astype(int)).mean() < 0.01


def test_points_are_spheres_shaded_by_depth():
    cloud = make_cloud(np.array([RIGHT + BACK, -RIGHT - BACK]))
    image = render(cloud, ViewSettings(1, 200, point_radius=0.1))[0, 0]
    for half, depth in ((image[:, 100:], 3 - 0.9 / 2**0.5), (image[:, :100], 3 + 0.9 / 2**0.5)):
        darkest = 255 * 0.9 * (depth - 0.1 - 2) / 2
        assert half.min() == pytest.approx(darkest, abs=1.5)
        assert (half < (255 + darkest) / 2).sum() == pytest.approx(
            np.pi * (0.1 * 8**0.5 * 100 / depth) ** 2, rel=0.1
        )


def test_crop_fills_each_view():
    for view in render(CHAIR, ViewSettings(12, 100, crop=True))[:, 0]:
        assert max(
            np.ptp(coordinates) + 1 for coordinates in np.nonzero(view < 255)
        ) == pytest.approx(90, abs=2)


def test_point_source_samples_mesh_by_area():
    mesh = make_mesh(
        np.concatenate([create_square(RIGHT, UP), create_square(RIGHT, UP) * 3 + 9 * BACK]),
        np.concatenate([QUAD_FACES, QUAD_FACES + 4]),
    )
    assert (sample_points(mesh, 1000).vertices @ BACK > 1).sum() == 900
    settings = ViewSettings(2, 32, source="points", points=500)
    np.testing.assert_array_equal(
        render(CHAIR, settings), render(sample_points(CHAIR, 500), settings)
    )


def test_mesh_source_rejects_point_cloud():
    with pytest.raises(FormatError, match="model trained on points"):
        render(sample_points(CHAIR, 100), ViewSettings(source="meshes"))


def test_views_are_independent_of_cpu_count(monkeypatch):
    images = []
    for cpu_count in (1, 5):
        monkeypatch.setattr(
            "gluon_car.rendering.renderer.get_cpu_count", lambda cpu_count=cpu_count: cpu_count
        )
        images.append(render(CHAIR, ViewSettings(12, 48, "geometry")))
    np.testing.assert_array_equal(*images)
