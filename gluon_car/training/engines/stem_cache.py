"""A disk cache of a frozen stem's outputs, so that the stem runs once for each view.

In array shapes, B is the batch size, M the view count, S the image size, and C x H x W the size of
one view's feature map.
"""

import hashlib
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from gluon_car.base.atomic_write import write_bytes

# Inputs are padded to this many views, because MXNet replans its graph for each new batch size.
_VIEWS_PER_BATCH = 8


class StemCache:
    """Caches the outputs of `stem` in `directory`, keyed by the stem's weights and a view's pixels.

    The cache is content-addressed, so runs can share `directory` and no entry becomes stale.
    `stem` maps uint8 views (1, N, 3, S, S) to float32 features (N, C, H, W), with `weights`.
    """

    def __init__(
        self,
        directory: Path,
        stem: Callable[[np.ndarray], np.ndarray],
        weights: Mapping[str, np.ndarray],
        image_size: int,
    ) -> None:
        self._stem = stem
        # Hashing the output for a fixed input adds the image size, dtype and hardware to the key.
        probe = np.random.default_rng(0).integers(256, size=(1, 3, image_size, image_size))
        (probe_features,) = self._run_stem(probe.astype(np.uint8))
        self._feature_shape = probe_features.shape
        digest = hashlib.sha256(probe_features.tobytes())
        for name in sorted(weights):
            digest.update(weights[name].tobytes())
        self._directory = directory / digest.hexdigest()[:32]

    def get_features(self, views: np.ndarray) -> np.ndarray:
        """Return the stem's output (B M, C, H, W), computing any uncached views.

        `views` (B, M, 1 or 3, S, S) must have integer values in [0, 255].
        """
        images = np.broadcast_to(views, (*views.shape[:2], 3, *views.shape[3:]))
        images = images.reshape(-1, *images.shape[2:]).astype(np.uint8, order="C")
        keys = [hashlib.sha256(image.data).hexdigest()[:32] for image in images]
        paths = [self._directory / key[:2] / key for key in keys]
        features = np.empty((len(images), *self._feature_shape), np.float32)
        missing_indices = [
            index for index, path in enumerate(paths) if not _read_entry(path, features[index])
        ]
        for offset in range(0, len(missing_indices), _VIEWS_PER_BATCH):
            batch_indices = missing_indices[offset : offset + _VIEWS_PER_BATCH]
            features[batch_indices] = self._run_stem(images[batch_indices])
            for index in batch_indices:
                entry = _compute_checksum(features[index]) + features[index].tobytes()
                write_bytes(paths[index], entry, durable=False)
        return features

    def _run_stem(self, images: np.ndarray) -> np.ndarray:
        padded = np.resize(images, (1, _VIEWS_PER_BATCH, *images.shape[1:]))
        return self._stem(padded)[: len(images)]


def _read_entry(path: Path, destination: np.ndarray) -> bool:
    """Read the entry at `path` into `destination`. Return False if it is missing or corrupt."""
    try:
        with path.open("rb") as file:
            checksum = file.read(4)
            is_complete = file.readinto(destination.data) == destination.nbytes
            return is_complete and checksum == _compute_checksum(destination)
    except FileNotFoundError:
        return False


def _compute_checksum(features: np.ndarray) -> bytes:
    return zlib.crc32(features.data).to_bytes(4, "little")
