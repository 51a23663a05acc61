"""Plots of metrics. Each public function writes a figure to `path` and returns `path`."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from gluon_car.reports.figures import create_figure, escape_mathtext, save_figure


class ScoreBar(NamedTuple):
    """A score and its confidence interval, in percent."""

    score: float
    interval: tuple[float, float]
    has_converged: bool  # False if the model did not fit its training data


def plot_score_bars(
    settings: Sequence[str],
    measured: tuple[str, Sequence[ScoreBar]],
    paper_scores: Mapping[str, Sequence[float]],
    axis_labels: tuple[str, str],
    path: Path,
) -> Path:
    """Plot a score for each of `settings`, as in the paper's Figures 9 and 10.

    `measured` is a dataset's name and its bars. `paper_scores` maps datasets to published scores,
    which are plotted in a second panel. `axis_labels` are the labels of the x and y axes.
    """
    figure = create_figure(10 if paper_scores else 5, 3.8)
    panels = figure.subplots(1, 1 + bool(paper_scores), squeeze=False)[0]
    positions = np.arange(len(settings))
    _draw_measured_bars(panels[0], *measured)
    for index, (dataset_name, scores) in enumerate(paper_scores.items()):
        width = 0.8 / len(paper_scores)
        left_edges = positions - 0.4 + width * index
        label = escape_mathtext(dataset_name)
        bars = panels[1].bar(
            left_edges, scores, width, align="edge", color=f"C{index + 1}", label=label
        )
        panels[1].bar_label(bars, fmt="%.2f", size=6.5, padding=1)
    if paper_scores:
        _format_bar_axes(panels[1], np.array(list(paper_scores.values())), "The paper")
        panels[1].legend(ncols=len(paper_scores), frameon=False, loc="upper right")
    for axes in panels:
        axes.set_xticks(positions, list(map(escape_mathtext, settings)))
        axes.set(xlabel=escape_mathtext(axis_labels[0]), ylabel=escape_mathtext(axis_labels[1]))
    return save_figure(figure, path, 150)


def _draw_measured_bars(axes: Any, dataset_name: str, bars: Sequence[ScoreBar]) -> None:
    hatched_style = {"fill": False, "hatch": "//", "edgecolor": "grey"}
    for index, (score, (low, high), has_converged) in enumerate(bars):
        axes.bar(index, score, 0.6, **({"color": "C0"} if has_converged else hatched_style))
        axes.plot([index, index], [low, high], "k_-", linewidth=1)
        text = f"{score:.2f}" if has_converged else "did not fit"
        axes.annotate(text, (index, high), (0, 2), textcoords="offset points", ha="center", size=8)
    title = f"{escape_mathtext(dataset_name)}, with 95% intervals"
    _format_bar_axes(axes, np.array([bar.interval for bar in bars]), title)


def _format_bar_axes(axes: Any, values: np.ndarray, title: str) -> None:
    """Set the `title` and grid of `axes`, and fit its y range to `values`. Ticks end at 100%."""
    low, high = np.nanmin(values), np.nanmax(values)
    margin = max(high - low, 0.5) / 4
    axes.set(ylim=(max(low - margin, 0), high + margin), title=title, axisbelow=True)
    min_tick, max_tick = axes.get_ylim()[0], min(high + margin, 100)
    axes.set_yticks([tick for tick in axes.get_yticks() if min_tick <= tick <= max_tick])
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def plot_training_curves(history: list[dict[str, float]], path: Path) -> Path:
    """Plot training and validation loss and accuracy. `history` has one log record per epoch."""
    figure = create_figure(8, 3.2)
    epochs = [record["epoch"] for record in history]
    for axes, metric in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for key, label in ((metric, "training"), (f"val_{metric}", "validation")):
            if key in history[0]:
                axes.plot(epochs, [record[key] for record in history], ".-", label=label)
        axes.set(xlabel="Epoch", ylabel=metric.capitalize())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return save_figure(figure, path, 120)


def plot_precision_recall(curves: Mapping[str, np.ndarray], title: str, path: Path) -> Path:
    """Plot `curves` under `title`, with one line per method, and write the figure to `path`.

    `curves` maps each method's name to rows of (recall, precision).
    """
    figure = create_figure(4.8, 4)
    axes = figure.subplots()
    lines = [
        axes.plot(curve[:, 0], curve[:, 1], style, linewidth=1.8, clip_on=False)[0]
        for curve, style in zip(curves.values(), cycle(["-", "--", "-.", ":"]), strict=False)
    ]
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.set_title(escape_mathtext(title))
    axes.grid(alpha=0.3)
    axes.legend(lines, map(escape_mathtext, curves), loc="lower left", frameon=False)
    return save_figure(figure, path, 300)


def plot_confusion_matrix(confusion: list[list[int]], classes: Sequence[str], path: Path) -> Path:
    """Plot `confusion`, with `classes` as the tick labels, and write the figure to `path`.

    Rows are true classes and columns are predicted classes. Each cell is shaded by its fraction of
    the row's total.
    """
    counts = np.array(confusion)
    size_inches = min(3 + 0.3 * len(classes), 30)
    figure = create_figure(size_inches, size_inches)
    axes = figure.subplots()
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(counts), strict=True):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=color, size=7)
    tick_labels = list(map(escape_mathtext, classes))
    axes.set_xticks(range(len(classes)), tick_labels, rotation=90)
    axes.set_yticks(range(len(classes)), tick_labels)
    axes.set(xlabel="Predicted", ylabel="True")
    return save_figure(figure, path, 130)
