"""Matplotlib helpers. They avoid pyplot, which would change the backend and retain figures."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from gluon_car.base.atomic_write import replace_atomically
from gluon_car.reports import GENERATOR_SIGNATURE


def create_figure(width_inches: float, height_inches: float) -> Figure:
    return Figure((width_inches, height_inches), layout="constrained")


def escape_mathtext(text: str) -> str:
    """Return user-supplied `text` with dollar signs escaped and surrogates replaced."""
    return text.encode(errors="replace").decode().replace("$", r"\$")


def save_figure(figure: Figure, path: Path, dpi: int = 200) -> Path:
    """Write `figure` to `path` atomically, in the format of its suffix, and return `path`."""
    with replace_atomically(path, durable=False) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        file_format = path.suffix[1:]
        metadata = {"Software" if file_format == "png" else "Creator": GENERATOR_SIGNATURE}
        with rc_context({"pdf.fonttype": 42}):  # TrueType, since publishers reject Type 3 fonts
            figure.savefig(temporary_path, format=file_format, dpi=dpi, metadata=metadata)
    return path


def to_rgb_image(view: np.ndarray) -> np.ndarray:
    """Convert `view` (1 or 3, height, width) to an RGB image (height, width, 3)."""
    return np.broadcast_to(view, (3, *view.shape[1:])).transpose(1, 2, 0)
