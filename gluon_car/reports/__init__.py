"""Figures and self-contained HTML pages that present results."""

from pathlib import Path

from gluon_car.base.errors import require_choice

GENERATOR_SIGNATURE = "gluon-car"  # in each figure's metadata, to identify generated output
VECTOR_FORMATS = ("pdf", "svg")


def list_plot_suffixes(plot_format: str | None) -> list[str]:
    """Return ".png", and the suffix of `plot_format` if given. Raises UserError if invalid."""
    if plot_format is None:
        return [".png"]
    require_choice("plot_format", plot_format, VECTOR_FORMATS)
    return [".png", f".{plot_format}"]


def is_generated_figure(path: Path) -> bool:
    """Return whether `path` contains GENERATOR_SIGNATURE at any offset; a PDF has it at the end."""
    return GENERATOR_SIGNATURE.encode() in path.read_bytes()
