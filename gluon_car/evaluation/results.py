"""The result types of `evaluate` and `retrieval`. Their field names are JSON keys.

Scores are fractions, and intervals are 95% confidence intervals.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from gluon_car.evaluation.confidence_intervals import Interval


@dataclass(frozen=True)
class Record(Mapping[str, Any]):
    """A result whose fields can be read as attributes or as keys, as in `result["accuracy"]`.

    An optional field is omitted from the mapping when its value is None.
    """

    def __iter__(self) -> Iterator[str]:
        return (
            field.name
            for field in fields(self)
            if field.default is not None or vars(self)[field.name] is not None
        )

    def __getitem__(self, name: str) -> Any:
        if name not in list(self):
            raise KeyError(name)
        return getattr(self, name)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def to_json(self) -> dict[str, Any]:
        """Return the result as nested dictionaries and lists."""
        return _to_json_value(self)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_json_value(child) for key, child in value.items()}
    return list(map(_to_json_value, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class SplitScores(Record):
    """The metrics that `train` reports for a split. For an empty split, each score is None."""

    shapes: int
    accuracy: float | None
    class_accuracy: float | None
    map: float | None  # also None if no class has two shapes
    map_unit_length: float | None
    accuracy_interval: Interval | None = None
    twins: int | None = None  # the number of shapes that are near-duplicates of training shapes
    accuracy_without_twins: float | None = None
    engine: str | None = None
    precision: str | None = None


@dataclass(frozen=True)
class ClassScore(Record):
    """One class's accuracy and number of shapes."""

    accuracy: float
    shapes: int


@dataclass(frozen=True)
class Difference(Record):
    """The mean score of `params` minus that of `against`."""

    difference: float
    interval: Interval
    params: list[float]  # one score per model
    against: list[float]


@dataclass(frozen=True)
class Comparison(Record):
    """A paired comparison of the models in `params` with those in `against`."""

    params: list[str]
    against: list[str]
    precisions: list[str]  # of those models, in order
    accuracy: Difference
    class_accuracy: Difference
    map: Difference | None = None  # None if no class has two shapes
    map_unit_length: Difference | None = None


@dataclass(frozen=True)
class Evaluation(Record):
    """The result of `evaluate`."""

    accuracy: float
    accuracy_interval: Interval
    class_accuracy: float
    shapes: int
    per_class: dict[str, ClassScore]
    classes: list[str]
    confusion: list[list[int]]  # a row for each true class
    data: str
    noise: float
    skipped: list[str]
    engine: str
    precision: str
    twins: int | None = None  # as in SplitScores; None if the model stores no signatures
    accuracy_without_twins: float | None = None
    comparison: Comparison | None = None


@dataclass(frozen=True)
class RetrievalScores(Record):
    """Retrieval metrics, averaged over a set of queries."""

    precision: float
    recall: float
    f1: float
    map: float
    ndcg: float


@dataclass(frozen=True)
class Retrieval(Record):
    """The result of `retrieval`. `micro` averages over queries, and `macro` over classes."""

    micro: RetrievalScores
    macro: RetrievalScores
    per_class: dict[str, RetrievalScores]
    queries: int
    queries_alone_in_class: int | None = None  # ModelNet protocol only
    missing_queries: int | None = None  # SHREC17 protocol only
    # The remaining fields are None when existing lists are scored.
    protocol: str | None = None
    data: str | None = None
    unit_length: bool | None = None
    skipped: list[str] | None = None
    twins: int | None = None
    engine: str | None = None
    precision: str | None = None
    rerank_precision: str | None = None
