"""Atomic downloads with progress bars. Concurrent processes download a file only once."""

import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

from gluon_car.base.cache import acquire_cache_path
from gluon_car.base.concurrency import lock_path
from gluon_car.base.errors import UserError, require, summarize_error

_MAX_ETAG_TIMEOUT_SECONDS = 7 * 24 * 3600


def download_file(url: str, target: Path, sha256: str | None = None) -> Path:
    """Download `url` to `target`, unless it exists and matches `sha256`, and return `target`.

    Raises UserError if the request fails or the checksum differs.
    """
    import pooch
    import requests

    from gluon_car.base.progress import create_progress_bar

    pooch.get_logger().setLevel("WARNING")
    progress_bar = create_progress_bar(None, target.name, 1, unit="B", unit_scale=True)
    downloader = pooch.HTTPDownloader(progressbar=progress_bar, chunk_size=1 << 18, timeout=60)
    try:
        with lock_path(target):
            pooch.retrieve(url, sha256, target.name, target.parent, downloader=downloader)
    except requests.RequestException as error:
        raise UserError(f"cannot download {url}: {error}") from error
    except ValueError as error:
        raise UserError(
            f"checksum mismatch for {url}: its SHA-256 differs from the expected {sha256}"
        ) from error
    finally:
        progress_bar.close()
    return target


def download_from_hub(repository: str, filename: str, revision: str = "main") -> Path:
    """Return the cached path of `filename` in the Hugging Face `repository` at `revision`.

    The file is downloaded only on a cache miss. Raises UserError if the download fails.
    """
    directory = acquire_cache_path("huggingface", f"models--{repository.replace('/', '--')}")
    if (snapshot_path := directory / "snapshots" / revision / filename).is_file():
        return snapshot_path  # avoids importing huggingface_hub, which takes longer than a search
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub
    from huggingface_hub import constants

    # Users disable the timeout with a huge value, but httpcore2's connect overflows above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)
    hub_options: dict[str, Any] = {"revision": revision, "cache_dir": directory.parent}
    try:
        cached_path = huggingface_hub.try_to_load_from_cache(repository, filename, **hub_options)
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(huggingface_hub.hf_hub_download(repository, filename, **hub_options))
    except Exception as error:  # the hub's and its HTTP client's errors have no common base class
        reason = summarize_error(error)
        raise UserError(
            f"cannot fetch {filename} from https://huggingface.co/{repository}: {reason}"
        ) from error


def download_archive(url: str, directory: Path, sha256: str | None = None) -> Path:
    """Download the ZIP archive `url` and extract it atomically to `directory`, unless that exists.

    Raises UserError if the download fails, the archive is corrupt, or a member's path is outside
    `directory`.
    """
    with lock_path(directory):
        if directory.exists():
            return directory
        archive_path = download_file(url, directory.with_suffix(".zip"), sha256)
        staging_directory = directory.with_name(f".{directory.name}.unpacking")
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            with zipfile.ZipFile(archive_path) as archive:
                for name in archive.namelist():
                    member_path = (staging_directory / name).resolve()
                    require(
                        member_path.is_relative_to(staging_directory.resolve()),
                        f"member {name!r} of {url} would be extracted outside the target directory "
                        f"{directory}",
                    )
                archive.extractall(staging_directory)
            staging_directory.rename(directory)
        except zipfile.BadZipFile as error:
            archive_path.unlink()
            raise UserError(
                f"{url} is a corrupt or truncated ZIP archive ({error})", "retry the download"
            ) from error
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        archive_path.unlink()
    return directory
