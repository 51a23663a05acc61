"""`compare` across tessellations: differences below the chord error, and CAD-style meshes."""

import numpy as np
import pytest
from scipy.spatial import ConvexHull

from gluon_car import compare
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.shapes.structures import make_mesh
from tests.support import mesh_variants, parts
from tests.support.mesh_variants import compare_transformed


def make_convex_hull(*points):
    """Triangulate points of a convex surface. Irregular points give irregular triangles."""
    points = np.concatenate(points)
    return points, ConvexHull(points).simplices


def sample_circle(radius, height, count, phase=0.0):
    angles = phase + np.linspace(0, 2 * np.pi, count, endpoint=False)
    return np.c_[radius * np.cos(angles), radius * np.sin(angles), np.full(count, height)]


def sample_sphere(count, seed):
    """Return a Fibonacci lattice of `count` points on the unit sphere, jittered by `seed`."""
    steps = np.arange(count) + np.random.default_rng(seed).uniform(0.3, 0.7, count)
    z, angles = 1 - 2 * steps / count, np.arange(count) * np.pi * (3 - 5**0.5)
    ring_radii = np.sqrt(1 - z * z)
    return np.c_[ring_radii * np.cos(angles), ring_radii * np.sin(angles), z]


def project_samples(mesh):
    """Return samples of the curved faces of `mesh`, their projections and standard errors."""
    surface = PreparedSurface(make_mesh(*mesh))
    samples = surface.sample_points.select_rows(surface.registration_indices)
    fits = surface.fitted_surface.compute_local_fits(samples.points, samples.face_indices)
    is_fitted = np.isfinite(fits.standard_errors)
    assert is_fitted.mean() > 0.4
    point_sets = samples.points, samples.points - fits.heights[:, None] * fits.normals
    before, after = (
        points[is_fitted] @ surface.axes.T * surface.diameter + surface.centroid
        for points in point_sets
    )
    return before, after, fits.standard_errors[is_fitted] * surface.diameter


@pytest.mark.parametrize("seed", range(4))
def test_surface_fit_recovers_quadric(seed):
    rng = np.random.default_rng(seed)
    axes, (bottom_radius, top_radius) = rng.uniform(8, 12, 3), rng.uniform(5, 10, 2)
    for mesh, compute_residuals in (
        (
            make_convex_hull(sample_sphere(700, seed) * axes),
            lambda points: 10 * (np.linalg.norm(points / axes, axis=1) - 1),
        ),
        (
            make_convex_hull(
                sample_circle(bottom_radius, 0, 30 + seed), sample_circle(top_radius, 20, 37, 0.1)
            ),
            lambda points: (
                np.hypot(points[:, 0], points[:, 1])
                - bottom_radius
                - (top_radius - bottom_radius) * points[:, 2] / 20
            ),
        ),
    ):
        before, after, _ = project_samples(mesh)
        assert (
            np.abs(compute_residuals(after)).max() < np.abs(compute_residuals(before)).max() / 100
        )


def test_standard_error_bounds_fit_of_torus():
    def compute_residuals(points):
        return np.abs(np.hypot(np.hypot(points[:, 0], points[:, 1]) - 15, points[:, 2]) - 3)

    before, after, standard_errors = project_samples(parts.to_arrays(parts.make_ring(40, 1)))
    assert compute_residuals(after).mean() < compute_residuals(before).mean() / 5
    assert (compute_residuals(after) < 8 * standard_errors).all()


@pytest.mark.parametrize(
    ("size", "first", "second", "size_change"),
    [
        (3, {}, {"stretch": 1.01}, -0.002),
        (3, {}, {"stretch": 1.01}, -0.005),
        (3, {}, {"flat": 0.5}, 0),
        (5, {}, {"flat": 0.5}, 0),
        (5, {"flat": 0.5}, {"stretch": 1.01}, -0.002),
    ],
)
def test_coarse_spheres_differing_within_chord_error_are_not_duplicates(
    size, first, second, size_change
):
    first_part, second_part = (
        parts.make_knob(32, size, **first),
        parts.make_knob(48, size * (1 + size_change), **second),
    )
    for seed in range(2):
        assert not compare_transformed(
            parts.to_arrays(first_part), parts.to_arrays(second_part), seed
        ).relation.is_copy


@pytest.mark.parametrize("scale", [1.0005, 0.998, 25.4])
def test_scale_between_tessellations_is_that_of_fitted_surfaces(scale):
    result = compare_transformed(
        parts.to_arrays(parts.make_knob(32, 1)), parts.to_arrays(parts.make_knob(48, scale))
    )
    assert (result.relation, result.scale) == ("scaled", pytest.approx(scale, rel=2e-5))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        (parts.make_shaft, {"diameter": 16.01}),
        (parts.make_plate, {"bore": 6.02}),
        (parts.make_ring, {"tube": 6.02}),
        (parts.make_funnel, {"top": 10.03}),
    ],
)
def test_size_change_below_chord_error_is_detected(family, variant):
    coarse = parts.to_arrays(family(24, 1))
    assert compare_transformed(coarse, parts.to_arrays(family(40, 1))).relation == "remeshed"
    assert (
        compare_transformed(coarse, parts.to_arrays(family(40, 1, **variant))).relation
        == "different"
    )


def make_oblique_cylinder(bottom_count, top_count, radius=8.0):
    """Return an obliquely cut cylinder of `radius`.

    Its rims have `bottom_count` and `top_count` vertices; unequal counts skew its triangles.
    """
    top = sample_circle(radius, 0, top_count, 0.3)
    top[:, 2] = 30 + 0.4 * top[:, 0]
    return make_convex_hull(sample_circle(radius, 0, bottom_count), top)


def test_skewed_cylinder_triangles_match_without_hiding_size_change():
    coarse = make_oblique_cylinder(21, 34)
    assert compare_transformed(coarse, make_oblique_cylinder(50, 31)).relation == "remeshed"
    assert compare_transformed(coarse, make_oblique_cylinder(50, 31, 8.02)).relation == "different"


@pytest.mark.parametrize("depth", [0.002, 0.006])
def test_flat_with_all_vertices_on_sphere_is_detected(depth):
    points, radius = sample_sphere(900, 0), np.sqrt(1 - (1 - depth) ** 2)
    cut = make_convex_hull(
        points[points[:, 2] < 1 - 2 * depth], sample_circle(radius, 1 - depth, 24)
    )
    uncut = make_convex_hull(sample_sphere(500, 1))
    assert compare_transformed(make_convex_hull(points), uncut).relation == "remeshed"
    assert (
        compare_transformed(cut, uncut).relation
        == compare_transformed(uncut, cut).relation
        == "different"
    )


def test_single_moved_vertex_is_detected():
    coarse, (points, faces) = (
        make_convex_hull(sample_sphere(300, 0)),
        make_convex_hull(sample_sphere(3000, 1)),
    )
    assert compare_transformed(coarse, (points, faces)).relation == "remeshed"
    for vertex in (700, 1501, 2002):
        dented = points.copy()
        dented[vertex] *= 0.999
        assert compare_transformed(coarse, (dented, faces)).relation == "different"


def quantize_to_five_digits(mesh, seed):
    vertices, faces = mesh_variants.transform_randomly(mesh, np.random.default_rng(seed))
    return make_mesh(np.char.mod("%.5g", vertices).astype(float), faces)


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        (parts.make_cube, {"cavity": 2, "offset": 0.5}),
        (parts.make_cube, {"pips": [1]}),
        (parts.make_shaft, {"chamfer": 0.1}),
    ],
)
def test_quantized_duplicate_matches_finer_mesh(family, variant):
    """Quantization merges a small feature's facets, so wrong initial rotations nearly match."""
    fine, mesh = (parts.to_arrays(family(count, 1.03, **variant)) for count in (72, 48))
    translated = mesh[0] + 100, mesh[1]
    for seed in range(3):
        assert (
            compare(make_mesh(*fine), quantize_to_five_digits(translated, seed)).relation
            == "remeshed"
        )


def test_quantization_does_not_hide_larger_thickness_change():
    thin, thick = parts.make_plate(72, 1.03), parts.make_plate(48, 1.03, thickness=4.02)
    for seed in range(3):
        result = compare(
            make_mesh(*parts.to_arrays(thin)), quantize_to_five_digits(parts.to_arrays(thick), seed)
        )
        assert result.relation == "different"


def test_quantization_is_detected_when_largest_value_ends_in_zero():
    vertices, faces = mesh_variants.transform_randomly(
        parts.to_arrays(parts.make_cube(8, 1)), np.random.default_rng(0)
    )
    vertices += 100.3049 - vertices.max()
    rounded = make_mesh(np.char.mod("%.5g", vertices).astype(float), faces)
    assert rounded.vertices[rounded.vertices >= 100].tolist() == [100.3]
    assert compare(make_mesh(vertices, faces), rounded).relation == "identical"


def test_needle_face_is_ignored():
    vertices, faces = parts.to_arrays(parts.make_bracket(16, 1))
    # The reader drops a zero-area face, but after a rotation, quantization gives it an area.
    needle = np.array([[25.0, 15, 2], [26, 15, 2], [28, 15, 2]])
    mesh = np.vstack([vertices, needle]), np.vstack([faces, len(vertices) + np.arange(3)])
    transformed = mesh_variants.transform_randomly(mesh, np.random.default_rng(0))
    rounded = transformed[0].astype(np.float32), transformed[1]
    assert len(make_mesh(*rounded).faces) == len(make_mesh(*mesh).faces) + 1
    assert compare_transformed(mesh, (rounded[0].astype(float), rounded[1])).relation == "identical"
