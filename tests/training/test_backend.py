"""Selection of the training engine and devices, with a mocked driver."""

import sys

import pytest

from gluon_car import UserError
from gluon_car.base import cuda
from gluon_car.training.backend import select_backend

torch_devices = pytest.importorskip("gluon_car.torch_engine.devices")

H100, A100, V100 = (
    cuda.Gpu(name, capability, 40 << 30)
    for name, capability in (("H100", (9, 0)), ("A100", (8, 0)), ("V100", (7, 0)))
)


@pytest.fixture
def patch_machine(monkeypatch):
    def patch_driver(gpus, mxnet_package, has_torch=True):
        monkeypatch.setattr(cuda, "list_gpus", lambda: gpus)
        monkeypatch.setattr(cuda, "is_installed", lambda name: name == mxnet_package)
        monkeypatch.setattr(torch_devices, "probe_gpu", lambda device_id: None)
        if not has_torch:
            monkeypatch.setitem(sys.modules, "torch", None)

    return patch_driver


@pytest.mark.parametrize(
    ("gpus", "package", "engine", "devices", "expected"),
    [
        ([], "mxnet", "auto", "auto", "gluon on cpu0"),
        ([], "mxnet", "torch", "auto", "torch on cpu0"),
        ([H100, A100], "mxnet-cu112", "auto", "auto", "gluon on gpu1"),
        ([H100, A100], "mxnet-cu112", "auto", "gpu0,gpu1", "torch on gpu0, gpu1"),
        ([H100], "mxnet-cu112", "auto", "auto", "torch on gpu0"),
        ([A100], "mxnet", "auto", "gpu0", "torch on gpu0"),
        ([A100], "mxnet-cu112", "torch", "auto", "torch on gpu0"),
        ([H100], "mxnet", "auto", "cpu", "gluon on cpu0"),
    ],
)
def test_gluon_engine_is_preferred_on_supported_devices(
    patch_machine, gpus, package, engine, devices, expected
):
    patch_machine(gpus, package)
    backend = select_backend(engine, devices)
    assert (str(backend), backend.notice) == (f"engine {expected}", None)


def test_missing_torch_defaults_to_cpu_and_rejects_explicit_gpu(patch_machine):
    patch_machine([H100], "mxnet-cu112", has_torch=False)
    backend = select_backend()
    assert str(backend) == "engine gluon on cpu0"
    assert "pip install '.[torch]'" in str(backend.notice)
    for arguments in (("auto", "gpu0"), ("torch", "cpu")):
        with pytest.raises(UserError, match=r"pip install '\.\[torch\]'"):
            select_backend(*arguments)


def test_unusable_gpu_raises_user_error(patch_machine, monkeypatch):
    def raise_cuda_error(device_id):
        raise AssertionError("Torch not compiled with CUDA enabled")

    patch_machine([H100], "mxnet-cu112")
    monkeypatch.setattr(torch_devices, "probe_gpu", raise_cuda_error)
    for engine, devices, message in (
        ("torch", "gpu0", "not compiled with CUDA"),
        ("gluon", "gpu0", r"capability 9\.0"),
        ("torch", "gpu1", "there is no gpu1"),
        ("torch", "cpu,gpu0", "cannot combine"),
    ):
        with pytest.raises(UserError, match=message):
            select_backend(engine, devices)
    assert "not compiled with CUDA" in str(select_backend("torch").notice)


@pytest.mark.parametrize(
    ("gpu", "engine", "expected"),
    [(A100, "torch", "bfloat16"), (V100, "torch", "float32"), (A100, "gluon", "float32")],
)
def test_auto_dtype_is_bfloat16_on_supported_backends(patch_machine, gpu, engine, expected):
    patch_machine([gpu], "mxnet-cu112")
    assert select_backend(engine).resolve_dtype("auto") == expected
    assert select_backend(engine).resolve_dtype("float32") == "float32"
