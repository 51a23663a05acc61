"""Distances between compressed embeddings: Chamfer similarity and diffusion re-ranking."""

import numpy as np

from gluon_car.base.distances import l2_normalize
from gluon_car.library.constants import SIGLIP
from gluon_car.library.storage.compression import compute_encoder_weights
from gluon_car.library.thresholds import (
    DIFFUSION_ALPHA,
    DIFFUSION_RANK_SCALE,
    MAX_RERANK_REDUCTION,
    MAX_SIGLIP_DISSIMILARITY_RATIO,
)

# Unit vectors (N, V, D) of N shapes, by encoder name. A shape that is not yet encoded has zeros.
type Codes = dict[str, np.ndarray]


def select_rows(codes: Codes, rows: slice | np.ndarray) -> Codes:
    return {name: array[rows] for name, array in codes.items()}


def select_top_rows(similarities: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` of `rows` with the largest `similarities[row]`, in their given order."""
    if count >= len(rows):
        return rows
    return rows[np.sort(np.argpartition(-similarities[rows], count - 1)[:count])]


def compute_chamfer_similarities(query_set: np.ndarray, candidate_sets: np.ndarray) -> np.ndarray:
    """Return the symmetric Chamfer similarity (N,) of `query_set` (V, D) to each set (N, V, D).

    This is the mean cosine between each vector and its nearest vector in the other set.
    """
    set_count, vector_count, dimension = candidate_sets.shape
    cosines = query_set @ candidate_sets.reshape(-1, dimension).T
    cosines = cosines.reshape(len(query_set), set_count, vector_count)
    return (cosines.max(axis=2).mean(axis=0) + cosines.max(axis=0).mean(axis=1)) / 2


def compute_distances(query: Codes, candidates: Codes) -> np.ndarray:
    """Return the distances (N,), from 0 to 2, between the one shape in `query` and `candidates`.

    SigLIP contributes only to pairs in which both shapes have a SigLIP embedding.
    """
    similarities = sum(
        weight * compute_chamfer_similarities(query[name][0], candidates[name])
        for name, weight in compute_encoder_weights(query.keys() - {SIGLIP}).items()
    )
    if SIGLIP in query:
        # SigLIP embeds one view, and two copies can get different upright rotations, so its
        # disagreement with the other encoders is bounded.
        siglip_similarities = np.maximum(
            compute_chamfer_similarities(query[SIGLIP][0], candidates[SIGLIP]),
            1 - MAX_SIGLIP_DISSIMILARITY_RATIO * (1 - similarities),
        )
        has_siglip = query[SIGLIP].any() & candidates[SIGLIP].any(axis=(1, 2))
        siglip_weights = compute_encoder_weights(query)[SIGLIP] * has_siglip
        similarities += siglip_weights * (siglip_similarities - similarities)
    return np.sqrt(np.maximum(2 - 2 * similarities, 0))


def rerank_by_diffusion(query_distances: np.ndarray, candidates: Codes) -> np.ndarray:
    """Return `query_distances` (N,), reduced for the `candidates` that share the query's neighbors.

    Similarity diffuses on the graph of the query and the candidates, whose edge weights decay with
    mutual rank. Distances are only scaled, so an exact copy remains first.
    """
    node_count = len(query_distances) + 1
    upper_distances = np.zeros((node_count, node_count))
    upper_distances[0, 1:] = query_distances
    for node in range(1, node_count - 1):
        upper_distances[node, node + 1 :] = compute_distances(
            select_rows(candidates, slice(node - 1, node)),
            select_rows(candidates, slice(node, None)),
        )
    identity = np.eye(node_count)
    # Subtracting the identity ranks each node first among its own neighbors.
    ranks = np.argsort(np.argsort(upper_distances + upper_distances.T - identity, kind="stable"))
    affinities = np.exp(-(ranks + ranks.T) / (2 * DIFFUSION_RANK_SCALE))
    sqrt_degrees = np.sqrt(affinities.sum(axis=1))
    transition = DIFFUSION_ALPHA * affinities / np.outer(sqrt_degrees, sqrt_degrees)
    diffused = l2_normalize(np.linalg.inv(identity - transition))
    return query_distances * (1 - MAX_RERANK_REDUCTION * (diffused[1:] @ diffused[0]))
