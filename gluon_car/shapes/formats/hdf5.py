"""HDF5 files of many point clouds, such as ModelNet's `ply_data_train0.h5`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.limits import MAX_CLOUDS, validate_compression_ratio, validate_element_counts
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes.formats.registry import import_optional_module
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.structures import PointCloud, attach_metadata, make_cloud

HDF5_SUFFIXES = (".h5", ".hdf5")


def read_labels(path: Path) -> list[int | None]:
    """Return the class index of each cloud in the HDF5 file `path`.

    Every index is None if the file has no `label` array. Raises BadFileError.
    """
    with wrap_file_errors(path):
        return run_in_subprocess(_load_labels, path.absolute())


def read_cloud(path: Path, row: int) -> PointCloud:
    """Return the +Y-up cloud at `row` of the `data` array in `path`. Raises BadFileError."""
    with wrap_file_errors(f"{path}[{row}]"):
        points = run_in_subprocess(_load_points, path.absolute(), row)
        return attach_metadata(make_cloud(points), "y")


@contextmanager
def _open_validated_file(path: Path) -> Iterator[Any]:
    h5py = import_optional_module("h5py", "HDF5")
    try:
        with h5py.File(path, "r", locking=False) as file:
            data_shape: tuple[int, ...] = getattr(file.get("data"), "shape", ())
            if len(data_shape) != 3 or data_shape[2] < 3:
                raise FormatError(
                    "expected an HDF5 array `data` of shape (clouds, points, 3), "
                    f"got {data_shape or 'none'}"
                )
            if data_shape[0] > MAX_CLOUDS:
                raise FormatError(
                    f"cloud count of {data_shape[0]:,} exceeds the limit of {MAX_CLOUDS:,}"
                )
            validate_element_counts(point_count=data_shape[1])
            validate_compression_ratio(file["data"].nbytes, path.stat().st_size)
            yield file
    except OSError as error:
        raise FormatError(f"corrupt, truncated or invalid HDF5 file ({error})") from error


def _load_labels(path: Path) -> list[int | None]:
    with _open_validated_file(path) as file:
        cloud_count = len(file["data"])
        if "label" not in file:
            return [None] * cloud_count
        labels = file["label"]
        if labels.size != cloud_count or labels.dtype.kind not in "iuf":
            raise FormatError(
                f"expected {cloud_count:,} numbers in the HDF5 array `label`, one per cloud, "
                f"got {labels.dtype} of shape {labels.shape}"
            )
        return labels[:].astype(int).ravel().tolist()


def _load_points(path: Path, row: int) -> np.ndarray:
    with _open_validated_file(path) as file:
        if row >= len(file["data"]):
            raise FormatError(
                f"cloud index {row} (zero-based) is out of range for {len(file['data'])} clouds"
            )
        return file["data"][row, :, :3]
