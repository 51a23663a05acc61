"""Appearances: their alignment with filtered geometry, texture lookup and limits, and glTF."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gluon_car.shapes import file_access, read_colored_shape, read_shape, textures
from gluon_car.shapes.appearance import attach_appearance, quantize_colors
from gluon_car.shapes.structures import make_cloud, make_mesh, sample_points
from tests.shapes.test_gltf import GlbBuilder
from tests.support.prism import VERTICES
from tests.support.textured_gltf import BLUE, RED, write_texture, write_textured_gltf
from tests.support.writers import encode_zip


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(0, 11)] * 3), max_size=30), st.sets(st.integers(3, 11)))
def test_colors_stay_aligned_with_filtered_faces_and_points(face_list, invalid_indices):
    vertices, faces = VERTICES.copy(), np.array([*face_list, (0, 1, 2)])
    vertices[list(invalid_indices)] = np.nan
    colors = np.uint8(80 * VERTICES)
    mesh = attach_appearance(make_mesh(vertices, faces), vertices, faces, colors[faces])
    np.testing.assert_array_equal(mesh.appearance.colors, 80 * mesh.vertices[mesh.faces])
    cloud = sample_points(attach_appearance(make_cloud(vertices), vertices, None, colors), 5)
    np.testing.assert_array_equal(cloud.appearance.colors, 80 * cloud.vertices)


@pytest.mark.parametrize(("level", "is_colored"), [(1, False), (0.6, False), (0.1, True)])
def test_uniform_light_gray_gives_no_appearance(level, is_colored):
    cloud = attach_appearance(make_cloud(VERTICES), VERTICES, None, quantize_colors([level] * 3))
    assert (cloud.appearance is not None) == is_colored


@pytest.mark.parametrize(
    ("uri", "location"),
    [
        ("a%20b.png", "models/a b.png"),
        ("../shared/t.png", "shared/t.png"),
        ("C:\\Users\\author\\t.png", "textures/t.png"),
        ("T.PNG", "models/t.png"),
    ],
)
def test_texture_is_found_listed_and_read_only_on_request(tmp_path, uri, location):
    texture_path = write_texture(tmp_path / location, [[RED, BLUE]])
    path = write_textured_gltf(tmp_path / "models/a.gltf", uri)
    shape = read_colored_shape(path, tmp_path)
    np.testing.assert_array_equal(shape.appearance.textures, [[[RED, BLUE]]])
    np.testing.assert_array_equal(shape.appearance.uv, shape.vertices[shape.faces][..., :2])
    (referenced_path,) = file_access.list_referenced_files(path)
    assert texture_path.samefile(referenced_path) and texture_path.samefile(shape.texture_paths[-1])
    assert read_shape(path).appearance is None


def test_texture_is_read_from_archive(tmp_path):
    paths = (
        write_textured_gltf(tmp_path / "a.gltf", "t.png"),
        write_texture(tmp_path / "t.png", [[RED]]),
    )
    (tmp_path / "kit.zip").write_bytes(
        encode_zip({f"b/{path.name}": path.read_bytes() for path in paths})
    )
    assert read_colored_shape(tmp_path / "kit.zip").appearance.textures[0].tolist() == [[list(RED)]]


@pytest.mark.parametrize(
    "uri", ["../outside.png", "{}/outside.png", "link.png", "link/outside.png"]
)
def test_texture_outside_library_is_not_read(tmp_path, uri):
    write_texture(tmp_path / "outside.png", [[RED]])
    path = write_textured_gltf(tmp_path / "library/a.gltf", uri.format(tmp_path))
    (path.parent / "link.png").symlink_to(tmp_path / "outside.png")
    (path.parent / "link").symlink_to(tmp_path)
    assert read_colored_shape(path, path.parent).appearance is None
    assert read_colored_shape(path, tmp_path).appearance is not None


def test_missing_corrupt_or_oversized_texture_is_ignored(tmp_path, monkeypatch):
    path, texture_path = write_textured_gltf(tmp_path / "a.gltf", "t.png"), tmp_path / "t.png"

    def assert_uncolored():
        shape = read_colored_shape(path)
        assert len(shape.faces) == 2 and shape.appearance is None
        assert texture_path in shape.texture_paths

    assert_uncolored()
    noise = np.random.default_rng(0).integers(0, 256, (20, 20, 3))
    texture_path.write_bytes(write_texture(texture_path, noise).read_bytes()[:300])
    assert_uncolored()
    write_texture(texture_path, noise)
    monkeypatch.setattr(textures, "MAX_DECODED_PIXELS", 399)
    assert_uncolored()


def test_large_texture_is_downscaled(tmp_path):
    write_texture(tmp_path / "t.png", [[RED] * 3000])
    shape = read_colored_shape(write_textured_gltf(tmp_path / "a.gltf", "t.png"))
    assert shape.appearance.textures[0].shape == (1, textures.MAX_TEXTURE_SIDE, 3)


def test_gltf_texture_transform_is_applied(tmp_path):
    write_texture(tmp_path / "t.png", [[RED]])
    transform = {"offset": [0, 1], "rotation": np.pi / 2, "scale": [0.5, 0.5]}
    path = write_textured_gltf(
        tmp_path / "a.gltf", "t.png", extensions={"KHR_texture_transform": transform}
    )
    shape = read_colored_shape(path)
    x, y, _ = shape.vertices[shape.faces].T
    np.testing.assert_allclose(shape.appearance.uv.T, [(1 - y) / 2, x / 2], atol=1e-6)


def test_gltf_linear_colors_match_corners_of_reflected_instances(tmp_path):
    builder = GlbBuilder()
    builder.attributes["COLOR_0"] = builder.add_accessor(VERTICES[:, [2, 2, 2]])
    builder.primitive["material"] = 0
    builder.json["materials"] = [{"pbrMetallicRoughness": {"baseColorFactor": [1, 0.2159, 0, 1]}}]
    builder.nodes.append({"mesh": 0, "scale": [-1, 1, 1]})
    builder.json["scenes"] = [{"nodes": [0, 1]}]
    builder.write_and_read(tmp_path)
    shape = read_colored_shape(tmp_path / "a.glb")
    expected_colors = shape.vertices[shape.faces][..., 2:] * [255, 128, 0]
    np.testing.assert_array_equal(shape.appearance.colors, expected_colors)


def test_invalid_gltf_material_is_ignored(tmp_path):
    builder = GlbBuilder()
    builder.primitive["material"] = 7
    builder.write_and_read(tmp_path)
    assert read_colored_shape(tmp_path / "a.glb").appearance is None
