"""Export a Gluon network to ONNX, and verify that the graph reproduces its outputs."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node

from gluon_car.base.errors import UserError
from gluon_car.base.messages import Option
from gluon_car.models.car import CAR, NeighborSearch
from gluon_car.models.mxnet_compat import find_blocks, mx, patch_onnx_exporter
from gluon_car.models.network import MultiViewNet
from gluon_car.runtime.openvino_core import get_compile_options, get_core
from gluon_car.store.graph_annotations import GraphAnnotations, SearchAnnotation
from gluon_car.store.model_file import NEIGHBOR_TENSOR_NAME, ModelInfo, strip_weights

OPSET = 13
OUTPUT_NAMES = ("scores", "descriptor")
# Relative to an output's L2 norm. Rounding can swap two neighbors at almost equal distances.
_MAX_RELATIVE_ERROR = 0.03


class ExportError(UserError):
    """The exported graph's outputs differ from Gluon's."""


def export_network(network: MultiViewNet, info: ModelInfo) -> bytes:
    """Return the serialized ONNX graph of `network` for the views in `info`, without weights.

    The graph maps `views` (batch, view, 3, height, width) to `scores` and `descriptor`. Raises
    ExportError if those outputs differ from Gluon's.
    """
    view_count, image_size = info.views.views, info.views.image_size
    input_shape = (view_count, 3, image_size, image_size)
    model = convert_to_onnx(network, input_shape, OUTPUT_NAMES)
    return strip_weights(model.SerializeToString(), network.get_named_parameters())


def convert_to_onnx(
    network: Any, input_shape: tuple[int, ...], output_names: tuple[str, ...]
) -> onnx.ModelProto:
    """Return `network` as an ONNX model with the input (B, *`input_shape`), for any B.

    `network` must have a `get_named_parameters` method, and is left hybridized. Raises ExportError
    if OpenVINO's outputs for a random batch differ from Gluon's.
    """
    model = trace_model(network, input_shape, output_names)
    graph = get_core().read_model(model.SerializeToString(), b"")
    compiled = get_core().compile_model(graph, "CPU", get_compile_options("float32", "LATENCY"))
    verify_outputs(network, lambda views: compiled(views).to_tuple(), (2, *input_shape))
    return model


def verify_outputs(
    network: Any,
    run_graph: Callable[[np.ndarray], Iterable[np.ndarray]],
    batch_shape: tuple[int, ...],
) -> None:
    """Raise ExportError unless `run_graph` matches `network` on random input of `batch_shape`."""
    views = np.random.default_rng(0).uniform(0, 255, batch_shape).astype(np.float32)
    network.hybridize()
    for gluon_output, actual in zip(network(mx.nd.array(views)), run_graph(views), strict=True):
        expected = gluon_output.asnumpy()
        relative_error = np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-9)
        if not relative_error < _MAX_RELATIVE_ERROR:
            raise ExportError(
                f"the exported ONNX graph differs from Gluon by {relative_error:.1%} "
                f"(limit {_MAX_RELATIVE_ERROR:.0%})",
                t"use {Option('engine', 'gluon')}",
            )


def replace_pooling_with_reductions(graph: onnx.GraphProto) -> None:
    """Replace each K x 1 pooling node in `graph` with a reduction over axis 2.

    These poolings span their entire axis, so the result is the same, and a reduction needs no
    layout conversion at run time.
    """
    for node in graph.node:
        if node.op_type in ("MaxPool", "AveragePool") and _get_kernel_shape(node)[1] == 1:
            op_type = "ReduceMax" if node.op_type == "MaxPool" else "ReduceMean"
            node.CopyFrom(make_node(op_type, node.input, node.output, node.name, axes=[2]))


def _get_kernel_shape(pooling_node: onnx.NodeProto) -> list[int]:
    return next(
        get_attribute_value(attribute)
        for attribute in pooling_node.attribute
        if attribute.name == "kernel_shape"
    )


def trace_model(
    network: Any, input_shape: tuple[int, ...], output_names: tuple[str, ...]
) -> onnx.ModelProto:
    """Return `network` as an ONNX model from (B, *`input_shape`) to `output_names`, unverified."""
    searches: dict[str, SearchAnnotation] = {}
    stem_outputs: list[str] = []

    def record_search(block: NeighborSearch, inputs: tuple[Any], output: Any) -> None:
        searches[output.name] = SearchAnnotation(
            inputs[0].name, block.view_count, block.k1, block.k2
        )

    hooks = [
        block.register_forward_hook(record_search) for block in find_blocks(network, NeighborSearch)
    ]
    if isinstance(network, MultiViewNet):
        hooks.append(
            network.stem.register_forward_hook(
                lambda _, __, output: stem_outputs.append(output.name)
            )
        )
    symbols = zip(network(mx.sym.var("views")), output_names, strict=True)
    for hook in hooks:
        hook.detach()
    outputs = [mx.sym.identity(symbol, name=name) for symbol, name in symbols]
    weights = {parameter.name: parameter.data() for parameter in network.collect_params().values()}
    with patch_onnx_exporter(OPSET) as exporter:
        graph = exporter.create_onnx_graph_proto(
            mx.sym.Group(outputs),
            weights,
            [(1, *input_shape)],
            [onnx.TensorProto.FLOAT],
            opset_version=OPSET,
            dynamic=True,
            dynamic_input_shapes=[("batch", *input_shape)],
        )
    # Gluon's names depend on creation order, and the stored int8 ranges need stable names.
    stable_names = {
        parameter.name: name for name, parameter in network.get_named_parameters().items()
    }
    stable_names |= dict.fromkeys(list(searches)[-1:], NEIGHBOR_TENSOR_NAME)
    for tensor in graph.initializer:
        tensor.name = stable_names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [stable_names.get(name, name) for name in node.input]
        node.output[:] = [stable_names.get(name, name) for name in node.output]
    inputs = [value_info for value_info in graph.input if value_info.name == "views"]
    del graph.input[:]
    graph.input.extend(inputs)
    replace_pooling_with_reductions(graph)
    searches = {stable_names.get(name, name): search for name, search in searches.items()}
    _annotate_graph(graph, network, mx.sym.Group(outputs), searches, "".join(stem_outputs))
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model_gen_version(
        graph, opset_imports=opsets, producer_name="gluon-car"
    )


def _annotate_graph(
    graph: onnx.GraphProto,
    network: Any,
    symbol: Any,
    searches: dict[str, SearchAnnotation],
    stem_output: str,
) -> None:
    """Store in `graph` the `GraphAnnotations` of `symbol`, the traced form of `network`."""
    nodes = json.loads(symbol.tojson())["nodes"]

    def find_nodes(operator: str) -> dict[str, dict[str, str]]:
        return {node["name"]: node.get("attrs", {}) for node in nodes if node["op"] == operator}

    parameters = network.get_named_parameters()
    GraphAnnotations(
        dropout_rates={
            name: float(node.get("p", 0.5)) for name, node in find_nodes("Dropout").items()
        },
        stop_gradients=list(find_nodes("BlockGrad")),
        fixed_batchnorms=[
            name
            for name, node in find_nodes("BatchNorm").items()
            if node.get("use_global_stats") == "True"
        ],
        trainable_weights=[name for name in parameters if parameters[name].grad_req != "null"],
        searches=searches,
        camera_constants=[
            block.cameras.name for block in find_blocks(network, CAR) if hasattr(block, "cameras")
        ],
        stem_output=stem_output,
    ).write_to_graph(graph)
