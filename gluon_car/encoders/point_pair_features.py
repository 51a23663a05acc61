"""A histogram of point pair features (PPF). It is pose-invariant and includes interior surfaces."""

import math

import numpy as np

from gluon_car.base.distances import l2_normalize
from gluon_car.base.jit import jit
from gluon_car.encoders.base import EncoderInput, OutputShape
from gluon_car.geometry.canonical_pose import sample_normalized_surface
from gluon_car.shapes import Shape

# The pair's distance, each normal's angle to the connecting line, and the angle between normals.
_BIN_COUNTS = (12, 5, 5, 4)


class PointPairEncoder:
    """Encodes a shape as the normalized square root of its PPF histogram."""

    output_shape, precision = OutputShape(1, math.prod(_BIN_COUNTS)), "float32"

    def encode(self, encoder_input: EncoderInput, expected_count: int = 1) -> np.ndarray:
        return l2_normalize(np.sqrt(compute_pair_histogram(encoder_input.canonical_surface)))[None]


def compute_pair_histogram(shape: Shape) -> np.ndarray:
    """Return the flattened PPF histogram (1200,) of points sampled on `shape`."""
    points, normals = sample_normalized_surface(shape)
    return count_point_pairs(points, np.ascontiguousarray(normals, np.float64)).ravel()


@jit()
def count_point_pairs(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the histogram (12, 5, 5, 4) of all ordered pairs of `points` (N, 3) with `normals`."""
    counts = np.zeros(_BIN_COUNTS, np.float32)
    for i in range(len(points)):
        for j in range(i):
            squared_distance = projection_i = projection_j = normal_cosine = 0.0
            for axis in range(3):
                offset = points[i, axis] - points[j, axis]
                squared_distance += offset * offset
                projection_i += offset * normals[i, axis]
                projection_j += offset * normals[j, axis]
                normal_cosine += normals[i, axis] * normals[j, axis]
            distance = np.sqrt(squared_distance) + 1e-9
            # The factors keep the cosines of common angles, such as 60 degrees, off the bin edges.
            bin_i = int(abs(projection_i) / distance * 4.99)
            bin_j = int(abs(projection_j) / distance * 4.99)
            distance_bin, normal_bin = min(int(distance * 4), 11), int(abs(normal_cosine) * 3.9)
            counts[distance_bin, bin_i, bin_j, normal_bin] += 1
            counts[distance_bin, bin_j, bin_i, normal_bin] += 1
    return counts
