"""The result types of `reproduce`. Field names are JSON keys.

Scores are fractions, and intervals are 95% confidence intervals.
"""

from dataclasses import dataclass
from typing import Any

from gluon_car.evaluation.confidence_intervals import Interval


@dataclass(frozen=True)
class TableCell:
    """One metric of one row, over all seeds."""

    mean: float
    spread: float | None  # the standard deviation over seeds; None for one seed
    values: list[float]  # one per seed
    paper: dict[str, float]  # the published values, by dataset
    interval: Interval | None = None
    # From the first row; None unless both rows converged and have the same test shapes
    difference: float | None = None
    difference_interval: Interval | None = None


@dataclass(frozen=True)
class TableRow:
    """One model variant's options and metrics."""

    name: str
    flags: dict[str, Any]  # the row's own options for `train`
    measures: dict[str, TableCell]  # by metric
    training_accuracy: float  # the minimum over seeds
    fitted: bool  # whether training converged; if not, the scores are not meaningful
    micro_batch: int
    frozen_stem: bool


@dataclass(frozen=True)
class ReproductionResult:
    """A reproduced table, with the conditions that its rows share."""

    title: str
    data: str  # the dataset's name
    seeds: list[int]
    micro_batch: int
    frozen_stem: bool
    rows: list[TableRow]
    file: str  # the path of this result's JSON file
    chart: str | None = None  # the path of the bar chart, if the table has one
