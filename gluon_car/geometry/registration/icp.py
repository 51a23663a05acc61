"""Point-to-plane iterative closest point (ICP) registration, by Gauss-Newton steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gluon_car.geometry import tolerances


class Correspondences(NamedTuple):
    """N source points, each matched to a plane of the target. Leading axes are batch axes."""

    points: np.ndarray  # (..., N, 3) in the target's frame
    normals: np.ndarray  # (..., N, 3)
    residuals: np.ndarray  # (..., N) signed distances from the planes, along `normals`
    weights: np.ndarray  # (..., N) multiply the residuals before they are squared
    min_displacements: np.ndarray | None = None  # (..., N) a step below all of these has converged


def run_point_to_plane_icp[Estimate](
    estimate: Estimate,
    find_correspondences: Callable[[Estimate], Correspondences],
    apply_step: Callable[[Estimate, np.ndarray], Estimate],
    *,
    max_iterations: int,
    estimate_scale: bool = True,
    damping: float = 0.0,
) -> tuple[Estimate, Correspondences | None]:
    """Refine `estimate`, which may be any representation of the source's pose.

    `apply_step` receives a step (..., 7): a rotation vector, a translation, and a relative change
    of scale, which is 0 without `estimate_scale`. `damping` is a Tikhonov term, and must be
    positive for a batch. Returns the final estimate and, only if it converged, its correspondences.
    """
    for _ in range(max_iterations):
        matches = find_correspondences(estimate)
        points, normals, weights = matches.points, matches.normals, matches.weights
        scale_column = np.einsum("...d,...d->...", points, normals)[..., None] * estimate_scale
        jacobian = np.concatenate([np.cross(points, normals), normals, scale_column], axis=-1)
        design_matrix, targets = jacobian * weights[..., None], -matches.residuals * weights
        if damping:
            normal_matrix = design_matrix.mT @ design_matrix + damping * np.eye(7)
            step = np.linalg.solve(normal_matrix, design_matrix.mT @ targets[..., None])[..., 0]
        else:
            step = np.linalg.lstsq(design_matrix, targets, tolerances.ICP_RCOND)[0]
        limits = matches.min_displacements
        if limits is not None and (np.abs(np.matvec(jacobian, step)) < limits).all():
            return estimate, matches
        estimate = apply_step(estimate, step)
    return estimate, None
