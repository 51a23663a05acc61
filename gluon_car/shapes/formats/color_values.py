"""Normalization of point colors that a file stores as numbers with no declared range."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.shapes.appearance import attach_appearance, quantize_colors
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.structures import Shape

_MAX_FRACTION = 1.5  # a fractional color may overshoot 1


def normalize_colors(values: np.ndarray) -> np.ndarray | None:
    """Return RGB `values` (N, 3) as uint8, given as fractions or as 8-bit or 16-bit integers.

    Returns None if all are zero, which is how writers fill color fields that they do not use.
    """
    maximum = np.max(values, initial=0, where=np.isfinite(values))
    if not maximum:
        return None
    is_fraction = maximum <= _MAX_FRACTION and values.dtype.kind == "f"
    return quantize_colors(
        values / np.float32(1 if is_fraction else 255 if maximum < 256 else 65535)
    )


def attach_point_colors[S: Shape](cloud: S, points: np.ndarray, values: np.ndarray | None) -> S:
    """Return `cloud`, made from `points` (N, 3), with the colors `values` (N, 3) if it has any."""
    colors = None if values is None else normalize_colors(values)
    return cloud if colors is None else attach_appearance(cloud, points, None, colors)


@contextmanager
def ignore_color_errors() -> Iterator[None]:
    """Suppress parse errors in the block, so that a file with corrupt colors still loads."""
    with suppress(FormatError), wrap_parse_errors("color"):
        yield
