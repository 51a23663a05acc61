"""Translation of an ONNX graph, for one input shape, into a `torch.fx` graph.

Most of the exported nodes are shape arithmetic. Those that depend on no input and no weight are
evaluated here, once.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, fx
from torch.nn import functional

from gluon_car.base.errors import require
from gluon_car.store.graph_annotations import GraphAnnotations
from gluon_car.torch_engine import fourier_convolution, operators
from gluon_car.torch_engine.fusion import fuse_operators
from gluon_car.torch_engine.neighbor_search import search_neighbors

type Value = fx.Node | Tensor  # a Tensor is a constant


@dataclass(frozen=True)
class TraceKey:
    """The input, outputs, mode and device for which a traced graph is specialized."""

    input_name: str
    input_shape: tuple[int, ...]
    output_names: tuple[str, ...]
    has_dropout: bool
    # The running means of the BatchNorm nodes that normalize with the batch's statistics
    batch_statistics_keys: frozenset[str]
    device: torch.device
    dtype: torch.dtype  # of the weights
    allows_fourier_convolution: bool


class BatchNormSite(NamedTuple):
    mean_name: str
    variance_name: str
    momentum: float  # the weight of the previous running value
    sample_count: int  # in each channel


class TracedGraph(NamedTuple):
    """A traced `function(inputs, variables)` and its BatchNorm `sites`.

    The function returns the graph's outputs, and the batch's mean and variance at each site.
    """

    function: Callable[..., tuple[list[Tensor], list[Tensor], list[Tensor]]]
    sites: list[BatchNormSite]


def trace_graph(
    graph: onnx.GraphProto,
    annotations: GraphAnnotations,
    variables: Mapping[str, Tensor],
    key: TraceKey,
) -> TracedGraph:
    """Translate the ONNX `graph` into a `torch.fx` function specialized for `key`.

    Initializers that are not in `variables` become constants. Raises UserError if the graph has an
    operator that the engine does not implement.
    """
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _Tracer(annotations, key).translate_graph(graph, variables)


class _Tracer:
    def __init__(self, annotations: GraphAnnotations, key: TraceKey) -> None:
        self._annotations, self._key = annotations, key
        self._graph, self._constants = fx.Graph(), torch.nn.Module()
        self._values: dict[str, Value] = {}
        self._sites: list[BatchNormSite] = []
        self._means: list[Value] = []
        self._variances: list[Value] = []

    def translate_graph(
        self, graph: onnx.GraphProto, variables: Mapping[str, Tensor]
    ) -> TracedGraph:
        input_node, variable_list = map(self._graph.placeholder, ("inputs", "variables"))
        input_node.meta["example"] = torch.empty(self._key.input_shape, device="meta")
        self._values[self._key.input_name] = self._emit_call(_to_floating_point, input_node)
        for index, (name, variable) in enumerate(variables.items()):
            node = self._graph.call_function(operator.getitem, (variable_list, index))
            node.meta["example"] = torch.empty(variable.shape, device="meta")
            self._values[name] = node
        for tensor in graph.initializer:
            if tensor.name not in variables:
                self._values[tensor.name] = _to_tensor(tensor)
        for onnx_node in self._select_nodes(graph):
            results = self._translate_node(onnx_node)
            results = results if isinstance(results, tuple) else (results,)
            self._values.update(zip(onnx_node.output, results, strict=False))
        outputs = [self._values[name] for name in self._key.output_names]
        self._graph.output((outputs, self._means, self._variances))
        fuse_operators(self._graph)
        self._graph.eliminate_dead_code()
        module = fx.GraphModule(self._constants, self._graph).to(self._key.device, self._key.dtype)
        return TracedGraph(module.forward, self._sites)

    def _select_nodes(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        """Return the nodes of `graph` that compute the trace key's outputs, in execution order."""
        required_names, nodes = set(self._key.output_names), []
        for node in reversed(graph.node):
            if required_names.intersection(node.output) - {self._key.input_name}:
                search = self._annotations.searches.get(node.output[0])
                required_names.update([search.input_name] if search else node.input)
                nodes.append(node)
        return nodes[::-1]

    def _translate_node(self, node: onnx.NodeProto) -> Value | tuple[Value, ...]:
        name, annotations = node.output[0], self._annotations
        if search := annotations.searches.get(name):
            regions = self._emit_call(torch.detach, self._values[search.input_name])
            return self._emit_call(
                search_neighbors, regions, search.view_count, search.k1, search.k2
            )
        inputs: list[Any] = [self._values[name] if name else None for name in node.input]
        attributes = {attribute.name: _read_attribute(attribute) for attribute in node.attribute}
        match node.op_type:
            case "Identity" if name in annotations.stop_gradients:
                return self._emit_call(torch.detach, inputs[0])
            case "Identity" if name in annotations.dropout_rates and self._key.has_dropout:
                return self._emit_call(
                    functional.dropout, inputs[0], annotations.dropout_rates[name]
                )
            case "Identity":
                return inputs[0]
            case "Shape":
                return torch.tensor(_get_example(inputs[0]).shape)
            case "BatchNormalization":
                return self._translate_batchnorm(node, inputs, attributes)
            case "Conv" if self._key.allows_fourier_convolution:
                data, weight = map(_get_example, inputs[:2])
                if fourier_convolution.is_fourier_faster(data, weight, attributes):
                    return self._emit_call(
                        fourier_convolution.convolve_in_fourier_domain,
                        *fourier_convolution.create_transforms(data.shape[2:], weight.shape[2:]),
                        *inputs,
                    )
            case "Gather" if not attributes.get("axis") and _is_row_repetition(*inputs):
                table, indices = inputs
                row_shape = list(_get_example(table).shape[1:])
                rows = self._emit_call(
                    operators.reshape, table, [*indices.shape[:-1], 1, *row_shape]
                )
                return self._emit_call(operators.expand, rows, [*indices.shape, *row_shape])
        require(
            node.op_type in operators.OPERATORS,
            f"the PyTorch engine does not implement the ONNX operator {node.op_type} (node {name})",
        )
        function, first_static_input = operators.OPERATORS[node.op_type]
        if first_static_input is not None:
            static_inputs = inputs[first_static_input:]
            require(
                not any(isinstance(value, fx.Node) for value in static_inputs),
                f"the PyTorch engine requires constant shapes and axes, but those of node {name} "
                "depend on the input",
            )
            inputs[first_static_input:] = [x if x is None else x.tolist() for x in static_inputs]
        return self._emit_call(function, *inputs, **attributes)

    def _translate_batchnorm(
        self, node: onnx.NodeProto, inputs: Sequence[Value], attributes: Mapping[str, float]
    ) -> Value:
        epsilon, (mean_name, variance_name) = attributes["epsilon"], node.input[3:]
        if mean_name not in self._key.batch_statistics_keys:
            return self._emit_call(operators.normalize_with_running_statistics, *inputs, epsilon)
        output, mean, variance = self._emit_call(
            operators.normalize_with_batch_statistics, *inputs[:3], epsilon
        )
        shape = _get_example(inputs[0]).shape
        sample_count = math.prod(shape) // shape[1]
        self._sites.append(
            BatchNormSite(mean_name, variance_name, attributes["momentum"], sample_count)
        )
        self._means.append(mean)
        self._variances.append(variance)
        return output

    def _emit_call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Evaluate `function` now if its arguments are constants, or else append a node for it."""
        if not any(isinstance(argument, fx.Node) for argument in arguments):
            return function(*arguments, **keywords)
        example = function(*map(_get_example, arguments), **keywords)
        if function is search_neighbors:
            function = torch.ops.gluon_car.search_neighbors.default
        node = self._graph.call_function(function, tuple(map(self._to_node, arguments)), keywords)
        node.meta["example"] = example
        if isinstance(example, tuple):
            return tuple(self._emit_call(operator.getitem, node, i) for i in range(len(example)))
        return node

    def _to_node(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        name = f"constant{len(self._graph.nodes)}"
        self._constants.register_buffer(name, argument.contiguous())
        node = self._graph.get_attr(name)
        node.meta["example"] = argument.to("meta")
        return node


def list_running_mean_names(graph: onnx.GraphProto, fixed_outputs: Collection[str]) -> list[str]:
    """Return the running mean's name for each BatchNorm whose output is not in `fixed_outputs`."""
    nodes = [node for node in graph.node if node.op_type == "BatchNormalization"]
    return [node.input[3] for node in nodes if node.output[0] not in fixed_outputs]


def _to_floating_point(inputs: Tensor) -> Tensor:
    return inputs if inputs.is_floating_point() else inputs.float()


def _get_example(value: Any) -> Any:
    """Return the meta tensor of `value` if it is a node or a tensor, and otherwise `value`."""
    if isinstance(value, fx.Node):
        return value.meta["example"]
    return value.to("meta") if isinstance(value, Tensor) else value


def _is_row_repetition(table: Value, indices: Value) -> bool:
    """Return whether the constant `indices` (..., K) list each row of `table` K times, in order."""
    row_count = len(_get_example(table))
    if not isinstance(indices, Tensor) or math.prod(indices.shape[:-1]) != row_count:
        return False
    return bool((indices.reshape(row_count, -1) == torch.arange(row_count)[:, None]).all())


def _to_tensor(tensor: onnx.TensorProto) -> Tensor:
    return torch.tensor(onnx.numpy_helper.to_array(tensor))


def _read_attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _to_tensor(value)
    return value.decode() if isinstance(value, bytes) else value
