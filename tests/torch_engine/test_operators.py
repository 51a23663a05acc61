"""Each rewritten operator against its plain definition, in values and gradients."""

import pytest
import torch
from torch.nn import functional

from gluon_car.torch_engine import convolution
from gluon_car.torch_engine.fusion import compute_weighted_max
from gluon_car.torch_engine.neighbor_search import search_neighbors


def assert_results_and_gradients_match(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, output_gradient),
        torch.autograd.grad(expected, inputs, output_gradient),
    )


def search_neighbors_exhaustively(regions, view_count, k1, k2):
    image_count, region_count, _ = regions.shape
    rows = regions.flatten(0, 1).double()
    distances = torch.cdist(rows, rows).fill_diagonal_(torch.inf)
    images = torch.arange(len(rows), device=rows.device) // region_count
    is_same_view = images[:, None] == images
    is_other_view = (images[:, None] // view_count == images // view_count) & ~is_same_view
    groups = [
        distances.where(is_candidate, torch.inf).topk(k, largest=False).indices
        for is_candidate, k in ((is_same_view, k1), (is_other_view, k2))
    ]
    return torch.cat(groups, 1).reshape(image_count, region_count, -1)


@pytest.mark.parametrize(("view_count", "k1", "k2"), [(3, 2, 8), (5, 0, 32), (2, 6, 0)])
def test_neighbor_search_matches_an_exhaustive_search(view_count, k1, k2):
    torch.manual_seed(0)
    regions = torch.randn(2 * view_count, 9, 16)
    expected = search_neighbors_exhaustively(regions, view_count, k1, k2)
    assert torch.equal(search_neighbors(regions, view_count, k1, k2), expected)


@pytest.mark.parametrize("is_compiling", [False, True])
def test_weighted_max_matches_its_definition(is_compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    torch.manual_seed(0)
    table, weights = (
        torch.randn(7, 5, requires_grad=True),
        torch.rand(2, 6, 4, 5, requires_grad=True),
    )
    indices = torch.randint(7, (2, 6, 4))
    expected = (table[indices] * weights).max(2).values.flatten(0, 1)
    actual = compute_weighted_max(table, indices, weights)
    assert_results_and_gradients_match(actual, expected, [table, weights])


def test_pointwise_convolution_matches_conv2d():
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, requires_grad=True) for shape in ((2, 6, 3, 4), (5, 6, 1, 1), (5,))
    ]
    actual = convolution.convolve(*inputs, kernel_shape=[1, 1])
    assert_results_and_gradients_match(actual, functional.conv2d(*inputs), inputs)
