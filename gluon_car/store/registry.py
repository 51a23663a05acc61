"""Resolution of a model's name, path or URL to a local model file."""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gluon_car.base.cache import acquire_cache_path
from gluon_car.base.downloads import download_file, download_from_hub
from gluon_car.base.errors import UserError, require
from gluon_car.base.hashing import compute_fingerprint, compute_sha256
from gluon_car.base.messages import Option
from gluon_car.store.model_file import MODEL_FILE_NAME, read_model_info

# params/ is inside the package in a wheel, and next to it in a checkout.
PARAMS_DIRECTORY = Path(__file__).parents[1] / "params"
if not PARAMS_DIRECTORY.is_dir():
    PARAMS_DIRECTORY = Path(__file__).parents[2] / "params"


def read_manifest() -> dict[str, dict[str, Any]]:
    """Return the file name, SHA-256 and scores of each bundled model, by model name."""
    return json.loads((PARAMS_DIRECTORY / "manifest.json").read_text())["models"]


def resolve_model_path(params: str | Path) -> Path:
    """Return the local model file for `params`, downloading it if necessary.

    `params` is a run directory, a model file, a URL, `hf:owner/repository` or the name of a bundled
    model. Raises UserError if it is none of those, or if the download fails.
    """
    name, path = str(params), Path(params).expanduser()
    if name.startswith(("http://", "https://")):
        return _download_url_model(name)
    if name.startswith("hf:"):
        return _download_hub_model(name)
    if path.is_file():
        return path
    if (path / MODEL_FILE_NAME).is_file():
        return path / MODEL_FILE_NAME
    if name in read_manifest():
        return resolve_bundled_model(name)
    require(
        not path.is_dir(),
        t"{Option('params', str(path))} has no {MODEL_FILE_NAME}, expected a run directory",
        "if it is a run directory, train it for at least one epoch first",
    )
    raise UserError(
        t"{Option('params', name)} is not a run directory, a model file, a URL, "
        t"hf:owner/repository or a bundled model ({', '.join(read_manifest())})"
    )


def resolve_bundled_model(name: str) -> Path:
    """Return the file of the bundled model `name`, after verifying its SHA-256.

    A missing or modified file is downloaded from the mirror in GLUON_CAR_REPO. Raises UserError if
    that variable is not set.
    """
    entry = read_manifest()[name]
    path = PARAMS_DIRECTORY / entry["file"]
    if path.is_file() and compute_sha256(path) == entry["sha256"]:
        return path
    mirror_url = os.environ.get("GLUON_CAR_REPO", "").rstrip("/")
    require(
        mirror_url,
        f"{path} is missing, or its SHA-256 does not match the manifest's {entry['sha256']}",
        "reinstall the package, or set GLUON_CAR_REPO to the URL of a copy of its params directory",
    )
    cache_path = acquire_cache_path("models", f"{entry['sha256'][:32]}{path.suffix}")
    return download_file(f"{mirror_url}/{entry['file']}", cache_path, entry["sha256"])


def list_previous_hashes(sha256: str) -> list[str]:
    """Return the SHA-256 of each earlier release of the bundled model whose file has `sha256`."""
    entries = [entry for entry in read_manifest().values() if entry["sha256"] == sha256]
    return [previous for entry in entries for previous in entry.get("previous_sha256", ())]


def _download_hub_model(name: str) -> Path:
    match = re.fullmatch(r"hf:/*([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.*?))?/*", name)
    if not match:
        raise UserError(
            t"{Option('params')} must have the form hf:owner/repository[@revision][/file], "
            t"got {name!r}"
        )
    repository, revision, file_name = match.groups()
    return download_from_hub(repository, file_name or MODEL_FILE_NAME, revision or "main")


def _download_url_model(url: str) -> Path:
    """Download the model at `url`, verify any `#sha256=...` fragment, and return its path."""
    parts = urlsplit(url)
    suffix = ".onnx" if parts.path.lower().endswith(".onnx") else ".safetensors"
    expected_sha256 = (
        parts.fragment.removeprefix("sha256=") if parts.fragment.startswith("sha256=") else None
    )
    cache_path = acquire_cache_path("models", f"{compute_fingerprint(url)}{suffix}")
    path = download_file(url, cache_path, expected_sha256)
    try:
        read_model_info(path, source_name=url)
    except UserError:
        path.unlink()  # an error page must not stay cached as the model
        raise
    return path
