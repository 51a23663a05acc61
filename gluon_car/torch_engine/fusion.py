"""Operator fusions that reduce a traced graph's memory traffic and preserve its gradients."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gluon_car.torch_engine import operators


def fuse_operators(graph: fx.Graph) -> None:
    """Rewrite `graph` in place. Replaced nodes are left for dead code elimination."""
    for node in list(graph.nodes):
        if node.target is operators.pool_max:
            _swap_pooling_and_relu(graph, node)
        elif node.target is operators.reduce_max:
            _fuse_weighted_max(graph, node)


def _swap_pooling_and_relu(graph: fx.Graph, pooling: fx.Node) -> None:
    """Swap the max `pooling` node with a preceding ReLU, which then processes a smaller tensor."""
    relu = pooling.all_input_nodes[0]
    if relu.target is torch.relu and len(relu.users) == 1:
        with graph.inserting_before(pooling):
            pooled = graph.call_function(operators.pool_max, relu.args, pooling.kwargs)
            _replace_node(pooling, graph.call_function(torch.relu, (pooled,)))


def _fuse_weighted_max(graph: fx.Graph, reduction: fx.Node) -> None:
    """Replace the ReduceMax node `reduction` in `graph` with `compute_weighted_max`, if possible.

    The node must compute ReduceMax(Gather(table, indices) * weights) over the last axis of the
    indices.
    """
    product = _skip_reshapes(reduction.all_input_nodes[0])
    if product.target is not operator.mul or len(product.all_input_nodes) != 2:
        return
    gathered, weights = map(_skip_reshapes, product.all_input_nodes)
    shape = reduction.all_input_nodes[0].meta["example"].shape
    if (
        gathered.target is operators.gather
        and not gathered.kwargs.get("axis")
        and gathered.all_input_nodes[0].meta["example"].ndim == 2
        and gathered.meta["example"].shape == weights.meta["example"].shape == shape
        and reduction.kwargs.get("axes") == [len(shape) - 2]
    ):
        with graph.inserting_before(reduction):
            maxima = graph.call_function(compute_weighted_max, (*gathered.args, weights))
            result_shape = list(reduction.meta["example"].shape)
            _replace_node(reduction, graph.call_function(operators.reshape, (maxima, result_shape)))


def _skip_reshapes(node: fx.Node) -> fx.Node:
    while node.target is operators.reshape:
        node = node.all_input_nodes[0]
    return node


def _replace_node(node: fx.Node, replacement: fx.Node) -> None:
    replacement.meta = node.meta
    node.replace_all_uses_with(replacement)


def compute_weighted_max(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return the maximum over k of `table[indices[n, k]] * weights[n, k]`, as (N, C).

    `table` has rows of C channels, `indices` is (..., K) and `weights` is (..., K, C). The leading
    axes are flattened to N.
    """
    k, channel_count = weights.shape[-2:]
    return _WeightedMax.apply(table, indices.reshape(-1, k), weights.reshape(-1, k, channel_count))


class _WeightedMax(torch.autograd.Function):
    """The autograd function of `compute_weighted_max`. It backpropagates only to each argmax."""

    @staticmethod
    def forward(context: Any, table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        products = functional.embedding(indices, table) * weights
        if torch.compiler.is_compiling():
            maxima, positions = products.max(1)
        else:  # pooling is vectorized over the channels, and `max` is not
            images = products[:, :, None].permute(0, 3, 1, 2)
            maxima, positions = functional.max_pool2d_with_indices(images, (indices.shape[1], 1))
            maxima, positions = maxima.flatten(1), positions.flatten(1)
        context.save_for_backward(table, indices, weights, positions.to(torch.int16))
        return maxima

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        table, indices, weights, positions = context.saved_tensors
        positions = positions.long()
        rows, positions = indices.gather(1, positions), positions[:, None]
        row_gradient = (gradient * weights.gather(1, positions)[:, 0]).float()
        table_gradient = row_gradient.new_zeros(table.shape).scatter_add_(0, rows, row_gradient)
        weight_gradient = (gradient * table.gather(0, rows))[:, None].to(weights.dtype)
        if torch.compiler.is_compiling():  # a selection is fused into its consumers
            ranks = torch.arange(indices.shape[1], device=indices.device)[:, None]
            weight_gradient = torch.where(positions == ranks, weight_gradient, 0)
        else:
            weight_gradient = torch.zeros_like(weights).scatter_(1, positions, weight_gradient)
        return table_gradient.to(table.dtype), None, weight_gradient
