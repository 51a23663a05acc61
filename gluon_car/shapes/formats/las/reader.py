"""LAS and LAZ reading, with laspy in a subprocess."""

from pathlib import Path

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import validate_element_counts
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes.file_access import extract_to_disk
from gluon_car.shapes.formats.color_values import attach_point_colors
from gluon_car.shapes.formats.las.units import CrsUnits, parse_units
from gluon_car.shapes.formats.parse_errors import wrap_parse_errors
from gluon_car.shapes.formats.tables.point_columns import is_geographic, project_degrees_to_meters
from gluon_car.shapes.outlier_removal import make_filtered_cloud
from gluon_car.shapes.structures import ExtraAttribute, PointCloud, attach_metadata
from gluon_car.shapes.textures import TextureLoader

_NOISE_CLASSES = (7, 18)


def read_las(path: Path, texture_loader: TextureLoader | None = None) -> PointCloud:
    """Read the LAS or LAZ file at `path`, without noise and withheld points. Raises FormatError."""
    with extract_to_disk(path) as disk_path:
        points, unit, has_colors, colors = run_in_subprocess(
            _load_points, disk_path, bool(texture_loader), input_bytes=disk_path.stat().st_size
        )
    extras = [ExtraAttribute.COLORS] * has_colors
    cloud = attach_point_colors(make_filtered_cloud(points), points, colors)
    return attach_metadata(cloud, "z", unit, extras)


def _load_points(
    path: Path, with_colors: bool
) -> tuple[np.ndarray, float | None, bool, np.ndarray | None]:
    """Return the points (N, 3), the meters per unit or None, and whether there are colors.

    The last value is the colors (N, 3), if there are any and `with_colors` is true.
    """
    import laspy

    with wrap_parse_errors("LAS"), laspy.open(path) as reader:
        header = reader.header
        validate_element_counts(point_count=header.point_count)
        has_colors = "red" in header.point_format.dimension_names
        chunks, color_chunks, read_count = [np.empty((0, 3))], [], 0
        for chunk in reader.chunk_iterator(1 << 20):
            is_excluded = np.isin(chunk.classification, _NOISE_CLASSES)
            is_excluded |= np.array(chunk.withheld, bool)
            chunks.append(np.stack([chunk.x, chunk.y, chunk.z], axis=1)[~is_excluded])
            if has_colors and with_colors:
                color_chunks.append(np.stack([chunk.red, chunk.green, chunk.blue], 1)[~is_excluded])
            read_count += len(chunk)
        if read_count < header.point_count:
            raise FormatError(
                f"truncated LAS file: expected {header.point_count:,} points, got {read_count:,}"
            )
        points = np.concatenate(chunks)
        unit = _equalize_units(points, parse_units(header))
        return points, unit, has_colors, np.concatenate(color_chunks) if color_chunks else None


def _equalize_units(points: np.ndarray, units: CrsUnits) -> float | None:
    """Convert `points` (N, 3) in place from `units` to one length unit for all three axes.

    Returns the meters per resulting unit, or None if that is unknown.
    """
    if units.horizontal_degrees:
        geographic = points * [*[units.horizontal_degrees] * 2, units.vertical_meters or 1]
        if not is_geographic(geographic):
            return None
        points[:] = project_degrees_to_meters(geographic)
        return 1.0
    if units.horizontal_meters and units.vertical_meters:
        points[:, 2] *= units.vertical_meters / units.horizontal_meters
    return units.horizontal_meters
