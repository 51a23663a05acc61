"""GPU selection and installation checks, with a mocked driver."""

import re

import pytest

from gluon_car import UserError
from gluon_car.base import cuda
from gluon_car.models.mxnet_compat import mx, resolve_contexts
from tests.support.helpers import REPOSITORY_ROOT

H100, A100 = cuda.Gpu("H100", (9, 0), 80 << 30), cuda.Gpu("A100", (8, 0), 40 << 30)


def patch_machine(monkeypatch, gpus, *installed_packages):
    monkeypatch.setattr(cuda, "list_gpus", lambda: gpus)
    monkeypatch.setattr(cuda, "is_installed", lambda name: name in installed_packages)


def test_first_supported_gpu_is_the_default(monkeypatch):
    patch_machine(monkeypatch, [H100, A100], "mxnet-cu112")
    assert resolve_contexts("auto") == [mx.gpu(1)]
    assert resolve_contexts("cpu0, CPU:1") == [mx.cpu(0), mx.cpu(1)]
    patch_machine(monkeypatch, [A100], "mxnet")
    assert resolve_contexts("auto") == [mx.cpu()]


@pytest.mark.parametrize(
    ("gpus", "package", "devices", "message"),
    [
        ([H100], "mxnet-cu112", "auto", r"capability 9\.0.*devices='cpu'.*container"),
        ([A100], "mxnet", "gpu0", "requirements-gpu.txt"),
        ([A100], "mxnet-cu112", "gpu0,gpu1", "there is no gpu1"),
        ([], "mxnet", "cuda", "devices must be auto, cpu or gpuN"),
        ([], "mxnet", "cpu,cpu0", "twice"),
    ],
)
def test_unsupported_device_raises_user_error_with_remediation(
    monkeypatch, gpus, package, devices, message
):
    patch_machine(monkeypatch, gpus, package)
    with pytest.raises(UserError, match=message):
        resolve_contexts(devices)


def test_broken_gpu_installation_raises_user_error(monkeypatch):
    patch_machine(monkeypatch, [], "mxnet", "mxnet-cu112")
    with pytest.raises(UserError, match="both installed"):
        cuda.load_libraries()
    patch_machine(monkeypatch, [], "mxnet-cu112")
    monkeypatch.setattr(cuda, "_load_library", lambda library: "cudnn" not in library)
    with pytest.raises(UserError, match=r"cannot load libcudnn\.so\.8"):
        cuda.load_libraries()
    monkeypatch.setattr(cuda, "_load_library", lambda library: True)
    monkeypatch.setattr(cuda, "_load_driver", lambda: None)
    with pytest.raises(UserError, match=r"libcuda\.so\.1"):
        cuda.load_libraries()


def test_each_cuda_library_has_a_pinned_wheel():
    requirements = (REPOSITORY_ROOT / "requirements-gpu.txt").read_text()
    pinned_wheels = set(re.findall(r"^nvidia-(.+)-cu11==", requirements, re.M))
    assert pinned_wheels == {
        library.split("/")[0].replace("_", "-") for library in cuda.CUDA_LIBRARIES
    }
