"""The multi-view network. An `Architecture` selects which blocks it has.

`layers` defines the letters in array shapes.
"""

import zlib
from itertools import groupby
from typing import Any

import numpy as np

from gluon_car.base.errors import require
from gluon_car.models import registry
from gluon_car.models.attention import create_nonlocal_block, create_reinforcing_block
from gluon_car.models.backbones import create_backbone
from gluon_car.models.car import CAR
from gluon_car.models.layers import (
    NamedSequential,
    Tensor,
    create_dense,
    set_node_prefix,
    to_channels_last,
)
from gluon_car.models.mxnet_compat import (
    find_blocks,
    get_named_parameters,
    gluon,
    mx,
    nn,
)
from gluon_car.models.pooling import IntegratingBlock, ViewPooling
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.store.architecture import MODELS, VIEW_POOLINGS, Architecture, get_feature_map_size
from gluon_car.store.pretrained_backbones import load_imagenet_weights

_IMAGENET_PIXEL_STATISTICS = {
    "pixels.norm.running_mean": 255 * np.array([0.485, 0.456, 0.406]),
    "pixels.norm.running_var": (255 * np.array([0.229, 0.224, 0.225])) ** 2,
}
_MAX_SCORES_PER_SEARCH = 1 << 21  # per shape: 8 MB of float32, which fits in the CPU's cache


@set_node_prefix("pixels")
class PixelNormalization(gluon.HybridBlock):
    """Maps views (B, M, 3, H, W) in [0, 255] to normalized images (B M, 3, H, W)."""

    def __init__(self) -> None:
        super().__init__()
        with self.name_scope():
            # A frozen BatchNorm, so that the statistics are saved and exported with the weights.
            self.norm = nn.BatchNorm(
                in_channels=3, center=False, scale=False, use_global_stats=True
            )

    def hybrid_forward(self, F: Any, views: Tensor) -> Tensor:
        images = F.squeeze(views.reshape((-1, 1, 0, 0, 0)), axis=1)
        return F.stop_gradient(self.norm(images))


class Trunk(gluon.HybridBlock):
    """Maps the stem's feature maps to logits (B, `class_count`) and descriptors (B, C)."""

    def __init__(
        self,
        stages: NamedSequential,
        architecture: Architecture,
        channels: int,
        view_count: int,
        class_count: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.view_count, self.channels = view_count, channels
        self.stages = stages
        self.average = nn.GlobalAvgPool2D()
        self.over_views = _create_view_pooling(architecture, channels, view_count)
        self.dropout = nn.Dropout(dropout)
        self.classifier = create_dense(self.channels, class_count)

    def hybrid_forward(self, F: Any, feature_map: Tensor) -> tuple[Tensor, Tensor]:
        view_features = to_channels_last(self.average(self.stages(feature_map)))
        descriptors = self.over_views(view_features.reshape((-1, self.view_count, self.channels)))
        return self.classifier(self.dropout(descriptors)), descriptors


class MultiViewNet(gluon.HybridBlock):
    """Maps views (B, M, 3, H, W) in [0, 255] to logits (B, `class_count`) and descriptors (B, C).

    `stem` is CONV1 to RES3, or the part of them before the first added block; `trunk` is the rest.
    `cameras` is the view count of a standard rig, or unit viewpoint vectors (M, 3). `image_size`
    only sets the block size of the neighbor search: the network accepts any H and W.
    """

    def __init__(
        self,
        architecture: Architecture,
        class_count: int,
        cameras: int | np.ndarray = 12,
        image_size: int = 224,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        viewpoints = compute_viewpoints(cameras) if isinstance(cameras, int) else cameras
        backbone = create_backbone(architecture.backbone)
        blocks = {"pixels": PixelNormalization()}
        for stage, members in groupby(backbone, lambda member: member.stage):
            stage_blocks = list(members)
            for index, (name, block, _, channels) in enumerate(stage_blocks):
                blocks[name] = block
                if index >= len(stage_blocks) - architecture.get_added_block_count(stage):
                    blocks[f"added{stage}_{index}"] = _create_added_block(
                        architecture, stage, channels, viewpoints, image_size
                    )
        missing_stages = {4, *(architecture.stages or ())} - {member.stage for member in backbone}
        require(
            not missing_stages,
            f"backbone {architecture.backbone} has no feature map of stride "
            f"{2 ** min(missing_stages, default=0)}, which the network requires; its strides are "
            f"{sorted({2**member.stage for member in backbone})}",
        )
        names = list(blocks)
        stem_length = next(
            index for index, name in enumerate(names) if name.startswith(("added", "res4"))
        )
        self.stem = NamedSequential(**{name: blocks[name] for name in names[:stem_length]})
        stages = NamedSequential(**{name: blocks[name] for name in names[stem_length:]})
        self.trunk = Trunk(
            stages, architecture, backbone[-1].channels, len(viewpoints), class_count, dropout
        )
        # A registered block may defer its input channel counts.
        if not architecture.has_only_built_in_parts:
            self.infer_shape(mx.nd.zeros((1, len(viewpoints), 3, image_size, image_size)))

    def hybrid_forward(self, F: Any, views: Tensor) -> tuple[Tensor, Tensor]:
        return self.trunk(self.stem(views))

    def get_blocks(self) -> dict[str, Any]:
        """Return the backbone's blocks and the added blocks by name, in execution order."""
        return {
            name: getattr(sequence, name)
            for sequence in (self.stem, self.trunk.stages)
            for name in sequence.block_names
        }

    def set_cameras(self, viewpoints: np.ndarray) -> None:
        """Set every CAR block's unit viewpoint vectors to `viewpoints` (M, 3). M cannot change."""
        for block in find_blocks(self, CAR):
            if hasattr(block, "cameras"):
                block.cameras.set_data(mx.nd.array(viewpoints.reshape(block.cameras.shape)))

    def get_named_parameters(self) -> dict[str, Any]:
        """Return the parameters by their names in model files, such as `res4_0.conv1.weight`.

        The names do not depend on the boundary between `stem` and `trunk`.
        """
        return {
            name.removeprefix("stem.").removeprefix("trunk.").removeprefix("stages."): parameter
            for name, parameter in get_named_parameters(self).items()
        }

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return a copy of each parameter's value on the first device, by name."""
        return {
            name: parameter.list_data()[0].asnumpy()
            for name, parameter in self.get_named_parameters().items()
        }

    def initialize_weights(
        self, weights: dict[str, np.ndarray], devices: list[Any], seed: int = 0
    ) -> None:
        """Load `weights` onto the contexts in `devices`, and initialize the other parameters.

        Each random parameter is seeded by `seed` and its name, so that architectures get equal
        values for the parameters that they share. Raises UserError if a weight has the wrong shape.
        """
        weights = _IMAGENET_PIXEL_STATISTICS | weights
        for name, parameter in self.get_named_parameters().items():
            if name in weights:
                require(
                    weights[name].shape == parameter.shape,
                    f"weight {name} has shape {weights[name].shape}, expected {parameter.shape}",
                )
                parameter.initialize("zeros", devices, force_reinit=True)
                parameter.set_data(mx.nd.array(weights[name]))
            else:
                mx.random.seed(zlib.crc32(f"{seed} {name}".encode()) >> 1)
                parameter.initialize(None, devices, force_reinit=True)
        for parameter in self.collect_params().values():
            if isinstance(parameter, gluon.Constant):
                parameter.initialize(None, devices, force_reinit=True)


def _create_view_pooling(architecture: Architecture, channels: int, view_count: int) -> Any:
    name = architecture.view_pooling
    if not name and architecture.model == "relation" and architecture.integrating:
        return IntegratingBlock(channels)
    name = name or ("max" if architecture.model == "mvcnn" else "mean")
    if name in VIEW_POOLINGS:
        return ViewPooling(view_count, "avg" if name == "mean" else name)
    return registry.get_factory("view_pooling", name)(channels, view_count)


def _create_added_block(
    architecture: Architecture, stage: int, channels: int, viewpoints: np.ndarray, image_size: int
) -> Any:
    """Return the block that `architecture` inserts into the backbone's stage `stage`.

    The block's input has `channels` channels, and one view for each row of `viewpoints`.
    `image_size` determines how many views CAR searches at a time.
    """
    view_count = len(viewpoints)
    if architecture.model not in MODELS:
        return registry.get_factory("model", architecture.model)(channels, view_count)
    if architecture.model == "nonlocal":
        return create_nonlocal_block(channels, view_count)
    if architecture.model == "relation":
        return create_reinforcing_block(channels, view_count, architecture.normalisation)
    scores_per_view = view_count * get_feature_map_size(image_size, stage) ** 4
    views_per_search = max(_MAX_SCORES_PER_SEARCH // scores_per_view, 1)
    return CAR(channels, viewpoints, architecture.car, views_per_search)


@set_node_prefix("viewfeatures")
class ViewFeatureExtractor(gluon.HybridBlock):
    """Maps views (B, M, 3, H, W) to [(B, M, D)], for search without training.

    A view's D features are its average-pooled RES4 and RES5 outputs, concatenated.
    """

    def __init__(self, network: MultiViewNet, view_count: int) -> None:
        super().__init__()
        self.backbone, self.average = NamedSequential(**network.get_blocks()), nn.GlobalAvgPool2D()
        self.view_count, self.feature_size = view_count, network.trunk.channels * 3 // 2
        self.get_named_parameters = network.get_named_parameters

    def hybrid_forward(self, F: Any, views: Tensor) -> list[Tensor]:
        activations, stage_outputs = views, {}
        for name in self.backbone.block_names:
            activations = stage_outputs[name[:4]] = getattr(self.backbone, name)(activations)
        pooled = [to_channels_last(self.average(stage_outputs[name])) for name in ("res4", "res5")]
        return [F.concat(*pooled, dim=3).reshape((-1, self.view_count, self.feature_size))]


def create_imagenet_feature_extractor(
    architecture: Architecture, view_count: int
) -> ViewFeatureExtractor:
    """Return a CPU extractor for `view_count` views, with `architecture`'s ImageNet weights."""
    network = MultiViewNet(architecture, class_count=1)
    network.initialize_weights(load_imagenet_weights(architecture.backbone), [mx.cpu()])
    return ViewFeatureExtractor(network, view_count)
