"""Extraction of the embeddings, geometry metadata, thumbnail and parts of one shape."""

import io
import math
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from gluon_car.base.errors import FormatError
from gluon_car.base.jit import jit
from gluon_car.encoders.base import Encoder, EncoderInput
from gluon_car.encoders.siglip import SiglipEncoder
from gluon_car.encoders.upright_orientation import UpAxisPrior, render_canonical_color_view
from gluon_car.geometry.canonical_pose import to_canonical_pose
from gluon_car.geometry.decimation import decimate_mesh
from gluon_car.geometry.moments import compute_moment_invariants
from gluon_car.geometry.oriented_bounding_box import compute_obb_extents
from gluon_car.library.constants import MODEL, SIGLIP
from gluon_car.library.indexing.library_state import Dependencies, read_dependencies
from gluon_car.library.types import PartFeatures, ShapeFeatures
from gluon_car.rendering.renderer import fill_background
from gluon_car.shapes import Mesh, PointCloud, Shape, get_reader_version, read_colored_shape
from gluon_car.shapes.appearance import transfer_point_colors
from gluon_car.shapes.file_access import list_dependency_candidates
from gluon_car.shapes.formats.registry import get_format_suffix
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.structures import sample_points

FEATURES_VERSION = 2  # increment it whenever the same shape yields different embeddings
_THUMBNAIL_SIDE_PIXELS = 192
_SURFACE_POINT_COUNT = 1024
_MAX_UNDECIMATED_FACE_COUNT, _DECIMATED_FACE_COUNT = 200_000, 80_000
_POSE_DEPENDENT_ENCODERS = SIGLIP, MODEL


class PreviousFeatures(NamedTuple):
    """The stored features of an unchanged file, used to detect which embeddings are outdated."""

    reader_key: str
    face_count: int
    radius: float
    surface_points: np.ndarray
    upright_rotation: np.ndarray


def get_reader_key(path: Path) -> str:
    """Return the format of `path` with the reader and feature versions.

    An entry that was stored with a different key is read again by the next update.
    """
    return f"{get_format_suffix(path)} {get_reader_version(path)} {FEATURES_VERSION}"


def extract_file_features(
    path: Path,
    library: Path,
    up_axis_prior: UpAxisPrior,
    encoders: Mapping[str, Encoder],
    required_names: Collection[str],
    previous: PreviousFeatures | None = None,
    expected_count: int = 1,
) -> ShapeFeatures:
    """Read the shape at `path` in `library`, and return its features, with its colors and parts.

    Of the index's `encoders`, those in `required_names` run, and those whose input differs from
    that of `previous`. Raises a BadFileError that names `path`.
    """
    start_time_ns = time.time_ns()
    shape = read_colored_shape(path, library)
    is_reader_unchanged = previous is not None and previous.reader_key == get_reader_key(path)
    if previous and is_reader_unchanged and up_axis_prior.known_rotation is None:
        # The prior may have changed, and the stored rotation may be that of a copy.
        up_axis_prior = replace(up_axis_prior, known_rotation=previous.upright_rotation)
    with wrap_file_errors(path):
        dependencies = _read_stable_dependencies(path, shape, start_time_ns)
        encoder_input = _limit_face_count(EncoderInput(shape, up_axis_prior))
        color_view = _render_color_view(encoder_input)
        features = _extract_base_features(shape, encoder_input, color_view)
        names = set(required_names)
        if previous:
            names.update(_list_outdated_encoders(features, previous, is_reader_unchanged, encoders))
        features = replace(
            features,
            embeddings={
                # The cast to the storage dtype runs here, because the writer is single-threaded.
                name: encoder.encode(encoder_input, expected_count).astype(np.float16)
                for name, encoder in encoders.items()
                if name in names
            },
            dependencies=dependencies,
        )
        if color_view and isinstance(siglip := encoders.get(SIGLIP), SiglipEncoder):
            embedding = siglip.encode_image(fill_background(color_view, 0), expected_count)
            features = replace(features, color_embedding=embedding)
        if encoders and (previous or names - {SIGLIP}):
            features = replace(features, parts=_extract_parts(shape, encoders, expected_count))
        return features


def extract_features(
    path: Path,
    encoder_input: EncoderInput,
    encoders: Mapping[str, Encoder],
    expected_count: int = 1,
) -> ShapeFeatures:
    """Return the geometric features of a query, with an embedding from each of `encoders`.

    `expected_count` is the number of shapes in the job. Raises a BadFileError that names `path`.
    """
    with wrap_file_errors(path):
        shape, encoder_input = encoder_input.shape, _limit_face_count(encoder_input)
        embeddings = {
            name: encoder.encode(encoder_input, expected_count)
            for name, encoder in encoders.items()
        }
        return replace(_extract_base_features(shape, encoder_input, None), embeddings=embeddings)


def encode_thumbnail(image: Image.Image) -> bytes:
    """Return `image` as a PNG, downscaled to at most `_THUMBNAIL_SIDE_PIXELS` per side."""
    thumbnail, buffer = image.copy(), io.BytesIO()
    thumbnail.thumbnail((_THUMBNAIL_SIDE_PIXELS, _THUMBNAIL_SIDE_PIXELS), Image.Resampling.HAMMING)
    thumbnail.save(buffer, "PNG")
    return buffer.getvalue()


def _limit_face_count(encoder_input: EncoderInput) -> EncoderInput:
    """Return `encoder_input`, decimated if it has more than `_MAX_UNDECIMATED_FACE_COUNT` faces."""
    shape = encoder_input.shape
    if not isinstance(shape, Mesh) or len(shape.faces) <= _MAX_UNDECIMATED_FACE_COUNT:
        return encoder_input
    return replace(encoder_input, shape=decimate_mesh(shape, _DECIMATED_FACE_COUNT))


def _extract_base_features(
    shape: Shape, encoder_input: EncoderInput, color_view: Image.Image | None
) -> ShapeFeatures:
    """Return the features of `shape` that need no encoder. `encoder_input` may be decimated."""
    is_mesh = isinstance(shape, Mesh)
    canonical_shape = encoder_input.canonical_surface if is_mesh else to_canonical_pose(shape)
    points = sample_points(canonical_shape, _SURFACE_POINT_COUNT).vertices
    points = np.resize(points, (_SURFACE_POINT_COUNT, 3))  # repeats a smaller cloud's points
    radius, file_extents = _measure_radius_and_extents(shape)
    return ShapeFeatures(
        embeddings={},
        size=compute_obb_extents(encoder_input.shape),
        radius=radius,
        unit=shape.unit,
        face_count=len(shape.faces) if isinstance(shape, Mesh) else 0,
        moment_invariants=compute_moment_invariants(shape),
        upright_rotation=encoder_input.upright_rotation,
        surface_points=np.round(points * (127 / np.abs(points).max())).astype(np.int8),
        thumbnail=encode_thumbnail(color_view or Image.fromarray(encoder_input.canonical_view)),
        file_extents=file_extents,
    )


def _measure_radius_and_extents(shape: Shape) -> tuple[float, list[float]]:
    """Return the bounding radius of `shape` about its centroid, and its axis-aligned extents."""
    radius, extents = _compute_radius_and_extents(shape.vertices, shape.compute_centroid())
    return radius, extents.tolist()


@jit()
def _compute_radius_and_extents(
    vertices: np.ndarray, centroid: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the largest distance of `vertices` (N, 3) from `centroid`, and the extents (3,).

    One pass without temporary arrays is faster than NumPy on a large mesh.
    """
    lower, upper, max_squared_distance = vertices[0].copy(), vertices[0].copy(), 0.0
    for vertex in range(len(vertices)):
        squared_distance = 0.0
        for axis in range(3):
            value = vertices[vertex, axis]
            lower[axis], upper[axis] = min(lower[axis], value), max(upper[axis], value)
            squared_distance += (value - centroid[axis]) ** 2
        max_squared_distance = max(max_squared_distance, squared_distance)
    for axis in range(3):
        upper[axis] -= lower[axis]
    return math.sqrt(max_squared_distance), upper


def _render_color_view(encoder_input: EncoderInput) -> Image.Image | None:
    """Return the RGBA canonical view of `encoder_input`, or None if its shape has no colors."""
    shape, surface = encoder_input.shape, encoder_input.surface
    if shape.appearance is None:
        return None
    if isinstance(shape, PointCloud) and isinstance(surface, Mesh):
        surface = transfer_point_colors(shape, surface)
    return render_canonical_color_view(surface, encoder_input.upright_rotation)


def _read_stable_dependencies(path: Path, shape: Shape, start_time_ns: int) -> Dependencies:
    """Return the dependencies of `shape`, which was read from `path` after `start_time_ns`.

    A dependency modified after that time gets an empty signature, so the next update rereads it.
    """
    dependencies = read_dependencies(
        path, [*list_dependency_candidates(path), *shape.texture_paths]
    )
    return {
        name: [] if signature and start_time_ns <= signature[-1] <= time.time_ns() else signature
        for name, signature in dependencies.items()
    }


def _list_outdated_encoders(
    features: ShapeFeatures,
    previous: PreviousFeatures,
    is_reader_unchanged: bool,
    names: Collection[str],
) -> Collection[str]:
    """Return the encoders in `names` whose input differs between `previous` and `features`."""
    is_same_geometry = is_reader_unchanged or (
        previous.reader_key.endswith(f" {FEATURES_VERSION}")
        and previous.face_count == features.face_count
        and math.isclose(previous.radius, features.radius)
        and np.allclose(previous.surface_points, features.surface_points, rtol=0, atol=1)
    )
    if not is_same_geometry:
        return names
    is_same_pose = np.allclose(previous.upright_rotation, features.upright_rotation, atol=1e-4)
    return () if is_same_pose else [name for name in names if name in _POSE_DEPENDENT_ENCODERS]


def _extract_parts(
    shape: Shape, encoders: Mapping[str, Encoder], expected_count: int
) -> list[PartFeatures]:
    parts = []
    for part in shape.parts if isinstance(shape, Mesh) else ():
        with suppress(FormatError):  # a degenerate object does not fail its file
            part_input = _limit_face_count(EncoderInput(part.mesh))
            embeddings = {
                name: encoder.encode(part_input, expected_count)
                for name, encoder in encoders.items()
                if name != SIGLIP  # its single view depends on the pose, and doubles the time
            }
            parts.append(
                PartFeatures(part.name, embeddings, *_measure_radius_and_extents(part.mesh))
            )
    return parts
