"""Figures of a network's correspondences, distance maps, attention, view weights and matches.

`views` (M, C, S, S) are drawn side by side in a strip. `map_size` is the side length of the feature
map. Each public function writes a PNG to `path` and returns `path`.
"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from gluon_car.reports.figures import create_figure, escape_mathtext, save_figure, to_rgb_image

Region = tuple[int, int, int]  # view, row and column in a feature map
type MatchCell = tuple[np.ndarray, str, float]  # a view, its shape's class, distance to the query
_VIEW_SIZE_INCHES = 1.3
_MAX_ARC_OFFSET = 0.5  # of an arc's control point, in view heights


def plot_correspondences(
    views: np.ndarray, map_size: int, neighbors_by_source: dict[Region, list[Region]], path: Path
) -> Path:
    """Plot arrows from source regions to their neighbors, as in the paper's Figure 5.

    Each entry of `neighbors_by_source` is drawn on its own strip of `views`, which have `map_size`
    x `map_size` regions each.
    """
    figure, strips = _create_strips(
        views, len(neighbors_by_source), "Blue: the source and its own view. Red: other views."
    )
    for axes, (source, neighbors) in zip(strips, neighbors_by_source.items(), strict=True):
        _draw_views(axes, views)
        _outline_region(axes, source, map_size, "tab:blue")
        for neighbor in neighbors:
            color = "tab:blue" if neighbor[0] == source[0] else "tab:red"
            start, end = (_get_region_center(region, map_size) for region in (source, neighbor))
            style = {"arrowstyle": "->", "color": color, "lw": 0.9, "shrinkA": 0, "shrinkB": 0}
            style["connectionstyle"] = f"arc3,rad={compute_arc_curvature(start, end)}"
            axes.annotate("", end, start, arrowprops=style)
    return save_figure(figure, path, 130)


def compute_arc_curvature(start: tuple[float, float], end: tuple[float, float]) -> float:
    """Return Matplotlib's `rad` for an arc from `start` to `end` that bends toward y = 0.5.

    A Bezier curve lies within the convex hull of its control points, so its y remains in [0, 1].
    """
    run, middle_y = end[0] - start[0], (start[1] + end[1]) / 2
    offset = _MAX_ARC_OFFSET if middle_y < 0.5 else -_MAX_ARC_OFFSET
    # The control point is at middle_y + rad * run, on the strip's inverted y axis.
    return offset / run if abs(run) >= 1 else 0


def plot_distances(
    views: np.ndarray,
    source: Region,
    map_size: int,
    distance_maps: dict[str, np.ndarray],
    path: Path,
) -> Path:
    """Plot `views`, and the feature distances from region `source`, as in the paper's Figure 8.

    `distance_maps` maps each stage's name to its distances (view, row, column). `source` indexes a
    feature map of side `map_size`.
    """
    figure, strips = _create_strips(
        views, 1 + len(distance_maps), "Distance from the framed region: darker is nearer."
    )
    _draw_views(strips[0], views)
    _outline_region(strips[0], source, map_size, "tab:blue")
    for axes, (stage, distances) in zip(strips[1:], distance_maps.items(), strict=True):
        extent = (0, len(views), 1, 0)
        axes.imshow(np.hstack(list(distances)), "gray", extent=extent, interpolation="nearest")
        axes.vlines(range(1, len(views)), 0, 1, "white", linewidth=2)
        axes.set_ylabel(stage)
    return save_figure(figure, path, 130)


def plot_attention(
    views: np.ndarray, weights_by_source: dict[Region, np.ndarray], path: Path
) -> Path:
    """Plot a heat map over `views` for each source region, and outline its 8 largest weights.

    `weights_by_source` maps each source region to its attention weights (view, row, column).
    """
    figure, strips = _create_strips(
        views, len(weights_by_source), "Blue: the source. Orange: what it attends to."
    )
    for axes, (source, weights) in zip(strips, weights_by_source.items(), strict=True):
        _draw_views(axes, views)
        heatmap = np.hstack(list(weights / weights.max()))
        axes.imshow(heatmap, "Oranges", alpha=0.4 * heatmap, extent=(0, len(views), 1, 0), vmin=0)
        for index in np.argsort(weights, axis=None)[-8:]:
            view, row, column = map(int, np.unravel_index(index, weights.shape))
            _outline_region(axes, (view, row, column), weights.shape[1], "tab:orange")
        _outline_region(axes, source, weights.shape[1], "tab:blue")
    return save_figure(figure, path, 130)


def plot_view_weights(views: np.ndarray, weights: np.ndarray, path: Path) -> Path:
    """Plot `views`, each labeled with its pooling weight from `weights` (M,)."""
    figure, (axes,) = _create_strips(views, 1, "Each view's weight in the descriptor.")
    _draw_views(axes, views)
    axes.set_xticks(np.arange(len(views)) + 0.5, [f"{weight:.3f}" for weight in weights])
    return save_figure(figure, path, 130)


def _create_strips(views: np.ndarray, strip_count: int, caption: str) -> tuple[Any, list[Any]]:
    figure = create_figure(
        max(_VIEW_SIZE_INCHES * len(views), 5), _VIEW_SIZE_INCHES * strip_count + 0.6
    )
    figure.suptitle(caption, size=10)
    strips = list(figure.subplots(strip_count, 1, squeeze=False)[:, 0])
    for axes in strips:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure, strips


def _draw_views(axes: Any, views: np.ndarray) -> None:
    axes.imshow(np.hstack([to_rgb_image(view) for view in views]), extent=(0, len(views), 1, 0))


def _get_region_center(region: Region, map_size: int) -> tuple[float, float]:
    view, row, column = region
    return view + (column + 0.5) / map_size, (row + 0.5) / map_size


def _outline_region(axes: Any, region: Region, map_size: int, color: str) -> None:
    top_left = np.subtract(_get_region_center(region, map_size), 0.5 / map_size)
    axes.add_patch(
        Rectangle(tuple(top_left), 1 / map_size, 1 / map_size, fill=False, color=color, lw=1.5)
    )


def plot_matches(rows: list[list[MatchCell]], path: Path) -> Path:
    """Plot `rows` of a query and its matches. A match from another class has a red title."""
    figure = create_figure(1.15 * len(rows[0]), 1.3 * len(rows))
    figure.set_layout_engine("none")
    for row_index, row in enumerate(rows):
        for column_index, (view, label, distance) in enumerate(row):
            axes = figure.add_axes(
                (
                    column_index / len(row),
                    1 - (row_index + 1) / len(rows),
                    1 / len(row),
                    0.82 / len(rows),
                )
            )
            axes.imshow(to_rgb_image(view))
            axes.set_axis_off()
            color = "black" if column_index == 0 else "darkgreen" if label == row[0][1] else "red"
            title = (
                f"query: {label[-14:]}" if column_index == 0 else f"{label[-14:]} {distance:.3g}"
            )
            axes.set_title(
                escape_mathtext(title),
                size=7,
                color=color,
                pad=2,
                weight="bold" if column_index == 0 else None,
            )
    return save_figure(figure, path, 130)
