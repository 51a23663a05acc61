"""PyTorch's devices, and the process-wide settings under which the engine runs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from gluon_car.base.cuda import Device
from gluon_car.base.system import has_glibc, release_free_memory

# glibc's `mallopt` parameters: (identifier, value while training, value afterwards). Any call stops
# glibc from raising its thresholds as needed, so they are left at the limits that it would reach.
_MALLOC_SETTINGS = (
    (-4, 0, 65536),  # M_MMAP_MAX
    (-3, 32 << 20, 32 << 20),  # M_MMAP_THRESHOLD
    (-1, -1, 64 << 20),  # M_TRIM_THRESHOLD; -1 disables trimming
)


def to_torch_device(device: Device) -> torch.device:
    return torch.device("cuda", device.device_id) if device.kind == "gpu" else torch.device("cpu")


def probe_gpu(device_id: int) -> None:
    """Run one kernel on GPU `device_id`, and propagate PyTorch's exception if it fails."""
    torch.ones(2, device=torch.device("cuda", device_id)).sum().item()


def upload_array(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`. Thread-safe; a GPU copy uses its own CUDA stream."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    tensor.record_stream(torch.cuda.default_stream(device))
    return tensor


@contextmanager
def configure_cudnn(*, should_autotune: bool) -> Iterator[None]:
    """Temporarily disable TF32 convolutions, and set `cudnn.benchmark` to `should_autotune`."""
    cudnn = torch.backends.cudnn
    convolution = cudnn.conv  # type: ignore[attr-defined]
    previous = cudnn.benchmark, convolution.fp32_precision
    cudnn.benchmark, convolution.fp32_precision = should_autotune, "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, convolution.fp32_precision = previous


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Temporarily disable glibc's mmap allocation and heap trimming, to avoid page faults."""
    if not has_glibc():
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value, _ in _MALLOC_SETTINGS:
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, _, value in _MALLOC_SETTINGS:
            libc.mallopt(parameter, value)
        release_free_memory()
