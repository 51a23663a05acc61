"""The linear-time comparison of large meshes, on small ones with a lowered threshold."""

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from gluon_car.geometry import tolerances
from gluon_car.geometry.comparison.large_meshes import LargeMesh, compare_large_meshes
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.shapes.structures import make_mesh
from tests.support import mesh_variants, parts
from tests.support.mesh_variants import make_transformed_shape

RING = parts.make_free_form_ring(20_000)


@pytest.fixture(autouse=True, scope="module")
def low_face_count_threshold():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tolerances, "LARGE_MESH_FACE_COUNT", 100)
        yield


@settings(max_examples=12, deadline=None, derandomize=True)
@given(seed=st.integers(0, 99), scale=st.sampled_from([1, 1.001, 25.4]), is_mirrored=st.booleans())
def test_same_triangles_are_matched_in_any_pose_and_order(seed, scale, is_mirrored):
    copy = make_transformed_shape(
        (RING[0] * [-scale if is_mirrored else scale, scale, scale], RING[1]), seed
    )
    result = compare_large_meshes(make_mesh(*RING), copy)
    expected = "mirrored" if is_mirrored else "identical" if scale == 1 else "scaled"
    assert (result.relation, result.scale) == (expected, pytest.approx(scale))
    registered = trimesh.transform_points(copy.vertices, result.matrix)
    assert np.sort(registered, axis=0) == pytest.approx(np.sort(RING[0], axis=0), abs=1e-6)


def test_local_edit_returns_different_and_inconclusive_pair_returns_none():
    rng, ring = np.random.default_rng(0), make_mesh(*RING)
    for edit in (mesh_variants.add_dent, mesh_variants.add_stud):
        edited = make_transformed_shape(edit(RING, rng))
        assert (
            compare_large_meshes(ring, edited) == compare_large_meshes(edited, ring) == "different"
        )
    for other in ((RING[0], RING[1][1:]), parts.make_free_form_ring(15_000)):
        assert compare_large_meshes(ring, make_mesh(*other)) is None
        assert compare_large_meshes(make_mesh(*other), ring) is None


def test_reflection_of_symmetric_surface_is_not_classified_as_mirrored():
    vertices, faces = parts.make_part(parts.make_plate)
    result = compare_large_meshes(
        make_mesh(vertices, faces), make_mesh(vertices * [1, 1, -1], faces)
    )
    assert result is None or result.relation == "identical"


def test_sampled_tessellation_error_is_not_underestimated(monkeypatch):
    monkeypatch.setattr(tolerances, "TESSELLATION_SHELL_FACE_COUNT", 1500)
    expected = PreparedSurface(make_mesh(*RING)).tessellation
    errors = LargeMesh(make_mesh(*RING)).estimate_tessellation_errors()
    assert 0.8 < errors[0] / expected.relative_error < 5
    assert errors[1] == pytest.approx(expected.mean_chord_error, rel=0.4)
    moved_errors = LargeMesh(make_transformed_shape(RING)).estimate_tessellation_errors()
    assert moved_errors == pytest.approx(errors, rel=0.01)
