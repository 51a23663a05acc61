"""An ONNX graph that is built in code, for networks that are published only as weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_OPSET_VERSION = 20  # the first with Gelu

type Tensor = str  # the name of a value in the graph


@dataclass
class GraphDefinition:
    """A float32 graph with one input, whose shape is (batch, *`input_shape`), and one output.

    The output is that of the last node. Weights are read on demand, so that an engine that
    quantizes them never holds them all.
    """

    input_shape: tuple[int, ...]
    input_name: Tensor = "input"
    weight_loaders: dict[Tensor, Callable[[], np.ndarray]] = field(default_factory=dict)
    quantizable_weights: set[Tensor] = field(default_factory=set)  # int8 is accurate for these
    _nodes: list[Any] = field(default_factory=list)
    _constants: dict[Tensor, np.ndarray] = field(default_factory=dict)

    def add_node(self, operator: str, *inputs: Tensor | np.ndarray, **attributes: Any) -> Tensor:
        """Add an ONNX `operator` with one output, and return that output."""
        (output,) = self._add_node(operator, inputs, 1, attributes)
        return output

    def add_split(self, tensor: Tensor, part_count: int) -> list[Tensor]:
        """Split the last axis of `tensor` into `part_count` equal parts."""
        return self._add_node(
            "Split", [tensor], part_count, {"axis": -1, "num_outputs": part_count}
        )

    def add_matmul(
        self, tensor: Tensor, load_weight: Callable[[], np.ndarray], is_quantizable: bool = False
    ) -> Tensor:
        """Add a node that multiplies `tensor` by the transpose of `load_weight()`.

        `tensor` is (batch, token, input size) and the weight is (output size, input size). With
        `is_quantizable`, an engine may convert the weight to int8. Returns the product.
        """
        name = f"weight_{len(self.weight_loaders)}"
        self.weight_loaders[name] = load_weight
        if is_quantizable:
            self.quantizable_weights.add(name)
        return self.add_node("MatMul", tensor, name)

    def to_onnx(self, *, include_weights: bool = True) -> bytes:
        """Return the serialized model. Without `include_weights`, the matrices are inputs."""
        from onnx import TensorProto, helper, numpy_helper

        def create_value_info(name: Tensor, shape: Sequence[Any] | None) -> Any:
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

        graph = helper.make_graph(
            self._nodes,
            "graph",
            [create_value_info(self.input_name, ["batch", *self.input_shape])],
            [create_value_info(self._nodes[-1].output[0], None)],
            [numpy_helper.from_array(value, name) for name, value in self._constants.items()],
        )
        opsets = [helper.make_opsetid("", _OPSET_VERSION)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets)
        for name, load_weight in self.weight_loaders.items():
            if include_weights:
                model.graph.initializer.append(numpy_helper.from_array(load_weight().T, name))
            else:
                model.graph.input.append(create_value_info(name, [None, None]))
        return model.SerializeToString()

    def _add_node(
        self,
        operator: str,
        inputs: Sequence[Tensor | np.ndarray],
        output_count: int,
        attributes: dict[str, Any],
    ) -> list[Tensor]:
        from onnx import helper

        names = [name if isinstance(name, str) else self._add_constant(name) for name in inputs]
        outputs = [f"{operator}_{len(self._nodes)}_{index}" for index in range(output_count)]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def _add_constant(self, value: np.ndarray) -> Tensor:
        name = f"constant_{len(self._constants)}"
        self._constants[name] = value
        return name
