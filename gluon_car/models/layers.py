"""Layer factories and tensor reshapes that the blocks share.

In array shapes, B is the batch size, M the view count, C the channel count, and P = H x W the
number of regions in one view. The backbone sees the views folded into the batch axis, as
(B M, C, H, W), with the M views of each shape contiguous.

The attribute name of a child block or parameter is its weight name in every model file, so it
cannot be renamed.
"""

from collections.abc import Callable
from typing import Any

from gluon_car.models.mxnet_compat import gluon, mx, nn

Tensor = Any  # an NDArray, or a Symbol once hybridized


def set_node_prefix[T: type](prefix: str) -> Callable[[T], T]:
    """Class decorator: prefix a block's graph node names with `prefix`, not with its class name."""

    def decorate_class(block_class: T) -> T:
        block_class._alias = lambda self: prefix  # type: ignore[attr-defined]
        return block_class

    return decorate_class


def create_msra_initializer() -> Any:
    """Return the Gaussian, fan-in MSRA (He) initializer."""
    return mx.init.MSRAPrelu("in", 0)


def create_pointwise_conv(in_channels: int, out_channels: int, *, use_bias: bool = True) -> Any:
    """Return an MSRA-initialized 1 x 1 convolution from `in_channels` to `out_channels`.

    It replaces a `Dense` layer at each position, because MXNet's CPU kernels are fast only for 4-D
    data.
    """
    return nn.Conv2D(
        out_channels,
        1,
        use_bias=use_bias,
        in_channels=in_channels,
        weight_initializer=create_msra_initializer(),
    )


def create_dense(in_units: int, out_units: int, **options: Any) -> Any:
    """Return a `Dense` layer that maps the last axis from `in_units` to `out_units`.

    `options` are keywords of `Dense`. The weights are MSRA-initialized by default.
    """
    options = {"weight_initializer": create_msra_initializer()} | options
    return nn.Dense(out_units, in_units=in_units, flatten=False, **options)


def create_zero_gamma_batchnorm(channels: int) -> Any:
    """Return a BatchNorm over `channels` channels whose gamma is initialized to 0.

    A residual block that ends with it is initially the identity.
    """
    return nn.BatchNorm(in_channels=channels, gamma_initializer="zeros")


def to_channels_last(tensor: Tensor) -> Tensor:
    """Transpose `tensor` from (batch, C, H, W) to (batch, H, W, C)."""
    return tensor.transpose((0, 2, 3, 1))


def to_channels_first(tensor: Tensor) -> Tensor:
    """Transpose `tensor` from (batch, H, W, C) to (batch, C, H, W)."""
    return tensor.transpose((0, 3, 1, 2))


def to_regions(feature_map: Tensor, channels: int) -> Tensor:
    """Convert `feature_map` (B M, C, H, W) to region features (B M, P, C)."""
    # Reshaping before the transpose breaks oneDNN's backward pass.
    return to_channels_last(feature_map).reshape((0, -1, channels))


def to_feature_map(F: Any, regions: Tensor, reference: Tensor) -> Tensor:
    """Convert `regions`, in any grouping, to (B M, C, H, W). `reference` is (B M, H, W, C)."""
    return to_channels_first(F.reshape_like(regions, reference))


def group_by_view(regions: Tensor, view_count: int, channels: int) -> Tensor:
    """Reshape `regions` (B M, P, C) to (B, M, P, C), where M is `view_count` and C `channels`."""
    return regions.reshape((0, 1, -1, channels)).reshape((-1, view_count, 0, channels))


def group_by_shape(regions: Tensor, view_count: int, channels: int) -> Tensor:
    """Reshape `regions` (B M, P, C) to (B, M P, C), where M is `view_count` and C `channels`."""
    return group_by_view(regions, view_count, channels).reshape((0, -1, channels))


@set_node_prefix("chain")
class NamedSequential(gluon.HybridBlock):
    """Runs `blocks` in order. Weights are named by keyword, so inserting a block renames none."""

    def __init__(self, **blocks: Any) -> None:
        super().__init__()
        self.block_names = list(blocks)
        for name, block in blocks.items():
            setattr(self, name, block)

    def hybrid_forward(self, F: Any, activations: Tensor) -> Tensor:
        for name in self.block_names:
            activations = getattr(self, name)(activations)
        return activations
