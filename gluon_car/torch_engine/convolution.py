"""The ONNX `Conv` operator, in channels-last layout, with 1 x 1 kernels as matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def convolve(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
) -> Tensor:
    """Return `data` (batch, channel, height, width) convolved with `weight`, plus `bias`.

    `kernel_shape`, `strides`, `pads`, `dilations` and `group` are the ONNX attributes; `pads` must
    be symmetric. The result is in channels-last memory format.
    """
    if group == 1 and max(*kernel_shape, *strides) == 1 and not any(pads):
        rows = data.permute(0, 2, 3, 1)
        return functional.linear(rows, weight.flatten(1), bias).permute(0, 3, 1, 2)
    data = data.contiguous(memory_format=torch.channels_last)
    return functional.conv2d(data, weight, bias, strides, pads[:2], dilations, group)
