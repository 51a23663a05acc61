"""Locate or download MXNet, without importing it.

pip cannot install MXNet as a dependency, because its metadata requires a NumPy version that has no
build for current Pythons. Its wheel is therefore installed into the cache, without dependencies,
and the user's environment is not modified.
"""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gluon_car.base import cache
from gluon_car.base.concurrency import lock_path
from gluon_car.base.errors import UserError, require
from gluon_car.base.progress import print_notice
from gluon_car.base.shell import join_command

VERSION = "1.9.1"
# The SHA-256 of each official wheel, by (sys.platform, platform.machine()).
WHEEL_HASHES = {
    ("linux", "x86_64"): "65d5dac162c87a14d138d888b54494d515036d9047ae804ff51f770bd02197a6",
    ("linux", "aarch64"): "5e51a0c05d99f8f1b3b5e7c02170be57af2e6edb3ad9af2cb9551ace3e22942c",
    ("darwin", "x86_64"): "73c045f65ad05fe9ca3c4202e10471703b57231f8ac8b05d973ec2ab362178fb",
}
NO_WHEEL_MESSAGE = "MXNet has no wheels for Windows or Apple Silicon"


def has_wheel() -> bool:
    """Return whether MXNet has a wheel for this platform."""
    return (sys.platform, platform.machine()) in WHEEL_HASHES


def find_package() -> Path | None:
    """Return the `mxnet` package directory in the environment or else the cache, or None.

    Raises UserError if the environment has another version than `VERSION`.
    """
    spec = importlib.util.find_spec("mxnet")
    if spec and spec.origin:  # a namespace package of that name has no origin
        package_directory = Path(spec.origin).parent
        version = _read_version(package_directory)
        require(
            version == VERSION,
            f"{package_directory} has MXNet version {version}, expected {VERSION}",
            f"uninstall it, and {VERSION} is downloaded on the next use",
        )
        return package_directory
    package_directory = cache.acquire_cache_path("mxnet", VERSION) / "mxnet"
    return package_directory if _read_version(package_directory) == VERSION else None


def ensure_importable() -> None:
    """Put MXNet on `sys.path`, downloading it first if necessary. Raises UserError on failure."""
    site_directory = str((find_package() or _download_package()).parent)
    if site_directory not in sys.path:
        sys.path.append(site_directory)


def _read_version(package_directory: Path) -> str:
    """Return the MXNet version in `package_directory`, or "unknown", without importing it."""
    path = package_directory / "libinfo.py"
    match = path.is_file() and re.search(rb"__version__ = .([\d.]+\d)", path.read_bytes())
    return match[1].decode() if match else "unknown"


def _download_package() -> Path:
    require(
        has_wheel(),
        f"this operation requires MXNet, but {NO_WHEEL_MESSAGE}",
        "run it in WSL or a Linux container",
    )
    install_directory = cache.acquire_cache_path("mxnet", VERSION)
    package_directory, parent = install_directory / "mxnet", install_directory.parent
    with lock_path(install_directory):
        if _read_version(package_directory) != VERSION:  # another process may have installed it
            print_notice(
                f"Fetching MXNet {VERSION} (about 50 MB) into {install_directory}; "
                "this happens once."
            )
            for stale_directory in [install_directory, *parent.glob(".fetching-*")]:
                shutil.rmtree(stale_directory, ignore_errors=True)
            # The name is unique, because the pip child of a killed process may still be writing.
            with tempfile.TemporaryDirectory(prefix=".fetching-", dir=parent) as staging_directory:
                _run_pip(Path(staging_directory), install_directory).rename(install_directory)
    return package_directory


def _run_pip(staging_directory: Path, install_directory: Path) -> Path:
    """Install the wheel into a subdirectory of `staging_directory`, and return its path."""
    requirements, target = staging_directory / "requirements.txt", staging_directory / "target"
    digest = WHEEL_HASHES[sys.platform, platform.machine()]
    requirements.write_text(f"mxnet=={VERSION} --hash=sha256:{digest}\n")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps"]
    options = ["--require-hashes", "--only-binary=:all:", "--no-user", "--no-input", "--retries=2"]
    process = subprocess.run(
        [*pip, *options, "--no-compile", "--quiet", "--target", target, "-r", requirements],
        env=os.environ | {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        cwd=staging_directory,  # `-m` would run a pip.py in the user's working directory
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        errors = re.findall(r"ERROR: (.*)", process.stderr) or [process.stderr.strip()]
        command = join_command([*pip, "--target", str(install_directory), f"mxnet=={VERSION}"])
        raise UserError(
            f"pip failed to download MXNet {VERSION}: {errors[0]}",
            "run this command once with network access, or copy the wheel to this machine and "
            f"pass its path as the last argument:\n  {command}",
        )
    return target
