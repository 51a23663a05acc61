"""B-rep parts in millimeters, for build123d. `size_factor` scales one dimension of a part."""

import build123d as bd
from build123d import Axis, Box, Cone, Cylinder, Plane, Pos, Rot, Sphere, Torus


def get_circular_edges(part):
    return part.edges().filter_by(bd.GeomType.CIRCLE)


def revolve_profile(*curves):
    return bd.revolve(bd.make_face(curves), Axis.Z)


def make_ball(size_factor):
    return Sphere(15 * size_factor)


def make_pin(size_factor):
    return Cylinder(8 * size_factor, 20)


def make_washer(size_factor):
    return Cylinder(15, 2) - Cylinder(7 * size_factor, 5)


def make_ring(size_factor):
    return Torus(15, 5 * size_factor)


def make_cone(size_factor):
    return Cone(15, 6 * size_factor, 20)


def make_capsule(size_factor):
    return bd.fillet(get_circular_edges(Cylinder(8 * size_factor, 40)), 7)


def make_spacer(size_factor):
    return bd.fillet(get_circular_edges(Cylinder(15, 14) - Cylinder(5 * size_factor, 30)), 2)


def make_bead(size_factor):
    return Sphere(15 * size_factor) - Rot(20, 10, 0) * Cylinder(4, 60)


def make_tee(size_factor):
    return Cylinder(10, 40) + Pos(10) * Rot(0, 90) * Cylinder(6 * size_factor, 20) - Cylinder(8, 60)


def make_vase(size_factor):
    wall = bd.Spline((10, 0, 0), (16 * size_factor, 0, 12), (7, 0, 28), (9, 0, 40))
    return revolve_profile(wall, bd.Polyline((9, 0, 40), (0, 0, 40), (0, 0, 0), (10, 0, 0)))


def make_elbow(size_factor):
    return bd.revolve(Plane.XZ * Pos(20) * (bd.Circle(8 * size_factor) - bd.Circle(6)), Axis.Z, 90)


def make_countersink(size_factor):
    return (
        Box(40, 30, 6) - Pos(5, 2) * Cylinder(4, 20) - Pos(5, 2, 1.5) * Cone(4, 7 * size_factor, 3)
    )


def make_motor_shaft(size_factor):
    return Cylinder(8 * size_factor, 30) - Pos(12.5, 0, 10) * Box(10, 20, 20)


def make_cam(size_factor):
    profile = bd.Spline(
        (15 * size_factor, 0), (8, 11), (-7, 9), (-10, 0), (-6, -8), (6, -9), periodic=True
    )
    return bd.extrude(bd.make_face(profile), 6) - Cylinder(3, 30)


def make_spring(size_factor):
    path = bd.Helix(8, 16, 10)
    return bd.sweep(
        Plane(path @ 0, z_dir=path % 0) * bd.Circle(2 * size_factor), path, is_frenet=True
    )


def make_bolt(size_factor):
    head = bd.extrude(bd.RegularPolygon(9, 6), 6) & Pos(0, 0, -2) * Cone(35, 7.5, 16)
    shank = Pos(0, 0, -15) * Cylinder(5 * size_factor, 30)
    return head + bd.chamfer(get_circular_edges(shank).sort_by(Axis.Z)[0], 1)


def make_pulley(size_factor):
    wheel = Cylinder(25, 12) - Torus(26, 4 * size_factor) + Pos(0, 0, 8) * Cylinder(10, 10)
    return wheel - Cylinder(4, 60) - Pos(5, 0, 9.5) * Rot(0, 90) * Cylinder(1.5, 12)


def make_angle_bracket(size_factor):
    part = Box(50, 30, 4) + Pos(-23, 0, 15) * Box(4, 30, 30)
    part = bd.fillet(part.edges().filter_by(Axis.Y).sort_by_distance((-21, 0, 2))[0], 6)
    return (
        part
        - Pos(12, 5) * Cylinder(4 * size_factor, 20)
        - Pos(-23, 0, 20) * Rot(0, 90) * Cylinder(3, 9)
    )


def make_keyed_shaft(size_factor):
    part = Cylinder(10 * size_factor, 50) + Pos(0, 0, 30) * Cylinder(7, 20)
    return part - Plane.YZ.offset(7) * bd.extrude(bd.SlotOverall(24, 6, rotation=90), 9)


def make_race(size_factor):
    part = bd.chamfer(get_circular_edges(Cylinder(20, 12) - Cylinder(15, 20)), 0.5)
    return part - Torus(13 * size_factor, 3.5)


def make_handwheel(size_factor):
    part = Torus(25 * size_factor, 3) + Cylinder(7, 10)
    for degrees in (20, 140, 260):
        part += Rot(0, 0, degrees) * Pos(15) * Rot(0, 90) * Cylinder(2, 20)
    return part - Box(5, 5, 20)


def make_case(size_factor):
    outer = bd.extrude(bd.RectangleRounded(60, 40, 6), 15)
    outer = bd.fillet(outer.edges().group_by(Axis.Z)[0], 3)
    part = outer - Pos(0, 0, 2) * bd.extrude(bd.RectangleRounded(56, 36, 4), 15)
    return part + Pos(15, 5, 6) * (Cylinder(5 * size_factor, 9) - Cylinder(2, 20))


def make_grip(size_factor):
    part = bd.fillet(get_circular_edges(Cylinder(18 * size_factor, 12)).sort_by(Axis.Z)[-1], 3)
    for degrees in range(0, 360, 72):
        part -= Rot(0, 0, degrees) * Pos(22) * Cylinder(7, 30)
    return part


def make_nozzle(size_factor):
    part = Cone(12, 4 * size_factor, 20) + Pos(0, 0, -13) * Cylinder(12, 6)
    return part - Cone(11, 2, 27)


def make_rod_end(size_factor):
    eye = Sphere(12 * size_factor) & Box(30, 12, 30)
    return eye + Pos(0, 0, -20) * Cylinder(5, 24) - Rot(90) * Cylinder(5, 30)


def make_pipe_flange(size_factor):
    part = Cylinder(30, 8) + Pos(0, 0, 10) * Cone(19, 14, 12) - Cylinder(11 * size_factor, 60)
    return part - bd.PolarLocations(24, 4, 15) * Cylinder(3, 20)


def make_clevis(size_factor):
    body = bd.extrude(Plane.XZ * bd.SlotOverall(44, 20), 10, both=True) & Pos(10) * Box(40, 30, 30)
    return body - Pos(14) * Box(30, 10, 30) - Pos(12) * Rot(90) * Cylinder(4 * size_factor, 40)


def make_cap_screw(size_factor):
    head = bd.fillet(get_circular_edges(Cylinder(8 * size_factor, 10)).sort_by(Axis.Z)[-1], 1)
    return head + Pos(0, 0, -15) * Cylinder(5, 20) - bd.extrude(bd.RegularPolygon(4.6, 6), 6)


def make_mug(size_factor):
    cup = Cylinder(20 * size_factor, 45) + Pos(22) * Rot(90) * Torus(13, 3)
    return cup - Pos(0, 0, 3) * Cylinder(17.5, 45)


def make_link(size_factor):
    plate = bd.extrude(bd.SlotOverall(40, 16), 3) - bd.GridLocations(1, 52, 1, 2) * Cylinder(20, 9)
    return plate - bd.GridLocations(24, 1, 2, 1) * Cylinder(4 * size_factor, 9)


def make_manifold_block(size_factor):
    part = bd.chamfer(Box(40, 24, 20).edges(), 1) - Rot(0, 90) * Cylinder(5 * size_factor, 50)
    return part - Pos(-8, 0, 10) * Cylinder(3, 20) - Pos(9, 10, 1) * Rot(90) * Cylinder(2.5, 20)


def make_rivet(size_factor):
    return (Sphere(9 * size_factor) & Pos(0, 0, 9) * Box(30, 30, 10)) + Pos(0, 0, -5) * Cylinder(
        4, 18
    )


def make_bottle(size_factor):
    shoulder = bd.ThreePointArc((14 * size_factor, 0, 30), (11.5, 0, 38), (5, 0, 43))
    corners = (
        (5, 0, 43),
        (5, 0, 52),
        (0, 0, 52),
        (0, 0, 0),
        (14 * size_factor, 0, 0),
        (14 * size_factor, 0, 30),
    )
    return revolve_profile(shoulder, bd.Polyline(*corners))


def make_clamp(size_factor):
    part = Cylinder(16, 12) - Cylinder(10 * size_factor, 20) - Pos(14) * Box(14, 2, 20)
    return part - Pos(13, 0) * Rot(90) * Cylinder(1.7, 40)


def make_die(size_factor):
    part = Box(20, 20, 20) & Sphere(14.6 * size_factor)
    pips = (0, 0, 12), (12, 4, 4), (12, -4, -4), (-4, 12, 4), (0, 12, 0), (4, 12, -4)
    return part - [Pos(*position) * Sphere(3) for position in pips]


def make_hex_nut(size_factor):
    part = bd.extrude(bd.RegularPolygon(10, 6), 4, both=True) & Sphere(10.2)
    return part - Cylinder(4.5 * size_factor, 20)


def make_bushing(size_factor):
    part = Cylinder(9, 20) + Pos(0, 0, 9) * Cylinder(13 * size_factor, 3) - Cylinder(6, 30)
    return part - Pos(8, 0, -2) * Rot(0, 90) * Cylinder(1.2, 8)


def make_v_wheel(size_factor):
    profile = (3, 0, -5), (20, 0, -5), (15 * size_factor, 0, 0), (20, 0, 5), (3, 0, 5)
    return revolve_profile(bd.Polyline(*profile, close=True))


def make_pillow_block(size_factor):
    part = Box(60, 14, 6) + Pos(0, 0, 12) * Rot(90) * Cylinder(14, 14) & Pos(0, 0, 17) * Box(
        70, 20, 40
    )
    part -= Pos(0, 0, 12) * Rot(90) * Cylinder(8 * size_factor, 30)
    return part - bd.GridLocations(46, 1, 2, 1) * Cylinder(3, 9)


def make_dumbbell(size_factor):
    return Cylinder(4, 36) + Pos(0, 0, 18) * Sphere(9 * size_factor) + Pos(0, 0, -18) * Sphere(8)


def make_lever(size_factor):
    arm = bd.make_hull((bd.Circle(9) + Pos(45) * bd.Circle(5)).edges())
    return bd.extrude(arm, 5) - Cylinder(5 * size_factor, 20) - Pos(45) * Cylinder(2, 20)


def make_bowl(size_factor):
    return (Sphere(25 * size_factor) - Sphere(23)) & Pos(0, 0, -20) * Box(60, 60, 30)


def make_piston(size_factor):
    part = (
        Cylinder(20 * size_factor, 30)
        - Pos(0, 0, -5) * Cylinder(16, 28)
        - Rot(90) * Cylinder(5, 50)
    )
    return part - Pos(0, 0, 11) * (Cylinder(22, 2) - Cylinder(18, 3))


def make_tapered_peg(size_factor):
    return bd.fillet(get_circular_edges(Cone(8, 5 * size_factor, 30)), 1.5)


def make_heat_sink(size_factor):
    part = Cylinder(22, 3) - Cylinder(4 * size_factor, 9)
    return part + bd.PolarLocations(14, 6) * (Pos(0, 0, 7) * Cone(3, 2, 12))


# The method was developed on the first group. The second was written after it was final.
DEVELOPMENT_PARTS = [
    make_ball,
    make_pin,
    make_washer,
    make_ring,
    make_cone,
    make_capsule,
    make_spacer,
    make_bead,
    make_tee,
    make_vase,
    make_elbow,
    make_countersink,
    make_motor_shaft,
    make_cam,
    make_spring,
    make_bolt,
    make_pulley,
    make_angle_bracket,
    make_keyed_shaft,
    make_race,
    make_handwheel,
    make_case,
    make_grip,
    make_nozzle,
    make_rod_end,
    make_pipe_flange,
    make_clevis,
    make_cap_screw,
    make_mug,
    make_link,
    make_manifold_block,
    make_rivet,
    make_bottle,
    make_clamp,
    make_die,
]
HELD_OUT_PARTS = [
    make_hex_nut,
    make_bushing,
    make_v_wheel,
    make_pillow_block,
    make_dumbbell,
    make_lever,
    make_bowl,
    make_piston,
    make_tapered_peg,
    make_heat_sink,
]

# A round part, and the solid that cuts it to `depth` millimeters.
CUTS = {
    "a flat on a ball": (
        make_ball,
        lambda depth: Rot(30, 20) * Pos(0, 0, 20 - depth) * Box(40, 40, 10),
    ),
    "a dimple in a ball": (
        make_ball,
        lambda depth: Rot(30, 20) * Pos(0, 0, 25 - depth) * Sphere(10),
    ),
    "a flat along a pin": (
        make_pin,
        lambda depth: Rot(0, 0, 33) * Pos(13 - depth) * Box(10, 20, 50),
    ),
    "a step in a pin": (
        make_pin,
        lambda depth: Rot(0, 0, 33) * Pos(13 - depth, 0, 10) * Box(10, 20, 20),
    ),
    "a dimple in a pin": (
        make_pin,
        lambda depth: Rot(0, 0, 70) * Pos(18 - depth, 0, 3) * Sphere(10),
    ),
    "a waist in a pin": (make_pin, lambda depth: Torus(28 - depth, 20)),
    "a flat on a ring": (make_ring, lambda depth: Pos(0, 0, 10 - depth) * Box(50, 50, 10)),
    "a nick in a cone's rim": (
        make_cone,
        lambda depth: Rot(0, 0, 50) * Pos(20 - depth) * Box(10, 50, 50),
    ),
}
