"""Ranking and point pair features, checked against reference implementations and invariants."""

from itertools import permutations

import numpy as np
import pytest

from gluon_car.base.distances import l2_normalize
from gluon_car.encoders.point_pair_features import compute_pair_histogram, count_point_pairs
from gluon_car.library import thresholds
from gluon_car.library.search import ranking
from gluon_car.library.storage.compression import (
    COMPRESSION_CONFIGS,
    PcaProjection,
    mean_pool,
    to_unit_vectors,
)
from gluon_car.shapes import synthetic
from gluon_car.shapes.structures import replace_vertices
from tests.support.helpers import create_random_rotation

pytestmark = pytest.mark.parametrize("seed", range(4))


def create_clustered_codes(seed, shape_count, noise_std=0.6):
    """Return random codes of `shape_count` shapes, with `noise_std` around five cluster centers.

    Shape `n` is in cluster `n % 5`.
    """
    rng, codes = np.random.default_rng(seed), {}
    for encoder_name, vector_count in {"imagenet": 6, "pairs": 1, "siglip": 1}.items():
        centers = rng.normal(size=(5, vector_count, 24))
        noise = rng.normal(0, noise_std, (shape_count, vector_count, 24))
        codes[encoder_name] = l2_normalize(centers[np.arange(shape_count) % 5] + noise)
    return codes


def select_shape(codes, row):
    return ranking.select_rows(codes, slice(row, row + 1))


def compute_reference_distance(query, candidate):
    def compute_directed_similarity(source_set, target_set):
        return np.mean([max(source @ target for target in target_set) for source in source_set])

    def compute_similarity(encoder_name):
        query_set, candidate_set = query[encoder_name][0], candidate[encoder_name][0]
        forward = compute_directed_similarity(query_set, candidate_set)
        return (forward + compute_directed_similarity(candidate_set, query_set)) / 2

    weights = {name: config.weight for name, config in COMPRESSION_CONFIGS.items()}
    geometry_weight = weights["imagenet"] + weights["pairs"]
    similarity = sum(weights[name] * compute_similarity(name) for name in ("imagenet", "pairs"))
    similarity /= geometry_weight
    if query["siglip"].any() and candidate["siglip"].any():
        lower_bound = 1 - thresholds.MAX_SIGLIP_DISSIMILARITY_RATIO * (1 - similarity)
        siglip_similarity = max(compute_similarity("siglip"), lower_bound)
        similarity = geometry_weight * similarity + weights["siglip"] * siglip_similarity
        similarity /= geometry_weight + weights["siglip"]
    return np.sqrt(max(2 - 2 * similarity, 0))


def test_distances_match_reference_implementation(seed):
    codes = create_clustered_codes(seed, 12)
    codes["siglip"][3] = 0  # not yet encoded
    codes["siglip"][5] *= -1
    for query_row in (0, 3):
        query = select_shape(codes, query_row)
        expected = [
            compute_reference_distance(query, select_shape(codes, row)) for row in range(12)
        ]
        np.testing.assert_allclose(ranking.compute_distances(query, codes), expected, atol=1e-6)


def test_select_top_rows_matches_full_sort(seed):
    rng = np.random.default_rng(seed)
    similarities, rows = rng.normal(size=50), np.flatnonzero(rng.random(50) < 0.6)
    for count in (1, 7, len(rows), 99):
        expected = sorted(sorted(rows, key=lambda row: -similarities[row])[:count])
        assert ranking.select_top_rows(similarities, rows, count).tolist() == expected


def test_pooled_shortlist_contains_chamfer_top_ten(seed):
    embeddings = create_clustered_codes(seed, 200)["imagenet"]
    codes = PcaProjection.fit(embeddings, COMPRESSION_CONFIGS["imagenet"]).compress(embeddings)
    exact = ranking.compute_chamfer_similarities(to_unit_vectors(codes[0]), to_unit_vectors(codes))
    shortlist = ranking.select_top_rows(mean_pool(codes) @ mean_pool(codes[0]), np.arange(200), 50)
    assert set(np.argsort(-exact)[:10]) <= set(shortlist)


def test_reranking_matches_iterative_diffusion(seed):
    codes = create_clustered_codes(seed, 12)
    distances = np.array(
        [ranking.compute_distances(select_shape(codes, row), codes) for row in range(12)]
    )
    ranks = np.array([[sum(row < distance) for distance in row] for row in distances])
    affinities = np.exp(-(ranks + ranks.T) / (2 * thresholds.DIFFUSION_RANK_SCALE))
    degrees = affinities.sum(axis=1)
    transition = thresholds.DIFFUSION_ALPHA * affinities / np.sqrt(np.outer(degrees, degrees))
    diffused = l2_normalize(sum(np.linalg.matrix_power(transition, step) for step in range(200)))
    factors = 1 - thresholds.MAX_RERANK_REDUCTION * (diffused[1:] @ diffused[0])
    candidates = ranking.select_rows(codes, slice(1, None))
    actual = ranking.rerank_by_diffusion(distances[0, 1:], candidates)
    np.testing.assert_allclose(actual, distances[0, 1:] * factors, 1e-6)


def test_reranking_keeps_exact_copy_first_and_favors_same_cluster(seed):
    codes = create_clustered_codes(seed, 30)
    initial = ranking.compute_distances(select_shape(codes, 0), codes)
    reranked = ranking.rerank_by_diffusion(initial, codes)
    ratios, is_same_cluster = reranked[1:] / initial[1:], np.arange(1, 30) % 5 == 0
    assert reranked.argmin() == 0 and (ratios > 0).all() and (ratios <= 1).all()
    assert ratios[is_same_cluster].max() < ratios[~is_same_cluster].min()


def test_point_pair_counts_match_numpy_histogram(seed):
    rng = np.random.default_rng(seed)
    points, normals = rng.normal(size=(30, 3)), l2_normalize(rng.normal(size=(30, 3)))
    features = []
    for i, j in permutations(range(30), 2):
        offset = points[i] - points[j]
        cosines = np.abs([*(normals[[i, j]] @ l2_normalize(offset)), normals[i] @ normals[j]])
        features.append([min(np.linalg.norm(offset), 2.9), *cosines])
    edges = [np.arange(13) / 4, np.arange(6) / 4.99, np.arange(6) / 4.99, np.arange(5) / 3.9]
    expected = np.histogramdd(np.array(features), edges)[0]
    np.testing.assert_array_equal(count_point_pairs(points, normals), expected)


def test_pair_histogram_is_invariant_to_pose_and_scale(seed):
    mesh = synthetic.generate_shape(*synthetic.SUBCATEGORIES[4 * seed], 0)
    rotation = create_random_rotation(np.random.default_rng(seed))
    transformed_mesh = replace_vertices(mesh, mesh.vertices @ rotation * 37 + 100)
    expected, actual = compute_pair_histogram(mesh), compute_pair_histogram(transformed_mesh)
    assert expected.sum() == 1024 * 1023
    assert np.abs(expected - actual).sum() < 1e-3 * expected.sum()
