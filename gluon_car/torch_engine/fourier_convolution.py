"""Convolution of small feature maps in the Fourier domain, as real matrix products.

With "same" zero padding, a convolution equals a cyclic one whose period is the map's size plus the
padding. Gauss's multiplication needs three real products for each conjugate pair of frequencies, so
a 3 x 3 kernel on a 7 x 7 map takes 94 products per channel pair instead of 441.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Loading a transformed weight from memory takes about as long as this many multiplications by it.
_WEIGHT_TRAFFIC_COST = 32
_MIN_SPEEDUP = 1.5  # estimated; the margin covers the transposes, which the estimate omits


def is_fourier_faster(data: Tensor, weight: Tensor, attributes: Mapping[str, Any]) -> bool:
    """Return whether an ONNX `Conv` is supported, with an estimated speedup of `_MIN_SPEEDUP`."""
    padding = [(size - 1) / 2 for size in weight.shape[2:]]
    strides_and_dilations = {*attributes.get("strides", ()), *attributes.get("dilations", ())}
    is_dense = attributes.get("group", 1) == 1 and strides_and_dilations <= {1}
    if not is_dense or attributes.get("pads") != 2 * padding:
        return False
    batch_size, input_channels, height, width = data.shape
    output_channels, _, kernel_height, kernel_width = weight.shape
    pixel_count, channel_pair_count = height * width, input_channels * output_channels
    product_count = 1.5 * (height + kernel_height // 2) * (width + kernel_width // 2)
    cost_per_product = (batch_size + _WEIGHT_TRAFFIC_COST) * channel_pair_count
    cost_per_product += batch_size * pixel_count * (input_channels + output_channels)
    direct_cost = batch_size * pixel_count * kernel_height * kernel_width * channel_pair_count
    return _MIN_SPEEDUP * product_count * cost_per_product < direct_cost


def convolve_in_fourier_domain(
    data_transform: Tensor,
    kernel_transform: Tensor,
    output_transform: Tensor,
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `conv2d(data, weight, bias, padding="same")`, given `create_transforms`' matrices."""
    batch_size, input_channels, height, width = data.shape
    data_spectrum = data_transform @ data.permute(2, 3, 0, 1).reshape(height * width, -1)
    weight_spectrum = kernel_transform @ weight.flatten(2).permute(2, 0, 1).flatten(1)
    products = torch.bmm(
        data_spectrum.view(-1, batch_size, input_channels),
        weight_spectrum.view(-1, len(weight), input_channels).mT,
    )
    output = (output_transform.T @ products.flatten(1)).view(height, width, batch_size, -1)
    output = output.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
    return output if bias is None else output + bias[:, None, None]


def create_transforms(
    map_size: tuple[int, ...], kernel_size: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the data, kernel and output transforms for a (height, width) and an odd kernel size.

    Each has one row per real product, and one column per pixel or kernel element.
    """
    padding = np.array(kernel_size) // 2
    period = np.add(map_size, padding)
    frequencies = np.indices(period).reshape(2, -1).T
    indices = np.arange(len(frequencies))
    conjugate_indices = np.ravel_multi_index(tuple((-frequencies % period).T), period)
    is_kept = indices <= conjugate_indices
    is_complex = (indices < conjugate_indices)[is_kept]
    angular_frequencies = 2 * np.pi * frequencies[is_kept] / period
    data = np.exp(-1j * angular_frequencies @ np.indices(map_size).reshape(2, -1))
    kernel_offsets = np.indices(kernel_size).reshape(2, -1) - padding[:, None]
    kernel = np.exp(1j * angular_frequencies @ kernel_offsets)  # conjugated: a cross-correlation
    output = data.conj() * (1 + is_complex[:, None]) / period.prod()

    def stack_products(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> Tensor:
        rows = np.concatenate([first, second[is_complex], third[is_complex]])
        return torch.from_numpy(rows.astype(np.float32))

    # With p = (a + b)c, q = a(d - c) and r = b(c + d): (a + ib)(c + id) = (p - r) + i(p + q).
    return (
        stack_products(data.real + data.imag, data.real, data.imag),
        stack_products(kernel.real, kernel.imag - kernel.real, kernel.real + kernel.imag),
        stack_products(output.real - output.imag, -output.imag, -output.real),
    )
