"""Machine parts in millimeters, made with manifold3d, in families of near-identical variants.

Each family takes `segment_count`, the number of segments in a circle, and `size_factor`, which
scales its main dimension.
"""

import numpy as np
from manifold3d import CrossSection, Manifold


def make_box(*extents):
    return Manifold.cube(extents, center=True)


def make_cylinder(diameter, length, segment_count, top=None):
    return Manifold.cylinder(
        length, diameter / 2, (top or diameter) / 2, segment_count, center=True
    )


def make_sphere(diameter, segment_count):
    return Manifold.sphere(diameter / 2, segment_count)


def revolve_profile(profile, segment_count):
    return CrossSection([profile]).revolve(segment_count)


def make_plate(
    segment_count, size_factor, hole_count=5, bore=6.0, hole_offset=0.0, thickness=4.0, pinhole=0.0
):
    part = make_box(90 * size_factor, 50, thickness)
    for i in range(hole_count):
        part -= make_cylinder(bore, 20, segment_count).translate(
            [12 * i - 30 + hole_offset * (i == 0), 14 - 28 * (i % 2), 0]
        )
    return (
        part - make_cylinder(pinhole, 20, segment_count).translate([3, 2, 0]) if pinhole else part
    )


def make_flange(segment_count, size_factor, hole_count=6, mark=None):
    part = (
        make_cylinder(90 * size_factor, 8, segment_count)
        + make_cylinder(40, 22, segment_count).translate([0, 0, 8])
        - make_cylinder(24, 90, segment_count)
    )
    for i in range(hole_count):
        part -= (
            make_cylinder(8, 30, segment_count)
            .translate([33, 0, 0])
            .rotate([0, 0, 360 * i / hole_count])
        )
    if mark is None:
        return part
    return part - make_cylinder(1, 2, segment_count).translate([25, 0, 4]).rotate([0, 0, mark])


def make_gear(segment_count, size_factor, tooth_count=36, key=None, missing_tooth_count=0, tip=3.0):
    radius, part = 30 * size_factor, make_cylinder(60 * size_factor, 7, segment_count)
    profile = [(radius - 1, -1.6), (radius + tip, -0.6), (radius + tip, 0.6), (radius - 1, 1.6)]
    tooth = CrossSection([profile]).extrude(7).translate([0, 0, -3.5])
    for i in range(missing_tooth_count, tooth_count):
        part += tooth.rotate([0, 0, 360 * i / tooth_count])
    part -= make_cylinder(12, 20, segment_count)
    return (
        part if key is None else part - make_box(2, 2, 20).translate([6, 0, 0]).rotate([0, 0, key])
    )


def make_cube(segment_count, size_factor, cavity=0.0, offset=0.0, pips=(), handedness=1):
    part = make_box(30 * size_factor, 30 * size_factor, 30 * size_factor)
    if cavity:
        part -= make_sphere(cavity, segment_count).translate([offset, 0, 0])
    for axis, diameter in enumerate(pips):
        part -= make_sphere(diameter, segment_count).translate(
            np.eye(3)[axis] * 15 * size_factor * [handedness, 1, 1]
        )
    return part


def make_knob(segment_count, size_factor, bore=0.0, flat=0.0, cavity=0.0, stretch=1.0):
    part = make_sphere(30 * size_factor, segment_count).scale([1, 1, stretch])
    part = part - make_cylinder(bore, 90, segment_count).rotate([20, 10, 0]) if bore else part
    part = part - make_sphere(cavity, segment_count) if cavity else part
    return part.trim_by_plane([0, 0, 1], flat - 15 * size_factor) if flat else part


def make_shaft(
    segment_count,
    size_factor,
    side_count=None,
    diameter=16.0,
    chamfer=0.0,
    groove=0.0,
    cross=0.0,
    flat=0.0,
):
    radius, length = diameter / 2, 50 * size_factor
    end = (
        [(radius, length - chamfer), (radius - chamfer, length)] if chamfer else [(radius, length)]
    )
    cut = (
        [(radius, 10), (radius - groove, 10), (radius - groove, 11), (radius, 11)] if groove else []
    )
    part = revolve_profile(
        [(0, 0), (radius, 0), *cut, *end, (0, length)], side_count or segment_count
    )
    part = (
        part - make_cylinder(cross, 40, segment_count).rotate([90, 0, 17]).translate([0, 0, 30])
        if cross
        else part
    )
    return part.trim_by_plane([1, 0, 0], flat - radius) if flat else part


def make_screw(segment_count, size_factor, turn_count=6, handedness=1):
    """Return a screw whose thread is an off-center circle, twisted `turn_count` times.

    A `handedness` of -1 mirrors the thread.
    """
    section = CrossSection.circle(5, segment_count).translate([0.4, 0])
    thread = section.extrude(
        24 * size_factor, turn_count * segment_count - 1, 360 * turn_count
    ).scale([1, handedness, 1])
    return thread + make_cylinder(18, 6, 6).translate([0, 0, -2.9])


def make_ring(segment_count, size_factor, tube=6.0):
    return (
        CrossSection.circle(tube / 2, segment_count)
        .translate([15 * size_factor, 0])
        .revolve(segment_count)
    )


def make_funnel(segment_count, size_factor, top=10.0):
    return make_cylinder(40 * size_factor, 30, segment_count, top) - make_cylinder(
        6, 90, segment_count
    )


def make_lid(segment_count, size_factor, radius=5.0, wall=2.0, engraving=0.0):
    profile = CrossSection.square([60 * size_factor - 2 * radius, 40 - 2 * radius], True)
    outer = profile.offset(radius, quality=segment_count)
    inner = profile.offset(radius - wall, quality=segment_count)
    part = outer.extrude(12) - inner.extrude(12).translate([0, 0, wall])
    return part - make_box(5, 1, 2 * engraving) if engraving else part


def make_bracket(segment_count, size_factor, handedness=1, hole=15.0):
    part = make_box(50 * size_factor, 30, 4) + make_box(4, 30, 30).translate(
        [2 - 25 * size_factor, 0, 13]
    )
    return part - make_cylinder(5, 20, segment_count).translate([hole, 6 * handedness, 0])


FAMILIES = {
    make_plate: [
        {},
        {"hole_count": 6},
        {"bore": 6.1},
        {"hole_offset": 0.1},
        {"thickness": 4.02},
        {"pinhole": 0.2},
        {"thickness": 0.3},
        {"thickness": 0.32},
    ],
    make_flange: [{}, {"hole_count": 7}, {"mark": 0}, {"mark": 30}, {"mark": 10}, {"mark": -10}],
    make_gear: [
        {},
        {"tooth_count": 37},
        {"key": 0},
        {"key": 5},
        {"missing_tooth_count": 1},
        {"tip": 3.1},
    ],
    make_cube: [
        {},
        {"cavity": 2},
        {"cavity": 2, "offset": 0.5},
        {"pips": [1]},
        {"pips": [1, 2, 3]},
        {"pips": [1, 2, 3], "handedness": -1},
    ],
    make_knob: [{}, {"bore": 0.5}, {"bore": 8}, {"flat": 0.5}, {"cavity": 5}, {"stretch": 1.01}],
    make_shaft: [
        {},
        {"side_count": 6},
        {"side_count": 8},
        {"diameter": 15.9},
        {"chamfer": 0.1},
        {"groove": 0.05},
        {"cross": 0.5},
        {"cross": 6},
        {"flat": 0.5},
    ],
    make_screw: [{}, {"handedness": -1}, {"turn_count": 7}],
    make_ring: [{}, {"tube": 6.2}],
    make_funnel: [{}, {"top": 10.3}],
    make_lid: [{}, {"radius": 5.5}, {"wall": 2.05}, {"engraving": 0.05}],
    make_bracket: [{}, {"handedness": -1}, {"hole": 15.1}],
}


def to_arrays(part):
    """Return the (vertices, faces) of the Manifold `part`."""
    mesh = part.to_mesh64()
    return np.array(mesh.vert_properties[:, :3]), np.array(mesh.tri_verts, np.int64)


def make_part(family, segment_count=32, **variant):
    """Return the (vertices, faces) of a `variant` of `family`, at its nominal size."""
    return to_arrays(family(segment_count, 1, **variant))


def make_name_plate(text, curve_step_count=4):
    """Return (vertices, faces) of a plate with embossed `text`, at `curve_step_count` per curve."""
    from matplotlib.textpath import TextPath

    contours = []
    for curve, code in TextPath((0, 0), text, size=8).iter_bezier():
        if code == TextPath.MOVETO:
            contours.append([])
        elif curve.degree > 1:
            contours[-1].extend(curve(np.linspace(0, 1, curve_step_count + 1)[1:]))
        else:
            contours[-1].append(curve.control_points[-1])
    center = [2.4 * len(text), 3]
    glyphs = CrossSection(
        [np.array(contour[::-1]) - center for contour in contours]
    )  # TrueType winds clockwise
    return to_arrays(make_box(80, 24, 3) + glyphs.extrude(2.3))


def make_free_form_ring(face_count):
    """Return the (vertices, faces) of an asymmetric wavy ring with about `face_count` faces."""
    side = round((face_count / 2) ** 0.5)
    u, v = np.meshgrid(*[np.linspace(0, 2 * np.pi, side, endpoint=False)] * 2, indexing="ij")
    tube = 9 + 3 * np.sin(u + 1) + np.sin(3 * u + 2 * v) + 0.3 * np.sin(11 * u) * np.cos(7 * v)
    radii, heights = 30 + tube * np.cos(v), tube * np.sin(v) + 6 * np.sin(2 * u + 0.5)
    vertices = np.stack([1.4 * radii * np.cos(u), radii * np.sin(u), heights], -1).reshape(-1, 3)
    a = np.arange(side * side).reshape(side, side)
    b, c, d = np.roll(a, -1, 0), np.roll(a, -1, (0, 1)), np.roll(a, -1, 1)
    return vertices, np.stack([a, b, c, a, c, d], -1).reshape(-1, 3)
