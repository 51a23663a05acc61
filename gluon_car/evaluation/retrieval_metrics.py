"""Retrieval metrics, and the paper's ModelNet protocol: leave-one-out ranking by L2 distance.

mAP, NDCG and the curves use the full ranking. The paper defines no cutoff for precision, recall and
F1 here, so they are computed on the shapes with the query's predicted class, as in SHREC17.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gluon_car.base.concurrency import map_in_threads
from gluon_car.base.distances import iterate_squared_distance_blocks
from gluon_car.base.errors import require
from gluon_car.base.jit import jit

METRIC_NAMES = ("precision", "recall", "f1", "map", "ndcg")
_RECALL_PERCENTS = np.arange(101)


@dataclass(frozen=True)
class RetrievalMetrics:
    """The metrics of METRIC_NAMES, averaged over queries (micro) and over classes (macro)."""

    micro: dict[str, float]
    macro: dict[str, float]
    per_class: dict[str, dict[str, float]]
    curves: dict[str, np.ndarray]  # "micro" and "macro": rows of (recall, precision)
    counts: dict[str, int]
    per_query: dict[str, np.ndarray]  # by class: (queries, metrics), sorted by query name


@dataclass
class MetricAccumulator:
    """Accumulates per-query metrics and per-class sums of precision-recall curves."""

    query_metrics: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    curve_sums: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def query_count(self) -> int:
        return sum(map(len, self.query_metrics.values()))

    def add_query(self, label: str, query: str, metrics: np.ndarray, curve: np.ndarray) -> None:
        """Record the `metrics` (5,) and the `curve` (points, 2) of `query`, of class `label`."""
        self.query_metrics.setdefault(label, {})[query] = metrics
        self.curve_sums[label] = self.curve_sums.get(label, 0) + curve

    def compute_metrics(self, **extra_counts: int) -> RetrievalMetrics:
        """Return the micro and macro averages. `extra_counts` are added to their `counts`."""
        labels, query_count = sorted(self.query_metrics), self.query_count
        per_query = {
            label: np.array([row for _, row in sorted(self.query_metrics[label].items())])
            for label in labels
        }
        metric_sums = {label: rows.sum(axis=0) for label, rows in per_query.items()}

        def average_queries(sums: dict[str, np.ndarray]) -> np.ndarray:
            return np.sum([sums[label] for label in labels], axis=0) / query_count

        def average_classes(sums: dict[str, np.ndarray]) -> np.ndarray:
            return np.mean([sums[label] / len(per_query[label]) for label in labels], axis=0)

        def to_dict(values: np.ndarray) -> dict[str, float]:
            return dict(zip(METRIC_NAMES, values.tolist(), strict=True))

        return RetrievalMetrics(
            to_dict(average_queries(metric_sums)),
            to_dict(average_classes(metric_sums)),
            {label: to_dict(rows.mean(axis=0)) for label, rows in per_query.items()},
            {"micro": average_queries(self.curve_sums), "macro": average_classes(self.curve_sums)},
            {"queries": query_count, **extra_counts},
            per_query,
        )


def compute_set_metrics(
    hit_count: float, returned_count: float, relevant_count: float
) -> list[float]:
    """Return [precision, recall, F1] for `returned_count` results, `hit_count` of them relevant.

    `relevant_count` is the number of relevant shapes in the whole collection.
    """
    if not hit_count:
        return [0.0, 0.0, 0.0]
    f1 = 2 * hit_count / (returned_count + relevant_count)
    return [hit_count / returned_count, hit_count / relevant_count, f1]


def compute_relevant_ranks(
    distances: np.ndarray, is_relevant: np.ndarray, query: int
) -> np.ndarray:
    """Return the zero-based ranks of the relevant shapes, excluding index `query`.

    `distances` and `is_relevant` are (N,). In a tie, the irrelevant shape ranks first. Ranks are
    counted, which is faster than a full sort. Raises UserError if a distance is not finite.
    """
    relevant_indices = np.flatnonzero(is_relevant)
    relevant_distances = np.sort(distances[relevant_indices[relevant_indices != query]])
    require(
        np.isfinite(relevant_distances[-1]),
        f"cannot rank query {query}: its distance to a relevant shape is {relevant_distances[-1]}, "
        "because a descriptor is not finite",
    )
    irrelevant_counts = _count_closer_irrelevant(relevant_distances, distances, is_relevant)
    return np.arange(len(relevant_distances)) + irrelevant_counts


@jit()
def _count_closer_irrelevant(
    thresholds: np.ndarray, distances: np.ndarray, is_relevant: np.ndarray
) -> np.ndarray:
    """Return, for each of the sorted `thresholds`, the number of irrelevant shapes within it.

    `distances` and `is_relevant` have one entry per shape. A distance equal to a threshold counts.
    """
    # A uniform bucket table reduces most binary searches to at most one step.
    bucket_count = min(32 * len(thresholds), len(distances))
    scale = bucket_count / max(float(thresholds[-1]), 1e-30)
    bucket_starts = np.zeros(bucket_count + 2, np.int32)
    for threshold in thresholds:
        bucket_starts[int(threshold * scale) + 1] += 1
    for bucket in range(bucket_count + 1):
        bucket_starts[bucket + 1] += bucket_starts[bucket]

    counts = np.zeros(len(thresholds), np.int64)
    for index, distance in enumerate(distances):
        if distance <= thresholds[-1] and not is_relevant[index]:
            bucket = int(distance * scale)
            low, high = bucket_starts[bucket], bucket_starts[bucket + 1]
            while low < high:
                midpoint = (low + high) >> 1
                is_above = thresholds[midpoint] < distance
                low, high = (midpoint + 1, high) if is_above else (low, midpoint)
            counts[low] += 1
    return np.cumsum(counts)


def compute_retrieval_metrics(
    descriptors: np.ndarray, true_labels: Sequence[str], predicted_labels: Sequence[str]
) -> RetrievalMetrics:
    """Return the ModelNet protocol's metrics for `descriptors`, which has one row per shape.

    A shape is relevant if it shares the query's entry in `true_labels`. `predicted_labels` defines
    the result set for precision, recall and F1. A shape in a singleton class is not a query. Raises
    UserError if no class has two shapes.
    """
    class_sizes, predicted_counts = Counter(true_labels), Counter(predicted_labels)
    pair_counts = Counter(zip(true_labels, predicted_labels, strict=True))
    require(
        max(class_sizes.values()) > 1,
        f"retrieval requires a class with at least two shapes, got {len(class_sizes)} classes of 1",
    )
    class_indices = np.unique(true_labels, return_inverse=True)[1]
    discounts = 1 / np.log2(np.arange(len(true_labels)) + 2)

    def score_block(block: tuple[int, np.ndarray]) -> list[tuple[str, str, np.ndarray, np.ndarray]]:
        first_query, block_distances = block
        results = []
        for query, distances in enumerate(block_distances, first_query):
            label, predicted_label = true_labels[query], predicted_labels[query]
            if class_sizes[label] > 1:
                is_relevant = class_indices == class_indices[query]
                ranks = compute_relevant_ranks(distances, is_relevant, query)
                precisions = np.arange(1, len(ranks) + 1) / (ranks + 1)
                set_metrics = compute_set_metrics(
                    hit_count=pair_counts[label, predicted_label] - 1,
                    returned_count=predicted_counts[predicted_label] - 1,
                    relevant_count=len(ranks),
                )
                ndcg = discounts[ranks].sum() / discounts[: len(ranks)].sum()
                metrics = np.array([*set_metrics, precisions.mean(), ndcg])
                results.append((label, str(query), metrics, _interpolate_curve(precisions)))
        return results

    accumulator = MetricAccumulator()
    for results in map_in_threads(score_block, iterate_squared_distance_blocks(descriptors), 1):
        for result in results:
            accumulator.add_query(*result)
    singleton_count = sum(size == 1 for size in class_sizes.values())
    return accumulator.compute_metrics(queries_alone_in_class=singleton_count)


def _interpolate_curve(precisions: np.ndarray) -> np.ndarray:
    """Return the 101-point interpolated (recall, precision) curve of the `precisions` at hits."""
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    hit_counts = np.maximum(-(-_RECALL_PERCENTS * len(precisions) // 100), 1)
    return np.stack([_RECALL_PERCENTS / 100, envelope[hit_counts - 1]], axis=1)


def compute_leave_one_out_maps(
    descriptors: np.ndarray, labels: Sequence[str]
) -> tuple[float, np.ndarray]:
    """Return the mAP of N `descriptors` with `labels`, and the mAPs (N,) with each shape removed.

    A removed shape is neither a query nor a result.
    """
    class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)[1:]
    relevant_counts = class_sizes[class_indices] - 1
    aps, ap_sum_changes = np.zeros(len(labels)), np.zeros(len(labels))
    for first_query, block_distances in iterate_squared_distance_blocks(descriptors):
        for query, distances in enumerate(block_distances, first_query):
            if relevant_counts[query]:
                aps[query], leave_one_out_aps = _compute_leave_one_out_aps(
                    distances, class_indices == class_indices[query], query
                )
                ap_sum_changes += leave_one_out_aps - aps[query]
    query_count = np.count_nonzero(relevant_counts)
    # Removing a shape from a class of two removes both queries.
    remaining_counts = query_count - (relevant_counts > 0) - (relevant_counts == 1)
    return aps.sum() / query_count, (aps.sum() + ap_sum_changes) / np.maximum(remaining_counts, 1)


def _compute_leave_one_out_aps(
    distances: np.ndarray, is_relevant: np.ndarray, query: int
) -> tuple[float, np.ndarray]:
    """Return the average precision (AP) of `query`, and its AP with each shape removed.

    `distances`, `is_relevant` and the second result have one entry per shape. A removal improves
    the rank of every later relevant shape by one. Removing the query gives 0.
    """
    ranks = compute_relevant_ranks(distances, is_relevant, query) + 1
    hit_counts = np.arange(1, len(ranks) + 1)
    precisions, improved_ranks = hit_counts / ranks, np.maximum(ranks - 1, 1)
    relevant_indices = np.flatnonzero(is_relevant)
    relevant_indices = relevant_indices[relevant_indices != query]
    relevant_indices = relevant_indices[np.argsort(distances[relevant_indices])]

    def compute_suffix_changes(new_precisions: np.ndarray) -> np.ndarray:
        """Return, at index i, the sum of `new_precisions[i:] - precisions[i:]`."""
        return np.append(np.cumsum((new_precisions - precisions)[::-1])[::-1], 0)

    precision_sum = precisions.sum()
    next_hit_indices = np.searchsorted(distances[relevant_indices], distances)
    changes = compute_suffix_changes(hit_counts / improved_ranks)[next_hit_indices]
    aps = (precision_sum + changes) / len(ranks)
    changes = compute_suffix_changes((hit_counts - 1) / improved_ranks)[1:]
    aps[relevant_indices] = (precision_sum - precisions + changes) / max(len(ranks) - 1, 1)
    aps[query] = 0
    return precision_sum / len(ranks), aps
