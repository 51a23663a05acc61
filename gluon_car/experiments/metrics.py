"""Compute the metrics that a table can report for a finished run."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.atomic_write import write_json
from gluon_car.base.errors import require
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.evaluation.classification import predict_dataset
from gluon_car.evaluation.confidence_intervals import PerSampleScores
from gluon_car.evaluation.report_writer import ReportWriter
from gluon_car.evaluation.retrieval import RetrievalEvaluator
from gluon_car.evaluation.retrieval_metrics import METRIC_NAMES
from gluon_car.evaluation.split_selection import EvaluationSplit
from gluon_car.experiments.tables import TWO_STAGE_METRICS
from gluon_car.models.gluon_engine import load_gluon_classifier
from gluon_car.runtime.classifier import ShapeClassifier
from gluon_car.store.model_file import MODEL_FILE_NAME
from gluon_car.training.backend import Backend
from gluon_car.training.result import TrainingResult
from gluon_car.training.train import load_float32_classifier

_VERTEX_NOISE = 0.2  # Table VIII's, in the units of the shape's file
_TRAINING_SAMPLE_COUNT = 200  # for the training accuracy
_WARMUP_ITERATIONS, _TIMED_ITERATIONS = 2, 10


@dataclass(frozen=True)
class RunEvaluator:
    """Computes a finished run's metrics on demand, and caches them in its `measures.json`."""

    result: TrainingResult
    evaluation_split: EvaluationSplit
    backend: Backend
    train_subcategory_model: Callable[[], TrainingResult]  # for two-stage retrieval

    def compute_scores(self, metric: str) -> PerSampleScores:
        """Return the per-sample values of `metric`, one of `SCORE_METRICS`, on the test split."""
        if metric == "noisy_accuracy":
            values = self._get_or_compute(
                "with_noise",
                lambda classifier: self._evaluate_test_split(classifier, _VERTEX_NOISE),
            )["accuracy"]
        elif metric in TWO_STAGE_METRICS:
            values = self._get_or_compute("two_stages", self._evaluate_two_stage_retrieval)[metric]
        else:
            values = self._get_or_compute("test", self._evaluate_test_split).get(metric)
        require(
            values,
            f"metric {metric} requires a class with at least 2 test shapes, but every class of "
            f"{self.result.data} has 1",
        )
        return PerSampleScores(np.array(values), is_proportion=metric.endswith("accuracy"))

    def compute_test_fingerprint(self) -> str:
        """Return a hash of the test samples' names and labels, to check that runs are paired."""
        return self._get_or_compute("test", self._evaluate_test_split)["shapes"]

    def compute_training_accuracy(self) -> float:
        """Return the accuracy on a fixed random subset of the training split."""
        return self._get_or_compute("training_accuracy", self._evaluate_training_subset)

    def measure_cost(self, metric: str) -> float:
        """Return the run's value of the cost `metric`.

        `metric` is "training_seconds", "seconds" (the inference time per shape) or "megabytes" (the
        size of the weights).
        """
        if metric == "training_seconds":
            return self.result.settings[metric]
        measure = _measure_latency_seconds if metric == "seconds" else _measure_weight_megabytes
        return self._get_or_compute(metric, measure)

    def _get_or_compute(self, key: str, compute: Callable[[ShapeClassifier], Any]) -> Any:
        cache_path = Path(self.result.run, "measures.json")
        cache = json.loads(cache_path.read_bytes()) if cache_path.exists() else {}
        if key not in cache:
            cache[key] = compute(self._load_classifier(self.result))
            write_json(cache_path, cache)
        return cache[key]

    def _load_classifier(self, result: TrainingResult) -> ShapeClassifier:
        model_path = Path(result.run, MODEL_FILE_NAME)
        if self.backend.engine == "torch":
            return load_float32_classifier(model_path, self.backend)
        return load_gluon_classifier(model_path, str(self.backend.devices[0]))

    def _evaluate_test_split(self, classifier: ShapeClassifier, noise: float = 0) -> dict[str, Any]:
        dataset, _ = self.evaluation_split.select_samples([classifier])
        predictions = predict_dataset(classifier, dataset, dataset.samples, noise)
        fingerprint = compute_fingerprint(
            [[sample.name, dataset.get_target(sample)] for sample in dataset.samples]
        )
        return {"shapes": fingerprint} | {
            metric: scores.values.tolist()
            for metric, scores in predictions.compute_per_sample_scores().items()
        }

    def _evaluate_training_subset(self, classifier: ShapeClassifier) -> float:
        dataset, _ = replace(self.evaluation_split, split="train").select_samples([classifier])
        indices = np.random.default_rng(0).permutation(len(dataset.samples))
        samples = [dataset.samples[index] for index in indices[:_TRAINING_SAMPLE_COUNT]]
        return predict_dataset(classifier, dataset, samples).compute_accuracy()

    def _evaluate_two_stage_retrieval(self, classifier: ShapeClassifier) -> dict[str, list[float]]:
        # Overwriting is safe, because the directory is inside the run directory.
        report_writer = ReportWriter(classifier.path.parent / "two-stages", force=True)
        evaluator = RetrievalEvaluator(self.evaluation_split, report_writer)
        reranker = self._load_classifier(self.train_subcategory_model())
        metrics, result = evaluator.evaluate_model(classifier, reranker)
        report_writer.write_retrieval(metrics, result, classifier.info.architecture.model, {})
        query_classes = [name for name, rows in metrics.per_query.items() for _ in rows]
        columns = np.concatenate(list(metrics.per_query.values())).T
        scores = {}
        for name, values in zip(METRIC_NAMES, columns, strict=True):
            macro_scores = PerSampleScores.from_class_means(values, query_classes)
            scores[f"micro_{name}"] = values.tolist()
            scores[f"macro_{name}"] = macro_scores.values.tolist()
        return scores


def _measure_weight_megabytes(classifier: ShapeClassifier) -> float:
    return sum(weight.nbytes for weight in classifier.stored_model.weights.values()) / 1e6


def _measure_latency_seconds(classifier: ShapeClassifier) -> float:
    """Return the median time that `classifier` takes to run inference on one shape's views."""
    view_count, image_size = classifier.view_settings.views, classifier.view_settings.image_size
    views_shape = (view_count, 1, image_size, image_size)
    views = np.random.default_rng(0).integers(0, 256, views_shape, np.uint8)
    durations = []
    for _ in range(_WARMUP_ITERATIONS + _TIMED_ITERATIONS):
        start_time = time.perf_counter()
        classifier.engine.infer(views)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[_WARMUP_ITERATIONS:])
