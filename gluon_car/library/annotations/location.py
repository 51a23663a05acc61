"""Paths of the annotation stores in the user's data directory."""

import os
import re
from pathlib import Path

from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.paths import get_data_directory

STORE_FILE_NAME = "decisions.sqlite"


def get_state_directory(library_directory: Path) -> Path:
    """Return the subdirectory of the data directory for the canonical `library_directory`."""
    slug = re.sub(r"\W+", "-", library_directory.name)[:40]
    name = f"{slug}-{compute_fingerprint(str(library_directory))[:12]}"
    return get_data_directory().resolve() / "libraries" / name


def list_store_paths() -> list[Path]:
    """Return the annotation store path of every library, least recently modified first."""
    paths = get_data_directory().resolve().glob(f"libraries/*/{STORE_FILE_NAME}")
    return sorted(paths, key=os.path.getmtime)
