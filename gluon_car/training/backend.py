"""Selection of the training engine and devices. Importing this module does not import MXNet."""

import importlib.util
from dataclasses import dataclass

from gluon_car.base import cuda
from gluon_car.base.cuda import Device
from gluon_car.base.errors import UserError, require, summarize_error
from gluon_car.base.messages import Message, Option
from gluon_car.base.system import is_bfloat16_allowed, read_cpu_flags
from gluon_car.torch_engine import INSTALL_REMEDIATION, require_torch

_CPU = (Device("cpu"),)
_MIN_BFLOAT16_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Backend:
    engine: str  # "gluon" or "torch"
    devices: tuple[Device, ...]
    notice: Message | None = None  # why a GPU that is present is not used

    @property
    def gpus(self) -> list[cuda.Gpu]:
        return [cuda.list_gpus()[gpu.device_id] for gpu in self.devices if gpu.kind == "gpu"]

    def resolve_dtype(self, requested_dtype: str) -> str:
        """Return "float32" or "bfloat16" for a recipe's `arithmetic`.

        Raises UserError if `requested_dtype` is "bfloat16" and the devices do not support it.
        """
        if self.gpus:
            capability = min(gpu.capability for gpu in self.gpus)
            supports_bfloat16 = self.engine == "torch" and capability >= _MIN_BFLOAT16_CAPABILITY
        else:
            supports_bfloat16 = "avx512_bf16" in read_cpu_flags() and is_bfloat16_allowed()
        require(
            supports_bfloat16 or requested_dtype != "bfloat16",
            t"{Option('arithmetic', 'bfloat16')} requires a CPU with AVX-512 BF16, or "
            t"{Option('engine', 'torch')} on a GPU of compute capability 8.0 or higher",
            t"use {Option('arithmetic', 'float32')}",
        )
        return "bfloat16" if supports_bfloat16 and requested_dtype != "float32" else "float32"

    def __str__(self) -> str:
        return f"engine {self.engine} on {', '.join(map(str, self.devices))}"


def select_backend(engine: str = "auto", devices: str = "auto") -> Backend:
    """Return the backend for `engine` and `devices`. "auto" selects Gluon if it supports them.

    Raises UserError if the requested engine or a requested GPU cannot be used.
    """
    if engine == "torch":
        require_torch()
    requested = tuple(cuda.parse_devices(devices))
    if requested[0].kind == "auto":
        return _select_default_backend(engine)
    gpu_ids = [device.device_id for device in requested if device.kind == "gpu"]
    for gpu_id in gpu_ids:
        cuda.require_gpu(gpu_id)
    if engine == "auto":
        engine = "gluon" if all(map(_is_gpu_usable_by_mxnet, gpu_ids)) else "torch"
    require(
        engine == "gluon" or len(gpu_ids) in (0, len(requested)),
        t"{Option('engine', 'torch')} cannot combine CPUs and GPUs, got {devices!r}",
    )
    for gpu_id in gpu_ids:
        (cuda.require_mxnet_gpu if engine == "gluon" else _require_torch_gpu)(gpu_id)
    return Backend(engine, requested)


def _select_default_backend(engine: str) -> Backend:
    """Return a backend on the first GPU that `engine` can use, or else on the CPU."""
    gpu_ids = range(len(cuda.list_gpus()))
    cpu_engine = "gluon" if engine == "auto" else engine
    if not gpu_ids:
        return Backend(cpu_engine, _CPU)
    if engine != "torch" and (usable_ids := list(filter(_is_gpu_usable_by_mxnet, gpu_ids))):
        return Backend("gluon", (Device("gpu", usable_ids[0]),))
    try:
        (cuda.require_mxnet_gpu if engine == "gluon" else _require_torch_gpu)(0)
    except UserError as error:
        reason = Message(t"Training on the CPU: {error.message}; {error.remediation}")
        return Backend(cpu_engine, _CPU, reason)
    return Backend("torch", (Device("gpu", 0),))


def _is_gpu_usable_by_mxnet(gpu_id: int) -> bool:
    return cuda.has_gpu_build() and cuda.list_gpus()[gpu_id].is_supported


def _require_torch_gpu(gpu_id: int) -> None:
    name = f"gpu{gpu_id} ({cuda.list_gpus()[gpu_id].name})"
    require(
        importlib.util.find_spec("torch"),
        f"the installed MXNet cannot use {name}, and PyTorch is not installed",
        INSTALL_REMEDIATION,
    )
    from gluon_car.torch_engine.devices import probe_gpu

    try:
        probe_gpu(gpu_id)
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises AssertionError
        raise UserError(
            f"the installed PyTorch cannot use {name}: {summarize_error(error)}",
            "install the build for this GPU and driver, from https://pytorch.org",
        ) from error
