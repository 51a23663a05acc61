"""A graph rewrite that adapts the CAR block's k-nearest-neighbour search to OpenVINO's kernels.

OpenVINO's TopK is scalar along the last axis and vectorized along any other, so the score matrix is
transposed to have one column per query. Queries are processed one view at a time, so that their
scores fit in a core's cache.

Shapes: M views, P regions per view, C channels.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from gluon_car.runtime.openvino_core import has_vnni, ov
from gluon_car.runtime.quantization import fake_quantize

ops = ov.opset13
type Node = Any
type Scorer = Callable[[Node], Node]  # one view's queries (1, P, C) -> scores (1, M P, P)
# With fewer regions per view, the queries of all views are scored together, in floating point.
_MIN_REGIONS_FOR_BLOCKING = 100


def rewrite_knn_searches(graph: Any, int8: bool) -> None:
    """Rewrite the neighbour searches of `graph`, whose batch size is 1, in place.

    With `int8` the features are quantized. Otherwise the neighbours are unchanged.
    """
    view_count = graph.input().shape[1]
    get_scorer = cache(partial(_create_int8_scorer, view_count) if int8 else _create_float_scorer)
    for top_k in [node for node in graph.get_ordered_ops() if node.get_type_name() == "TopK"]:
        scores, k = top_k.input_value(0), top_k.output(0).shape[-1]
        if len(scores.shape) != 3 or top_k.output(0).get_target_inputs():
            continue
        _, query_count, key_count = scores.shape
        if scores.get_node().get_type_name() != "MatMul":
            indices = _select_top_k(_transpose_matrices(scores), k)
        else:
            queries, keys = scores.get_node().input_values()
            if key_count >= _MIN_REGIONS_FOR_BLOCKING * view_count:
                view_queries = ops.split(queries, 1, query_count * view_count // key_count)
                score_blocks = list(map(get_scorer(keys), view_queries.outputs()))
            else:
                score_blocks = [_create_float_scorer(keys)(queries)]
            select_top_k = (
                partial(_select_top_k_in_two_passes, layer_count=view_count)
                if key_count >= k * view_count
                else _select_top_k
            )
            indices = ops.concat([select_top_k(block, k) for block in score_blocks], 2)
        indices = ops.convert(_transpose_matrices(indices), top_k.output(1).element_type)
        top_k.output(1).replace(indices.output(0))


def _create_float_scorer(keys: Node) -> Scorer:
    return lambda queries: ops.matmul(keys, queries, True, True)


def _create_int8_scorer(view_count: int, keys: Node) -> Scorer:
    """Return a scorer against `keys` that multiplies the feature columns in int8.

    The features follow a ReLU, so they scale to [0, 1]. The last 1 + `view_count` columns, which
    hold the norm and the view mask, stay in floating point.
    """

    def split_columns(rows: Node) -> list[Node]:
        return ops.variadic_split(rows, 2, [-1, 1 + view_count]).outputs()

    key_features, key_offsets = split_columns(_transpose_matrices(keys))
    max_value = ops.maximum(ops.reduce_max(key_features, [0, 1, 2], True), np.float32(1e-6))
    key_features = fake_quantize(ops.divide(key_features, max_value), 0, 1, 256)
    key_offsets = ops.divide(key_offsets, max_value * max_value)
    # Without VNNI the queries get 6 bits, so that no 16-bit sum overflows.
    query_limit = 1 if has_vnni() else 2

    def compute_scores(queries: Node) -> Node:
        features, view_codes = split_columns(queries)
        features = fake_quantize(
            ops.divide(features, max_value), -query_limit * 128 / 127, query_limit, 256
        )
        view_code = ops.gather(view_codes, [0], 1)  # equal for all queries of a view
        products = ops.matmul(key_features, features, False, True)
        return products + ops.matmul(key_offsets, view_code, False, True)

    return compute_scores


def _select_top_k_in_two_passes(scores: Node, k: int, layer_count: int) -> Node:
    """Return the same indices as `_select_top_k(scores, k)`, from two smaller selections.

    Each column is reshaped to `layer_count` layers. The column's top k scores lie at the k
    positions whose maxima over the layers are largest.
    """
    _, key_count, query_count = scores.shape
    layers = ops.reshape(scores, [layer_count, -1, query_count], False)
    positions = _select_top_k(ops.reduce_max(layers, [0], True), k)  # (1, k, P)
    candidates = ops.gather_elements(
        layers, ops.broadcast(positions, [layer_count, k, query_count]), 1
    )
    layer_offsets = np.arange(0, key_count, key_count // layer_count, dtype=np.int32)
    indices = ops.add(positions, layer_offsets[:, None, None])
    candidates = ops.reshape(candidates, [1, -1, query_count], False)
    indices = ops.reshape(indices, [1, -1, query_count], False)
    return ops.gather_elements(indices, _select_top_k(candidates, k), 1)


def _select_top_k(scores: Node, k: int) -> Node:
    """Return the row indices (1, k, Q) of the `k` largest `scores` in each of Q columns."""
    return ops.topk(scores, np.int32(k), 1, "max", "value", "i32").output(1)


def _transpose_matrices(matrices: Node) -> Node:
    return ops.transpose(matrices, [0, 2, 1])
