"""Export of predicted labels in the CSV format that training reads."""

from collections.abc import Iterable
from pathlib import Path

from gluon_car.base import cache
from gluon_car.base.atomic_write import write_bytes, write_csv
from gluon_car.base.hashing import compute_sha256
from gluon_car.library.label_prediction import LabeledShape


def write_label_csv(path: Path, shapes: Iterable[LabeledShape]) -> None:
    """Write a `path,label` row for each of `shapes` to `path`. A rejected shape's label is ""."""
    rows = ((str(shape.path), shape.label or "") for shape in shapes)
    write_csv(path, [("path", "label"), *rows])
    digest = compute_sha256(path)
    write_bytes(_get_checksum_path(digest), digest.encode(), durable=False)


def is_generated_label_csv(path: Path) -> bool:
    """Return whether `path` is an unmodified output of `write_label_csv`, and safe to overwrite."""
    digest = compute_sha256(path)
    checksum_path = _get_checksum_path(digest)
    return checksum_path.is_file() and checksum_path.read_text() == digest


def _get_checksum_path(digest: str) -> Path:
    return cache.acquire_cache_path("reports", f"labels-{digest[:8]}.txt")
