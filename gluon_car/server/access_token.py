"""Loading and generation of the access token that authenticates every request to the server."""

import os
import re
import secrets
import stat
from pathlib import Path

from gluon_car.base.atomic_write import replace_atomically
from gluon_car.base.concurrency import lock_path
from gluon_car.base.errors import require
from gluon_car.base.paths import get_data_directory

_MIN_TOKEN_LENGTH = 16
_TOKEN_PATTERN = re.compile(rf"[\w.~-]{{{_MIN_TOKEN_LENGTH},}}", re.ASCII)


def get_environment_token() -> str | None:
    """Return `GLUON_CAR_TOKEN`, or None if it is unset. Raise UserError if it is invalid."""
    if not (token := os.environ.get("GLUON_CAR_TOKEN")):
        return None
    is_too_short = len(token) < _MIN_TOKEN_LENGTH
    require(
        _TOKEN_PATTERN.fullmatch(token),
        f"GLUON_CAR_TOKEN must have at least {_MIN_TOKEN_LENGTH} characters, all in "
        f"[A-Za-z0-9._~-], got {len(token) if is_too_short else 'a character outside that set'}",
    )
    return token


def load_stored_token() -> str:
    """Return the token in the data directory.

    A new token is stored if the file is missing or invalid, or if other users can access it.
    """
    path = get_data_directory() / "token"
    with lock_path(path):
        token = path.read_text("ascii", "replace").strip() if _is_private_file(path) else ""
        if not _TOKEN_PATTERN.fullmatch(token):
            token = secrets.token_urlsafe(24)
            write_private_file(path, token)
    return token


def write_private_file(path: Path, text: str) -> None:
    """Write `text` atomically to `path`, with access for the current user only (mode 0600)."""
    with replace_atomically(path) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_text(text, "utf-8")


def _is_private_file(path: Path) -> bool:
    # Windows has no mode bits. There, the access control list of the user's profile applies.
    shared_bits = 0 if os.name == "nt" else stat.S_IRWXG | stat.S_IRWXO
    return path.is_file() and not path.stat().st_mode & shared_bits
