"""Attention over all regions of all views: the nonlocal block and the Reinforcing block.

`layers` defines the letters in array shapes.
"""

from typing import Any

from gluon_car.models.layers import (
    NamedSequential,
    Tensor,
    create_pointwise_conv,
    create_zero_gamma_batchnorm,
    group_by_shape,
    set_node_prefix,
    to_channels_last,
    to_feature_map,
    to_regions,
)
from gluon_car.models.mxnet_compat import gluon


@set_node_prefix("matchweights")
class AttentionWeights(gluon.HybridBlock):
    """Maps attention logits (B, M P, M P) to weights that sum to 1 along the last axis.

    `normalization` is "across" for one softmax over all views, "inside" for one softmax per view
    with the views weighted equally, or "both" for the mean of the two.
    """

    def __init__(self, view_count: int, normalization: str) -> None:
        super().__init__()
        self.view_count, self.normalization = view_count, normalization

    def hybrid_forward(self, F: Any, logits: Tensor) -> Tensor:
        if self.normalization == "across":
            return F.softmax(logits, axis=-1)
        per_view_weights = F.softmax(logits.reshape((0, 0, self.view_count, -1)), axis=-1)
        per_view_weights = per_view_weights.reshape((0, 0, -1)) * (1 / self.view_count)
        if self.normalization == "inside":
            return per_view_weights
        return (per_view_weights + F.softmax(logits, axis=-1)) * 0.5


class RegionAttention(gluon.HybridBlock):
    """Residual self-attention over a shape's regions. Input and output are (B M, C, H, W).

    Queries, keys and values have C/2 channels. `logit_scale` multiplies the query-key products.
    """

    def __init__(
        self, channels: int, view_count: int, normalization: str, logit_scale: float
    ) -> None:
        super().__init__()
        self.view_count, self.logit_scale = view_count, logit_scale
        self.embedding_size = channels // 2
        with self.name_scope():
            self.query = create_pointwise_conv(channels, self.embedding_size)
            self.key = create_pointwise_conv(channels, self.embedding_size)
            self.value = create_pointwise_conv(channels, self.embedding_size)
            self.weights = AttentionWeights(view_count, normalization)
            self.output = NamedSequential(
                fc=create_pointwise_conv(self.embedding_size, channels, use_bias=False),
                norm=create_zero_gamma_batchnorm(channels),
            )

    def hybrid_forward(self, F: Any, feature_map: Tensor) -> Tensor:
        def to_sequence(embeddings: Tensor) -> Tensor:
            regions = to_regions(embeddings, self.embedding_size)
            return group_by_shape(regions, self.view_count, self.embedding_size)  # (B, M P, C/2)

        values = self.value(feature_map)
        queries = to_sequence(self.query(feature_map)) * self.logit_scale
        logits = F.batch_dot(queries, to_sequence(self.key(feature_map)), transpose_b=True)
        attended = F.batch_dot(self.weights(logits), to_sequence(values))
        return feature_map + self.output(to_feature_map(F, attended, to_channels_last(values)))


def create_nonlocal_block(channels: int, view_count: int) -> RegionAttention:
    """Return the embedded-Gaussian block of Wang et al., CVPR 2018, for `channels` channels.

    A shape's `view_count` views replace the paper's video frames.
    """
    return RegionAttention(channels, view_count, "across", 1.0)


def create_reinforcing_block(channels: int, view_count: int, normalization: str) -> RegionAttention:
    """Return the region-to-region block of Yang and Wang, ICCV 2019.

    The block attends over `view_count` views of `channels` channels. `normalization` is "across",
    "inside" or "both", as in `AttentionWeights`.
    """
    return RegionAttention(channels, view_count, normalization, (channels // 2) ** -0.5)
