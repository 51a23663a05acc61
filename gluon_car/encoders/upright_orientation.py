"""Estimation of a shape's upright orientation, and its canonical view in that orientation.

A two-layer MLP scores the six orientations along the shape's symmetry axes. Its scores alone are
unreliable, so they are combined with a library's prior over up axes for each file format.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import safetensors.numpy
from PIL import Image

from gluon_car.base.distances import softmax
from gluon_car.encoders.orientation_features import compute_candidate_orientations
from gluon_car.geometry.canonical_pose import estimate_symmetry_frame, sample_normalized_surface
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from gluon_car.rendering.renderer import render, render_color_view
from gluon_car.rendering.settings import ViewSettings
from gluon_car.shapes import Shape
from gluon_car.shapes.structures import replace_vertices
from gluon_car.store.registry import PARAMS_DIRECTORY

NETWORK_PATH = PARAMS_DIRECTORY / "upright.safetensors"
_LOGIT_SCALE = 0.55  # inverse temperature: the network is overconfident on unseen classes
_MIN_AXIS_COSINE = np.cos(np.radians(15))  # a direction this close to an axis is on that axis
_CANONICAL_VIEW_SETTINGS = ViewSettings(views=12, image_size=224, up="z", crop=True)
_EM_ITERATION_COUNT = 50

# A file's up direction is one of the six axes, or is arbitrary ("turned").
UP_AXIS_HYPOTHESES = (*ROTATIONS_TO_Z_UP, "turned")
# Dirichlet pseudocounts of the hypotheses. Axes are relative to the declared up axis, as Z.
_DECLARED_PSEUDOCOUNTS = {"z": 16.0}
_DEFAULT_PSEUDOCOUNTS = {"z": 2.0, "y": 2.0}
_CAD_PSEUDOCOUNTS = {"z": 3.5, "y": 0.5}
_PSEUDOCOUNTS_BY_SUFFIX = {
    ".stl": _CAD_PSEUDOCOUNTS,
    ".step": _CAD_PSEUDOCOUNTS,
    ".stp": _CAD_PSEUDOCOUNTS,
    ".obj": {"z": 1.0, "y": 3.0},
}
_MIN_PSEUDOCOUNT = 0.1  # of a hypothesis that is not listed


@dataclass(frozen=True, eq=False)
class UpAxisPrior:
    """The distribution of up axes among a library's files whose format is `suffix`."""

    suffix: str = ""
    # (files, hypotheses), with rows from `compute_up_axis_likelihoods`
    likelihoods: np.ndarray = field(default_factory=lambda: np.empty((0, len(UP_AXIS_HYPOTHESES))))
    known_rotation: np.ndarray | None = None  # from a copy of the file; overrides the estimate

    def estimate_probabilities(self, has_declared_up_axis: bool) -> np.ndarray:
        """Return one probability for each of `UP_AXIS_HYPOTHESES`, by expectation-maximization.

        If `has_declared_up_axis`, the Dirichlet pseudocounts favor the file's declared axis.
        Otherwise they depend on `suffix`.
        """
        pseudocounts = (
            _DECLARED_PSEUDOCOUNTS
            if has_declared_up_axis
            else _PSEUDOCOUNTS_BY_SUFFIX.get(self.suffix, _DEFAULT_PSEUDOCOUNTS)
        )
        prior = np.array([pseudocounts.get(name, _MIN_PSEUDOCOUNT) for name in UP_AXIS_HYPOTHESES])
        counts = prior
        for _ in range(_EM_ITERATION_COUNT):
            joint = self.likelihoods * counts
            counts = prior + (joint / joint.sum(axis=1, keepdims=True)).sum(axis=0)
        return counts / counts.sum()


def compute_up_axis_likelihoods(shape: Shape) -> np.ndarray:
    """Return the likelihood (7,) of `shape` under each of `UP_AXIS_HYPOTHESES`."""
    return _compute_orientation_likelihoods(shape)[1].sum(axis=0)


def estimate_upright_rotation(shape: Shape, prior: UpAxisPrior) -> np.ndarray:
    """Return the most probable rotation (3, 3) of `shape` to its +Z-up pose, given `prior`."""
    if prior.known_rotation is not None:
        return prior.known_rotation
    rotations, likelihoods = _compute_orientation_likelihoods(shape)
    return rotations[(likelihoods @ prior.estimate_probabilities(shape.up_stated)).argmax()]


def render_canonical_view(shape: Shape, rotation: np.ndarray) -> np.ndarray:
    """Return a uint8 view (224, 224) of `shape` after `rotation`, at 30° elevation and azimuth."""
    return render(_rotate_shape(shape, rotation), _CANONICAL_VIEW_SETTINGS, np.array([1]))[0, 0]


def render_canonical_color_view(shape: Shape, rotation: np.ndarray) -> Image.Image:
    """Return `render_canonical_view` of `shape` and `rotation` in color, as an RGBA image."""
    return render_color_view(_rotate_shape(shape, rotation), _CANONICAL_VIEW_SETTINGS, 1)


def _rotate_shape(shape: Shape, rotation: np.ndarray) -> Shape:
    return replace_vertices(shape, (shape.vertices - shape.compute_centroid()) @ rotation.T)


def find_nearest_up_axis(rotation: np.ndarray) -> str:
    """Return the name of the file axis, such as "-y", that `rotation` maps closest to +Z."""
    return max(ROTATIONS_TO_Z_UP, key=lambda axis: ROTATIONS_TO_Z_UP[axis][2] @ rotation[2])


def score_orientations(features: np.ndarray, weights: dict[str, np.ndarray]) -> np.ndarray:
    """Return the logits (...) of a two-layer MLP with `weights`, for `features` (..., F)."""
    return np.maximum(features @ weights["hidden"] + weights["bias"], 0) @ weights["output"]


def _compute_orientation_likelihoods(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidate rotations (6, 3, 3) of `shape`, and their likelihoods (6, 7)."""
    points, normals = sample_normalized_surface(shape)
    axes, is_axis_aligned = estimate_symmetry_frame(points, normals)
    rotations, features = compute_candidate_orientations(points, axes)
    probabilities = softmax(_LOGIT_SCALE * score_orientations(features, _load_network_weights()))
    up_directions = np.array([rotation[2] for rotation in ROTATIONS_TO_Z_UP.values()])
    up_directions = up_directions @ ROTATIONS_TO_Z_UP[shape.up]
    # A density relative to the uniform one on the sphere, so divide by the spherical cap's area.
    is_on_axis = rotations[:, 2] @ up_directions.T > _MIN_AXIS_COSINE
    densities = np.c_[is_on_axis / ((1 - _MIN_AXIS_COSINE) / 2), np.ones(len(rotations))]
    # An axis-aligned file keeps its own front direction.
    final_rotations = [
        ROTATIONS_TO_Z_UP[find_nearest_up_axis(rotation)]
        if is_axis_aligned
        else _rotate_long_side_to_front(rotation, points)
        for rotation in rotations
    ]
    return np.array(final_rotations), probabilities[:, None] * densities


def _rotate_long_side_to_front(rotation: np.ndarray, points: np.ndarray) -> np.ndarray:
    width, depth, _ = np.ptp(points @ rotation.T, axis=0)
    return np.array([rotation[1], -rotation[0], rotation[2]]) if depth > 1.2 * width else rotation


@cache
def _load_network_weights() -> dict[str, np.ndarray]:
    return safetensors.numpy.load_file(NETWORK_PATH)
