"""Confidence intervals for accuracy and mAP."""

import numpy as np
import pytest

from gluon_car.evaluation.classification import DatasetPredictions
from gluon_car.evaluation.confidence_intervals import PerSampleScores
from gluon_car.evaluation.retrieval_metrics import (
    compute_leave_one_out_maps,
    compute_retrieval_metrics,
)


def compute_map(points, labels):
    return compute_retrieval_metrics(points, list(labels), list(labels)).micro["map"]


def compute_coverage(intervals, true_value):
    return np.mean([low <= true_value <= high for low, high in intervals])


@pytest.mark.parametrize("seed", range(3))
def test_leave_one_out_maps_match_recomputation(seed):
    rng = np.random.default_rng(seed)
    labels = np.array([*rng.choice(list("abc"), 15), "pair", "pair", "singleton"])
    points = rng.normal(size=(len(labels), 4)) + (labels == "a")[:, None]
    full_map, leave_one_out_maps = compute_leave_one_out_maps(points, list(labels))
    assert full_map == pytest.approx(compute_map(points, labels))
    expected = [
        compute_map(np.delete(points, i, 0), np.delete(labels, i)) for i in range(len(labels))
    ]
    np.testing.assert_allclose(leave_one_out_maps, expected)


@pytest.mark.parametrize(
    ("sample_count", "first_only_rate", "second_only_rate"), [(40, 0.1, 0), (900, 0.03, 0.02)]
)
def test_accuracy_intervals_have_95_percent_coverage(
    sample_count, first_only_rate, second_only_rate
):
    draws = np.random.default_rng(0).random((1000, sample_count))
    first_scores = [
        PerSampleScores(1.0 * (draw < 0.85 + first_only_rate), is_proportion=True) for draw in draws
    ]
    second_scores = [
        PerSampleScores(1.0 * ((draw < 0.85) | (draw > 1 - second_only_rate)), is_proportion=True)
        for draw in draws
    ]
    paired_intervals = [
        first.compute_difference_interval(second)
        for first, second in zip(first_scores, second_scores, strict=True)
    ]
    assert (
        0.93
        < compute_coverage(
            [first.compute_interval() for first in first_scores], 0.85 + first_only_rate
        )
        < 0.995
    )
    assert 0.93 < compute_coverage(paired_intervals, first_only_rate - second_only_rate) < 0.995


def test_map_difference_interval_has_95_percent_coverage():
    rng, differences, intervals = np.random.default_rng(0), [], []
    for _ in range(150):
        class_indices = rng.integers(3, size=60)
        labels, points = (
            list(map(str, class_indices)),
            2 * np.eye(3)[class_indices] + rng.normal(size=(60, 3)),
        )
        noisy_points = points + rng.normal(0, 0.4, points.shape)
        first, second = (
            PerSampleScores.from_jackknife(*compute_leave_one_out_maps(descriptors, labels))
            for descriptors in (points, noisy_points)
        )
        differences.append(first.compute_mean() - second.compute_mean())
        intervals.append(first.compute_difference_interval(second))
    assert 0.9 < compute_coverage(intervals, np.mean(differences)) < 0.995


def test_per_sample_scores_average_to_the_metrics():
    predictions = DatasetPredictions(
        list("aaaabb"), list("aaabba"), np.random.default_rng(0).normal(size=(6, 3))
    )
    assert {
        name: scores.compute_mean()
        for name, scores in predictions.compute_per_sample_scores().items()
    } == pytest.approx(
        {
            "accuracy": 4 / 6,
            "class_accuracy": (3 / 4 + 1 / 2) / 2,
            "map": predictions.compute_map(),
            "map_unit_length": predictions.compute_map(unit_length=True),
        }
    )


def test_perfect_accuracy_on_few_samples_has_a_wide_interval():
    low, high = PerSampleScores(np.ones(10), is_proportion=True).compute_interval()
    assert 0.6 < low < 0.75 and high == 1
