"""The check that a reduced precision agrees with float32 on this machine.

A runtime's int8 and bfloat16 kernels differ between CPUs, and some are incorrect: OpenVINO's int8
on ARM returns descriptors that are unrelated to float32's, and raises no error.
"""

from collections.abc import Sequence

import numpy as np

from gluon_car.rendering.renderer import render
from gluon_car.rendering.settings import ViewSettings

MAX_RELATIVE_ERROR = 0.3  # in the L2 norm, which implies a cosine above 0.95


def render_probe_views(settings: ViewSettings) -> np.ndarray:
    """Return the views of a fixed synthetic chair, rendered with `settings`."""
    from gluon_car.shapes.synthetic import generate_shape

    return render(generate_shape("chair", "arm", 0), settings)


def compute_relative_error(
    outputs: Sequence[np.ndarray], reference_outputs: Sequence[np.ndarray]
) -> float:
    """Return the relative L2 error of `outputs` against `reference_outputs`. NaN propagates."""
    actual, expected = (
        np.concatenate([array.ravel() for array in arrays], dtype=np.float64)
        for arrays in (outputs, reference_outputs)
    )
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))
