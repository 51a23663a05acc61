"""95% confidence intervals for a metric, and for the paired difference of two metrics.

A metric is expressed as the mean of one value per test sample, so that models and seeds can be
compared sample by sample. An interval covers the sampling variance of the test set only.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

type Interval = tuple[float, float]


@dataclass(frozen=True, eq=False)
class PerSampleScores:
    """A metric in [0, 1], decomposed into per-sample values."""

    values: np.ndarray  # (N,), whose mean is the metric
    is_proportion: bool = False  # the metric counts correct predictions

    @classmethod
    def from_class_means(
        cls, values: np.ndarray, labels: Sequence[str], is_proportion: bool = False
    ) -> Self:
        """Decompose the macro average of `values` (N,) over the classes in `labels`."""
        class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)[1:]
        class_means = np.bincount(class_indices, values) / class_sizes
        weights = len(values) / (len(class_sizes) * class_sizes[class_indices])
        residuals = values - class_means[class_indices]
        return cls(class_means.mean() + weights * residuals, is_proportion)

    @classmethod
    def from_jackknife(cls, score: float, leave_one_out_scores: np.ndarray) -> Self:
        """Return the jackknife pseudovalues of `score`, a metric in which samples interact.

        `leave_one_out_scores[i]` is the same metric, such as mAP, with sample i removed.
        """
        deviations = leave_one_out_scores.mean() - leave_one_out_scores
        return cls(score + (len(leave_one_out_scores) - 1) * deviations)

    @classmethod
    def average_runs(cls, runs: Sequence[Self]) -> Self:
        """Return the per-sample mean of `runs`, which are on the same samples."""
        return cls(np.mean([run.values for run in runs], axis=0), runs[0].is_proportion)

    def compute_mean(self) -> float:
        return float(self.values.mean())

    def compute_interval(self) -> Interval:
        """Return the 95% confidence interval of the metric.

        For a proportion, the Agresti-Coull adjustment adds two successes and two failures, since
        the unadjusted interval is too narrow when errors are few.
        """
        pseudo_observations = [0, 0, 1, 1] if self.is_proportion else []
        return _compute_t_interval(self.values, pseudo_observations, lower_bound=0)

    def compute_difference_interval(self, other: Self) -> Interval:
        """Return the paired interval of this metric minus `other`.

        For a proportion, the Bonett-Price adjustment adds one discordant pair in each direction.
        """
        pseudo_observations = [-1, 1] if self.is_proportion else []
        return _compute_t_interval(self.values - other.values, pseudo_observations, lower_bound=-1)


def _compute_t_interval(
    values: np.ndarray, pseudo_observations: list[int], lower_bound: float
) -> Interval:
    """Return the 95% Student's t interval for the mean of `values` and `pseudo_observations`.

    The interval is clipped to [`lower_bound`, 1].
    """
    from scipy.special import stdtrit

    values = np.append(values, pseudo_observations)
    if len(values) < 3:
        return lower_bound, 1.0
    mean = values.mean()
    half_width = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    return max(float(mean - half_width), lower_bound), min(float(mean + half_width), 1.0)
