"""Blocks that pool view features (B, M, C) into one descriptor per shape (B, C).

B is the batch size, M the view count and C the channel count.
"""

from typing import Any

from gluon_car.models.layers import (
    Tensor,
    create_dense,
    set_node_prefix,
    to_channels_first,
    to_channels_last,
)
from gluon_car.models.mxnet_compat import gluon

_SOFTMAX_WEIGHT = 1e-3


class ViewPooling(gluon.HybridBlock):
    """Pools view features (B, M, C) to (B, C). `pool_type` is "avg" or "max"."""

    def __init__(self, view_count: int, pool_type: str) -> None:
        super().__init__()
        self.view_count, self.pool_type = view_count, pool_type

    def hybrid_forward(self, F: Any, features: Tensor) -> Tensor:
        stacked = to_channels_first(features.reshape((0, self.view_count, 1, -1)))
        pooled = F.Pooling(stacked, kernel=(self.view_count, 1), pool_type=self.pool_type)
        return to_channels_last(pooled).reshape((0, -1))


class ViewImportance(gluon.HybridBlock):
    """Maps view features f (B, M, C) to view weights (B, M) that sum to 1.

    The weights are proportional to ReLU(I) + `_SOFTMAX_WEIGHT` * softmax(I), where the importance
    I_i = sum_j R(f_i, f_j) and R is an MLP. If every ReLU(I) is 0, the softmax term keeps the
    weights finite and gives R a gradient.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_size = channels // 4
        with self.name_scope():
            # R's first layer, split into the terms of f_i (`own`) and f_j (`other`).
            self.own = create_dense(channels, hidden_size)
            self.other = create_dense(channels, hidden_size, use_bias=False)
            # R is initially 1 for every pair, so the block is initially the mean over views.
            self.score = create_dense(
                hidden_size, 1, weight_initializer="zeros", bias_initializer="ones"
            )

    def hybrid_forward(self, F: Any, features: Tensor) -> Tensor:
        row_terms = self.own(features).expand_dims(2)
        column_terms = self.other(features).expand_dims(1)
        relations = self.score(F.relu(F.broadcast_add(row_terms, column_terms)))  # (B, M, M, 1)
        importance = F.sum(relations, axis=2).reshape((0, -1))
        weights = F.relu(importance) + F.softmax(importance, axis=-1) * _SOFTMAX_WEIGHT
        return F.broadcast_div(weights, F.sum(weights, axis=1, keepdims=True))


@set_node_prefix("integrating")
class IntegratingBlock(gluon.HybridBlock):
    """The importance-weighted mean over views: the view-to-view block of Yang and Wang, 2019."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        with self.name_scope():
            self.importance = ViewImportance(channels)

    def hybrid_forward(self, F: Any, features: Tensor) -> Tensor:
        weights = self.importance(features).expand_dims(1)
        return F.batch_dot(weights, features).reshape((0, -1))
