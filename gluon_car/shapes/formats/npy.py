"""Point clouds in NumPy's .npy format."""

from pathlib import Path

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import validate_element_counts
from gluon_car.shapes.file_access import extract_to_disk
from gluon_car.shapes.formats.color_values import attach_point_colors
from gluon_car.shapes.formats.tables.point_columns import find_color_columns, infer_color_columns
from gluon_car.shapes.outlier_removal import make_filtered_cloud
from gluon_car.shapes.structures import PointCloud, attach_metadata
from gluon_car.shapes.textures import TextureLoader

_COLOR_SAMPLE_SIZE, _MAX_COLOR_COLUMN = 1000, 16


def read_npy(path: Path, texture_loader: TextureLoader | None = None) -> PointCloud:
    """Read the .npy file at `path` as a point cloud, without unpickling. Raises FormatError."""
    with extract_to_disk(path) as disk_path:
        try:
            array = np.load(disk_path, mmap_mode="r", allow_pickle=False)
            points, colors = _extract_points(array, with_colors=bool(texture_loader))
        except (ValueError, EOFError) as error:
            # NumPy's own message is omitted, since it recommends unpickling the file.
            raise FormatError("truncated or invalid NPY file: expected a numeric array") from error
        value_count = array.size * len(array.dtype.names or [""])
        is_fully_read = array.offset + array.nbytes == disk_path.stat().st_size
        del array  # Windows cannot remove a mapped file
    is_geometry_only = is_fully_read and value_count == points.size
    cloud = attach_point_colors(make_filtered_cloud(points), points, colors)
    return attach_metadata(cloud, is_geometry_only=is_geometry_only)


def _extract_points(array: np.ndarray, with_colors: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Copy points (N, 3) from an array (N, 3 or more) or (3, N), or records with x, y and z.

    The second value is their colors (N, 3), if they have any and `with_colors` is true.
    """
    if not isinstance(array, np.ndarray):
        raise FormatError("expected an NPY array, got an NPZ archive; save one array as .npy")
    names, colors = list(array.dtype.names or ()), None
    if {"x", "y", "z"} <= set(names):
        validate_element_counts(point_count=array.size)
        scalar_columns = [i for i, name in enumerate(names) if array.dtype[name].kind in "fiu"]
        if with_colors and (columns := find_color_columns(names, scalar_columns)):
            colors = np.stack([array[names[column]].ravel() for column in columns], axis=1)
        array = np.stack([array[axis].ravel() for axis in "xyz"], axis=1)
    array = np.squeeze(array)
    if array.ndim == 2 and array.shape[0] in (3, 4, 6) and array.shape[1] > 16:
        array = array.T
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "fiu":
        raise FormatError(
            f"expected a numeric NPY array of shape (N, 3), got {array.dtype} of shape "
            f"{array.shape}"
        )
    validate_element_counts(point_count=len(array))
    sample = array[:: len(array) // _COLOR_SAMPLE_SIZE + 1, 3:_MAX_COLOR_COLUMN]
    if with_colors and (columns := infer_color_columns(sample.astype(np.float64))):
        colors = np.array(array[:, 3:][:, columns])
    return np.array(array[:, :3], np.float64), colors
