"""Measuring and clearing the on-disk cache."""

from dataclasses import dataclass
from pathlib import Path

from gluon_car.base.cache import (
    CacheUsage,
    evict_lru_entries,
    get_size_limit,
    get_writable_root,
    measure_size,
    measure_usage,
)
from gluon_car.store.pretrained_backbones import BACKBONE_REPOSITORIES, get_imported_backbone_path


@dataclass(frozen=True)
class CacheReport:
    """The cache's disk usage. The field names are the keys of the `cache` command's JSON."""

    folder: Path  # the cache directory
    kinds: list[CacheUsage]  # the usage of each kind of entry
    bytes: int  # the total size
    cap: int  # the size limit in bytes
    freed: int  # the bytes that this call deleted


def cache(*, clear: bool = False) -> CacheReport:
    """Return the cache's disk usage, after clearing it if `clear` is true.

    Clearing deletes every entry that can be regenerated and that no running process is using.
    Imported ImageNet weights are kept.
    """
    freed_bytes = evict_lru_entries(0) if clear else 0
    usages = measure_usage()
    backbone_paths = map(get_imported_backbone_path, BACKBONE_REPOSITORIES)
    if sizes := [measure_size(path) for path in backbone_paths if path.exists()]:
        usages.append(
            CacheUsage("imagenet", "imported weights; never removed", len(sizes), sum(sizes))
        )
    total_bytes = sum(usage.bytes for usage in usages)
    return CacheReport(get_writable_root(), usages, total_bytes, get_size_limit(), freed_bytes)
