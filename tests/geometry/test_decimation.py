"""Decimation by vertex clustering."""

import numpy as np
import pytest

from gluon_car.geometry.decimation import decimate_mesh
from gluon_car.shapes.appearance import attach_appearance
from gluon_car.shapes.structures import attach_metadata, make_mesh
from gluon_car.shapes.triangulation import revolve_profile

ANGLES = np.linspace(0.01, np.pi - 0.01, 100)
SPHERE = make_mesh(*revolve_profile(list(zip(np.sin(ANGLES), -np.cos(ANGLES), strict=True)), 200))


def test_decimation_keeps_surface_metadata_and_colors():
    is_upper = SPHERE.vertices[SPHERE.faces][..., 2:] > 0
    colors = np.where(is_upper, np.uint8([255, 0, 0]), np.uint8([0, 0, 255]))
    mesh = attach_metadata(attach_appearance(SPHERE, SPHERE.vertices, SPHERE.faces, colors), "y", 2)
    result = decimate_mesh(mesh, 2000)
    assert 1000 < len(result.faces) <= 2000 and (result.up, result.unit) == ("y", 2)
    assert result.surface.areas.sum() == pytest.approx(4 * np.pi, 0.03)
    heights = result.vertices[result.faces][..., 2]
    assert (result.appearance.colors[heights > 0.2] == [255, 0, 0]).all()
    assert (result.appearance.colors[heights < -0.2] == [0, 0, 255]).all()


def test_small_mesh_is_unchanged():
    assert decimate_mesh(SPHERE, len(SPHERE.faces)) is SPHERE


def test_separate_small_faces_are_subsampled():
    vertices = np.random.default_rng(0).random((5000, 1, 3)) + 1e-4 * np.eye(3)
    mesh = make_mesh(vertices.reshape(-1, 3), np.arange(15000).reshape(-1, 3))
    assert len(decimate_mesh(mesh, 50).faces) == 50
