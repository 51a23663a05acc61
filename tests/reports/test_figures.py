"""Figure layout, checked on the Matplotlib objects."""

import numpy as np
import pytest

from gluon_car.reports import metric_plots, visualizations


@pytest.fixture
def drawn_figures(monkeypatch):
    """The figures passed to `save_figure`, which is patched to lay them out without saving."""
    figures = []

    def record_figure(figure, path, dpi):
        figure.draw_without_rendering()
        figures.append(figure)

    for module in (metric_plots, visualizations):
        monkeypatch.setattr(module, "save_figure", record_figure)
    return figures


@pytest.mark.parametrize("epoch_count", [1, 2, 7])
def test_epoch_ticks_are_integers(drawn_figures, epoch_count):
    history = [{"epoch": epoch + 1, "loss": 1, "accuracy": 0.5} for epoch in range(epoch_count)]
    metric_plots.plot_training_curves(history, None)
    for axes in drawn_figures[0].axes:
        assert all(tick == round(tick) for tick in axes.get_xticks())


def test_correspondence_arrows_are_within_axes_bounds(drawn_figures):
    regions = [
        tuple(map(int, row)) for row in np.random.default_rng(0).integers([12, 7, 7], size=(15, 3))
    ]
    sources = [(0, 0, 0), (11, 6, 6), (5, 0, 3)]
    views = np.zeros((12, 1, 16, 16), np.uint8)
    visualizations.plot_correspondences(views, 7, dict.fromkeys(sources, regions), None)
    for axes in drawn_figures[0].axes:
        assert len(axes.texts) == len(regions)
        for arrow in axes.texts:
            bounds = arrow.arrow_patch.get_path().get_extents()
            assert axes.bbox.y0 <= bounds.y0 and bounds.y1 <= axes.bbox.y1
