"""Pose invariance of the oriented bounding box and the moment invariants."""

import numpy as np
import pytest
import trimesh

from gluon_car.geometry.moments import compute_moment_invariants
from gluon_car.geometry.oriented_bounding_box import compute_obb_extents
from gluon_car.shapes.structures import make_cloud, make_mesh, replace_vertices
from tests.support.helpers import create_random_rotation


def from_trimesh(mesh):
    return make_mesh(mesh.vertices, mesh.faces)


def transform_shape(shape, seed):
    rng = np.random.default_rng(seed)
    return replace_vertices(
        shape, shape.vertices @ create_random_rotation(rng) + rng.normal(0, 100, 3)
    )


SHAPES_AND_EXTENTS = {
    "cube": (from_trimesh(trimesh.creation.box()), [1, 1, 1]),
    "nut": (from_trimesh(trimesh.creation.annulus(1, 2, 1, 6)), [4, 12**0.5, 1]),
    "fine rod": (from_trimesh(trimesh.creation.cylinder(1, 3, 5000)), [3, 2, 2]),
    "flat": (make_mesh(np.diag([3, 4, 0]), np.array([[0, 1, 2]])), [4, 3, 0]),
    "line": (make_cloud(np.array([[0, 0, 0], [3, 4, 0]])), [5, 0, 0]),
}


@pytest.mark.parametrize("name", SHAPES_AND_EXTENTS)
def test_obb_extents_are_correct_in_every_pose(name):
    shape, expected_extents = SHAPES_AND_EXTENTS[name]
    for seed in range(4):
        assert compute_obb_extents(transform_shape(shape, seed)) == pytest.approx(
            expected_extents, abs=1e-3
        )


@pytest.mark.parametrize("seed", range(8))
def test_obb_and_moments_are_invariant_to_pose_subdivision_and_repeated_faces(seed):
    vertices, faces = np.random.default_rng(seed).normal(size=(30, 3)), np.arange(30).reshape(-1, 3)
    mesh = make_mesh(vertices, faces)
    vertices, faces = trimesh.remesh.subdivide(vertices, faces)
    duplicate = transform_shape(make_mesh(vertices, np.concatenate([faces, faces[:5, ::-1]])), seed)
    assert compute_obb_extents(duplicate) == pytest.approx(compute_obb_extents(mesh))
    assert compute_moment_invariants(duplicate) == pytest.approx(compute_moment_invariants(mesh))
