"""Upright orientation estimation and the up-axis prior."""

import numpy as np
import pytest
import trimesh

from gluon_car import Index, build_index
from gluon_car.encoders.upright_orientation import (
    UP_AXIS_HYPOTHESES,
    UpAxisPrior,
    compute_up_axis_likelihoods,
    estimate_upright_rotation,
    find_nearest_up_axis,
)
from gluon_car.geometry.canonical_pose import estimate_symmetry_frame, sample_normalized_surface
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from gluon_car.shapes import synthetic
from gluon_car.shapes.formats.off import write_off
from gluon_car.shapes.structures import (
    attach_metadata,
    make_cloud,
    make_mesh,
    replace_vertices,
    sample_points,
)
from tests.support.helpers import create_random_rotation

CHAIR = synthetic.generate_shape("chair", "arm", 1)


def rotate_to_up_axis(shape, up):
    return replace_vertices(shape, shape.vertices @ ROTATIONS_TO_Z_UP[up])


def create_cube():
    box = trimesh.creation.box()
    return make_mesh(box.vertices, box.faces)


@pytest.mark.parametrize("seed", range(6))
def test_symmetry_frame_is_rotation_equivariant(seed):
    rotation = create_random_rotation(np.random.default_rng(seed))
    chair = synthetic.generate_shape("chair", "arm", seed)
    axes, is_axis_aligned = estimate_symmetry_frame(
        *sample_normalized_surface(replace_vertices(chair, chair.vertices @ rotation))
    )
    assert np.abs(axes @ rotation[2]).max() > 0.995 and not is_axis_aligned
    np.testing.assert_allclose(axes @ axes.T, np.eye(3), atol=1e-6)


@pytest.mark.parametrize("as_cloud", [False, True])
def test_most_randomly_rotated_shapes_are_oriented_upright(as_cloud):
    rng, is_upright = np.random.default_rng(0), []
    for subcategory in synthetic.SUBCATEGORIES:
        shape, rotation = synthetic.generate_shape(*subcategory, 0), create_random_rotation(rng)
        shape = sample_points(shape, 2000) if as_cloud else shape
        estimate = estimate_upright_rotation(
            replace_vertices(shape, shape.vertices @ rotation * 1e4 + 5e6), UpAxisPrior()
        )
        assert np.linalg.det(estimate) == pytest.approx(1)  # never a reflection
        is_upright.append(estimate[2] @ rotation[2] > 0.95)
    # Measured: 11 of 16 meshes and 10 clouds. Shelves and biplanes fail; chance would give 3.
    assert np.mean(is_upright) > 0.5


@pytest.mark.parametrize("up", ["y", "z"])
def test_chair_geometry_overrides_the_format_prior(up):
    for suffix in (".off", ".obj", ".stl"):
        assert (
            find_nearest_up_axis(
                estimate_upright_rotation(rotate_to_up_axis(CHAIR, up), UpAxisPrior(suffix))
            )
            == up
        )


def test_prior_determines_up_axis_of_symmetric_shape():
    assert (
        find_nearest_up_axis(estimate_upright_rotation(create_cube(), UpAxisPrior(".obj"))) == "y"
    )
    assert (
        find_nearest_up_axis(estimate_upright_rotation(create_cube(), UpAxisPrior(".stl"))) == "z"
    )
    assert (
        find_nearest_up_axis(
            estimate_upright_rotation(attach_metadata(create_cube(), "y"), UpAxisPrior(".stl"))
        )
        == "y"
    )
    likelihoods = np.array(
        [
            compute_up_axis_likelihoods(
                rotate_to_up_axis(synthetic.generate_shape(*subcategory, 0), "-x")
            )
            for subcategory in synthetic.SUBCATEGORIES
        ]
    )
    prior = UpAxisPrior(".stl", likelihoods)
    assert (
        UP_AXIS_HYPOTHESES[prior.estimate_probabilities(has_declared_up_axis=False).argmax()]
        == "-x"
    )
    assert find_nearest_up_axis(estimate_upright_rotation(create_cube(), prior)) == "-x"


@pytest.mark.parametrize(
    "points", [[[0, 0, 0], [1, 0, 0]], np.outer(range(50), [1, 2, 3]), np.eye(3) * 1e-100]
)
def test_degenerate_clouds_get_a_valid_rotation(points):
    rotation = estimate_upright_rotation(make_cloud(np.array(points, float)), UpAxisPrior())
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-6)


def test_index_learns_and_persists_the_up_axis_prior(tmp_path):
    library, index_directory = tmp_path / "library", tmp_path / "index"
    library.mkdir()
    for seed in range(8):
        chair = rotate_to_up_axis(synthetic.generate_shape("chair", "arm", seed), "x")
        (library / f"{seed}.off").write_bytes(write_off(chair))
    build_index(library, index_directory)
    (library / "cube.off").write_bytes(write_off(create_cube()))
    build_index(library, index_directory)
    assert [row.up for row in Index(index_directory).label(["chair"])] == ["x"] * 9
