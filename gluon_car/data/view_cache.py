"""Creating a sample's views, directly or through the disk cache."""

import hashlib
import zlib
from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.cache import acquire_cache_path
from gluon_car.base.errors import FormatError
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.data.samples import Sample
from gluon_car.data.view_images import read_views
from gluon_car.rendering import renderer
from gluon_car.rendering.settings import ViewSettings
from gluon_car.shapes import Shape
from gluon_car.shapes.file_access import compute_content_hash, get_stat_signature
from gluon_car.shapes.loader import wrap_file_errors

_MIN_BACKGROUND_LEVEL = 250  # of 255, for a background to count as white


def create_views(
    sample: Sample,
    settings: ViewSettings,
    transform: Callable[[Shape], Shape] | None = None,
    view_indices: np.ndarray | None = None,
) -> np.ndarray:
    """Render `sample`, or decode its images, and return uint8 views (M, C, S, S).

    M is the view count, C is 1 or 3 channels, and S is `settings.image_size`. `transform` is
    applied to the shape before rendering, and `view_indices` selects cameras. Raises BadFileError
    if the sample is unreadable or does not match `settings`.
    """
    with sample.reserve_memory(), wrap_file_errors(sample):
        if sample.images and not transform:
            views = read_views(sample, settings.views, settings.image_size)
            if settings.source in ("meshes", "points"):
                _validate_view_style(views, settings)
            return views if view_indices is None else views[view_indices]
        shape = sample.read_shape()
        return renderer.render(transform(shape) if transform else shape, settings, view_indices)


def _validate_view_style(views: np.ndarray, settings: ViewSettings) -> None:
    """Raise FormatError unless `views` have a white background and the channels of `settings`."""
    is_grayscale, background_level = views.shape[1] == 1, np.median(views[:, :, 0, 0])
    if is_grayscale != (settings.style == "grey") or background_level < _MIN_BACKGROUND_LEVEL:
        raise FormatError(
            f"the model expects rendered {settings.style} views on white, got "
            f"{'grayscale' if is_grayscale else 'color'} images with background level "
            f"{background_level:.0f}; use the shape's file, or train a model on such images"
        )


class ViewDigests(NamedTuple):
    source: str  # hash of the files' contents, which is independent of the renderer's rounding
    pixels: str  # hash of the views, which is equal for shapes that render identically


class ViewCache:
    """A disk cache with one compressed file per sample, keyed by its files and by `settings`.

    Writes are atomic, so processes can share the cache without locks. A corrupt entry fails zlib's
    checksum and is recreated.
    """

    def __init__(self, settings: ViewSettings) -> None:
        self.settings = settings
        settings_key = compute_fingerprint([renderer.RENDERER_VERSION, asdict(settings)])
        self._directory = acquire_cache_path("views", settings_key)

    def load_views(self, sample: Sample) -> np.ndarray:
        """Return the result of `create_views` for `sample`, from the cache if it has an entry."""
        return self._load_entry(sample)[1]

    def compute_digests(self, sample: Sample) -> ViewDigests:
        source_hash, views = self._load_entry(sample)
        return ViewDigests(source_hash, hashlib.sha256(views.tobytes()).hexdigest())

    def _load_entry(self, sample: Sample) -> tuple[str, np.ndarray]:
        """Return the source hash and the views of `sample`. Both are computed on a cache miss."""
        key = sample.compute_cache_key()
        path = self._directory / key[:2] / key
        view_count, side = self.settings.views, self.settings.image_size
        hash_length = len(key)  # both are fingerprints
        try:
            data = zlib.decompress(path.read_bytes())
            pixels = np.frombuffer(data, np.uint8, offset=hash_length)
            return data[:hash_length].decode(), pixels.reshape(view_count, -1, side, side)
        except FileNotFoundError, zlib.error, ValueError:
            views = create_views(sample, self.settings)
            with wrap_file_errors(sample):
                content_hashes = [
                    _get_content_hash(file.absolute(), *get_stat_signature(file))
                    for file in sample.list_files()
                ]
            source_hash = compute_fingerprint(content_hashes)
            data = zlib.compress(source_hash.encode() + views.tobytes(), 1)
            write_bytes(path, data, durable=False)
            return source_hash, views


@lru_cache(16)  # one HDF5 file is the source of thousands of samples
def _get_content_hash(path: Path, *_stat_signature: int) -> str:
    return compute_content_hash(path)
