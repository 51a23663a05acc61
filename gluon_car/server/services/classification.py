"""Classification of one shape, with its views and the CAR block's region correspondences."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gluon_car.base.errors import BadFileError, require_choice
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.encoders.image_preprocessing import is_image_file
from gluon_car.rendering.renderer import render
from gluon_car.runtime.constants import DEFAULT_MODEL
from gluon_car.runtime.prediction import LabelProbability, Prediction
from gluon_car.server.services.previews import encode_transparent_png, to_data_url
from gluon_car.server.services.uploads import validate_upload
from gluon_car.shapes import Mesh, Shape, read_shape
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.store.registry import read_manifest

if TYPE_CHECKING:
    from gluon_car.runtime.correspondences import CorrespondenceFinder

_GENERAL_MODEL = "modelnet40-points"  # accepts meshes and point clouds, and has the most classes
# The minimum sum of the general model's probabilities over the default model's classes.
_MIN_SHARED_PROBABILITY = 0.5
_MAX_TITLE_CLASSES = 3


@dataclass(frozen=True)
class Classification:
    model: str
    classes: list[str]
    label: str | None  # None if the shape is out of distribution
    probability: float
    up: str | None
    candidates: list[LabelProbability]
    views: list[str]  # PNG data URLs
    # matches[view][row][column] lists that region's nearest neighbors as [view, row, column].
    # It is empty if the model has no CAR block.
    matches: list[list[list[list[list[int]]]]]


class _LoadedModel:
    """A model, and its correspondence finder, which is compiled on first use."""

    def __init__(self, params: str) -> None:
        from gluon_car.api.models import Model

        self.model = Model(params, engine="openvino")

    @cached_property
    def correspondence_finder(self) -> CorrespondenceFinder | None:
        from gluon_car.runtime.correspondences import CorrespondenceFinder

        has_car_block = self.model.info.architecture.model == "carnet"
        return CorrespondenceFinder(self.model.stored_model) if has_car_block else None


class ClassificationService:
    """Classifies with the user's model `params` or a bundled model, which loads on first use."""

    def __init__(self, params: str | Path | None) -> None:
        self._loaded_models: dict[str, _LoadedModel] = {}
        self._lock = threading.Lock()
        self.model_titles = {name: entry["summary"] for name, entry in read_manifest().items()}
        self._user_model_name = str(params) if params else None
        if name := self._user_model_name:
            classes = self._load_model(name).model.info.classes  # an invalid model fails at startup
            title = self.model_titles.pop(name, None) or _create_user_model_title(classes)
            self.model_titles = {name: title} | self.model_titles
        self.model_names = list(self.model_titles)

    def classify_file(self, path: Path, model_name: str | None) -> Classification:
        """Classify the shape at `path` with `model_name`, or an automatically selected model."""
        require_choice("model", model_name or DEFAULT_MODEL, self.model_names)
        with wrap_file_errors(path):
            shape = run_in_subprocess(read_shape, path)
        if model_name:
            prediction = self._load_model(model_name).model.classify(shape)
        else:
            model_name, prediction = self._select_model_and_classify(shape)
        loaded = self._load_model(model_name)
        settings = loaded.model.view_settings
        views = render(shape, replace(settings, up=prediction.up or settings.up))
        finder = loaded.correspondence_finder
        return Classification(
            model=model_name,
            classes=list(loaded.model.info.classes),
            label=prediction.label,
            probability=prediction.probability,
            up=prediction.up,
            candidates=list(prediction.candidates),
            views=[to_data_url(encode_transparent_png(view[0])) for view in views],
            matches=finder.find_neighbors(views).tolist() if finder else [],
        )

    def classify_upload(self, path: Path, model_name: str | None) -> Classification:
        validate_upload(path)
        if is_image_file(path):
            raise BadFileError(path, "expected a mesh or a point cloud to classify, got an image")
        return self.classify_file(path, model_name)

    def _select_model_and_classify(self, shape: Shape) -> tuple[str, Prediction]:
        """Return the name and prediction of the first model for which `shape` is in distribution.

        The order is the user's model, the default model, then the general model as the fallback.
        The default model can misclassify shapes of other classes, so it is skipped if the general
        model predicts a label and assigns less than `_MIN_SHARED_PROBABILITY` to its classes.
        """
        if name := self._user_model_name:
            prediction = self._classify_supported_shape(name, shape)
            if prediction and prediction.label:
                return name, prediction
        general = self._load_model(_GENERAL_MODEL).model.classify(shape)
        default_classes = self._load_model(DEFAULT_MODEL).model.info.classes
        shared_probability = sum(general.probabilities.get(name, 0) for name in default_classes)
        if not general.label or shared_probability >= _MIN_SHARED_PROBABILITY:
            default = self._classify_supported_shape(DEFAULT_MODEL, shape)
            if default and default.label:
                return DEFAULT_MODEL, default
        return _GENERAL_MODEL, general

    def _classify_supported_shape(self, model_name: str, shape: Shape) -> Prediction | None:
        """Return the prediction of the model `model_name` for `shape`.

        Returns None if `shape` is a point cloud and the model was trained on meshes.
        """
        model = self._load_model(model_name).model
        is_supported = isinstance(shape, Mesh) or model.view_settings.source != "meshes"
        return model.classify(shape) if is_supported else None

    def _load_model(self, name: str) -> _LoadedModel:
        with self._lock:
            if name not in self._loaded_models:
                self._loaded_models[name] = _LoadedModel(name)
            return self._loaded_models[name]


def _create_user_model_title(classes: Sequence[str]) -> str:
    suffix = f" and {len(classes) - _MAX_TITLE_CLASSES} more" * (len(classes) > _MAX_TITLE_CLASSES)
    return f"Your model: {', '.join(classes[:_MAX_TITLE_CLASSES])}{suffix}"
