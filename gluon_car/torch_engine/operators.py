"""ONNX operators of opset 13, as PyTorch functions whose keywords are the ONNX attributes."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from gluon_car.torch_engine.convolution import convolve

type Integers = list[int] | tuple[int, ...]

_DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT: torch.float32,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


class Operator(NamedTuple):
    function: Callable[..., Any]
    # Inputs from this position on are shapes, axes or bounds, and are passed as Python numbers.
    first_static_input: int | None = None


def reshape(data: Tensor, shape: Integers) -> Tensor:
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(shape)])


def flatten(data: Tensor, axis: int = 1) -> Tensor:
    return data.reshape(math.prod(data.shape[:axis]), -1)


def squeeze(data: Tensor, axes: Integers | None = None) -> Tensor:
    return data.squeeze() if axes is None else data.squeeze(tuple(axes))


def unsqueeze(data: Tensor, axes: Integers) -> Tensor:
    for axis in sorted(axis % (data.ndim + len(axes)) for axis in axes):
        data = data.unsqueeze(axis)
    return data


def transpose(data: Tensor, perm: Integers | None = None) -> Tensor:
    return data.permute(list(perm or reversed(range(data.ndim))))


def expand(data: Tensor, shape: Integers) -> Tensor:
    return data.expand(torch.broadcast_shapes(data.shape, shape))


def slice_axes(
    data: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    slices = [slice(None)] * data.ndim
    for position, axis in enumerate(axes or range(len(starts))):
        slices[axis] = slice(starts[position], ends[position], steps[position] if steps else 1)
    return data[tuple(slices)]


def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


def gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if data.ndim == 2 and axis == 0:
        return functional.embedding(indices, data)  # its backward pass accumulates in float32
    return data[(slice(None),) * (axis % data.ndim) + (indices,)]


def pad(data: Tensor, pads: Integers, value: Any = None, mode: str = "constant") -> Tensor:
    padded_axes = range(data.ndim - 1, -1 if mode == "constant" else 1, -1)
    widths = [pads[side + axis] for axis in padded_axes for side in (0, data.ndim)]
    if mode == "constant":
        return functional.pad(data, widths, value=_to_scalar(value) or 0)
    return functional.pad(data, widths, "replicate" if mode == "edge" else mode)


def cast(data: Tensor, to: int) -> Tensor:
    return data.to(_DTYPES[to])


def create_range(start: Any, limit: Any, delta: Any) -> Tensor:
    return torch.arange(_to_scalar(start), _to_scalar(limit), _to_scalar(delta))


def create_constant(shape: Integers, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(list(shape))


def clip(data: Tensor, minimum: Any = None, maximum: Any = None) -> Tensor:
    return data.clamp(_to_scalar(minimum), _to_scalar(maximum))


def divide(dividend: Tensor, divisor: Tensor) -> Tensor:
    is_float = dividend.is_floating_point()
    return torch.div(dividend, divisor, rounding_mode=None if is_float else "trunc")


def compute_gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = left.T if transA else left, right.T if transB else right
    if bias is None:
        return alpha * (left @ right)
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha)


def reduce_max(data: Tensor, axes: Integers | None = None, keepdims: int = 1) -> Tensor:
    if axes and len(axes) == 1:  # as in MXNet's pooling, one of tied inputs gets the gradient
        return data.max(axes[0], bool(keepdims)).values
    return data.amax(list(axes or ()), bool(keepdims))


def reduce_min(data: Tensor, axes: Integers | None = None, keepdims: int = 1) -> Tensor:
    return -reduce_max(-data, axes, keepdims)


def reduce_sum(data: Tensor, axes: Integers | None = None, keepdims: int = 1) -> Tensor:
    return data.sum(list(axes or range(data.ndim)), bool(keepdims))


def reduce_mean(data: Tensor, axes: Integers | None = None, keepdims: int = 1) -> Tensor:
    return data.mean(list(axes or range(data.ndim)), bool(keepdims))


def reduce_product(data: Tensor, axes: Integers | None = None, keepdims: int = 1) -> Tensor:
    for axis in sorted((axis % data.ndim for axis in axes or range(data.ndim)), reverse=True):
        data = data.prod(axis, bool(keepdims))
    return data


def select_top_k(
    data: Tensor, k: Integers, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    return tuple(data.topk(k[0], axis, bool(largest), bool(sorted)))


def pool_max(
    data: Tensor,
    kernel_shape: Integers,
    pads: Integers = (0, 0),
    strides: Integers = (1, 1),
    ceil_mode: int = 0,
) -> Tensor:
    return functional.max_pool2d(data, kernel_shape, strides, pads[:2], ceil_mode=bool(ceil_mode))


def pool_average(
    data: Tensor,
    kernel_shape: Integers,
    pads: Integers = (0, 0),
    strides: Integers = (1, 1),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    return functional.avg_pool2d(
        data, kernel_shape, strides, pads[:2], bool(ceil_mode), bool(count_include_pad)
    )


def normalize_with_running_statistics(
    data: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    return functional.batch_norm(data, mean, variance, gamma, beta, eps=epsilon)


def normalize_with_batch_statistics(
    data: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize `data` with its own per-channel statistics, then scale by `gamma` and add `beta`.

    `epsilon` is added to the variance. Returns the output, and the batch's mean and biased
    variance, as in MXNet.
    """
    output, mean, inverse_deviation = torch.ops.aten._native_batch_norm_legit.no_stats(
        data, gamma, beta, True, 0.0, epsilon
    )
    variance = (inverse_deviation.detach().to(gamma.dtype) ** -2 - epsilon).clamp(min=0)
    return output, mean.detach().to(gamma.dtype), variance


def _to_scalar(value: Any) -> Any:
    """Return `value`, unwrapped if MXNet's exporter wrote it as a one-element list."""
    return value[0] if isinstance(value, list) else value


OPERATORS = {
    "Abs": Operator(torch.abs),
    "Add": Operator(operator.add),
    "AveragePool": Operator(pool_average),
    "Cast": Operator(cast),
    "Clip": Operator(clip, 1),
    "Concat": Operator(concatenate),
    "ConstantOfShape": Operator(create_constant, 0),
    "Conv": Operator(convolve),
    "Div": Operator(divide),
    "Elu": Operator(functional.elu),
    "Equal": Operator(torch.eq),
    "Erf": Operator(torch.erf),
    "Exp": Operator(torch.exp),
    "Expand": Operator(expand, 1),
    "Flatten": Operator(flatten),
    "Gather": Operator(gather),
    "Gemm": Operator(compute_gemm),
    "GlobalAveragePool": Operator(lambda data: data.mean((2, 3), keepdim=True)),
    "GlobalMaxPool": Operator(lambda data: functional.adaptive_max_pool2d(data, 1)),
    "Greater": Operator(torch.gt),
    "LeakyRelu": Operator(lambda data, alpha=0.01: functional.leaky_relu(data, alpha)),
    "Less": Operator(torch.lt),
    "Log": Operator(torch.log),
    "MatMul": Operator(torch.matmul),
    "Max": Operator(lambda *inputs: reduce(torch.maximum, inputs)),
    "MaxPool": Operator(pool_max),
    "Min": Operator(lambda *inputs: reduce(torch.minimum, inputs)),
    "Mul": Operator(operator.mul),
    "Neg": Operator(torch.neg),
    "Pad": Operator(pad, 1),
    "Pow": Operator(torch.pow),
    "Range": Operator(create_range, 0),
    "Reciprocal": Operator(torch.reciprocal),
    "ReduceMax": Operator(reduce_max),
    "ReduceMean": Operator(reduce_mean),
    "ReduceMin": Operator(reduce_min),
    "ReduceProd": Operator(reduce_product),
    "ReduceSum": Operator(reduce_sum, 1),
    "Relu": Operator(torch.relu),
    "Reshape": Operator(reshape, 1),
    "Sigmoid": Operator(torch.sigmoid),
    "Slice": Operator(slice_axes, 1),
    "Softmax": Operator(lambda data, axis=-1: data.softmax(axis)),
    "Softplus": Operator(functional.softplus),
    "Sqrt": Operator(torch.sqrt),
    "Squeeze": Operator(squeeze, 1),
    "Sub": Operator(operator.sub),
    "Sum": Operator(lambda *inputs: reduce(operator.add, inputs)),
    "Tanh": Operator(torch.tanh),
    "Tile": Operator(torch.tile, 1),
    "TopK": Operator(select_top_k, 1),
    "Transpose": Operator(transpose),
    "Unsqueeze": Operator(unsqueeze, 1),
    "Where": Operator(torch.where),
}
