"""OpenVINO graphs that are compiled once, cached on disk, and verified against float32."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from gluon_car.base.cache import get_or_create_bytes
from gluon_car.base.concurrency import map_in_threads
from gluon_car.runtime.graph_definition import GraphDefinition
from gluon_car.runtime.openvino_core import get_compile_options, get_core, get_machine_key, ov
from gluon_car.runtime.precision_check import MAX_RELATIVE_ERROR, compute_relative_error
from gluon_car.runtime.quantization import create_int8_matmul

_CACHE_VERSION = 4  # part of every cache key: increment it when graph preparation changes
# Up to this many inputs run one at a time on all cores. More run concurrently, one per core.
_MAX_LATENCY_INPUT_COUNT = 8

# Two threads that make the process's first call concurrently can deadlock: one waits for a C++
# static that the other is initializing, and the other waits for the GIL.
_first_call_lock = threading.Lock()


class CompiledGraph:
    """A thread-safe OpenVINO graph that is compiled on first use and cached on disk.

    `build_graph(precision)` returns the `ov.Model`, and is called only if `cache_key` is not in the
    cache. A reduced `precision` is used only if its outputs match float32 for the input
    `create_probe(input_shape)`; otherwise float32 is used. If `create_probe` is None, `precision`
    is used unverified. In each method, `expected_count` is the approximate number of inputs in the
    job, and selects compilation for latency or for throughput.
    """

    def __init__(
        self,
        cache_key: Any,
        build_graph: Callable[[str], Any],
        precision: str,
        create_probe: Callable[[tuple[int, ...]], np.ndarray] | None = None,
    ) -> None:
        self._cache_key, self._build_graph = cache_key, build_graph
        self._requested_precision, self._create_probe = precision, create_probe
        self._compiled_models: dict[tuple[str, str], Any] = {}  # by precision and performance hint
        self._idle_requests: dict[str, list[Any]] = defaultdict(list)  # by performance hint
        self._lock = threading.RLock()
        self._is_prepared = self._has_run = False

    @property
    def precision(self) -> str:
        """The requested precision if it matches float32, and otherwise "float32"."""
        with self._lock:
            is_accurate = self.relative_error <= MAX_RELATIVE_ERROR
        return self._requested_precision if is_accurate else "float32"

    @cached_property
    def relative_error(self) -> float:
        """The requested precision's error against float32. It is measured once per machine."""
        if self._requested_precision == "float32" or self._create_probe is None:
            return 0
        key = ["error", *self._get_cache_key(self._requested_precision, "LATENCY")]
        return float(get_or_create_bytes("compiled", key, lambda: b"%r" % self._measure_error()))

    def infer(self, inputs: Any, expected_count: int = 1) -> tuple[np.ndarray, ...]:
        """Return the graph's outputs for `inputs`."""
        hint = _select_performance_hint(expected_count)
        compiled_model = self._get_compiled_model(hint)
        with self._lock:
            idle_requests = self._idle_requests[hint]
            request = (
                idle_requests.pop() if idle_requests else compiled_model.create_infer_request()
            )
        if self._has_run:
            outputs = request.infer(inputs).to_tuple()
        else:
            with _first_call_lock:
                outputs = request.infer(inputs).to_tuple()
                self._has_run = True
        idle_requests.append(request)
        return outputs

    def start_warm_up(self, expected_count: int) -> None:
        """Compile for `expected_count` inputs in a background thread. `infer` raises any error."""
        if not self._is_prepared:
            self._is_prepared = True
            executor = ThreadPoolExecutor(1)
            executor.submit(self._get_compiled_model, _select_performance_hint(expected_count))
            executor.shutdown(wait=False)

    def run(self, inputs: Iterable[Any], expected_count: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the outputs for each element of `inputs` in order, using all cores."""
        compiled_model = self._get_compiled_model(_select_performance_hint(expected_count))
        thread_count = compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        infer = partial(self.infer, expected_count=expected_count)
        return map_in_threads(infer, inputs, thread_count)

    def _get_compiled_model(self, hint: str) -> Any:
        return self._load_model(self.precision, hint)

    def _load_model(self, precision: str, hint: str) -> Any:
        def compile_graph() -> bytes:
            return self._compile_model(precision, hint).export_model().getvalue()

        with self._lock:
            if (precision, hint) not in self._compiled_models:
                key = self._get_cache_key(precision, hint)
                blob = get_or_create_bytes("compiled", key, compile_graph)
                options = get_compile_options(precision, hint)
                self._compiled_models[precision, hint] = get_core().import_model(
                    blob, "CPU", options
                )
            return self._compiled_models[precision, hint]

    def _compile_model(self, precision: str, hint: str) -> Any:
        options = get_compile_options(precision, hint)
        return get_core().compile_model(self._build_graph(precision), "CPU", options)

    def _get_cache_key(self, precision: str, hint: str) -> list[Any]:
        options = get_compile_options(precision, hint)
        return [_CACHE_VERSION, self._cache_key, precision, options, get_machine_key()]

    def _measure_error(self) -> float:
        assert self._create_probe
        reference_model = self._compile_model("float32", "LATENCY")
        probe = self._create_probe(tuple(reference_model.input().shape))
        with _first_call_lock:
            reference_outputs = reference_model(probe).to_tuple()
        del reference_model  # before the next compilation, to limit peak memory
        try:
            reduced_model = self._load_model(self._requested_precision, "LATENCY")
            with _first_call_lock:
                outputs = reduced_model.create_infer_request().infer(probe).to_tuple()
        except RuntimeError:  # OpenVINO has no kernel for this precision on this CPU
            return math.inf
        return compute_relative_error(outputs, reference_outputs)


def read_definition(definition: GraphDefinition, precision: str) -> Any:
    """Return `definition` as an `ov.Model` for a batch of 1, quantized if `precision` is int8."""
    graph = get_core().read_model(definition.to_onnx(include_weights=False), b"")
    for name, load_weight in definition.weight_loaders.items():
        parameter = graph.input(name).get_node()
        (consumer,) = parameter.output(0).get_target_inputs()
        product = consumer.get_node()
        if precision == "int8" and name in definition.quantizable_weights:
            replacement = create_int8_matmul(product.input_value(0), load_weight())
        else:
            weight = ov.opset13.constant(load_weight())
            replacement = ov.opset13.matmul(product.input_value(0), weight, False, True)
        product.output(0).replace(replacement.output(0))
        graph.remove_parameter(parameter)
    graph.reshape([1, *definition.input_shape])
    return graph


def _select_performance_hint(expected_count: int) -> str:
    return "LATENCY" if expected_count <= _MAX_LATENCY_INPUT_COUNT else "THROUGHPUT"
