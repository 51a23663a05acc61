"""Prediction on a labelled dataset, classification metrics, and paired comparison of models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gluon_car.base.distances import l2_normalize
from gluon_car.base.errors import BadFileError, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import create_progress_bar
from gluon_car.data.dataset import Dataset
from gluon_car.data.samples import Sample
from gluon_car.data.sampling import add_vertex_noise, create_sample_rng
from gluon_car.data.view_cache import ViewCache, create_views
from gluon_car.evaluation.confidence_intervals import PerSampleScores
from gluon_car.evaluation.results import ClassScore, Comparison, Difference, Evaluation, SplitScores
from gluon_car.evaluation.retrieval_metrics import (
    compute_leave_one_out_maps,
    compute_retrieval_metrics,
)
from gluon_car.evaluation.split_selection import EvaluationSplit, find_training_duplicates
from gluon_car.runtime.classifier import ShapeClassifier
from gluon_car.runtime.engine import stream_outputs


@dataclass(frozen=True)
class DatasetPredictions:
    """A model's outputs for N labelled samples."""

    true_labels: list[str]
    predicted_labels: list[str]
    descriptors: np.ndarray  # (N, C)

    def compute_correctness(self) -> np.ndarray:
        """Return an array (N,) of 1.0 for each correct prediction and 0.0 for the others."""
        return (np.array(self.true_labels) == np.array(self.predicted_labels)).astype(float)

    def compute_accuracy(self) -> float:
        return float(self.compute_correctness().mean())

    def compute_class_accuracy(self) -> float:
        """Return the mean of the per-class accuracies."""
        correctness, labels = self.compute_correctness(), np.array(self.true_labels)
        return float(np.mean([correctness[labels == label].mean() for label in np.unique(labels)]))

    def compute_map(self, unit_length: bool = False) -> float | None:
        """Return the retrieval mAP, or None if no class has two samples.

        With `unit_length`, the descriptors are L2-normalized first.
        """
        if not self._has_relevant_pair():
            return None
        descriptors = l2_normalize(self.descriptors) if unit_length else self.descriptors
        metrics = compute_retrieval_metrics(descriptors, self.true_labels, self.predicted_labels)
        return metrics.micro["map"]

    def compute_per_sample_scores(self) -> dict[str, PerSampleScores]:
        """Return each metric's per-sample values, by the metric's name in `Comparison`."""
        correctness = self.compute_correctness()
        scores = {
            "accuracy": PerSampleScores(correctness, is_proportion=True),
            "class_accuracy": PerSampleScores.from_class_means(
                correctness, self.true_labels, is_proportion=True
            ),
        }
        if self._has_relevant_pair():
            variants = {"map": self.descriptors, "map_unit_length": l2_normalize(self.descriptors)}
            for metric, descriptors in variants.items():
                maps = compute_leave_one_out_maps(descriptors, self.true_labels)
                scores[metric] = PerSampleScores.from_jackknife(*maps)
        return scores

    def _has_relevant_pair(self) -> bool:
        return len(set(self.true_labels)) < len(self.true_labels)


def predict_dataset(
    model: ShapeClassifier, dataset: Dataset, samples: list[Sample], noise: float = 0
) -> DatasetPredictions:
    """Run `model` on `samples` of `dataset`. Raises BadFileError for an unreadable sample.

    `noise` is the standard deviation of Gaussian noise on the vertices, in each file's units.
    """
    view_cache = ViewCache(model.view_settings)

    def load_views(sample: Sample) -> np.ndarray:
        if not noise:
            return view_cache.load_views(sample)
        return create_views(
            sample,
            model.view_settings,
            lambda shape: add_vertex_noise(shape, noise, create_sample_rng(sample.name)),
        )

    predicted_labels, descriptors = [], []
    outputs = stream_outputs(model.engine, samples, load_views)
    for _, output in create_progress_bar(outputs, "Predicting", len(samples)):
        if isinstance(output, BadFileError):
            raise output
        predicted_labels.append(model.info.classes[output.logits.argmax()])
        descriptors.append(output.descriptor)
    true_labels = list(map(dataset.get_target, samples))
    return DatasetPredictions(true_labels, predicted_labels, np.stack(descriptors))


def evaluate_models(
    models: Sequence[ShapeClassifier],
    evaluation_split: EvaluationSplit,
    baselines: Sequence[ShapeClassifier] = (),
    noise: float = 0,
) -> Evaluation:
    """Return the metrics of `models[0]` on `evaluation_split`.

    With `baselines`, the result also has a paired comparison of the mean over `models` with the
    mean over `baselines`. `noise` is as in `predict_dataset`. Raises UserError if the models cannot
    be compared.
    """
    all_models = [*models, *baselines]
    require(
        baselines or len(models) == 1,
        t"{Option('params')} has {len(models)} models, expected 1 without {Option('against')}",
    )
    levels = sorted({model.info.selection.level for model in all_models})
    require(
        len(levels) == 1,
        t"{Option('params')} and {Option('against')} were trained with different {Option('level')} "
        t"({', '.join(levels)}), expected the same level for comparable scores",
    )
    dataset, skipped = evaluation_split.select_samples(all_models)
    predictions = [predict_dataset(model, dataset, dataset.samples, noise) for model in all_models]
    classes = list(all_models[0].info.classes)
    confusion = _compute_confusion_matrix(predictions[0], classes)
    return Evaluation(
        **_compute_accuracy_fields(all_models[0], predictions[0], dataset, "all"),
        per_class={
            label: ClassScore(row[index] / sum(row), sum(row))
            for index, (label, row) in enumerate(zip(classes, confusion, strict=True))
            if any(row)
        },
        classes=classes,
        confusion=confusion,
        data=dataset.name,
        noise=noise,
        skipped=skipped,
        comparison=_compare_models(all_models, predictions, len(models)) if baselines else None,
    )


def evaluate_split(model: ShapeClassifier, dataset: Dataset, split: str) -> SplitScores:
    """Return the accuracy and mAP of `model` on the split of `dataset` named `split`."""
    predictions = predict_dataset(model, dataset, dataset.get_split(split))
    return SplitScores(
        **_compute_accuracy_fields(model, predictions, dataset, split),
        map=predictions.compute_map(),
        map_unit_length=predictions.compute_map(unit_length=True),
    )


def _compute_accuracy_fields(
    model: ShapeClassifier, predictions: DatasetPredictions, dataset: Dataset, split: str
) -> dict[str, Any]:
    """Return the accuracy and provenance fields common to `Evaluation` and `SplitScores`.

    `predictions` must be the outputs of `model` for the samples of `dataset` in `split`.
    """
    correctness = predictions.compute_correctness()
    is_duplicate = find_training_duplicates(model, dataset, split)
    fields = {
        "shapes": len(correctness),
        "accuracy": predictions.compute_accuracy(),
        "accuracy_interval": PerSampleScores(correctness, is_proportion=True).compute_interval(),
        "class_accuracy": predictions.compute_class_accuracy(),
        **model.get_provenance(),
    }
    if is_duplicate is not None:
        fields["twins"] = int(is_duplicate.sum())
        if 0 < is_duplicate.sum() < len(is_duplicate):
            fields["accuracy_without_twins"] = float(correctness[~is_duplicate].mean())
    return fields


def _compute_confusion_matrix(
    predictions: DatasetPredictions, classes: list[str]
) -> list[list[int]]:
    class_indices = {label: index for index, label in enumerate(classes)}
    confusion = np.zeros((len(classes), len(classes)), int)
    label_pairs = zip(predictions.true_labels, predictions.predicted_labels, strict=True)
    for true_label, predicted_label in label_pairs:
        confusion[class_indices[true_label], class_indices[predicted_label]] += 1
    return confusion.tolist()


def _compare_models(
    models: list[ShapeClassifier], predictions: list[DatasetPredictions], baseline_start: int
) -> Comparison:
    """Compare the mean of `models[:baseline_start]` with that of `models[baseline_start:]`."""
    candidates, baselines = slice(baseline_start), slice(baseline_start, None)
    scores_by_model = [prediction.compute_per_sample_scores() for prediction in predictions]

    def compute_difference(metric: str) -> Difference:
        runs = [scores[metric] for scores in scores_by_model]
        candidate = PerSampleScores.average_runs(runs[candidates])
        baseline = PerSampleScores.average_runs(runs[baselines])
        means = [run.compute_mean() for run in runs]
        return Difference(
            candidate.compute_mean() - baseline.compute_mean(),
            candidate.compute_difference_interval(baseline),
            means[candidates],
            means[baselines],
        )

    paths = [str(model.path) for model in models]
    precisions = [model.engine.precision for model in models]
    differences = {metric: compute_difference(metric) for metric in scores_by_model[0]}
    return Comparison(paths[candidates], paths[baselines], precisions, **differences)
