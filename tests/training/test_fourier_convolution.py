"""Convolution in the Fourier domain, against PyTorch's direct convolution."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gluon_car import load_torch_module

torch = pytest.importorskip("torch")
fourier_convolution = pytest.importorskip("gluon_car.torch_engine.fourier_convolution")


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    map_size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    kernel_size=st.tuples(st.sampled_from([1, 3, 5]), st.sampled_from([3, 5])),
)
def test_output_and_gradients_match_direct_convolution(map_size, kernel_size):
    torch.manual_seed(0)
    shapes = (3, 4, *map_size), (5, 4, *kernel_size), (5,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    transforms = fourier_convolution.create_transforms(map_size, kernel_size)
    actual = fourier_convolution.convolve_in_fourier_domain(*transforms, *inputs)
    expected = torch.nn.functional.conv2d(*inputs, padding="same")
    output_gradient = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, inputs, output_gradient)) for y in (actual, expected)]
    assert max(map(compute_relative_error, *results, strict=True)) < 1e-5


@pytest.mark.parametrize(
    ("shape", "attributes", "expected"),
    [
        ((192, 256, 7, 7), {}, True),
        ((192, 256, 7, 7), {"strides": [2, 2]}, False),
        ((192, 256, 7, 7), {"dilations": [2, 2]}, False),
        ((192, 256, 7, 7), {"group": 2}, False),
        ((192, 256, 7, 7), {"pads": [0, 0, 0, 0]}, False),
        ((192, 64, 56, 56), {}, False),
        ((2, 512, 4, 4), {}, False),
    ],
)
def test_only_same_padded_convolutions_of_small_maps_are_selected(shape, attributes, expected):
    data = torch.empty(shape, device="meta")
    weight = torch.empty((shape[1], shape[1], 3, 3), device="meta")
    attributes = {"pads": [1, 1, 1, 1]} | attributes
    assert fourier_convolution.is_fourier_faster(data, weight, attributes) == expected


def test_trained_model_has_the_same_training_descriptors(monkeypatch):
    views = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 12, 3, 112, 112)))
    descriptors, call_counts, calls = [], [], []
    create_transforms = fourier_convolution.create_transforms
    monkeypatch.setattr(
        fourier_convolution,
        "create_transforms",
        lambda *sizes: calls.append(sizes) or create_transforms(*sizes),
    )
    for min_speedup in (np.inf, 1):
        monkeypatch.setattr(fourier_convolution, "_MIN_SPEEDUP", min_speedup)
        with torch.no_grad():
            descriptors.append(load_torch_module("modelnet10").train()(views.float())[1])
        call_counts.append(len(calls))
    assert call_counts[0] == 0 < call_counts[1]
    assert compute_relative_error(*descriptors) < 1e-3


def test_float64_module_uses_direct_convolution(monkeypatch):
    monkeypatch.setattr(fourier_convolution, "_MIN_SPEEDUP", 0)
    module = load_torch_module("modelnet10").double().train()
    with torch.no_grad():
        logits, _ = module(torch.rand(1, 12, 1, 112, 112, dtype=torch.float64))
    assert logits.dtype == torch.float64
