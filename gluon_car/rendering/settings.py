"""The settings that determine a shape's views."""

from dataclasses import dataclass
from typing import Annotated

from gluon_car.base.errors import require, require_choice
from gluon_car.base.limits import MAX_POINTS, MAX_VIEW_SIDE, MAX_VIEWS
from gluon_car.base.messages import Option
from gluon_car.base.options import Flag

STYLES = ("grey", "geometry")
UP_AXES = ("auto", "x", "y", "z", "-x", "-y", "-z")
SOURCES = ("any", "meshes", "points", "images")
_UP_HELP = "The files' up axis. auto: as the format declares, y for HDF5 and SHREC17, else z."


@dataclass(frozen=True)
class ViewSettings:
    """Rendering settings. Raises UserError if a value is out of range.

    The fields are stored in model files, and are part of the view cache's key.
    """

    views: Annotated[int, Flag("The number of cameras. 20: a dodecahedron; else a circle.")] = 12
    image_size: Annotated[int, Flag("The side length of each view.", metavar="PX")] = 224
    style: Annotated[str, Flag("geometry: shade, depth and normal channels.", STYLES)] = "grey"
    up: Annotated[str, Flag(_UP_HELP, UP_AXES)] = "auto"
    crop: Annotated[bool, Flag("Zoom each view until the shape fills it.")] = False
    source: str = "any"  # the type of input that a model was trained on
    points: Annotated[int | None, Flag("Render each shape as this many points.")] = None
    point_radius: Annotated[
        float | None, Flag("Relative to the bounding radius. [1.4 / sqrt(points)]")
    ] = None

    def __post_init__(self) -> None:
        _require_range("views", self.views, 1, MAX_VIEWS)
        _require_range("image_size", self.image_size, 16, MAX_VIEW_SIDE)
        require_choice("style", self.style, STYLES)
        require_choice("up", self.up, UP_AXES)
        require_choice("source", self.source, SOURCES)
        if self.points is not None:
            _require_range("points", self.points, 2, MAX_POINTS)
        require(
            self.point_radius is None or 0 < self.point_radius <= 0.5,
            t"{Option('point_radius')} must be above 0 and at most 0.5, got {self.point_radius}",
        )


def _require_range(option_name: str, value: int, minimum: int, maximum: int) -> None:
    require(
        minimum <= value <= maximum,
        t"{Option(option_name)} must be from {minimum} to {maximum}, got {value}",
    )
