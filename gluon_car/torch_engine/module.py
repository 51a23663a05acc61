"""An exported graph as a `torch.nn.Module`."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from gluon_car.base.errors import require
from gluon_car.store.graph_annotations import GraphAnnotations
from gluon_car.torch_engine.tracing import (
    BatchNormSite,
    TracedGraph,
    TraceKey,
    list_running_mean_names,
    trace_graph,
)

INPUT_NAME, OUTPUT_NAMES = "views", ("scores", "descriptor")


class GraphResult(NamedTuple):
    """A graph's outputs, and the batch's mean and variance at each BatchNorm in `sites`."""

    outputs: list[Tensor]
    sites: list[BatchNormSite]
    means: list[Tensor]
    variances: list[Tensor]


class GraphModule(nn.Module):
    """Maps views (B, M, 1 or 3, S, S) in [0, 255] to logits (B, classes) and descriptors (B, C).

    B is the batch size, M the view count, S the image size and C the descriptor size. The
    parameters and buffers have the names of the model file's weights. In training mode, dropout is
    active and BatchNorm updates its running statistics, both as in Gluon.
    """

    def __init__(
        self, graph: bytes, weights: Mapping[str, np.ndarray], *, has_variable_cameras: bool = False
    ) -> None:
        """Load the serialized ONNX `graph`, and register `weights` as parameters and buffers.

        With `has_variable_cameras`, the graph's camera constants become buffers.
        """
        super().__init__()
        self._graph = onnx.load_from_string(graph).graph
        self.annotations = GraphAnnotations.from_graph(self._graph)
        if has_variable_cameras:
            weights = dict(weights) | {
                tensor.name: onnx.numpy_helper.to_array(tensor)
                for tensor in self._graph.initializer
                if tensor.name in self.annotations.camera_constants
            }
        self._variable_names = list(weights)
        self._running_mean_names = list_running_mean_names(
            self._graph, self.annotations.fixed_batchnorms
        )
        self._traced_graphs: dict[tuple[TraceKey, bool], TracedGraph] = {}
        for name, value in weights.items():
            self._register_variable(name, torch.tensor(value, dtype=torch.float32))

    def _register_variable(self, name: str, value: Tensor) -> None:
        *path, attribute = name.split(".")
        owner: nn.Module = self
        for child_name in path:
            if child_name not in owner._modules:
                owner._modules[child_name] = nn.Module()
            owner = owner._modules[child_name]  # type: ignore[assignment]
        if name in self.annotations.trainable_weights:
            owner.register_parameter(attribute, nn.Parameter(value))
        else:
            owner.register_buffer(attribute, value)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_traced_graphs": {}}

    def get_variables(self) -> dict[str, Tensor]:
        """Return the parameters and buffers by name."""
        variables = {}
        for name in self._variable_names:
            *path, attribute = name.split(".")
            owner: nn.Module = self
            for child_name in path:
                owner = owner._modules[child_name]  # type: ignore[assignment]
            variables[name] = getattr(owner, attribute)
        return variables

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        view_count = self._graph.input[0].type.tensor_type.shape.dim[1].dim_value
        require(
            views.ndim == 5 and views.shape[1:3] in ((view_count, 1), (view_count, 3)),
            f"views must have shape (B, {view_count}, 1 or 3, S, S), got {tuple(views.shape)}",
        )
        result = self.run(views, is_training=self.training)
        self.update_running_statistics(result)
        logits, descriptors = result.outputs
        return logits, descriptors

    def run(
        self,
        inputs: Tensor,
        *,
        is_training: bool,
        fixed_statistics: Collection[str] = (),
        input_name: str = INPUT_NAME,
        output_names: tuple[str, ...] = OUTPUT_NAMES,
        should_compile: bool = False,
    ) -> GraphResult:
        """Execute the graph from `inputs`, the tensor named `input_name`, to `output_names`.

        Running statistics are not updated. A BatchNorm whose running mean is named in
        `fixed_statistics` uses its running statistics even if `is_training`.
        """
        if input_name == INPUT_NAME:
            inputs = inputs.expand(-1, -1, 3, -1, -1)
        means = frozenset(self._running_mean_names if is_training else ())
        variables = self.get_variables()
        dtype = next(iter(variables.values())).dtype
        is_float32 = dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        key = TraceKey(
            input_name,
            tuple(inputs.shape),
            output_names,
            is_training,
            means.difference(fixed_statistics),
            inputs.device,
            dtype,
            # The transforms need float32, and GPUs have fast convolution algorithms of their own.
            is_training and inputs.is_cpu and is_float32,
        )
        if (key, should_compile) not in self._traced_graphs:
            function, sites = trace_graph(self._graph, self.annotations, variables, key)
            if should_compile:
                function = torch.compile(function, dynamic=False, fullgraph=True)
            self._traced_graphs[key, should_compile] = TracedGraph(function, sites)
        function, sites = self._traced_graphs[key, should_compile]
        outputs, batch_means, batch_variances = function(inputs, list(variables.values()))
        return GraphResult(outputs, sites, batch_means, batch_variances)

    @torch.no_grad()
    def update_running_statistics(self, result: GraphResult) -> None:
        if result.sites:
            variables = self.get_variables()
            names = [site.mean_name for site in result.sites]
            names += [site.variance_name for site in result.sites]
            torch._foreach_lerp_(
                [variables[name] for name in names],
                result.means + result.variances,
                [1 - site.momentum for site in result.sites] * 2,
            )
