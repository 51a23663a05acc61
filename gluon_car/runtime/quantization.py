"""int8 quantization for OpenVINO: static for convolutions, and dynamic for matrix products.

Weights use 7 bits: a CPU without VNNI sums pairs of products in 16 bits, which 8 would overflow.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gluon_car.data.sampling import stack_views
from gluon_car.runtime.openvino_core import get_compile_options, get_core, has_vnni, ov


def measure_activation_ranges(
    graph: Any, view_sets: Iterable[np.ndarray]
) -> dict[str, list[float]]:
    """Return the [min, max] of each backbone convolution's input in `graph`, by weight name.

    `view_sets` has each calibration shape's views (view, channel, height, width). The extremes are
    averaged over the shapes, which limits the effect of outliers.
    """
    convolutions, ops = _find_backbone_convolutions(graph), ov.opset13
    axes = np.arange(4)
    extreme_nodes = [
        reduce(node.input_value(0), axes)
        for node in convolutions.values()
        for reduce in (ops.reduce_min, ops.reduce_max)
    ]
    range_graph = ov.Model(extreme_nodes, graph.get_parameters())
    options = get_compile_options("float32", "LATENCY")
    compiled_model = get_core().compile_model(range_graph, "CPU", options)
    extremes = [compiled_model(stack_views([views])).to_tuple() for views in view_sets]
    return dict(zip(convolutions, np.mean(extremes, axis=0).reshape(-1, 2).tolist(), strict=True))


def quantize_convolutions(graph: Any, activation_ranges: dict[str, list[float]]) -> None:
    """Insert FakeQuantize nodes in `graph`, so that its backbone convolutions compile to int8."""
    for name, node in _find_backbone_convolutions(graph).items():
        weights = node.input_value(1)
        limit = np.abs(weights.get_node().get_data()).max(axis=(1, 2, 3), keepdims=True) + 1e-12
        limit *= 127 / 63  # OpenVINO supports only 8-bit weights, so half the range is left unused
        node.input(1).replace_source_output(fake_quantize(weights, -limit, limit, 255))

        source = node.input_value(0)
        if source.get_node().get_type_name() == "MaxPool":  # quantize the pooling as well
            source = source.get_node().input_value(0)
        if source.get_node().get_type_name() == "FakeQuantize":
            continue
        low, high = activation_ranges[name]
        step = max(high - min(low, 0), 1e-6) / 255
        low = -np.ceil(max(-low, 0) / step) * step  # zero, the padding value, must be exact
        # Skip connections read the quantized values too, so that int8 passes between blocks.
        consumers = source.get_target_inputs()
        quantized = fake_quantize(source, low, low + 255 * step, 256)
        for consumer in consumers:
            consumer.replace_source_output(quantized)
    graph.validate_nodes_and_infer_types()


def create_int8_matmul(inputs: Any, weight: np.ndarray) -> Any:
    """Return a node for `inputs` (1, T, I) times the transpose of `weight` (O, I), in int8.

    T is the token count, and I and O are the input and output sizes. Each token is scaled by its
    own maximum, so that no calibration is needed.
    """
    ops = ov.opset13
    token_scale = ops.maximum(ops.reduce_max(ops.abs(inputs), [-1], True), np.float32(1e-6))
    weight_scale = (np.abs(weight).max(axis=1, keepdims=True) + 1e-12) / (127 if has_vnni() else 63)
    int8_weight = np.round(weight / weight_scale).astype(np.int8)
    inputs = ops.divide(inputs, token_scale)
    if has_vnni():
        matrix = ops.convert(ops.constant(int8_weight), "f32") * weight_scale
        product = ops.matmul(fake_quantize(inputs, -128 / 127, 1, 256), matrix, False, True)
    else:  # a 1x1 convolution is then twice as fast as a MatMul
        kernel = ops.convert(ops.constant(int8_weight[..., None, None]), "f32")
        image = ops.transpose(ops.unsqueeze(inputs, 0), [0, 3, 1, 2])
        image = ops.convolution(
            fake_quantize(image, -128 / 127, 1, 256),
            kernel * weight_scale[..., None, None],
            [1, 1], [0, 0], [0, 0], [1, 1],
        )  # fmt: skip
        product = ops.squeeze(ops.transpose(image, [0, 2, 3, 1]), 0)
    return product * token_scale


def fake_quantize(value: Any, low: Any, high: Any, level_count: int) -> Any:
    """Return a graph output that rounds `value` to `level_count` levels in [`low`, `high`]."""
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    return ov.opset13.fake_quantize(value, low, high, low, high, level_count).output(0)


def _find_backbone_convolutions(graph: Any) -> dict[str, Any]:
    """Return the convolution nodes of `graph` by weight name, except those of added blocks."""
    nodes = [node for node in graph.get_ordered_ops() if node.get_type_name() == "Convolution"]
    nodes_by_name = {node.input_value(1).get_node().get_friendly_name(): node for node in nodes}
    return {name: node for name, node in nodes_by_name.items() if not name.startswith("added")}
