"""Content hashes and stat signatures, for cache keys and change detection."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    from gluon_car.base.windows import get_change_time_ns


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(value: Any) -> str:
    """Return a stable hash, of 32 hexadecimal digits, of the JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def get_stat_signature(path: str | Path, status: os.stat_result | None = None) -> list[int]:
    """Return the size, mtime and ctime of `path`. The ctime detects edits that preserve the mtime.

    `status` is the result of `os.stat(path)`, if the caller has it.
    """
    status = status or os.stat(path)  # noqa: PTH116
    if sys.platform == "win32":  # st_ctime is the creation time
        return [status.st_size, status.st_mtime_ns, get_change_time_ns(path)]
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
