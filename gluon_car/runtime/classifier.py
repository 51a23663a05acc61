"""Classification and embedding with a trained model, including the search for the up axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError
from gluon_car.data.samples import Sample, collect_single_sample
from gluon_car.data.view_cache import create_views
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from gluon_car.rendering.renderer import render
from gluon_car.runtime.engine import Engine, ModelOutput
from gluon_car.runtime.ood_detection import KnnOodDetector
from gluon_car.runtime.prediction import Prediction
from gluon_car.shapes import Shape
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.store.model_file import StoredModel

_COMMON_UP_AXES = ("z", "y")
_RARE_UP_AXIS_PENALTY = 0.08  # subtracted from the score of the other axes, which few files use
_COMMON_UP_AXIS_PRIOR = 4  # relative to each of the other axes

type UpAxisEstimator = Callable[[Shape], Mapping[str, float]]  # the likelihood of each file axis


class _UpAxisTrial(NamedTuple):
    output: ModelOutput
    score: float
    up: str


class ShapeClassifier:
    """Classifies and embeds shapes by running `stored_model`, read from `path`, on `engine`.

    `up` is the up axis of the input files. If it is None or "auto", it is estimated for each shape.
    `up_axis_estimator` reduces the number of axes tried, using the shape's geometry.
    """

    def __init__(
        self,
        path: Path,
        stored_model: StoredModel,
        engine: Engine,
        up: str | None = None,
        up_axis_estimator: UpAxisEstimator | None = None,
    ) -> None:
        self.path, self.stored_model, self.engine = path, stored_model, engine
        self.info = stored_model.info
        self.view_settings = replace(self.info.views, up=up or self.info.views.up)
        self._is_up_axis_fixed = up not in (None, "auto")
        self._up_axis_estimator = up_axis_estimator

    def classify(self, shape: str | Path | Shape) -> Prediction:
        """Return the prediction for `shape`: a `Shape`, or the path of a shape file or of views.

        Raises UserError if the shape cannot be read or rendered.
        """
        if isinstance(shape, str | Path):
            return self._classify_sample(collect_single_sample(shape), 1)
        with wrap_file_errors("the shape"):
            return self._classify_shape(shape, 1)

    def classify_all(self, samples: Sequence[Sample]) -> Iterator[Prediction | BadFileError]:
        """Classify `samples` in threads, and yield each one's prediction or error in order."""
        classify_sample = partial(self._classify_sample, expected_count=len(samples))
        return map_in_threads(capture_file_errors(classify_sample), samples)

    def embed(self, path: str | Path) -> np.ndarray:
        """Return the descriptor vector of the shape at `path`, which is assumed to be upright.

        The L2 distance between two descriptors measures the dissimilarity of their shapes.
        """
        views = create_views(collect_single_sample(path), self.view_settings)
        return self.engine.infer(views).descriptor

    def get_provenance(self) -> dict[str, str]:
        """Return the engine name and the precision, which every result reports."""
        return {"engine": self.engine.name, "precision": self.engine.precision}

    @cached_property
    def _ood_detector(self) -> KnnOodDetector | None:
        return KnnOodDetector.from_arrays(self.stored_model.extras)

    def _classify_sample(self, sample: Sample, expected_count: int) -> Prediction:
        self.engine.start_warm_up(expected_count)
        if sample.images:
            output = self.engine.infer(create_views(sample, self.view_settings), expected_count)
            return self._create_prediction(output, self._compute_score(output), None)
        with sample.reserve_memory(), wrap_file_errors(sample):
            return self._classify_shape(sample.read_shape(), expected_count)

    def _classify_shape(self, shape: Shape, expected_count: int) -> Prediction:
        """Return the prediction for `shape` under the up axis with the best in-distribution score.

        The search stops when a score reaches the training set's median. Between the OOD threshold
        and that median, the likelihood required to try another axis rises with the best score.
        """
        penalties = self._get_up_axis_penalties(shape)

        def run_trial(up: str) -> _UpAxisTrial:
            views = render(shape, replace(self.view_settings, up=up))
            output = self.engine.infer(views, expected_count)
            return _UpAxisTrial(output, self._compute_score(output) - penalties[up], up)

        first_axis, *other_axes = penalties
        best, detector = run_trial(first_axis), self._ood_detector
        if not (detector and other_axes) or best.score >= detector.median_score:
            return self._create_prediction(*best)
        if shape.up_stated or not self._up_axis_estimator:
            likelihoods: Mapping[str, float] = dict.fromkeys(penalties, 0)  # rules out no axis
        else:
            likelihoods = self._up_axis_estimator(shape)
        plausibilities = {
            up: likelihoods[up] * (1 if penalties[up] else _COMMON_UP_AXIS_PRIOR)
            for up in other_axes
        }
        for up in sorted(other_axes, key=lambda axis: -plausibilities[axis]):
            margin, deficit = best.score - detector.threshold, detector.median_score - best.score
            if deficit <= 0 or (
                margin >= 0 and plausibilities[up] * deficit < likelihoods[best.up] * margin
            ):
                break
            best = max(best, run_trial(up), key=lambda trial: trial.score)
        return self._create_prediction(*best)

    def _get_up_axis_penalties(self, shape: Shape) -> dict[str, float]:
        """Return the score penalty of each candidate up axis of `shape`, most probable first."""
        penalties = {shape.up if self.view_settings.up == "auto" else self.view_settings.up: 0.0}
        if self._is_up_axis_fixed or not self._ood_detector:
            return penalties
        if shape.up_stated:
            return penalties | {shape.up: 0}
        penalties |= dict.fromkeys(_COMMON_UP_AXES, 0.0)
        rare_axes = [up for up in ROTATIONS_TO_Z_UP if up not in penalties]
        return penalties | dict.fromkeys(rare_axes, _RARE_UP_AXIS_PENALTY)

    def _compute_score(self, output: ModelOutput) -> float:
        """Return the in-distribution score of `output`, or 0 if the model has no OOD detector."""
        detector = self._ood_detector
        return float(detector.compute_scores(output.descriptor)) if detector else 0

    def _create_prediction(self, output: ModelOutput, score: float, up: str | None) -> Prediction:
        logits, classes = output.logits.astype(np.float64), self.info.classes
        probabilities = np.exp(logits - np.logaddexp.reduce(logits)).tolist()
        best_index = int(np.argmax(logits))
        is_in_distribution = not self._ood_detector or score >= self._ood_detector.threshold
        return Prediction(
            classes[best_index] if is_in_distribution else None,
            probabilities[best_index],
            dict(zip(classes, probabilities, strict=True)),
            up,
        )
