"""The geometry of one USD prim: a mesh, a point set or a parametric solid."""

from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.shapes.appearance import triangulate_corners
from gluon_car.shapes.formats.scene_graph import NO_FACES
from gluon_car.shapes.triangulation import revolve_profile, triangulate_polygons

_SEGMENT_COUNT = 48
_REVOLVED_TYPES = ("Sphere", "Cylinder", "Cylinder_1", "Cone", "Capsule", "Capsule_1")
_AXIS_PERMUTATIONS = {"X": [2, 0, 1], "Y": [1, 2, 0], "Z": [0, 1, 2]}  # each maps Z to that axis


class PrimGeometry(NamedTuple):
    """A prim's triangles, or its points if there are none."""

    vertices: np.ndarray  # (V, 3)
    faces: np.ndarray = NO_FACES  # (F, 3)
    corners: np.ndarray | None = None  # (F, 3), into a mesh's `faceVertexIndices`
    polygons: np.ndarray | None = None  # (F,), into a mesh's `faceVertexCounts`


def tessellate_prim(prim: Any, time_code: Any, with_corners: bool) -> PrimGeometry | None:
    """Return the geometry of `prim` at `time_code`, or None if it has no surface or points.

    `with_corners` adds a mesh's `corners` and `polygons`. Raises FormatError for a corrupt mesh, a
    NURBS patch or a tetrahedral mesh.
    """

    def get_value(name: str, default: Any = None) -> Any:
        attribute = prim.GetAttribute(name)
        value = attribute.Get(time_code) if attribute else None
        return default if value is None else value

    type_name = prim.GetTypeName()
    if type_name == "Points":
        return PrimGeometry(np.array(get_value("points", [])).reshape(-1, 3))
    if type_name == "Mesh":
        vertices = np.array(get_value("points", [])).reshape(-1, 3)
        sizes = np.array(get_value("faceVertexCounts", []), np.int64)
        indices = np.array(get_value("faceVertexIndices", []), np.int32)
        if sizes.sum() != len(indices) or (sizes < 0).any():
            raise FormatError(
                f"corrupt USD mesh {prim.GetPath()}: expected non-negative faceVertexCounts that "
                f"sum to {len(indices):,}, got "
                + (
                    f"a count of {sizes.min():,}"
                    if (sizes < 0).any()
                    else f"a sum of {sizes.sum():,}"
                )
            )
        is_kept = ~np.isin(np.arange(len(sizes)), get_value("holeIndices", []))
        is_corner_kept = np.repeat(is_kept, sizes)
        kept_polygons = indices[is_corner_kept], sizes[is_kept]
        faces = triangulate_polygons(vertices, *kept_polygons)
        if faces is None:
            return PrimGeometry(vertices) if len(vertices) else None
        order = slice(None, None, -1 if get_value("orientation") == "leftHanded" else 1)
        if not with_corners:
            return PrimGeometry(vertices, faces[:, order])
        corners, polygons = triangulate_corners(vertices, *kept_polygons)
        corners = np.flatnonzero(is_corner_kept)[corners[:, order]]
        return PrimGeometry(vertices, faces[:, order], corners, np.flatnonzero(is_kept)[polygons])
    if type_name == "Cube":
        half_size = get_value("size") / 2
        profile = [(half_size * 2**0.5, -half_size), (half_size * 2**0.5, half_size)]
        return PrimGeometry(*revolve_profile(profile, 4))
    if type_name == "Plane":
        square = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]]) / 2
        permutation = {"X": [2, 1, 0], "Y": [0, 2, 1], "Z": [0, 1, 2]}[get_value("axis")]
        vertices = (square * [get_value("width"), get_value("length"), 0])[:, permutation]
        return PrimGeometry(vertices, np.array([[0, 1, 2], [0, 2, 3]]))
    if type_name in _REVOLVED_TYPES:
        radius = get_value("radius")
        bottom_radius = get_value("radiusBottom", radius)
        top_radius = get_value("radiusTop", radius)
        profile = _make_profile(type_name, bottom_radius, top_radius, get_value("height", 0) / 2)
        vertices, faces = revolve_profile(profile, _SEGMENT_COUNT)
        return PrimGeometry(vertices[:, _AXIS_PERMUTATIONS[get_value("axis", "Z")]], faces)
    if type_name in ("NurbsPatch", "TetMesh"):
        raise FormatError(
            f"unsupported USD prim type {type_name} at {prim.GetPath()}; export it as polygons"
        )
    return None  # curves and volumes have no surface


def _make_profile(
    type_name: str, bottom_radius: float, top_radius: float, half_height: float
) -> list[tuple[float, float]]:
    """Return the (radius, height) pairs, bottom first, of the revolved solid `type_name`.

    Its radius is `bottom_radius` at `-half_height` and `top_radius` at `half_height`, or 0 for a
    cone's tip. A sphere or a capsule extends beyond those heights with hemispherical caps.
    """
    if type_name.startswith(("Cylinder", "Cone")):
        top_radius = 0 if type_name == "Cone" else top_radius
        return [(bottom_radius, -half_height), (top_radius, half_height)]
    angles = np.linspace(0, np.pi / 2, _SEGMENT_COUNT // 4 + 1)
    bottom_cap = [
        (bottom_radius * np.sin(angle), -half_height - bottom_radius * np.cos(angle))
        for angle in angles
    ]
    top_cap = [
        (top_radius * np.cos(angle), half_height + top_radius * np.sin(angle)) for angle in angles
    ]
    return bottom_cap + top_cap
