"""The built-in synthetic dataset: eight categories of procedural meshes, two subcategories each.

Each shape depends on the order of the calls to `uniform`, so reordering them changes the dataset.
"""

import itertools
from collections.abc import Callable

import numpy as np

from gluon_car.shapes.structures import Mesh, make_mesh
from gluon_car.shapes.triangulation import revolve_profile

type Part = tuple[np.ndarray, np.ndarray]  # vertices (V, 3) and faces (F, 3)
type UniformSampler = Callable[[float, float], float]  # draws a number between two bounds

_CORNER_SIGNS = [(-1, -1), (-1, 1), (1, -1), (1, 1)]


def _make_box(x: float, y: float, z: float, width: float, depth: float, height: float) -> Part:
    """Return an axis-aligned box whose bottom face is centered at (x, y, z)."""
    vertices, faces = revolve_profile([(0.5**0.5, 0), (0.5**0.5, 1)], 4)
    return vertices * [width, depth, height] + [x, y, z], faces


def _orient_part(part: Part, origin: tuple[float, ...], direction: np.ndarray) -> Part:
    """Rotate the Z axis of `part` to `direction`, then translate it by `origin`."""
    vertices, faces = part
    z_axis = direction / np.linalg.norm(direction)
    x_axis = np.cross(z_axis, np.eye(3)[np.argmin(abs(z_axis))])
    x_axis /= np.linalg.norm(x_axis)
    return vertices @ np.stack([x_axis, np.cross(z_axis, x_axis), z_axis]) + origin, faces


def _make_cylinder(start: tuple[float, ...], end: tuple[float, ...], radius: float) -> Part:
    direction = np.subtract(end, start)
    length = float(np.linalg.norm(direction))
    return _orient_part(revolve_profile([(radius, 0), (radius, length)], 10), start, direction)


def _build_legs(uniform: UniformSampler, width: float, depth: float, height: float) -> list[Part]:
    radius, splay = uniform(0.015, 0.05), uniform(1, 1.25)
    tops = [(x * width * 0.42, y * depth * 0.42) for x, y in _CORNER_SIGNS]
    return [_make_cylinder((x * splay, y * splay, 0), (x, y, height), radius) for x, y in tops]


def _build_chair(uniform: UniformSampler, has_arms: bool) -> list[Part]:
    width, depth, seat_height = uniform(0.4, 0.7), uniform(0.4, 0.6), uniform(0.3, 0.55)
    back_height, thickness = uniform(0.3, 0.75), uniform(0.03, 0.12)
    parts = _build_legs(uniform, width, depth, seat_height)
    parts.append(_make_box(0, 0, seat_height, width, depth, thickness))
    gap, back_y = back_height * uniform(0, 1) ** 2 * 0.7, depth / 2
    parts.append(_make_box(0, back_y, seat_height + gap, width, thickness * 0.7, back_height - gap))
    arm_height = seat_height + uniform(0.2, 0.28)
    for x in (-width / 2, width / 2):
        back_top = (x, back_y, seat_height + back_height)
        parts.append(_make_cylinder((x, back_y, seat_height), back_top, 0.02))
        if has_arms:
            parts += [
                _make_box(x, 0, arm_height, 0.07, depth, 0.04),
                _make_cylinder((x, -back_y, seat_height), (x, -back_y, arm_height), 0.02),
            ]
    return parts


def _build_table(uniform: UniformSampler, has_pedestal: bool) -> list[Part]:
    width, depth, height = uniform(0.7, 1.8), uniform(0.6, 1), uniform(0.4, 0.9)
    thickness = uniform(0.02, 0.09)
    if has_pedestal:
        stem_radius = uniform(0.03, 0.1)
        profile = [
            (depth * uniform(0.25, 0.5), 0),
            (stem_radius, uniform(0.03, 0.2)),
            (stem_radius, height),
            (depth * 0.7, height),
            (depth * 0.7, height + thickness),
        ]
        return [revolve_profile(profile)]
    legs = _build_legs(uniform, width, depth, height)
    return [*legs, _make_box(0, 0, height, width, depth, thickness)]


def _build_sofa(uniform: UniformSampler, has_corner: bool) -> list[Part]:
    width, depth, seat_height = uniform(1.2, 2.6), uniform(0.6, 1), uniform(0.25, 0.45)
    back_height, arm_width = uniform(0.6, 1), uniform(0.08, 0.3)
    parts = [
        _make_box(0, 0, 0, width, depth, seat_height),
        _make_box(0, depth / 2, 0, width, uniform(0.1, 0.3), back_height),
    ]
    arm_height = seat_height + uniform(0.1, 0.3)
    parts += [_make_box(x, 0, 0, arm_width, depth, arm_height) for x in (-width / 2, width / 2)]
    if has_corner:
        corner_length = uniform(0.6, 1.2)
        x, y = (width - depth) / 2, -(depth + corner_length) / 2
        parts.append(_make_box(x, y, 0, depth, corner_length, seat_height))
    return parts


def _build_bookcase(uniform: UniformSampler, has_doors: bool) -> list[Part]:
    width, depth, height = uniform(0.6, 1.6), uniform(0.25, 0.5), uniform(0.8, 2)
    thickness = uniform(0.02, 0.05)
    parts = [_make_box(x, 0, 0, thickness, depth, height) for x in (-width / 2, width / 2)]
    board_heights = np.linspace(0, height, int(uniform(3, 7)))
    parts += [_make_box(0, 0, z, width, depth, thickness) for z in board_heights]
    if has_doors or uniform(0, 1) < 0.5:
        parts.append(_make_box(0, depth / 2, 0, width, thickness, height))
    if has_doors:
        door_height, front_y = height * uniform(0.4, 0.7), -depth / 2
        for sign in (-1, 1):
            door = _make_box(sign * width / 4, front_y, 0, width * 0.47, thickness, door_height)
            handle_position = (sign * width / 14, front_y - thickness, door_height / 2)
            parts += [door, _make_box(*handle_position, 0.04, 0.05, 0.12)]
    return parts


def _build_lamp(uniform: UniformSampler, is_jointed: bool) -> list[Part]:
    height, shade_radius, shade_height = uniform(0.6, 1.6), uniform(0.15, 0.35), uniform(0.15, 0.4)
    pole_radius = uniform(0.012, 0.035)
    base = revolve_profile([(uniform(0.12, 0.3), 0), (0.1, uniform(0.02, 0.08))])
    shade = revolve_profile([(shade_radius, 0), (shade_radius * uniform(0.2, 0.9), shade_height)])
    if not is_jointed:
        pole = _make_cylinder((0, 0, 0), (0, 0, height), pole_radius)
        return [base, pole, _orient_part(shade, (0, 0, height), np.eye(3)[2])]
    joint, tip = (uniform(-0.4, -0.1), 0, height * 0.55), (uniform(0.2, 0.6), 0, height * 0.9)
    shade_direction = np.array([uniform(-0.9, -0.2), 0, 1])
    return [
        base,
        _make_cylinder((0, 0, 0), joint, pole_radius),
        _make_cylinder(joint, tip, pole_radius),
        _orient_part(shade, (tip[0], 0, tip[2] - shade_height / 2), shade_direction),
    ]


def _build_bottle(uniform: UniformSampler, is_flask: bool) -> list[Part]:
    radius, body_height = uniform(0.15, 0.3), uniform(0.45, 1)
    neck_radius, neck_height = uniform(0.04, 0.09), uniform(0.15, 0.45)
    if is_flask:
        angles = np.linspace(0.5, 2.9, 9)
        radii, heights = np.sin(angles) * radius * 1.5, (1 - np.cos(angles)) * body_height / 2
        profile = list(zip(radii, heights, strict=True))
    else:
        profile = [(radius * uniform(0.85, 1), 0), (radius, body_height * uniform(0.65, 0.9))]
    lip_radius, height = neck_radius * uniform(1, 1.4), body_height + neck_height
    profile += [(neck_radius, body_height), (neck_radius, height), (lip_radius, height + 0.04)]
    return [revolve_profile(profile)]


def _build_cup(uniform: UniformSampler, has_stem: bool) -> list[Part]:
    radius, height, taper = uniform(0.25, 0.45), uniform(0.45, 0.9), uniform(0.6, 1)
    stem_height = uniform(0.3, 0.7) if has_stem else 0
    bowl_profile = [
        (radius * taper, stem_height + 0.12 * has_stem),
        (radius, stem_height + height),
        (radius * 0.92, stem_height + height),
        (radius * taper * 0.9, stem_height + 0.16),
    ]
    if has_stem:
        stem_profile = [(radius * uniform(0.6, 1), 0), (0.04, 0.05), (0.04, stem_height)]
        return [revolve_profile([*stem_profile, *bowl_profile])]
    handle_width, handle_radius = uniform(0.18, 0.35) + radius * 0.2, uniform(0.025, 0.05)
    arc = [
        (radius * 0.8 + np.sin(angle) * handle_width, 0, height * (0.5 + 0.3 * np.cos(angle)))
        for angle in np.linspace(0, np.pi, 7)
    ]
    handle = [_make_cylinder(start, end, handle_radius) for start, end in itertools.pairwise(arc)]
    return [revolve_profile(bowl_profile), *handle]


def _build_airplane(uniform: UniformSampler, is_biplane: bool) -> list[Part]:
    length, radius = uniform(1.5, 2.4), uniform(0.08, 0.17)
    span, chord = uniform(1.4, 2.4), uniform(0.22, 0.4)
    nose_length, tail_y = length * uniform(0.08, 0.2), length * 0.6
    fuselage = revolve_profile(
        [(0.02, 0), (radius, nose_length), (radius, length * 0.6), (radius * 0.3, length)]
    )
    parts = [
        _orient_part(fuselage, (0, -length * 0.35, 0), np.eye(3)[1]),
        _make_box(0, tail_y, 0, span * uniform(0.25, 0.4), 0.18, 0.02),
        _make_box(0, tail_y, 0, 0.02, 0.2, uniform(0.2, 0.4)),
    ]
    upper_wing_z, sweep = uniform(0.25, 0.4), 0 if is_biplane else uniform(0.2, 0.8)
    for sign in (-1, 1):
        vertices, faces = _make_box(sign * span / 4, 0, -radius / 2, span / 2, chord, 0.03)
        vertices[:, 1] += abs(vertices[:, 0]) * sweep
        parts.append((vertices, faces))
        if is_biplane:
            strut_x = sign * span * 0.4
            parts += [
                _make_box(sign * span / 4, 0, upper_wing_z, span / 2, chord, 0.03),
                _make_cylinder((strut_x, 0, -radius / 2), (strut_x, 0, upper_wing_z), 0.015),
            ]
    return parts


# Each category's builder, then the subcategories that it builds for False and for True.
_BUILDERS: dict[str, tuple[Callable[[UniformSampler, bool], list[Part]], str, str]] = {
    "airplane": (_build_airplane, "jet", "biplane"),
    "bottle": (_build_bottle, "straight", "flask"),
    "chair": (_build_chair, "side", "arm"),
    "cup": (_build_cup, "mug", "goblet"),
    "lamp": (_build_lamp, "standing", "jointed"),
    "shelf": (_build_bookcase, "open", "cupboard"),
    "sofa": (_build_sofa, "straight", "corner"),
    "table": (_build_table, "legged", "pedestal"),
}
SUBCATEGORIES = [(category, name) for category, (_, *names) in _BUILDERS.items() for name in names]


def generate_shape(category: str, subcategory: str, seed: int) -> Mesh:
    """Return a mesh whose proportions and rotation about the Z axis are drawn from `seed`.

    (`category`, `subcategory`) must be in SUBCATEGORIES.
    """
    build_parts, *subcategories = _BUILDERS[category]
    rng = np.random.default_rng([SUBCATEGORIES.index((category, subcategory)), seed])
    parts = build_parts(rng.uniform, subcategory == subcategories[1])
    offsets = np.cumsum([0] + [len(vertices) for vertices, _ in parts])
    faces = np.concatenate([part[1] + offset for part, offset in zip(parts, offsets, strict=False)])
    vertices = np.concatenate([vertices for vertices, _ in parts]) * rng.uniform(0.8, 1.25, 3)
    yaw = rng.uniform(0, 2 * np.pi)
    cos, sin = np.cos(yaw), np.sin(yaw)
    return make_mesh(vertices @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]), faces)
