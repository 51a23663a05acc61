"""Classification results. This module imports only the standard library."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_CANDIDATE_COUNT = 3


@dataclass(frozen=True)
class LabelProbability:
    """A label and its probability. It unpacks as the pair (label, probability)."""

    label: str
    probability: float

    def __iter__(self) -> Iterator[Any]:
        return iter((self.label, self.probability))


@dataclass(frozen=True)
class Prediction:
    """A model's classification of one shape."""

    label: str | None  # None if the shape is out of distribution
    probability: float  # of the most probable class
    probabilities: dict[str, float]  # by class
    up: str | None  # the file axis that was used as up; None for pre-rendered views

    @property
    def candidates(self) -> list[LabelProbability]:
        """The three most probable classes in descending order, even if `label` is None."""
        ranked = sorted(self.probabilities.items(), key=lambda pair: -pair[1])
        return [LabelProbability(*pair) for pair in ranked[:_CANDIDATE_COUNT]]
