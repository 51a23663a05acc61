"""A self-contained HTML page that overlays two registered shapes, colored by distance."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gluon_car.geometry.bvh import query_closest_points
from gluon_car.geometry.comparison.distance_maps import compute_color_range
from gluon_car.geometry.comparison.results import Comparison
from gluon_car.geometry.registration.transform import SimilarityTransform
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.reports.html_page import is_generated_page, write_html_page
from gluon_car.shapes import Mesh
from gluon_car.shapes.structures import sample_points, sample_surface

_GENERATOR = "gluon-car compare"
# Points per shape: sampled uniformly by area, and the sample points farthest from the other shape.
_UNIFORM_POINT_COUNT, _FARTHEST_POINT_COUNT = 60_000, 4_000
# The binary layout that the template's script reads.
POINT_DTYPE = np.dtype([("position", "<i2", 3), ("normal", "i1", 3), ("distance", "u1")])


class _DistanceCloud(NamedTuple):
    points: np.ndarray  # (N, 3)
    normals: np.ndarray  # (N, 3), zero where unknown
    distances: np.ndarray  # (N,), to the other shape


def is_comparison_page(path: Path) -> bool:
    """Return whether `write_comparison_page` generated the file at `path`."""
    return is_generated_page(path, _GENERATOR)


def write_comparison_page(
    path: Path,
    first: PreparedSurface,
    second: PreparedSurface,
    comparison: Comparison,
    names: Sequence[str],
) -> None:
    """Write a page to `path` that overlays `second` on `first`, with `names` as their labels."""
    transform = SimilarityTransform.from_matrix(comparison.matrix, second, first)
    max_distance = compute_color_range(first, second, comparison)
    # Both clouds are converted to the normalized frame of `first`.
    points, normals, distances = _sample_distances(first, second, transform.invert())
    first_cloud = _DistanceCloud(points, normals, distances * transform.scale)
    points, normals, distances = _sample_distances(second, first, transform)
    second_cloud = _DistanceCloud(transform(points), normals @ transform.rotation.T, distances)
    clouds = first_cloud, second_cloud
    radius = max(np.linalg.norm(cloud.points, axis=1).max() for cloud in clouds)
    area = max(first.area, second.area * transform.scale**2)
    write_html_page(
        path,
        "comparison.html",
        _GENERATOR,
        comparison=comparison,
        names=names,
        max_distance=max_distance * first.diameter,
        data={
            "clouds": [_encode_cloud(cloud, radius, max_distance) for cloud in clouds],
            "spacing": float(np.sqrt(area / _UNIFORM_POINT_COUNT) / radius),
        },
    )


def _sample_distances(
    source: PreparedSurface, target: PreparedSurface, transform: SimilarityTransform
) -> _DistanceCloud:
    """Sample `source` in its own frame, with distances to `target` in the target's frame."""
    if isinstance(source.shape, Mesh):
        points, normals = sample_surface(source.shape, _UNIFORM_POINT_COUNT)
    else:
        points = sample_points(source.shape, _UNIFORM_POINT_COUNT).vertices
        normals = np.zeros(points.shape)
    # Uniform sampling can miss small features, so the farthest of `sample_points` are added.
    samples = source.sample_points
    sample_distances = query_closest_points(target.bvh, transform(samples.points)).distances
    farthest = np.argsort(-sample_distances)[:_FARTHEST_POINT_COUNT]
    points = np.vstack(
        [(points - source.centroid) @ source.axes / source.diameter, samples.points[farthest]]
    )
    normals = np.vstack(
        [normals @ source.axes, source.face_normals[samples.face_indices[farthest]]]
    )
    distances = query_closest_points(target.bvh, transform(points)).distances
    return _DistanceCloud(points, normals, distances)


def _encode_cloud(cloud: _DistanceCloud, radius: float, max_distance: float) -> str:
    """Quantize `cloud` to POINT_DTYPE, relative to `radius` and `max_distance`, as base64."""
    records = np.empty(len(cloud.points), POINT_DTYPE)
    records["position"] = np.round(cloud.points / radius * 32767)
    records["normal"] = np.round(cloud.normals * 127)
    records["distance"] = np.round((cloud.distances / max_distance).clip(0, 1) * 255)
    return base64.b64encode(records.tobytes()).decode()
