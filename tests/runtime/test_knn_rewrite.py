"""The rewritten neighbour search in OpenVINO, against brute-force distances."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gluon_car import mx
from gluon_car.models.car import NeighborSearch
from gluon_car.models.onnx_export import convert_to_onnx
from gluon_car.runtime.knn_rewrite import rewrite_knn_searches
from gluon_car.runtime.openvino_core import get_compile_options, get_core, read_graph

CHANNEL_COUNT, K1, K2 = 32, 2, 8


class SearchBlock(mx.gluon.HybridBlock):
    def __init__(self, view_count):
        super().__init__()
        self.search = NeighborSearch(CHANNEL_COUNT, view_count, K1, K2, 2)
        self.initialize()

    def get_named_parameters(self):
        return {}

    def hybrid_forward(self, F, features):
        rows = F.squeeze(features.reshape((-1, 1, 0, 0)), axis=1)
        return (F.cast(self.search(rows), "float32"),)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("view_count", "region_count"), [(3, 4), (4, 16), (5, 100)])
def test_rewritten_search_finds_the_nearest_regions(view_count, region_count, int8):
    onnx_model = convert_to_onnx(
        SearchBlock(view_count), (view_count, region_count, CHANNEL_COUNT), ("neighbours",)
    )
    graph = read_graph(onnx_model.SerializeToString())
    rewrite_knn_searches(graph, int8)
    rows = 7 * np.random.default_rng(0).random(
        (view_count * region_count, CHANNEL_COUNT), np.float32
    )
    compiled = get_core().compile_model(graph, "CPU", get_compile_options("float32", "LATENCY"))
    neighbors = (
        compiled(rows.reshape(1, view_count, region_count, -1))[0]
        .reshape(len(rows), -1)
        .astype(int)
    )

    distances, view_indices = cdist(rows, rows), np.arange(len(rows)) // region_count
    np.fill_diagonal(distances, np.inf)
    is_same_view = view_indices[:, None] == view_indices
    for is_candidate, selected in (
        (is_same_view, neighbors[:, :K1]),
        (~is_same_view, neighbors[:, K1:]),
    ):
        masked_distances = np.where(is_candidate, distances, np.inf)
        # A quantization step of 1/127 or 1/63 can swap regions at nearly equal distances.
        np.testing.assert_allclose(
            np.take_along_axis(masked_distances, selected, 1),
            np.sort(masked_distances)[:, : selected.shape[1]],
            rtol=0.03 if int8 else 1e-5,
        )
    assert all(len(set(row)) == K1 + K2 for row in neighbors.tolist())
