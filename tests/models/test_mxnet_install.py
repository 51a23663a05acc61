"""Downloading and importing MXNet. A stub wheel on a loopback index replaces the real one."""

import os
import platform
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from gluon_car import UserError
from gluon_car.api.diagnostics import _check_training
from gluon_car.base.hashing import compute_sha256
from gluon_car.models import mxnet_install
from tests.support.helpers import run_python


@pytest.fixture
def wheel_path(file_server, tmp_path, monkeypatch):
    path = file_server.directory / "mxnet/mxnet-1.9.1-py3-none-any.whl"
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in {
            "mxnet/libinfo.py": '__version__ = "1.9.1"',
            "mxnet-1.9.1.dist-info/RECORD": "",
            "mxnet-1.9.1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "mxnet-1.9.1.dist-info/METADATA": "Metadata-Version: 2.1\nName: mxnet\n"
            "Version: 1.9.1\nRequires-Dist: numpy<2\n",
        }.items():
            archive.writestr(name, text)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", file_server.url)
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "home"))
    monkeypatch.setitem(sys.modules, "mxnet", None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(
        mxnet_install, "WHEEL_HASHES", {(sys.platform, platform.machine()): compute_sha256(path)}
    )
    return path


def test_download_runs_once_and_removes_stale_staging_directories(
    wheel_path, file_server, tmp_path, capsys
):
    cache_directory = tmp_path / "home/mxnet"
    (cache_directory / ".fetching-killed/target/mxnet").mkdir(parents=True)
    assert "not installed" in _check_training() and not file_server.requests
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(mxnet_install.ensure_importable) for _ in range(2)]:
            future.result()
    assert (
        sys.path[-1] == str(cache_directory / "1.9.1") == str(mxnet_install.find_package().parent)
    )
    assert file_server.requests == ["/mxnet/", f"/mxnet/{wheel_path.name}"]
    assert capsys.readouterr().err.count("Fetching MXNet") == 1
    assert not list(cache_directory.glob(".fetching-*"))


def test_hash_mismatch_raises_user_error_with_install_command(wheel_path):
    with zipfile.ZipFile(wheel_path, "a") as archive:
        archive.writestr("mxnet/extra.py", "")
    with pytest.raises(UserError, match=r"(?s)HASHES.*pip install --no-deps --target .*==1\.9\.1"):
        mxnet_install.ensure_importable()
    assert mxnet_install.find_package() is None


def test_installed_mxnet_is_used_if_its_version_matches(
    wheel_path, file_server, tmp_path, monkeypatch
):
    package_directory = tmp_path / "site/mxnet"
    package_directory.mkdir(parents=True)
    (package_directory / "__init__.py").touch()
    (package_directory / "libinfo.py").write_text('__version__ = "1.0.0"')
    monkeypatch.delitem(sys.modules, "mxnet")
    monkeypatch.syspath_prepend(package_directory.parent)
    with pytest.raises(UserError, match=r"has MXNet version 1\.0\.0, expected 1\.9\.1"):
        mxnet_install.ensure_importable()
    (package_directory / "libinfo.py").write_text('__version__ = "1.9.1"')
    mxnet_install.ensure_importable()
    assert mxnet_install.find_package() == package_directory and not file_server.requests


def test_numpy_onnx_and_logging_state_is_restored():
    code = """
import logging, numpy, onnx
logging.disable(logging.DEBUG)
def get_state():
    names = {name for name in vars(numpy) if not isinstance(vars(numpy)[name], type(numpy))}
    opsets = onnx.defs.onnx_opset_version(), onnx.checker.DEFAULT_CONTEXT.opset_imports
    return names, numpy.bool, hasattr(onnx, "mapping"), opsets, logging.root.manager.disable
initial_state = get_state()
from gluon_car.models.mxnet_compat import patch_onnx_exporter
with patch_onnx_exporter(13):
    print(get_state() == initial_state)
print(get_state() == initial_state)
"""
    assert run_python(code) == "False\nTrue\n"
