"""The ONNX Runtime engine, for GPUs. Telemetry and the silent fallback to the CPU are disabled."""

import importlib
import math
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache
from importlib.util import find_spec
from itertools import batched, chain
from typing import Any

import numpy as np

from gluon_car.base import cuda
from gluon_car.base.concurrency import get_cpu_count, map_in_threads
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.runtime.engine import Engine, ModelOutput
from gluon_car.store.model_file import StoredModel

_CUDA_PROVIDER, _CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"
_DISTRIBUTIONS = "onnxruntime", "onnxruntime-gpu"
_WEBGPU_PACKAGE = "onnxruntime_ep_webgpu"
_INSTALL_INSTRUCTIONS = (
    "on Python 3.14, in the checkout, run pip install '.[gpu]' for an NVIDIA GPU, or '.[webgpu]' "
    "for any other"
)
_REINSTALL_INSTRUCTIONS = (
    f"run pip uninstall -y {' '.join(_DISTRIBUTIONS)}; then, {_INSTALL_INSTRUCTIONS}"
)
_MAX_BATCH_PIXELS = 48 * 224 * 224  # needs under 1 GB of GPU memory


type GraphOutputs = tuple[np.ndarray, ...]  # one input's slice of each of a graph's outputs


class BatchingSession:
    """Runs `onnx_model` in float32 on `device`, on up to `_MAX_BATCH_PIXELS` at a time.

    It is thread-safe, and has the `infer` and `run` methods of `CompiledGraph`. Each input and
    output has a leading batch axis of length 1. Raises UserError if `device` cannot be used.
    """

    precision = "float32"

    def __init__(self, onnx_model: bytes, device: str) -> None:
        self._session = create_session(onnx_model, device)
        (self._input,) = self._session.get_inputs()
        self._batch_size = max(3 * _MAX_BATCH_PIXELS // math.prod(self._input.shape[1:]), 1)
        self._pending: deque[tuple[np.ndarray, Future[GraphOutputs]]] = deque()
        self._session_lock = threading.Lock()

    def infer(self, inputs: np.ndarray, expected_count: int = 1) -> GraphOutputs:
        """Return the outputs for `inputs`. Concurrent calls are combined into batches."""
        result = Future[GraphOutputs]()
        self._pending.append((inputs, result))
        with self._session_lock:
            while not result.done():
                self._run_pending_batch()
        return result.result()

    def run(self, inputs: Iterable[np.ndarray], expected_count: int) -> Iterator[GraphOutputs]:
        """Yield the outputs for each element of `inputs`, in order."""

        def run_stacked_batch(batch_inputs: Sequence[np.ndarray]) -> list[GraphOutputs]:
            batch = np.concatenate(batch_inputs, dtype=np.float32)
            with self._session_lock:
                return self._run_batch(batch)

        # One thread stacks the next batch while the other waits for the device.
        batches = batched(inputs, self._batch_size, strict=False)
        return chain.from_iterable(map_in_threads(run_stacked_batch, batches, 2))

    def _run_pending_batch(self) -> None:
        batch_size = min(len(self._pending), self._batch_size)
        inputs, futures = zip(*(self._pending.popleft() for _ in range(batch_size)), strict=True)
        try:
            outputs = self._run_batch(np.concatenate(inputs, dtype=np.float32))
            for future, output in zip(futures, outputs, strict=True):
                future.set_result(output)
        except BaseException as error:
            for future in futures:
                future.set_exception(error)

    def _run_batch(self, batch: np.ndarray) -> list[GraphOutputs]:
        graph_outputs = self._session.run(None, {self._input.name: batch})
        return list(zip(*(output[:, None] for output in graph_outputs), strict=True))


class OnnxRuntimeEngine(Engine):
    """Runs `model` in float32 on `device`, in batches, through a `BatchingSession`."""

    name, precision = "onnxruntime", "float32"

    def __init__(self, model: StoredModel, device: str) -> None:
        model.require_graph()
        self._session = BatchingSession(model.to_onnx(), device)

    def infer(self, views: np.ndarray, expected_count: int = 1) -> ModelOutput:
        return ModelOutput.from_batch(self._session.infer(_broadcast_channels(views)))

    def run(self, view_sets: Iterable[np.ndarray], expected_count: int) -> Iterator[ModelOutput]:
        outputs = self._session.run(map(_broadcast_channels, view_sets), expected_count)
        return map(ModelOutput.from_batch, outputs)


def _broadcast_channels(views: np.ndarray) -> np.ndarray:
    """Return `views` (M, 1 or 3, S, S) as (1, M, 3, S, S), without copying."""
    return np.broadcast_to(views, (1, len(views), 3, *views.shape[2:]))


def has_gpu_build() -> bool:
    """Return whether ONNX Runtime's CUDA build or its WebGPU plugin is installed."""
    return cuda.is_installed("onnxruntime-gpu") or bool(find_spec(_WEBGPU_PACKAGE))


def create_session(onnx_model: bytes, device: str) -> Any:
    """Return an `InferenceSession` for `onnx_model` on `device`, such as "cpu" or "gpu0".

    Raises UserError if the device does not exist, or its execution provider cannot be loaded.
    """
    kind, device_id = cuda.parse_device(device)
    device_option = Option("device", device)
    require(
        find_spec("onnxruntime") and (kind != "gpu" or has_gpu_build()),
        t"{device_option} requires a {'GPU ' if kind == 'gpu' else ''}build of ONNX Runtime, "
        t"which is not installed",
        _INSTALL_INSTRUCTIONS,
    )
    ort = _import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, get_cpu_count()
    # Threads that spin between calls would take CPU time from the renderer.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] | None = None
    if kind != "gpu":
        expected_provider, providers = _CPU_PROVIDER, [_CPU_PROVIDER]
    elif _CUDA_PROVIDER in ort.get_available_providers():
        expected_provider, providers = _CUDA_PROVIDER, [_prepare_cuda_provider(device_id)]
    else:
        require(
            find_spec(_WEBGPU_PACKAGE),
            t"{device_option} cannot be used: the files of onnxruntime-gpu were overwritten by "
            t"onnxruntime, the CPU build",
            _REINSTALL_INSTRUCTIONS,
        )
        expected_provider = _add_webgpu_provider(options, device_id)
    try:
        session = ort.InferenceSession(onnx_model, options, providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise UserError(t"{device_option} could not be initialized: {error}") from error
    # Despite enable_fallback=0, a provider that fails to load is only logged, and the CPU is used.
    require(
        session.get_providers()[0] == expected_provider,
        t"{device_option} could not be initialized: ONNX Runtime cannot load {expected_provider}",
        f"check the driver; {_INSTALL_INSTRUCTIONS}",
    )
    return session


@cache
def _import_onnxruntime() -> Any:
    # The variable is read on import; disable_telemetry_events is too late for the first event.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    ort = importlib.import_module("onnxruntime")
    # Uninstalling one of the two builds deletes the files that they share.
    require(
        hasattr(ort, "InferenceSession"),
        "the installation of ONNX Runtime is incomplete: onnxruntime has no InferenceSession",
        _REINSTALL_INSTRUCTIONS,
    )
    ort.disable_telemetry_events()
    return ort


def _prepare_cuda_provider(device_id: int) -> tuple[str, dict[str, Any]]:
    """Load CUDA and cuDNN, and return the CUDA provider's name and options for GPU `device_id`."""
    cuda.require_gpu(device_id, "device")
    _import_onnxruntime().preload_dlls()
    return _CUDA_PROVIDER, {
        "device_id": device_id,
        # Batch sizes vary, and the default would benchmark every algorithm for each size.
        "cudnn_conv_algo_search": "HEURISTIC",
        "use_tf32": 0,  # the default rounds the factors of float32 products to 10 mantissa bits
    }


def _add_webgpu_provider(options: Any, device_id: int) -> str:
    """Add WebGPU adapter `device_id` to the session `options`, and return the provider's name."""
    provider = _register_webgpu_provider()
    gpus = [gpu for gpu in _import_onnxruntime().get_ep_devices() if gpu.ep_name == provider]
    require(
        device_id < len(gpus),
        f"gpu{device_id} does not exist: WebGPU detects {len(gpus)} GPUs",
        t"check the driver and, on Linux, that libvulkan1 is installed; "
        t"or use {Option('device', 'cpu')}",
    )
    options.add_provider_for_devices([gpus[device_id]], {"adapterIndex": str(device_id)})
    return provider


@cache
def _register_webgpu_provider() -> str:
    plugin = importlib.import_module(_WEBGPU_PACKAGE)
    _import_onnxruntime().register_execution_provider_library("webgpu", plugin.get_library_path())
    return plugin.get_ep_name()
