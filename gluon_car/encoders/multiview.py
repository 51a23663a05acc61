"""Encoders that run a CNN on rendered views: with ImageNet weights, or a trained model."""

from dataclasses import replace

import numpy as np

from gluon_car.base.distances import l2_normalize
from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.encoders.base import EncoderInput, OutputShape
from gluon_car.geometry.canonical_pose import to_canonical_pose
from gluon_car.rendering.renderer import render
from gluon_car.rendering.settings import ViewSettings
from gluon_car.runtime.factory import create_engine
from gluon_car.shapes import Shape
from gluon_car.store.model_file import StoredModel, read_model
from gluon_car.store.pretrained_backbones import load_imagenet_weights
from gluon_car.store.registry import PARAMS_DIRECTORY

# This file has the graph and its int8 activation ranges, but no weights.
IMAGENET_GRAPH_PATH = PARAMS_DIRECTORY / "imagenet-views.safetensors"
IMAGENET_VIEW_SETTINGS = ViewSettings(views=20, image_size=128, style="geometry", crop=True)
# The dodecahedral rig is rendered twice: with the shortest and the longest principal axis up.
_UP_AXES = ("z", "x")
_RES4_CHANNEL_COUNT, _RES5_CHANNEL_COUNT = 256, 512  # of ResNet-18


def load_imagenet_model() -> StoredModel:
    """Return the bundled feature graph with ImageNet weights, downloading them if necessary."""
    model = read_model(IMAGENET_GRAPH_PATH)
    return replace(model, weights=load_imagenet_weights(model.info.architecture.backbone))


def render_all_views(shape: Shape, settings: ViewSettings = IMAGENET_VIEW_SETTINGS) -> np.ndarray:
    """Render `shape`, which must be in its canonical pose, with `settings` for each up axis.

    Returns an array (2 * `settings.views`, channels, height, width).
    """
    return np.concatenate([render(shape, replace(settings, up=up)) for up in _UP_AXES])


class MultiViewEncoder:
    """Encodes each view of a shape as ImageNet features from `model`. It accepts any input pose."""

    def __init__(self, model: StoredModel, device: str = "cpu") -> None:
        self._engine, self._view_settings = create_engine(device, model), model.info.views
        self.output_shape = OutputShape(
            len(_UP_AXES) * self._view_settings.views, _RES4_CHANNEL_COUNT + _RES5_CHANNEL_COUNT
        )
        self.precision = self._engine.precision

    def encode(self, encoder_input: EncoderInput, expected_count: int = 1) -> np.ndarray:
        views = render_all_views(encoder_input.canonical_surface, self._view_settings)
        features = self._engine.infer(views, expected_count).descriptor
        # Power normalization damps the largest features. RES4 and RES5 then get equal weight.
        stages = np.split(np.sqrt(np.maximum(features, 0)), [_RES4_CHANNEL_COUNT], axis=1)
        return l2_normalize(np.concatenate([l2_normalize(stage) for stage in stages], axis=1))


class TrainedModelEncoder:
    """Encodes a shape as the descriptor of a trained `model`.

    With `keep_pose`, shapes keep their file's pose, which suits a model trained on upright shapes.
    Otherwise they are put in the canonical pose. Raises UserError if `model` takes image files.
    """

    def __init__(self, model: StoredModel, keep_pose: bool, device: str = "cpu") -> None:
        self._engine, self._view_settings = create_engine(device, model), model.info.views
        require(
            self._view_settings.source != "images",
            t"the model in {Option('params')} has the view source 'images' (pre-rendered views), "
            t"expected a model that was trained on shape files",
        )
        self._keep_pose = keep_pose
        self.output_shape = OutputShape(1, model.descriptor_size)
        self.precision = self._engine.precision

    def encode(self, encoder_input: EncoderInput, expected_count: int = 1) -> np.ndarray:
        shape = encoder_input.shape  # a point cloud is rendered as points, as in training
        if not self._keep_pose:
            shape = replace(to_canonical_pose(shape), up="z")
        output = self._engine.infer(render(shape, self._view_settings), expected_count)
        return l2_normalize(output.descriptor[None])
