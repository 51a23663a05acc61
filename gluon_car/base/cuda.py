"""Device names, GPU discovery and CUDA library loading, without importing MXNet."""

import ctypes
import importlib.metadata
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option

GPU_INSTALL_COMMAND = "uv pip install . -r requirements-gpu.txt"
_GPU_UNINSTALL_COMMAND = "pip uninstall -y mxnet-cu112"

# The wheel has machine code for sm_50 to sm_86 and no PTX. Code for x.y runs on x.z if z >= y.
_MIN_CAPABILITY, _MAX_CAPABILITY = (5, 0), (8, 9)
# Relative to site-packages/nvidia, in dependency order.
CUDA_LIBRARIES = (
    "cuda_runtime/lib/libcudart.so.11.0",
    "cublas/lib/libcublasLt.so.11",
    "cublas/lib/libcublas.so.11",
    "cufft/lib/libcufft.so.10",
    "curand/lib/libcurand.so.10",
    "cusolver/lib/libcusolver.so.11",
    "cuda_nvrtc/lib/libnvrtc.so.11.2",
    "nvtx/lib/libnvToolsExt.so.1",
    "nccl/lib/libnccl.so.2",
    "cudnn/lib/libcudnn.so.8",
)


class Device(NamedTuple):
    """A parsed device name: its `kind` and its zero-based `device_id`."""

    kind: Literal["auto", "cpu", "gpu"]
    device_id: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "auto" else f"{self.kind}{self.device_id}"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory_bytes: int

    @property
    def is_supported(self) -> bool:
        """Whether MXNet's wheels have machine code for this compute capability."""
        return _MIN_CAPABILITY <= self.capability <= _MAX_CAPABILITY


def parse_device(text: str, option_name: str = "device") -> Device:
    """Parse `text` (`auto`, `cpu`, `gpu`, `gpu1` or `gpu:1`), ignoring case and spaces.

    Raises UserError, which names `option_name`, for other text. The device need not exist.
    """
    name = text.replace(" ", "").lower()
    if name == "auto":
        return Device("auto")
    match = re.fullmatch(r"(cpu|gpu):?(\d*)", name)
    if not match:
        raise UserError(
            t"{Option(option_name)} must be auto, cpu or gpuN (as in gpu0), got {text!r}"
        )
    return Device("gpu" if match[1] == "gpu" else "cpu", int(match[2] or 0))


def parse_devices(text: str, option_name: str = "devices") -> list[Device]:
    """Parse `text`: `auto`, or a comma-separated list of distinct devices such as `gpu0,gpu1`."""
    devices = [parse_device(name, option_name) for name in text.split(",")]
    require(
        len(devices) == 1 or Device("auto") not in devices,
        t"{Option(option_name)} cannot combine auto with other devices, got {text!r}",
    )
    require(
        len(set(devices)) == len(devices),
        t"{Option(option_name)} lists a device twice: expected distinct names, got {text!r}",
    )
    return devices


def is_installed(distribution: str) -> bool:
    try:
        return bool(importlib.metadata.version(distribution))
    except importlib.metadata.PackageNotFoundError:
        return False


def has_gpu_build() -> bool:
    """Return whether MXNet's CUDA build is installed."""
    return is_installed("mxnet-cu112")


@cache
def list_gpus() -> list[Gpu]:
    """Return the GPUs that NVIDIA's driver reports, indexed by CUDA device ID."""
    driver, gpu_count = _load_driver(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpu_count)):
        return []
    gpus = []
    for device_id in range(gpu_count.value):
        name, memory_bytes = ctypes.create_string_buffer(256), ctypes.c_size_t()
        major, minor = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGetName(name, len(name), device_id)
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device_id)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device_id)
        gpus.append(Gpu(name.value.decode(), (major.value, minor.value), memory_bytes.value))
    return gpus


def is_gpu_default() -> bool:
    """Return whether an MXNet job that specifies no device should run on a GPU."""
    return has_gpu_build() and bool(list_gpus())


def selects_gpu(device: str) -> bool:
    """Return whether MXNet would run inference on a GPU, given the device name `device`."""
    kind = parse_devices(device, "device")[0].kind
    if kind == "auto":
        return is_gpu_default() and any(gpu.is_supported for gpu in list_gpus())
    return kind == "gpu"


def choose_gpu() -> int:
    """Return the device ID of the first GPU that MXNet supports, or raise UserError."""
    device_id = next((index for index, gpu in enumerate(list_gpus()) if gpu.is_supported), 0)
    require_mxnet_gpu(device_id)
    return device_id


def require_gpu(device_id: int, option_name: str = "devices") -> None:
    """Raise UserError unless the driver reports a GPU with `device_id`."""
    gpu_count = len(list_gpus())
    cause = (
        f"the highest device ID that NVIDIA's driver reports is {gpu_count - 1}"
        if gpu_count
        else "NVIDIA's driver is missing or reports no GPU"
    )
    require(
        device_id < gpu_count,
        f"there is no gpu{device_id}: {cause}",
        t"check nvidia-smi, or pass {Option(option_name, 'cpu')}",
    )


def require_mxnet_gpu(device_id: int, option_name: str = "devices") -> None:
    """Raise UserError unless the GPU `device_id` exists and the installed MXNet can use it."""
    require_gpu(device_id, option_name)
    gpu = list_gpus()[device_id]
    major, minor = gpu.capability
    require(
        gpu.is_supported,
        f"gpu{device_id} ({gpu.name}) has compute capability {major}.{minor}, but MXNet's wheels "
        "support only 5.0 to 8.9",
        t"pass {Option(option_name, 'cpu')}, select another GPU, or use NVIDIA's MXNet container "
        t"(nvcr.io/nvidia/mxnet:24.06-py3)",
    )
    require(
        has_gpu_build(),
        f"gpu{device_id} requires mxnet-cu112, but the installed MXNet is built for CPUs",
        f"in the checkout, run:\n  {GPU_INSTALL_COMMAND}",
    )


def load_libraries() -> None:
    """Preload the CUDA wheels' libraries, so that `mxnet-cu112` imports without LD_LIBRARY_PATH.

    Raises UserError if both MXNet builds are installed, or a library or the driver is missing.
    """
    if not has_gpu_build():
        return
    require(
        not is_installed("mxnet"),
        "mxnet and mxnet-cu112 are both installed, and overwrite each other's files",
        f"in a new environment, run:\n  {GPU_INSTALL_COMMAND}",
    )
    missing_names = [Path(library).name for library in CUDA_LIBRARIES if not _load_library(library)]
    require(
        not missing_names,
        f"mxnet-cu112 cannot load {', '.join(missing_names)}",
        f"in the checkout, run:\n  {GPU_INSTALL_COMMAND}",
    )
    require(
        _load_driver(),
        "mxnet-cu112 cannot load NVIDIA's driver (libcuda.so.1)",
        "install the driver, or start the container with --gpus all. To use the CPU instead, "
        f"run:\n  {_GPU_UNINSTALL_COMMAND}",
    )


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _load_library(library: str) -> bool:
    """Load `library` from a wheel or else the system's search path. Return whether it loaded."""
    wheel_paths = [Path(directory, "nvidia", library) for directory in sys.path]
    path = next((str(path) for path in wheel_paths if path.exists()), Path(library).name)
    try:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True
