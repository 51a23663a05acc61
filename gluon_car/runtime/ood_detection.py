"""Out-of-distribution (OOD) detection by k-nearest-neighbour similarity to the training set.

A softmax can assign a high probability to a shape from none of the classes. The similarity score is
low for such a shape, and also for a shape of a training class that is not upright.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gluon_car.base.distances import l2_normalize

_KEY_PREFIX = "familiarity_"  # of the arrays in a model file
_NEIGHBOR_COUNT = 3
_MAX_COMPONENT_COUNT = 128


@dataclass(frozen=True)
class KnnOodDetector:
    """Scores descriptors by cosine similarity, after partial whitening of within-class variance."""

    mean: np.ndarray  # (D,), of the L2-normalized training descriptors
    components: np.ndarray  # (R, D), the principal components of within-class variance
    shrinkage: np.ndarray  # (R,), the fraction of each component that is removed
    references: np.ndarray  # (N, D), the whitened training descriptors
    threshold: float = 0  # a lower score is out of distribution
    median_score: float = 1  # of the training set; a shape that reaches it is assumed upright

    @classmethod
    def from_descriptors(cls, descriptors: np.ndarray, labels: np.ndarray) -> Self:
        """Return a detector fitted to N training `descriptors` (N, D) and their `labels` (N,).

        `threshold` and `median_score` keep their defaults; `evaluation.calibration` measures them.
        """
        normalized = l2_normalize(descriptors)
        residuals = normalized.copy()
        for label in np.unique(labels):
            residuals[labels == label] -= normalized[labels == label].mean(axis=0)
        variances, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
        regularizer = variances.mean() + 1e-12
        largest = slice(-min(_MAX_COMPONENT_COUNT, len(labels)), None)
        shrinkage = 1 - np.sqrt(regularizer / (np.abs(variances[largest]) + regularizer))
        whitening = normalized.mean(axis=0), eigenvectors.T[largest], shrinkage
        return cls(*whitening, _whiten_descriptors(descriptors, *whitening))

    def compute_scores(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the mean cosine (...) of `descriptors` (..., D) with their nearest references."""
        whitened = _whiten_descriptors(descriptors, self.mean, self.components, self.shrinkage)
        return np.sort(whitened @ self.references.T)[..., -_NEIGHBOR_COUNT:].mean(axis=-1)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store in a model's `extras`. References are quantized to int8."""
        max_abs = np.abs(self.references).max(axis=1, keepdims=True) + 1e-20
        arrays = {
            "mean": self.mean.astype(np.float32),
            "directions": self.components.astype(np.float16),
            "discounts": self.shrinkage.astype(np.float32),
            "references": np.round(self.references * (127 / max_abs)).astype(np.int8),
            "levels": np.array([self.threshold, self.median_score], np.float32),
        }
        return {_KEY_PREFIX + name: array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self | None:
        """Return the detector that `to_arrays` stored in `arrays`, or None if there is none."""
        if _KEY_PREFIX + "levels" not in arrays:
            return None
        mean, components, shrinkage, references, levels = (
            arrays[_KEY_PREFIX + name].astype(np.float32)
            for name in ("mean", "directions", "discounts", "references", "levels")
        )
        return cls(mean, components, shrinkage, l2_normalize(references), *levels.tolist())


def _whiten_descriptors(
    descriptors: np.ndarray, mean: np.ndarray, components: np.ndarray, shrinkage: np.ndarray
) -> np.ndarray:
    centered = l2_normalize(descriptors) - mean
    return l2_normalize(centered - (centered @ components.T * shrinkage) @ components)
