"""`compare`: each relation, the edits that it must detect, and its HTML report."""

import base64
import json
import re

import numpy as np
import pytest
import trimesh

from gluon_car import UserError, compare
from gluon_car.geometry.bvh import build_bvh, query_closest_points
from gluon_car.geometry.units import estimate_quantization_error
from gluon_car.reports.comparison import POINT_DTYPE
from gluon_car.shapes import synthetic
from gluon_car.shapes.structures import attach_metadata, make_cloud, make_mesh
from tests.support import mesh_variants, parts
from tests.support.helpers import invoke_cli
from tests.support.mesh_variants import compare_transformed, make_transformed_shape
from tests.support.parts import make_part


def test_bvh_distances_match_brute_force():
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(90, 3)), rng.normal(0, 2, (60, 3))
    faces = rng.permuted(np.tile(np.arange(90, dtype=np.int32), (70, 1)), axis=1)[:, :3].copy()
    closest_points = [
        trimesh.triangles.closest_point(points[faces], np.tile(query, (70, 1))) for query in queries
    ]
    expected = np.linalg.norm(closest_points - queries[:, None], axis=2).min(axis=1)
    assert query_closest_points(build_bvh(points, faces), queries, 0.0).distances == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        (parts.make_cube, {}),
        (parts.make_cube, {"pips": [1, 2, 3]}),
        (parts.make_flange, {"mark": 10}),
        (parts.make_gear, {"tooth_count": 12, "key": 5}),
        (parts.make_knob, {"bore": 8}),
        (parts.make_bracket, {}),
    ],
)
def test_duplicates_with_tied_principal_axes_are_registered(family, variant):
    mesh = make_part(family, **variant)
    for seed in range(3):
        first, second = make_mesh(*mesh), make_transformed_shape(mesh, seed)
        result = compare(first, second)
        assert (result.relation, result.scale) == ("identical", 1)
        registered = trimesh.transform_points(second.vertices, result.matrix)
        assert np.linalg.norm(registered[:, None] - first.vertices, axis=2).min(axis=1).max() < 1e-3
    subdivided = compare_transformed(mesh, mesh_variants.subdivide(mesh))
    assert (subdivided.relation, subdivided.exact) == ("remeshed", True)


@pytest.mark.parametrize(
    "family", [parts.make_shaft, parts.make_flange, parts.make_ring, parts.make_lid]
)
def test_other_tessellation_is_remeshed_in_both_orders(family):
    fine, coarse = make_part(family, 40), mesh_variants.subdivide(make_part(family, 24))
    assert (
        compare_transformed(fine, coarse).relation
        == compare_transformed(coarse, fine).relation
        == "remeshed"
    )


def test_deviation_of_polygon_from_circle_equals_chord_error():
    result = compare_transformed(make_part(parts.make_shaft, 192), make_part(parts.make_shaft, 24))
    assert result.deviation == pytest.approx(8 * (1 - np.cos(np.pi / 24)), rel=0.05)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        (parts.make_plate, {}, {"hole_count": 6}),
        (parts.make_plate, {}, {"pinhole": 0.05}),
        (parts.make_plate, {}, {"hole_offset": 0.1}),
        (parts.make_plate, {"thickness": 0.3}, {"thickness": 0.31}),
        (parts.make_cube, {"pips": [1]}, {"pips": [1], "cavity": 0.1}),
        (parts.make_flange, {"mark": 0}, {"mark": 30}),
        (parts.make_gear, {"tooth_count": 12}, {"tooth_count": 12, "missing_tooth_count": 1}),
        (parts.make_shaft, {}, {"side_count": 8}),
        (parts.make_funnel, {}, {"top": 10.3}),
        (parts.make_shaft, {}, {"groove": 0.05}),
        (parts.make_knob, {}, {"flat": 0.5}),
    ],
)
def test_small_or_internal_edit_is_detected_at_any_tessellation(family, first, second):
    for segment_count in (48, 28):
        result = compare_transformed(
            make_part(family, 48, **first), make_part(family, segment_count, **second)
        )
        assert result.relation == "different"


@pytest.mark.parametrize("shape_type", synthetic.SUBCATEGORIES[::5])
def test_small_edits_of_free_form_mesh_are_detected(shape_type):
    shape, rng = synthetic.generate_shape(*shape_type, seed=0), np.random.default_rng(0)
    mesh = shape.vertices, shape.faces
    for edit in (
        mesh_variants.add_dent,
        mesh_variants.add_stud,
        mesh_variants.stretch_longest_axis,
    ):
        assert (
            compare_transformed(
                mesh_variants.split_random_faces(mesh, rng), edit(mesh, rng)
            ).relation
            == "different"
        )
    assert (
        compare_transformed(mesh, mesh_variants.split_random_faces(mesh, rng)).relation
        == "remeshed"
    )


@pytest.mark.parametrize(("family", "flat"), [(parts.make_knob, 0.05), (parts.make_shaft, 0.005)])
def test_rotating_round_part_does_not_hide_edit_within_chord_error(family, flat):
    for seed in range(3):
        assert (
            compare_transformed(make_part(family), make_part(family, flat=flat), seed).relation
            == "different"
        )


def test_equally_coarse_spheres_must_have_equal_size():
    sphere, ellipsoid = parts.make_knob(32, 4.3, flat=0.5), parts.make_knob(32, 4.3, stretch=1.01)
    assert (
        compare_transformed(parts.to_arrays(sphere), parts.to_arrays(ellipsoid)).relation
        == "different"
    )


@pytest.mark.parametrize("size", [2, 3, 5])
def test_slight_scale_does_not_hide_edit_with_same_tessellation(size):
    uncut, cut = parts.make_knob(32, size * 1.0005), parts.make_knob(32, size, flat=0.5)
    assert compare_transformed(parts.to_arrays(uncut), parts.to_arrays(cut)).relation == "different"
    assert compare_transformed(parts.to_arrays(cut), parts.to_arrays(uncut)).relation == "different"


def test_dimple_shallower_than_chord_error_is_detected():
    dimpled = parts.make_sphere(30, 64) - parts.make_sphere(20, 64).translate([0, 3, 24.6])
    assert (
        compare_transformed(make_part(parts.make_knob), parts.to_arrays(dimpled)).relation
        == "different"
    )


def test_free_form_mesh_with_saddles_is_remeshed():
    def make_free_form(subdivisions):
        sphere = trimesh.creation.icosphere(subdivisions)
        x, y, z = sphere.vertices.T
        radii = 1 + 0.15 * np.sin(3 * y + 1) * np.cos(4 * x) + 0.1 * np.sin(5 * z)
        return sphere.vertices * radii[:, None] * [1.5, 1, 0.8], sphere.faces

    assert compare_transformed(make_free_form(4), make_free_form(3)).relation == "remeshed"


def test_deviation_of_cavity_equals_its_depth():
    result = compare_transformed(make_part(parts.make_cube), make_part(parts.make_cube, cavity=10))
    assert result.deviation == pytest.approx(15 - 5 / 3**0.5, rel=0.02)


def test_overlap_is_the_coincident_fraction_of_both_areas():
    def make_box(*extents):
        return parts.to_arrays(parts.make_box(*extents))

    # A longer box shares one end and the four sides of the shorter one.
    expected = 2 * (600 + 100 * 60) / (2 * 1200 + 100 * 60 + 100 * 66)
    short, long = make_box(60, 30, 20), make_box(66, 30, 20)
    in_place = compare(make_mesh(*short), make_mesh(long[0] + [3, 0, 0], long[1]))
    assert in_place.overlap == pytest.approx(expected, abs=0.02)
    assert compare_transformed(short, long).overlap > expected - 0.1  # the ends may be centered
    wide, narrow = make_part(parts.make_plate), make_part(parts.make_plate, bore=5)
    assert compare_transformed(wide, narrow).deviation == pytest.approx(0.5, abs=0.02)
    assert compare_transformed(short, short).overlap == 1
    assert compare_transformed(short, make_part(parts.make_knob)).overlap < 0.1


def test_missing_face_is_detected():
    vertices, faces = mesh_variants.subdivide(mesh_variants.subdivide(make_part(parts.make_cube)))
    assert compare_transformed((vertices, faces), (vertices, faces[1:])).relation == "different"


def test_only_chiral_shape_is_mirrored():
    left, right = make_part(parts.make_bracket), make_part(parts.make_bracket, 24, handedness=-1)
    assert compare_transformed(left, right).relation == "mirrored"
    enlarged = compare_transformed(left, (right[0] * 2, right[1]))
    assert (enlarged.relation, enlarged.scale) == ("mirrored", pytest.approx(2, rel=1e-4))
    vertices, faces = make_part(parts.make_plate)
    assert (
        compare_transformed((vertices, faces), (vertices * [-1, 1, 1], faces)).relation
        == "identical"
    )


def test_scale_is_named_and_declared_units_are_converted():
    vertices, faces = make_part(parts.make_bracket)
    millimeters, inches = (
        make_mesh(vertices, faces),
        make_transformed_shape((vertices / 25.4, faces)),
    )
    result = compare(inches, millimeters)
    assert (result.relation, result.units) == ("scaled", "inches to millimetres")
    assert result.scale == pytest.approx(25.4)
    assert compare_transformed((vertices, faces), (vertices * 1.001, faces)).relation == "scaled"
    with_mm_unit = attach_metadata(millimeters, unit=0.001)
    assert compare(with_mm_unit, attach_metadata(inches, unit=0.0254)).relation == "identical"
    assert compare(with_mm_unit, attach_metadata(millimeters, unit=0.0254)).scale == pytest.approx(
        25.4
    )
    assert compare(with_mm_unit, millimeters).relation == "identical"


def test_point_cloud_matches_only_same_points():
    vertices, faces = make_part(parts.make_bracket)
    cloud, transformed = (
        make_cloud(vertices),
        make_cloud(make_transformed_shape((vertices, faces)).vertices),
    )
    assert compare(cloud, transformed).relation == "identical"
    assert compare(cloud, make_cloud(vertices[1:])).relation == "different"
    assert compare(cloud, make_mesh(vertices, faces)).relation == "different"
    for step in np.linspace(1e-3, 4e-3, 7):  # near the tolerance; a cloud has no chord error
        displaced = vertices.copy()
        displaced[0, 0] += step
        result = compare(cloud, make_cloud(displaced))
        assert result.relation == ("identical" if result.exact else "different")


@pytest.mark.parametrize(
    "shape",
    [
        make_mesh(np.eye(3), np.array([[0, 1, 2]])),
        make_mesh(np.eye(3) * [1e-9, 2e-9, 3e-9], np.array([[0, 1, 2], [2, 1, 0]])),
        make_cloud(np.eye(3)[:2]),
        make_cloud(np.outer([0, 1, 2, 5], [1.0, 2, 3])),
    ],
)
def test_degenerate_shapes_can_be_compared(shape, tmp_path):
    assert compare(shape, shape, html=tmp_path / "a.html").relation == "identical"
    assert compare(shape, make_mesh(*make_part(parts.make_cube))).relation == "different"


def test_quantization_is_detected_from_digits_but_not_from_design_grid():
    transformed = make_transformed_shape(make_part(parts.make_bracket))
    rounded = make_mesh(transformed.vertices.round(2), transformed.faces)
    assert estimate_quantization_error(rounded, 60) == pytest.approx(0.01 * 3**0.5 / 2)
    assert compare(make_mesh(*make_part(parts.make_bracket)), rounded).relation == "identical"
    angles = np.arange(16) * np.pi / 8
    profile = (np.c_[np.cos(angles) * 71, np.sin(angles) * 43] + [0.3, 0.1]).round(1)
    on_grid = parts.to_arrays(parts.CrossSection([profile]).extrude(9))
    profile[0, 0] += 0.1
    assert (
        compare_transformed(
            on_grid, parts.to_arrays(parts.CrossSection([profile]).extrude(9))
        ).exact
        is False
    )
    assert estimate_quantization_error(make_mesh(*on_grid), 142) < 1e-3


def test_compare_command_writes_json_and_html_report(tmp_path):
    solid, hollow, report_path = (
        tmp_path / "a.stl",
        tmp_path / "b & 'c'.obj",
        tmp_path / "page.html",
    )
    mesh_variants.write_mesh(solid, make_part(parts.make_cube))
    mesh_variants.write_mesh(
        hollow,
        mesh_variants.transform_randomly(
            make_part(parts.make_cube, cavity=4), np.random.default_rng(0)
        ),
    )
    assert invoke_cli("compare", solid, solid).startswith("identical")
    for _ in range(2):  # the second run overwrites its own report
        result = invoke_cli("compare", solid, hollow, "--json", "--html", report_path)
    assert (result["relation"], result["scale"]) == ("different", 1)
    assert "b &amp; &#39;c&#39;.obj" in report_path.read_text()
    data = json.loads(re.search(r'id="data">(.*?)</script>', report_path.read_text())[1])
    first, second = (
        np.frombuffer(base64.b64decode(cloud), POINT_DTYPE) for cloud in data["clouds"]
    )
    is_cavity = np.linalg.norm(second["position"] / 32767, axis=1) < 0.1
    assert first["distance"].max() == second["distance"][~is_cavity].max() == 0
    assert second["distance"][is_cavity].min() > 200

    (tmp_path / "notes.html").write_text("user content")
    with pytest.raises(UserError, match="pass force=True"):
        invoke_cli("compare", solid, hollow, "--html", tmp_path / "notes.html")
    with pytest.raises(UserError, match="is an input"):
        invoke_cli("compare", solid, hollow, "--html", solid, "--force")
    with pytest.raises(UserError, match=r"absent\.stl"):
        invoke_cli("compare", solid, tmp_path / "absent.stl")
