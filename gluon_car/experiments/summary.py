"""Aggregate each row's runs into table cells, and plot a table as a bar chart."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gluon_car.evaluation.confidence_intervals import PerSampleScores
from gluon_car.experiments.conditions import TrainKeywords
from gluon_car.experiments.metrics import RunEvaluator
from gluon_car.experiments.results import ReproductionResult, TableCell, TableRow
from gluon_car.experiments.tables import COST_METRICS, RELATIVE_METRICS, RowSpec, TableSpec
from gluon_car.reports.metric_plots import ScoreBar, plot_score_bars

MIN_TRAINING_ACCURACY = 0.8  # a run below this has not converged


def summarize_rows(
    table: TableSpec,
    options_by_row: dict[str, TrainKeywords],
    runs_per_row: Iterable[list[RunEvaluator]],
) -> list[TableRow]:
    """Return the rows of `table`. `runs_per_row` yields each row's runs, one per seed.

    The first row is the baseline for differences and relative costs.
    """
    rows: list[TableRow] = []
    baseline_runs: list[RunEvaluator] = []
    for row, runs in zip(table.rows, runs_per_row, strict=True):
        baseline_runs = baseline_runs or runs
        training_accuracy = min(run.compute_training_accuracy() for run in runs)
        has_converged = training_accuracy >= MIN_TRAINING_ACCURACY
        is_paired = (
            bool(rows)
            and rows[0].fitted
            and has_converged
            and runs[0].compute_test_fingerprint() == baseline_runs[0].compute_test_fingerprint()
        )
        cells = {
            metric: _compute_cell(metric, row, runs, baseline_runs, is_paired)
            for metric in table.measures
        }
        settings = runs[0].result.settings
        rows.append(
            TableRow(
                name=row.name,
                flags=options_by_row[row.name],
                measures=cells,
                training_accuracy=training_accuracy,
                fitted=has_converged,
                micro_batch=settings["micro_batch"],
                frozen_stem=settings["frozen_stem"],
            )
        )
    return rows


def _compute_cell(
    metric: str,
    row: RowSpec,
    runs: list[RunEvaluator],
    baseline_runs: list[RunEvaluator],
    is_paired: bool,
) -> TableCell:
    published = row.paper.get(metric, {})
    if metric in COST_METRICS:
        absolute_metric, divisor = RELATIVE_METRICS.get(metric, metric), 1.0
        if metric in RELATIVE_METRICS:
            divisor = statistics.mean(run.measure_cost(absolute_metric) for run in baseline_runs)
        costs = [run.measure_cost(absolute_metric) / (divisor or 1) for run in runs]
        return _aggregate_seeds(costs, published)
    scores_per_seed = [run.compute_scores(metric) for run in runs]
    scores = PerSampleScores.average_runs(scores_per_seed)
    cell = _aggregate_seeds(
        [seed_scores.compute_mean() for seed_scores in scores_per_seed],
        {dataset_name: percentage / 100 for dataset_name, percentage in published.items()},
    )
    cell = replace(cell, interval=scores.compute_interval())
    if not is_paired:
        return cell
    baseline = PerSampleScores.average_runs([run.compute_scores(metric) for run in baseline_runs])
    return replace(
        cell,
        difference=scores.compute_mean() - baseline.compute_mean(),
        difference_interval=scores.compute_difference_interval(baseline),
    )


def _aggregate_seeds(values: list[float], published: dict[str, float]) -> TableCell:
    standard_deviation = statistics.stdev(values) if len(values) > 1 else None
    return TableCell(statistics.mean(values), standard_deviation, values, published)


def plot_table(table: TableSpec, result: ReproductionResult, path: Path) -> Path:
    """Write a bar chart of `table.measures[0]` in `result` to `path`, and return `path`."""
    metric = table.measures[0]
    cells = [row.measures[metric] for row in result.rows]
    bars = []
    for row, cell in zip(result.rows, cells, strict=True):
        low, high = cell.interval or (cell.mean, cell.mean)
        bars.append(ScoreBar(100 * cell.mean, (100 * low, 100 * high), row.fitted))
    dataset_names = dict.fromkeys(name for cell in cells for name in cell.paper)
    published = {
        name: [100 * cell.paper.get(name, math.nan) for cell in cells] for name in dataset_names
    }
    tick_labels = [row.name.rpartition(" = ")[2] for row in result.rows]
    axis_labels = table.title, f"{metric.replace('_', ' ').capitalize()} (%)"
    return plot_score_bars(tick_labels, (result.data, bars), published, axis_labels, path)
