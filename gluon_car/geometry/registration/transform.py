"""Similarity transforms between the normalized frames of two prepared surfaces."""

from typing import NamedTuple

import numpy as np

from gluon_car.geometry import tolerances
from gluon_car.geometry.surface import PreparedSurface


class SimilarityTransform(NamedTuple):
    """Maps a point x to `scale * rotation @ x + translation`."""

    rotation: np.ndarray  # (3, 3) orthogonal; a determinant of -1 includes a reflection
    scale: float = 1.0
    translation: np.ndarray = np.zeros(3)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return points @ (self.scale * self.rotation.T) + self.translation

    @property
    def is_reflection(self) -> bool:
        return bool(np.linalg.det(self.rotation) < 0)

    def invert(self) -> SimilarityTransform:
        """Return the inverse transform."""
        translation = -self.translation @ self.rotation / self.scale
        return SimilarityTransform(self.rotation.T, 1 / self.scale, translation)

    def is_close(self, other: SimilarityTransform) -> bool:
        """Return whether `other` has the same scale and nearly the same rotation.

        ICP is expected to converge to the same result from two such transforms.
        """
        difference = np.abs(self.rotation - other.rotation).max()
        return self.scale == other.scale and bool(difference < tolerances.SAME_ROTATION_TOLERANCE)

    def to_matrix(self, source: PreparedSurface, target: PreparedSurface) -> np.ndarray:
        """Return the (4, 4) matrix from the file coordinates of `source` to those of `target`."""
        scale = self.scale * target.diameter / source.diameter
        origin = target.centroid + target.axes @ self.translation * target.diameter
        matrix = np.eye(4)
        matrix[:3, :3] = target.axes @ self.rotation @ source.axes.T * scale
        matrix[:3, 3] = origin - matrix[:3, :3] @ source.centroid
        return matrix

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray, source: PreparedSurface, target: PreparedSurface
    ) -> SimilarityTransform:
        """Return the transform whose `to_matrix(source, target)` is `matrix` (4, 4)."""
        linear = target.axes.T @ matrix[:3, :3] @ source.axes * (source.diameter / target.diameter)
        scale = float(np.linalg.norm(linear[0]))
        offset = matrix[:3, :3] @ source.centroid + matrix[:3, 3] - target.centroid
        return cls(linear / scale, scale, offset @ target.axes / target.diameter)
