"""The OpenVINO engine, which is the default on a CPU."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.data.sampling import stack_views
from gluon_car.runtime.compiled_graph import CompiledGraph
from gluon_car.runtime.engine import Engine, ModelOutput
from gluon_car.runtime.knn_rewrite import rewrite_knn_searches
from gluon_car.runtime.openvino_core import has_bfloat16, ov, read_graph
from gluon_car.runtime.precision_check import MAX_RELATIVE_ERROR, render_probe_views
from gluon_car.runtime.quantization import quantize_convolutions
from gluon_car.store.model_file import StoredModel


class OpenVinoEngine(Engine):
    """Runs `model` on the CPU.

    `precision` "auto" selects the model's calibrated precision if it matches float32 on this
    machine, and otherwise float32. Raises UserError if an explicit `precision` is unsupported or
    does not match. `verify=False` is for calibration, which makes its own comparison.
    """

    name = "openvino"

    def __init__(self, model: StoredModel, precision: str = "auto", *, verify: bool = True) -> None:
        model.require_graph()
        is_explicit = precision != "auto"
        if not is_explicit:
            precision = model.info.precision
            if precision == "bfloat16" and not has_bfloat16():
                precision = "float32"
        require(
            precision != "bfloat16" or has_bfloat16(),
            t"{Option('precision', 'bfloat16')} is not supported by this CPU",
            "use auto or float32",
        )
        require(
            precision != "int8" or model.info.ranges,
            t"{Option('precision', 'int8')} requires a calibrated model, but this one was trained "
            t"with {Option('calibrate', False)} or has not finished training",
        )

        def build_graph(precision: str) -> Any:
            return prepare_graph(model, model.info.ranges if precision == "int8" else {})

        def create_probe(input_shape: tuple[int, ...]) -> np.ndarray:
            views = stack_views([render_probe_views(replace(model.info.views, up="z"))], np.uint8)
            return np.resize(views, input_shape)  # a graph may take several sets of views

        ranges = model.info.ranges if precision == "int8" else {}
        cache_key = [model.identity, hashlib.sha256(model.graph).hexdigest(), ranges]
        self._graph = CompiledGraph(
            cache_key, build_graph, precision, create_probe if verify else None
        )
        if is_explicit and self.precision != precision:
            raise UserError(
                t"{Option('precision', precision)} gives incorrect results for this model on this "
                t"CPU: the relative error against float32 is {self._graph.relative_error:.2f}, "
                t"expected at most {MAX_RELATIVE_ERROR}",
                "use auto or float32",
            )

    @cached_property
    def precision(self) -> str:
        return self._graph.precision

    def start_warm_up(self, expected_count: int) -> None:
        self._graph.start_warm_up(expected_count)

    def infer(self, views: np.ndarray, expected_count: int = 1) -> ModelOutput:
        return ModelOutput.from_batch(
            self._graph.infer(stack_views([views], np.uint8), expected_count)
        )

    def run(self, view_sets: Iterable[np.ndarray], expected_count: int) -> Iterator[ModelOutput]:
        batches = (stack_views([views], np.uint8) for views in view_sets)
        return map(ModelOutput.from_batch, self._graph.run(batches, expected_count))


def prepare_graph(model: StoredModel, activation_ranges: dict[str, list[float]]) -> Any:
    """Return the optimized `ov.Model` of `model`, for uint8 views (1, view, 3, height, width).

    It is quantized to int8 unless `activation_ranges` is empty.
    """
    graph = read_graph(model.to_onnx())
    rewrite_knn_searches(graph, int8=bool(activation_ranges))
    if activation_ranges:
        quantize_convolutions(graph, activation_ranges)
    preprocessor = ov.preprocess.PrePostProcessor(graph)
    preprocessor.input().tensor().set_element_type(ov.Type.u8)
    return preprocessor.build()
