"""Post-training calibration of a model's default precision and out-of-distribution detector.

Both use training and validation shapes only.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.concurrency import limit_blas_threads
from gluon_car.base.distances import l2_normalize
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.samples import Sample
from gluon_car.data.view_cache import ViewCache
from gluon_car.evaluation.classification import DatasetPredictions, predict_dataset
from gluon_car.runtime.classifier import ShapeClassifier
from gluon_car.runtime.ood_detection import KnnOodDetector
from gluon_car.runtime.openvino_core import has_bfloat16, read_graph
from gluon_car.runtime.openvino_engine import OpenVinoEngine
from gluon_car.runtime.quantization import measure_activation_ranges
from gluon_car.store.model_file import read_model, write_model

MAX_METRIC_LOSS = 0.003  # of accuracy and of mAP, relative to float32
_MIN_DESCRIPTOR_COSINE = 0.99  # on a small set, equal metrics alone are weak evidence
_RANGE_SAMPLE_COUNT = 32
_TRIAL_SAMPLE_COUNT = 340  # so that one changed prediction is within MAX_METRIC_LOSS

_MAX_REFERENCE_COUNT = 3000
_FOLD_COUNT = 10
_FALSE_REJECTION_RATE = 0.02  # of the training shapes, under cross-validation
_HALF_THRESHOLD_CLASS_SIZE = 5  # the mean class size at which the OOD threshold is halved


def calibrate_precision(path: Path, dataset: Dataset) -> dict[str, Any]:
    """Store int8 activation ranges and the fastest accurate precision in the model at `path`.

    Returns the selected "precision", the number of trial "shapes", and the "trials": the result of
    `compare_predictions` for each precision that was tried.
    """
    print_notice("Calibrating: selecting the fastest precision that preserves accuracy and mAP.")
    model, training_samples = read_model(path), dataset.get_split("train")
    range_samples = _select_random_samples(training_samples, _RANGE_SAMPLE_COUNT)
    view_sets = map(ViewCache(model.info.views).load_views, range_samples)
    ranges = measure_activation_ranges(read_graph(model.to_onnx()), view_sets)
    model = replace(model, info=replace(model.info, ranges=ranges))
    classifier = ShapeClassifier(path, model, OpenVinoEngine(model, "float32"))
    samples = _select_random_samples(dataset.get_split("val"), _TRIAL_SAMPLE_COUNT)
    samples += _select_random_samples(training_samples, _TRIAL_SAMPLE_COUNT - len(samples))
    reference = predict_dataset(classifier, dataset, samples)
    trials, selected_precision = {}, "float32"
    for precision in ["int8", "bfloat16"] if has_bfloat16() else ["int8"]:
        classifier.engine = OpenVinoEngine(model, precision, verify=False)
        predictions = predict_dataset(classifier, dataset, samples)
        trial = trials[precision] = compare_predictions(predictions, reference)
        loss = -min(trial["accuracy_change"], trial["map_change"])
        if loss <= MAX_METRIC_LOSS and trial["similarity"] >= _MIN_DESCRIPTOR_COSINE:
            selected_precision = precision
            break
    write_model(path, replace(model, info=replace(model.info, precision=selected_precision)))
    return {"precision": selected_precision, "shapes": len(samples), "trials": trials}


def compare_predictions(
    predictions: DatasetPredictions, reference: DatasetPredictions
) -> dict[str, float]:
    """Return the accuracy and mAP of `predictions` minus those of `reference`.

    The key "similarity" is the mean cosine between the two descriptors of each sample.
    """
    products = l2_normalize(predictions.descriptors) * l2_normalize(reference.descriptors)
    return {
        "accuracy_change": predictions.compute_accuracy() - reference.compute_accuracy(),
        "map_change": (predictions.compute_map() or 0) - (reference.compute_map() or 0),
        "similarity": float(products.sum(axis=1).mean()),
    }


def calibrate_ood_detector(classifier: ShapeClassifier, dataset: Dataset) -> None:
    """Fit a `KnnOodDetector` to the training split of `dataset`, and save it in the model file.

    `classifier` computes the descriptors, and `classifier.path` is rewritten.
    """
    samples = _select_balanced_samples(dataset, _MAX_REFERENCE_COUNT)
    predictions = predict_dataset(classifier, dataset, samples)
    detector = fit_ood_detector(predictions.descriptors, np.array(predictions.true_labels))
    model = read_model(classifier.path)
    write_model(classifier.path, replace(model, extras=model.extras | detector.to_arrays()))


@limit_blas_threads()
def fit_ood_detector(descriptors: np.ndarray, labels: np.ndarray) -> KnnOodDetector:
    """Fit a detector to `descriptors` (N, D) and `labels` (N,), with cross-validated thresholds."""
    folds = np.random.default_rng(0).permutation(len(labels)) % _FOLD_COUNT
    scores = np.empty(len(labels))
    for fold in np.unique(folds):
        is_training = folds != fold
        fold_detector = KnnOodDetector.from_descriptors(
            descriptors[is_training], labels[is_training]
        )
        scores[~is_training] = fold_detector.compute_scores(descriptors[~is_training])
    threshold, median_score = np.quantile(scores, [_FALSE_REJECTION_RATE, 0.5]).tolist()
    # A network memorizes small classes, so unseen shapes score far below its training shapes.
    class_size = len(labels) / len(set(labels))
    threshold -= (
        abs(threshold) * _HALF_THRESHOLD_CLASS_SIZE / (class_size + _HALF_THRESHOLD_CLASS_SIZE)
    )
    detector = KnnOodDetector.from_descriptors(descriptors, labels)
    return replace(detector, threshold=threshold, median_score=median_score)


def _select_random_samples(samples: list[Sample], max_count: int) -> list[Sample]:
    order = np.random.default_rng(0).permutation(len(samples))
    return [samples[index] for index in order[:max_count]]


def _select_balanced_samples(dataset: Dataset, max_count: int) -> list[Sample]:
    """Return up to `max_count` random training samples, in round-robin order over the classes."""
    samples = dataset.get_split("train")
    class_counts, ranked_samples = Counter[str](), []
    for sample in _select_random_samples(samples, len(samples)):
        label = dataset.get_target(sample)
        class_counts[label] += 1
        ranked_samples.append((class_counts[label], sample))
    return [sample for _, sample in sorted(ranked_samples, key=lambda pair: pair[0])[:max_count]]
