"""Estimation and storage of a library's up-axis prior for each file format."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.encoders.upright_orientation import (
    UP_AXIS_HYPOTHESES,
    UpAxisPrior,
    compute_up_axis_likelihoods,
)
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.shapes import read_shape
from gluon_car.shapes.formats.registry import get_format_suffix
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.memory_budget import reserve_file_memory

MAX_SAMPLE_FILE_BYTES = 8 << 20  # sampled files are read twice, so larger ones are excluded
_MIN_SAMPLE_SIZE = 8
_MAX_SAMPLE_SIZE = 64


def load_up_axis_prior(database: IndexDatabase, path: Path) -> UpAxisPrior:
    """Return the prior in `database` for the format of `path`, or a prior without samples."""
    suffix = get_format_suffix(path)
    with database.open_transaction():
        data = database.get_setting(_get_setting_name(suffix)) or b""
    return UpAxisPrior(suffix, np.frombuffer(data, "<f4").reshape(-1, len(UP_AXIS_HYPOTHESES)))


def update_up_axis_priors(
    database: IndexDatabase, paths: Iterable[Path], is_stopped: Callable[[], bool]
) -> None:
    """Estimate an up-axis prior for each file format in `paths`, and store it in `database`.

    The first `_MAX_SAMPLE_SIZE` files of a format are sampled, until `is_stopped()` is true. A
    format with fewer than `_MIN_SAMPLE_SIZE` samples keeps its stored prior.
    """
    paths_by_suffix = defaultdict(list)
    for path in paths:
        paths_by_suffix[get_format_suffix(path)].append(path)

    @capture_file_errors
    def compute_likelihoods(path: Path) -> np.ndarray | None:
        with reserve_file_memory(path), wrap_file_errors(path):
            return None if is_stopped() else compute_up_axis_likelihoods(read_shape(path))

    for suffix, format_paths in paths_by_suffix.items():
        if len(format_paths) < _MIN_SAMPLE_SIZE:
            continue
        results = map_in_threads(compute_likelihoods, format_paths[:_MAX_SAMPLE_SIZE])
        likelihoods = [result for result in results if isinstance(result, np.ndarray)]
        if len(likelihoods) >= _MIN_SAMPLE_SIZE:
            data = np.array(likelihoods, "<f4").tobytes()
            with database.open_transaction(write=True):
                database.set_setting(_get_setting_name(suffix), data)


def _get_setting_name(suffix: str) -> str:
    return f"habit {suffix}"  # this key is part of the stored format
