"""Compression of embeddings to int8 codes, by PCA with partial whitening."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from gluon_car.base.distances import l2_normalize
from gluon_car.library.constants import IMAGENET, MODEL, PAIRS, SIGLIP

# The sample size at which the sample statistics and the prior have equal weight.
_PRIOR_SHAPE_COUNT = 8


@dataclass(frozen=True)
class CompressionConfig:
    """The PCA settings and the similarity weight of one encoder's embeddings."""

    weight: float  # in the combined similarity, relative to the other encoders
    component_count: int | None = None  # None disables PCA
    whitening_exponent: float = 0.3  # 0 keeps the component variances; 0.5 equalizes them
    keeps_raw: bool = False  # for text and image queries, which use the encoder's own space


COMPRESSION_CONFIGS = {
    IMAGENET: CompressionConfig(weight=0.85, component_count=128),
    PAIRS: CompressionConfig(weight=0.15, component_count=64),
    SIGLIP: CompressionConfig(
        weight=0.67, component_count=128, whitening_exponent=0.1, keeps_raw=True
    ),
    MODEL: CompressionConfig(weight=1),
}


def compute_encoder_weights(encoder_names: Collection[str]) -> dict[str, float]:
    """Return the weights of `encoder_names`, which sum to 1. If present, only `MODEL` is used."""
    names = [MODEL] if MODEL in encoder_names else encoder_names
    total_weight = sum(COMPRESSION_CONFIGS[name].weight for name in names)
    return {name: COMPRESSION_CONFIGS[name].weight / total_weight for name in names}


@dataclass(frozen=True)
class PcaProjection:
    """A projection onto a library's partially whitened principal components."""

    arrays: dict[str, np.ndarray]  # "mean" (D,) and "projection" (D, K); empty for the identity

    @classmethod
    def fit(cls, embeddings: np.ndarray, config: CompressionConfig) -> Self:
        """Fit a projection to the `embeddings` (N, V, D) of N shapes."""
        from scipy.linalg import eigh

        if config.component_count is None:
            return cls({})
        sample_weight = len(embeddings) / (len(embeddings) + _PRIOR_SHAPE_COUNT)
        samples = embeddings.reshape(-1, embeddings.shape[-1]).astype(np.float32)
        # The mean is shrunk toward zero, or centering would cancel a very small library's vectors.
        mean = samples.mean(axis=0) * sample_weight
        samples -= mean
        variances, components = eigh(samples.T @ samples, driver="evd")  # NumPy's uses float64
        variances = variances[::-1][: config.component_count].clip(0)
        variances += (1 - sample_weight) * variances.mean()
        components = components[:, ::-1][:, : config.component_count]
        projection = components / variances**config.whitening_exponent
        return cls({"mean": mean, "projection": np.ascontiguousarray(projection, np.float32)})

    def compress(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the int8 codes (..., K) of `embeddings` (..., D)."""
        if self.arrays:
            rows = embeddings.astype(np.float32).reshape(-1, embeddings.shape[-1])
            rows -= self.arrays["mean"]
            embeddings = (rows @ self.arrays["projection"]).reshape(*embeddings.shape[:-1], -1)
        return quantize_to_int8(embeddings.astype(np.float32))

    def reconstruct(self, codes: np.ndarray) -> np.ndarray:
        """Return approximate embeddings (..., D) of `codes` (..., K).

        Quantization discards a code's norm, so it is chosen to give the embedding unit norm.
        """
        mean = self.arrays["mean"]
        directions = to_unit_vectors(codes @ np.linalg.pinv(self.arrays["projection"]))
        mean_components = (directions @ mean)[..., None]
        lengths = np.sqrt(np.maximum(mean_components**2 + 1 - mean @ mean, 0)) - mean_components
        return mean + lengths * directions

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self.arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(safetensors.numpy.load(data))


def mean_pool(codes: np.ndarray) -> np.ndarray:
    """Return the normalized mean (..., D) of the normalized vectors in `codes` (..., V, D)."""
    return l2_normalize(to_unit_vectors(codes).mean(axis=-2))


def quantize_to_int8(vectors: np.ndarray) -> np.ndarray:
    """Scale each of `vectors` (..., D) to the int8 range, which preserves only its direction."""
    max_abs_values = np.abs(vectors).max(axis=-1, keepdims=True, initial=1e-20)
    return np.round(vectors * (127 / max_abs_values)).astype(np.int8)


def to_unit_vectors(codes: np.ndarray) -> np.ndarray:
    """Return `codes` (..., D) as L2-normalized float32. A zero vector stays zero."""
    vectors = codes.astype(np.float32)
    vectors /= np.sqrt(np.einsum("...d,...d->...", vectors, vectors))[..., None] + 1e-20
    return vectors
