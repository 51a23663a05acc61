"""Retrieval metrics under the ModelNet and SHREC17 protocols."""

import math
import tracemalloc

import numpy as np
import pytest

from gluon_car import UserError
from gluon_car.base import distances
from gluon_car.data.shrec17_labels import Shrec17Label
from gluon_car.evaluation import shrec17
from gluon_car.evaluation.retrieval_metrics import compute_relevant_ranks, compute_retrieval_metrics
from tests.support.helpers import invoke_cli


def test_modelnet_metrics_match_manual_calculation():
    # On a line: a a b a b. The lists' relevance: 1010, 1010, 0001, 0011 and 0100.
    points, labels = np.array([[0.0], [1], [2.5], [4.2], [5.2]]), list("aabab")
    metrics = compute_retrieval_metrics(points, labels, list("aaabb"))
    class_a_aps, class_b_aps = (
        [(1 + 2 / 3) / 2, (1 + 2 / 3) / 2, (1 / 3 + 2 / 4) / 2],
        [1 / 4, 1 / 2],
    )
    assert metrics.micro["map"] == pytest.approx(np.mean(class_a_aps + class_b_aps))
    assert metrics.macro["map"] == pytest.approx((np.mean(class_a_aps) + np.mean(class_b_aps)) / 2)
    assert metrics.per_class["b"]["ndcg"] == pytest.approx(
        (1 / math.log2(5) + 1 / math.log2(3)) / 2
    )
    assert metrics.per_class["a"]["precision"] == pytest.approx((1 / 2 + 1 / 2 + 0) / 3)
    np.testing.assert_allclose(
        metrics.curves["micro"][[0, 50, 51, 100], 1], np.array([3.25, 3.25, 31 / 12, 31 / 12]) / 5
    )


@pytest.mark.parametrize("seed", range(5))
def test_blockwise_map_matches_direct_computation(seed, monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK_ELEMENT_COUNT", 500)
    rng = np.random.default_rng(seed)
    labels = np.append(rng.integers(5, size=60), 9)
    points = rng.normal(size=(61, 8)) + labels[:, None] / 2 + 100
    precisions = []
    for i in range(60):
        hits = labels[np.argsort(np.linalg.norm(points - points[i], axis=1))[1:]] == labels[i]
        precisions.append((np.cumsum(hits) / np.arange(1, 61))[hits].mean())
    metrics = compute_retrieval_metrics(points, list(map(str, labels)), list(map(str, labels)))
    assert metrics.micro["map"] == pytest.approx(np.mean(precisions))
    assert metrics.counts == {"queries": 60, "queries_alone_in_class": 1}


@pytest.mark.parametrize("seed", range(20))
def test_counted_ranks_match_a_sort(seed):
    rng = np.random.default_rng(seed)
    # Heavy tails, rounded: many ties and zeros, and outliers that widen the buckets.
    row_distances = np.round(rng.lognormal(0, seed / 4, 300), seed % 3).astype(np.float32)
    is_relevant = rng.random(300) < rng.random()
    is_relevant[:2] = True
    order = np.lexsort((is_relevant[1:], row_distances[1:]))
    assert np.array_equal(
        compute_relevant_ranks(row_distances, is_relevant, 0),
        np.flatnonzero(is_relevant[1:][order]),
    )


def test_non_finite_descriptors_raise_user_error():
    with pytest.raises(UserError, match="not finite"):
        compute_retrieval_metrics(np.full((4, 2), np.nan), list("aabb"), list("aabb"))


def test_ties_rank_irrelevant_shapes_first():
    assert compute_retrieval_metrics(np.zeros((4, 2)), list("aabb"), list("aabb")).micro[
        "map"
    ] == pytest.approx(1 / 3)


def test_memory_use_is_subquadratic(monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK_ELEMENT_COUNT", 100_000)
    labels = [str(i % 7) for i in range(4000)]
    tracemalloc.start()
    compute_retrieval_metrics(np.random.default_rng(0).normal(size=(4000, 4)), labels, labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4000**2 * 4 / 10


LABELS = {
    "000001": Shrec17Label("A", "a1", "test"),
    "000002": Shrec17Label("A", "a2", "test"),
    "000003": Shrec17Label("A", "A", "test"),
    "000004": Shrec17Label("B", "B", "test"),
    "000005": Shrec17Label("A", "a1", "train"),
    "000006": Shrec17Label("A", "a1", "test"),
}


def test_shrec17_metrics_match_manual_calculation():
    result_ids = ["000001", "000004", "000001", "999999", "000005", "000003", "000002"]
    metrics = shrec17.score_lists(
        [("000001", result_ids), ("000002", []), ("000004", ["000004"])], LABELS
    )
    # The valid results have gains 3, 0, 2, 1; the ideal order is 3, 3, 2, 1.
    tail_dcg = 2 / math.log2(3) + 1 / 2
    first_metrics = np.array(
        [3 / 4, 3 / 4, 3 / 4, (1 + 2 / 3 + 3 / 4) / 4, (3 + tail_dcg) / (6 + tail_dcg)]
    )
    np.testing.assert_allclose(list(metrics.micro.values()), (first_metrics + 0 + 1) / 3)
    np.testing.assert_allclose(list(metrics.macro.values()), (first_metrics / 2 + 1) / 2)
    np.testing.assert_allclose(
        metrics.curves["micro"][[1, 999]], [[1.25 / 3, 1.5 / 3], [1.75 / 3, 1.75 / 3]]
    )
    assert metrics.counts == {"queries": 3, "missing_queries": 2}
    with pytest.raises(UserError, match="one split at a time"):
        shrec17.score_lists([("000001", []), ("000005", [])], LABELS)


def test_shrec17_truncates_a_large_category_before_sorting():
    labels = {
        f"{i:06}": Shrec17Label("A", "common" if i < 1000 else "rare", "test") for i in range(1200)
    }
    metrics = shrec17.score_lists([("001100", list(labels)[::-1])], labels)
    assert metrics.micro["recall"] == 1
    assert metrics.micro["ndcg"] > 1.4


def test_two_stage_ranking_stays_within_the_predicted_category():
    descriptors = np.array([[0.0], [0.1], [5], [2], [0]])
    lists = {
        query: rows.tolist()
        for query, rows, _ in shrec17.rank_in_two_stages(list("abaaa"), descriptors)
    }
    assert (lists[0], lists[1], lists[4]) == ([0, 4, 3, 2], [1], [4, 0, 3, 2])
    assert {
        len(rows) for _, rows, _ in shrec17.rank_in_two_stages(["a"] * 1001, np.zeros((1001, 1)))
    } == {1000}


def test_retrieval_scores_list_files_and_plots_other_methods(tmp_path):
    rows = "".join(
        f"{shape_id},{label.category},{label.subcategory},{label.split}\n"
        for shape_id, label in LABELS.items()
    )
    (tmp_path / "all.csv").write_text("id,synsetId,subSynsetId,split\n" + rows)
    list_directory = tmp_path / "=method" / "test_normal"
    list_directory.mkdir(parents=True)
    (list_directory / "000001").write_bytes(b"\xef\xbb\xbf000001 0.0\r\n000004\t0.5\r\n\r\n6\r\n")
    (list_directory / ".DS_Store").write_bytes(b"\0")
    flags = ["retrieval", "--labels", tmp_path / "all.csv", "--json", "--lists"]
    result = invoke_cli(*flags, list_directory, "--out", tmp_path / "first")
    assert (result["micro"]["precision"], result["micro"]["recall"]) == (pytest.approx(2 / 3), 0.5)
    assert (tmp_path / "first/pr_micro.csv").read_text().splitlines()[1] == "0.25,1.0,'=method"
    assert (
        invoke_cli(
            *flags,
            list_directory.parent,
            "--out",
            tmp_path / "second",
            "--compare",
            tmp_path / "first",
        )
        == result
    )
    assert (tmp_path / "second/pr_macro.png").read_bytes() != (
        tmp_path / "first/pr_macro.png"
    ).read_bytes()
