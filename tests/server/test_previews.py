"""The viewer's geometry: its layout, colors, decimation and cache."""

import io

import numpy as np
import pytest
from PIL import Image

from gluon_car.server.services import previews
from gluon_car.shapes.structures import make_mesh
from gluon_car.shapes.triangulation import revolve_profile
from tests.support.textured_gltf import BLUE, RED, write_texture, write_textured_gltf


def decode_geometry(data):
    """Parse `data` from `encode_viewer_geometry` into vertices, faces, RGB colors and textures.

    Each texture is given as its face count and its first pixel.
    """
    stream = io.BytesIO(data)
    vertex_count, face_count = np.frombuffer(stream.read(8), "<u4").tolist()
    vertices = np.frombuffer(stream.read(12 * vertex_count), "<f4").reshape(-1, 3)
    faces = np.frombuffer(stream.read(12 * face_count), "<u4").reshape(-1, 3)
    colors = np.frombuffer(stream.read(4 * vertex_count), np.uint8).reshape(-1, 4)[:, :3]
    stream.read(8 * vertex_count)
    textures = []
    while header := stream.read(8):
        count, byte_count = np.frombuffer(header, "<u4").tolist()
        textures.append((count, Image.open(io.BytesIO(stream.read(byte_count))).getpixel((0, 0))))
    return vertices, faces, colors, textures


@pytest.fixture
def subprocess_calls(monkeypatch):
    """The arguments of each `run_in_subprocess` call, which is patched to run in this process."""
    calls = []

    def record_call(function, *arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(previews, "run_in_subprocess", record_call)
    return calls


def test_preview_is_cached_until_its_texture_changes(tmp_path, subprocess_calls):
    path = write_textured_gltf(tmp_path / "a.gltf", "t.png")

    def load_textures():
        return decode_geometry(previews.load_viewer_geometry(path, np.eye(3), tmp_path))[3]

    assert load_textures() == load_textures() == []
    for color in (RED, BLUE):
        write_texture(tmp_path / "t.png", [[color]])
        assert load_textures() == load_textures() == [(2, color)]
    assert len(subprocess_calls) == 3


def test_preview_without_library_root_has_only_geometry(tmp_path, subprocess_calls):
    write_texture(tmp_path / "t.png", [[RED]])
    path = write_textured_gltf(tmp_path / "a.gltf", "t.png")
    assert len(previews.load_viewer_geometry(path, np.eye(3))) == 8 + 12 * (4 + 2)


def test_large_mesh_is_decimated(monkeypatch):
    monkeypatch.setattr(previews, "_MAX_FACES", 500)
    mesh = make_mesh(*revolve_profile([(1, z) for z in np.linspace(0, 2, 50)], 100))
    geometry = previews.encode_viewer_geometry(previews.simplify_shape(mesh))
    vertices, faces, _, _ = decode_geometry(geometry)
    assert 200 < len(faces) <= 500 and faces.max() == len(vertices) - 1


def test_distances_map_to_color_stops_within_shared_bounds():
    mesh = make_mesh(np.eye(3), np.array([[0, 1, 2]]))
    bounds = np.array([[-3, -4, 0], [3, 4, 0]])
    geometry = previews.encode_distance_preview(mesh, np.array([0, 1, 7]), 3, bounds)
    vertices, _, colors, _ = decode_geometry(geometry)
    np.testing.assert_allclose(vertices, np.eye(3) / 5)
    expected_colors = [previews.DISTANCE_COLORS[index] for index in (0, 1, 3)]
    assert [f"#{color.tobytes().hex()}" for color in colors] == expected_colors
