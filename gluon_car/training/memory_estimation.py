"""Estimate the memory of a forward and backward pass, to choose the micro-batch size."""

from contextlib import suppress
from pathlib import Path

import psutil

from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.rendering.settings import ViewSettings
from gluon_car.store.architecture import Architecture, get_feature_map_size
from gluon_car.training.recipes import Recipe

_MAX_RAM_FRACTION = 0.7  # the rest is for the system, and for the error of the estimate
_OVERHEAD_BYTES = 0.9e9  # libraries, weights, gradients and momentum
# Fitted to the peak memory of training steps.
_BYTES_PER_PIXEL = {"resnet18": 750, "resnet34": 1100, "resnet50": 3000}
_FROZEN_STEM_FACTOR = 0.78
_BYTES_PER_NEIGHBOR_CHANNEL = 34
_BYTES_PER_REGION_PAIR = {"across": 20, "inside": 28, "both": 44}  # by attention normalization
# The estimate is MXNet's in float32. These follow from the element sizes, with a margin for what
# autocast keeps in float32, and have not been measured.
TORCH_GPU_FACTORS = {"float32": 1.0, "bfloat16": 0.6}


def estimate_bytes_per_shape(
    architecture: Architecture, view_settings: ViewSettings, recipe: Recipe
) -> float:
    """Return the peak training memory, in bytes, that each shape adds to a micro-batch.

    The estimate is for `architecture` in float32, at the view count and image size in
    `view_settings`. It is lower if `recipe` keeps the stem frozen to the end.
    """
    view_count, image_size = view_settings.views, view_settings.image_size
    total_bytes = float(
        _BYTES_PER_PIXEL.get(architecture.backbone, max(_BYTES_PER_PIXEL.values()))
        * view_count
        * image_size**2
    )
    if not recipe.is_stem_trainable(recipe.epochs - 1):
        total_bytes *= _FROZEN_STEM_FACTOR
    for stage in architecture.stages or ():
        region_count = view_count * get_feature_map_size(image_size, stage) ** 2
        if architecture.model == "carnet":
            neighbor_count = region_count * (architecture.car.k1 + architecture.car.k2)
            channels = architecture.get_channel_count(stage)
            block_bytes = _BYTES_PER_NEIGHBOR_CHANNEL * neighbor_count * channels
        else:
            # A registered block is assumed to cost as much as a nonlocal one.
            is_relation = architecture.model == "relation"
            normalization = architecture.normalisation if is_relation else "across"
            block_bytes = _BYTES_PER_REGION_PAIR[normalization] * region_count**2
        total_bytes += block_bytes * architecture.get_added_block_count(stage)
    return total_bytes


def choose_micro_batch_size(bytes_per_shape: float, batch_size: int, gpu_bytes: int | None) -> int:
    """Return how many shapes of `bytes_per_shape` fit in the budget, from 1 to `batch_size`.

    The budget is a fraction of `gpu_bytes`, or of the RAM if that is None.
    """
    if gpu_bytes:
        budget = 0.9 * gpu_bytes - 2 * _OVERHEAD_BYTES
    else:
        available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
        budget = min(_MAX_RAM_FRACTION * get_memory_limit(), 0.9 * available) - _OVERHEAD_BYTES
    return min(max(int(budget // bytes_per_shape), 1), batch_size)


def has_enough_memory(bytes_per_shape: float, micro_batch_size: int, gpu_bytes: int | None) -> bool:
    """Return whether `micro_batch_size` shapes of `bytes_per_shape` fit in memory.

    The limit is `gpu_bytes`, or the RAM limit if that is None.
    """
    return _OVERHEAD_BYTES + bytes_per_shape * micro_batch_size <= (gpu_bytes or get_memory_limit())


def require_enough_memory(
    bytes_per_shape: float, micro_batch_size: int, gpu_bytes: int | None
) -> None:
    """Raise UserError unless `micro_batch_size` shapes of `bytes_per_shape` fit in memory.

    The limit is `gpu_bytes`, or the RAM limit if that is None.
    """
    required_bytes = _OVERHEAD_BYTES + bytes_per_shape * micro_batch_size
    total_bytes = gpu_bytes or get_memory_limit()
    micro_batch_hint = t"a smaller {Option('micro_batch')}, " if micro_batch_size > 1 else ""
    require(
        has_enough_memory(bytes_per_shape, micro_batch_size, gpu_bytes),
        f"these settings require about {required_bytes / 1e9:.1f} GB of memory, but this "
        f"{'GPU' if gpu_bytes else 'machine'} has {total_bytes / 1e9:.1f} GB",
        t"use {micro_batch_hint}a smaller {Option('image_size')}, fewer {Option('views')} or later "
        t"{Option('stages')}",
    )


def get_memory_limit() -> int:
    """Return the physical memory or the lowest cgroup limit, whichever is less, in bytes."""
    return min([psutil.virtual_memory().total, *read_cgroup_limits()])


def read_cgroup_limits(process_directory: Path = Path("/proc/self")) -> list[int]:
    """Return the memory limits, in bytes, of a process's cgroup (v1 or v2) and its ancestors.

    `process_directory` is the process's directory in /proc.
    """
    limits = []
    for cgroup_directory, mount_point in _find_memory_cgroups(process_directory):
        for directory in (cgroup_directory, *cgroup_directory.parents):
            if not directory.is_relative_to(mount_point):
                break
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # a file of the other version, or "max"
                    limits.append(int((directory / name).read_text()))
    return limits


def _find_memory_cgroups(process_directory: Path) -> list[tuple[Path, Path]]:
    """Return (cgroup directory, mount point) for each memory hierarchy in `process_directory`."""
    try:
        cgroup_lines = (process_directory / "cgroup").read_text().splitlines()
        mount_lines = (process_directory / "mountinfo").read_text().splitlines()
    except OSError:
        return []
    cgroup_paths = {}  # by file system type
    for _, controllers, path in (line.split(":", 2) for line in cgroup_lines):
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    cgroups = []
    for fields in map(str.split, mount_lines):
        root, mount_point, file_system = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        controls_memory = file_system == "cgroup2" or "memory" in fields[-1].split(",")
        if file_system in cgroup_paths and controls_memory:
            # In a container, only the subtree under `root` is mounted.
            cgroup_path = cgroup_paths[file_system]
            is_mounted = cgroup_path.is_relative_to(root)
            directory = mount_point / cgroup_path.relative_to(root) if is_mounted else mount_point
            cgroups.append((directory, mount_point))
    return cgroups
