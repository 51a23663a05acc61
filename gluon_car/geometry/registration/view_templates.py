"""Initial transforms from a model to a partial scan, by matching the model's visible subsets.

A one-sided scan has about the centroid, RMS radius and principal axes of the part of its model
that is visible from some direction. Each direction thus gives a few similarity transforms.
"""

from typing import NamedTuple

import numpy as np

from gluon_car.base.jit import jit

_VIEW_COUNT = 64
_DEPTH_CELL_COUNT = 14  # per side of the depth buffer that decides visibility
_DEPTH_TOLERANCE = 1.2  # in cells
_PROBE_COUNT = 40


class ViewTemplates(NamedTuple):
    """The subsets of N models' P points that are visible from V directions."""

    is_visible: np.ndarray  # (N, V, P)
    centroids: np.ndarray  # (N, V, 3)
    frames: np.ndarray  # (N, V, 3, 3), scaled rotations to the principal axes at unit RMS radius


def create_view_frames(count: int) -> np.ndarray:
    """Return rotations (count, 3, 3) whose last rows cover the sphere evenly."""
    heights = 1 - (2 * np.arange(count) + 1) / count
    azimuths = np.arange(count) * np.pi * (3 - 5**0.5)
    radii = np.sqrt(1 - heights**2)
    directions = np.c_[radii * np.cos(azimuths), radii * np.sin(azimuths), heights]
    tangents = np.c_[-np.sin(azimuths), np.cos(azimuths), np.zeros(count)]
    return np.stack([tangents, np.cross(directions, tangents), directions], axis=1)


def compute_principal_axes(covariances: np.ndarray) -> np.ndarray:
    """Return rotations (..., 3, 3) whose rows are the eigenvectors of `covariances`.

    The rows are ordered by decreasing variance.
    """
    axes = np.linalg.eigh(covariances)[1].mT[..., ::-1, :]
    return axes * np.linalg.det(axes)[..., None, None]


def create_view_templates(model_points: np.ndarray) -> ViewTemplates:
    """Return the templates of `model_points` (N, P, 3). The last template has all points."""
    is_visible, centroids, covariances = _find_visible_points(
        model_points, create_view_frames(_VIEW_COUNT)
    )
    radii = np.sqrt(np.trace(covariances, axis1=-2, axis2=-1).clip(1e-12))
    frames = compute_principal_axes(covariances) / radii[..., None, None]
    return ViewTemplates(is_visible, centroids, frames)


@jit()
def _find_visible_points(
    model_points: np.ndarray, view_frames: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the `model_points` (N, P, 3) that are visible from each of `view_frames`.

    For N models of P points and V views, returns the visibility masks (N, V, P), and the centroids
    (N, V, 3) and covariances (N, V, 3, 3) of the visible points. V is `len(view_frames) + 1`: all
    points are visible in the last view.
    """
    model_count, point_count, _ = model_points.shape
    view_count = len(view_frames) + 1
    is_visible = np.ones((model_count, view_count, point_count), np.bool_)
    centroids = np.zeros((model_count, view_count, 3))
    covariances = np.zeros((model_count, view_count, 3, 3))
    projected, cells = np.empty((3, point_count)), np.empty(point_count, np.int64)
    depths = np.empty((2 * _DEPTH_CELL_COUNT + 1) ** 2)
    for model, view in np.ndindex(model_count, view_count):
        points, mask = model_points[model], is_visible[model, view]
        if view < len(view_frames):
            for axis in range(3):
                x, y, z = view_frames[view, axis]
                for i in range(point_count):
                    projected[axis, i] = x * points[i, 0] + y * points[i, 1] + z * points[i, 2]
            left, bottom = projected[0].min(), projected[1].min()
            width, height = projected[0].max() - left, projected[1].max() - bottom
            cell_size = max(np.sqrt(width * height), width / 2, height / 2) / _DEPTH_CELL_COUNT
            cell_size += 1e-9
            depths[:] = -np.inf
            for i in range(point_count):
                row = int((projected[1, i] - bottom) / cell_size)
                column = int((projected[0, i] - left) / cell_size)
                cells[i] = row * (2 * _DEPTH_CELL_COUNT + 1) + column
                depths[cells[i]] = max(depths[cells[i]], projected[2, i])
            for i in range(point_count):
                mask[i] = projected[2, i] > depths[cells[i]] - _DEPTH_TOLERANCE * cell_size
        centroid, covariance, count = centroids[model, view], covariances[model, view], mask.sum()
        for i in range(point_count):
            if mask[i]:
                for j in range(3):
                    centroid[j] += points[i, j] / count
                    for k in range(3):
                        covariance[j, k] += points[i, j] * points[i, k] / count
        for j, k in np.ndindex(3, 3):
            covariance[j, k] -= centroid[j] * centroid[k]
    return is_visible, centroids, covariances


@jit()
def score_view_templates(
    model_points: np.ndarray,
    templates: ViewTemplates,
    rotations: np.ndarray,
    field: np.ndarray,
    cell_size: float,
) -> np.ndarray:
    """Return the mean distance (N, V, R) to the scan from each template under each rotation.

    `templates` has V views of the N models in `model_points`, and `rotations` is (R, 3, 3). `field`
    is the scan's distance field, on a cubic grid of `cell_size` that is centered on the origin.
    """
    model_count, view_count, _ = templates.is_visible.shape
    scores = np.zeros((model_count, view_count, len(rotations)), np.float32)
    last_cell, center = len(field) - 1, len(field) / 2
    probes = np.empty((_PROBE_COUNT, 3))
    for model, view in np.ndindex(model_count, view_count):
        indices = np.flatnonzero(templates.is_visible[model, view])
        frame, centroid = templates.frames[model, view], templates.centroids[model, view]
        probes[:] = 0
        for probe in range(_PROBE_COUNT):
            point = model_points[model, indices[probe * len(indices) // _PROBE_COUNT]]
            for j in range(3):
                for k in range(3):
                    probes[probe, j] += frame[j, k] * (point[k] - centroid[k]) / cell_size
        for index in range(len(rotations)):
            r, total = rotations[index], 0.0
            for probe in range(_PROBE_COUNT):
                x, y, z = probes[probe, 0], probes[probe, 1], probes[probe, 2]
                i = int(r[0, 0] * x + r[0, 1] * y + r[0, 2] * z + center)
                j = int(r[1, 0] * x + r[1, 1] * y + r[1, 2] * z + center)
                k = int(r[2, 0] * x + r[2, 1] * y + r[2, 2] * z + center)
                total += field[
                    min(max(i, 0), last_cell), min(max(j, 0), last_cell), min(max(k, 0), last_cell)
                ]
            scores[model, view, index] = total / _PROBE_COUNT
    return scores
