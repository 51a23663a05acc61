"""Queries by a point cloud: an embedding shortlist, re-ranked by registration."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gluon_car.encoders.base import EncoderInput
from gluon_car.geometry.registration.partial_scan import register_partial_scan
from gluon_car.geometry.registration.scan_to_model import compute_registration_residuals
from gluon_car.geometry.registration.support_plane import find_object_points
from gluon_car.library import thresholds
from gluon_car.library.search.reader import IndexReader
from gluon_car.library.search.shape_query import search_by_shape
from gluon_car.library.types import SearchOptions, SearchResult
from gluon_car.shapes import PointCloud
from gluon_car.shapes.loader import wrap_file_errors

_MIN_PARTIAL_SCAN_POINTS = 200
_MAX_COPY_DISTANCE = 0.1  # embedding distance below which a match is a copy of the query
_UNIT_RATIOS = np.array([1, 1000, 0.001])  # a scanner writes meters, and a CAD program millimeters


class _RegisteredResult(NamedTuple):
    result: SearchResult
    relative_residual: float  # of the best match; below 1 if it is registered


def search_by_scan(
    reader: IndexReader,
    path: Path,
    encoder_input: EncoderInput,
    options: SearchOptions,
    expected_count: int,
) -> SearchResult:
    """Search with `options` for the point cloud in `encoder_input`, which was read from `path`.

    Any support plane is removed first. A plane can also belong to the object, as a table top does,
    so the whole cloud is also searched unless the remaining points register to a shape.
    `expected_count` is as in `run_query`.
    """
    shortlist_options = replace(options, top=max(options.top, thresholds.SHORTLIST_SIZE))

    def search_cloud(cloud: PointCloud, max_residual: float) -> _RegisteredResult:
        cloud_input = replace(encoder_input, shape=cloud)
        result = search_by_shape(reader, path, cloud_input, shortlist_options, expected_count)
        with wrap_file_errors(path):
            return _rerank_by_registration(reader, result, cloud, max_residual)

    cloud = encoder_input.shape
    assert isinstance(cloud, PointCloud)
    with wrap_file_errors(path):
        object_indices = find_object_points(cloud.vertices)
    attempts = []
    if object_indices is not None:
        object_cloud = replace(cloud, vertices=cloud.vertices[object_indices], appearance=None)
        attempts.append(search_cloud(object_cloud, thresholds.MAX_RANKED_SCAN_RESIDUAL))
    if not attempts or attempts[0].relative_residual >= 1:
        attempts.append(search_cloud(cloud, thresholds.MAX_PARTIAL_SCAN_RESIDUAL))
    result = (attempts[-1] if attempts[-1].relative_residual < 1 else attempts[0]).result
    matches = result.matches[: options.top]
    return replace(result, matches=matches, close_count=min(result.close_count, len(matches)))


def _rerank_by_registration(
    reader: IndexReader, result: SearchResult, scan: PointCloud, max_partial_residual: float
) -> _RegisteredResult:
    """Re-rank `result` by the residual of registering `scan` to each shortlisted match.

    A partial registration changes a match's rank only if its residual is below
    `max_partial_residual`.
    """
    matches = list(result.matches)
    with reader.open_snapshot() as snapshot:
        entry_ids = [match.id for match in matches[: thresholds.SHORTLIST_SIZE]]
        entries = snapshot.repository.list_entries(entry_ids)
        point_sets = [snapshot.repository.get_surface_points(entry_id) for entry_id in entry_ids]
    indices = [index for index, points in enumerate(point_sets) if len(points)]
    if not indices:
        return _RegisteredResult(result, np.inf)
    model_points = np.stack([point_sets[index] for index in indices])
    residuals = compute_registration_residuals(scan, model_points) / thresholds.MAX_SCAN_RESIDUAL
    scan_radii = np.linalg.norm(scan.vertices - scan.compute_centroid(), axis=1).max(keepdims=True)
    max_residual, min_distance = 1.0, matches[0].distance
    is_whole = residuals.min() < 1 or min_distance < _MAX_COPY_DISTANCE
    if not is_whole and len(scan.vertices) >= _MIN_PARTIAL_SCAN_POINTS:
        residuals, scan_radii = register_partial_scan(scan.vertices, model_points)
        residuals = residuals / thresholds.MAX_PARTIAL_SCAN_RESIDUAL
        max_residual = max_partial_residual / thresholds.MAX_PARTIAL_SCAN_RESIDUAL
    size_ratios = scan_radii / np.array([entries[index].radius for index in indices])
    size_errors = np.abs(size_ratios[:, None] * _UNIT_RATIOS - 1).min(axis=1)
    factors = np.where(
        size_errors < thresholds.SCAN_SIZE_TOLERANCE, thresholds.SCAN_SIZE_RESIDUAL_FACTOR, 1
    )
    for index, residual, factor in zip(indices, residuals / max_residual, factors, strict=True):
        if residual < 1:
            distance = float(residual * factor * min_distance)
            matches[index] = replace(
                matches[index], distance=distance, matched=["appearance"], object=None
            )
    matches.sort(key=lambda match: match.distance)
    registered_count = int((residuals < 1).sum())
    # Without a whole surface, only a registration is evidence that a match is close.
    has_reordered = bool((residuals < max_residual).any())
    close_count = registered_count if has_reordered and not is_whole else result.close_count
    result = replace(result, matches=matches, close_count=max(close_count, registered_count))
    return _RegisteredResult(result, 0 if min_distance < _MAX_COPY_DISTANCE else residuals.min())
