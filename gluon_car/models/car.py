"""The correspondence-aware representation (CAR) module: equations 7 to 17 of the CAR-Net paper.

`CAR.hybrid_forward` has equations 7 to 10, and `CAR._encode_correspondences` 11 to 17.
`NeighborSearch` implements equation 8. `layers` defines the letters in array shapes; K = K1 + K2
is the number of neighbors of a region.
"""

from typing import Any

import numpy as np

from gluon_car.models.layers import (
    NamedSequential,
    Tensor,
    create_pointwise_conv,
    create_zero_gamma_batchnorm,
    group_by_shape,
    group_by_view,
    set_node_prefix,
    to_channels_first,
    to_channels_last,
    to_feature_map,
    to_regions,
)
from gluon_car.models.mxnet_compat import gluon, mx, nn
from gluon_car.rendering.cameras import compute_viewpoints
from gluon_car.store.architecture import CAROptions

_PAPER_OPTIONS = CAROptions()
_COORDINATE_COUNT = 5  # the viewpoint vector v, and the position h, w within the view
_MASKED_SCORE = -1e30  # added to a score to exclude that candidate from the top k


class CAR(gluon.HybridBlock):
    """The CAR module. Input and output are (B M, C, H, W), for any B, H and W.

    A newly initialized block is the identity. The M views of each shape must be contiguous along
    the first axis, in the order of `cameras`.

    Args:
        channels: C.
        cameras: The view count of a standard rig, or unit viewpoint vectors (M, 3).
        options: The neighbor counts and the ablation switches. The defaults are the paper's.
        views_per_search: The number of query views in one block of the cross-view search. It
            bounds the memory of the score matrix, and does not change the result.
    """

    def __init__(
        self,
        channels: int,
        cameras: int | np.ndarray = 12,
        options: CAROptions = _PAPER_OPTIONS,
        views_per_search: int = 4,
    ) -> None:
        super().__init__()
        viewpoints = (
            compute_viewpoints(cameras) if isinstance(cameras, int) else np.asarray(cameras)
        )
        self.channels, self.view_count, self.options = channels, len(viewpoints), options
        self._neighbor_count = options.k1 + options.k2
        hidden_size1, hidden_size2 = channels // 4, channels // 2
        with self.name_scope():
            if _count_geometry_channels(options):
                self.cameras = self.params.get_constant("cameras", viewpoints.reshape(1, -1, 1, 3))
            self.search = NeighborSearch(
                channels, self.view_count, options.k1, options.k2, views_per_search
            )
            # The MLP's first layer is split by input, so that the source term is computed once
            # for all K neighbors. Each part has the MSRA variance of the unsplit layer.
            input_sizes = {
                "from_source": channels,
                "from_geometry": _count_geometry_channels(options),
                "from_neighbour": channels if options.descriptor == "with-neighbour" else 0,
            }
            for name, input_size in input_sizes.items():
                if input_size:
                    layer = create_pointwise_conv(
                        input_size, hidden_size1, use_bias=name == "from_source"
                    )
                    magnitude = 2 * input_size / sum(input_sizes.values())
                    layer.weight.init = mx.init.Xavier("gaussian", "in", magnitude)
                    setattr(self, name, layer)
            has_sigmoid = options.gate == "sigmoid"
            self.mlp = NamedSequential(
                relu1=nn.Activation("relu"),
                norm1=nn.BatchNorm(in_channels=hidden_size1),
                fc2=create_pointwise_conv(hidden_size1, hidden_size2),
                relu2=nn.Activation("relu"),
                norm2=nn.BatchNorm(in_channels=hidden_size2),
                fc3=create_pointwise_conv(hidden_size2, channels, use_bias=not has_sigmoid),
                **({} if has_sigmoid else {"relu3": nn.Activation("relu")}),
                norm3=nn.BatchNorm(in_channels=channels),
                **({"sigmoid": nn.Activation("sigmoid")} if has_sigmoid else {}),
            )
            self.output = NamedSequential(
                fc=create_pointwise_conv(channels, channels),
                relu=nn.Activation("relu"),
                norm=create_zero_gamma_batchnorm(channels),
            )

    def hybrid_forward(self, F: Any, feature_map: Tensor, cameras: Tensor = None) -> Tensor:
        # Equation 7: X has one row per region.
        grid = to_channels_last(feature_map)  # (B M, H, W, C)
        regions = grid.reshape((0, -1, self.channels))  # (B M, P, C)
        # Equation 8: I = kNN(X).
        neighbor_indices = self.search(regions)  # (B M, P, K)
        # Equation 9: Y = CE(X, I).
        encoded = self._encode_correspondences(
            F, feature_map, grid, regions, neighbor_indices, cameras
        )
        # Equation 10: X + Y.
        return feature_map + encoded

    def _encode_correspondences(
        self,
        F: Any,
        feature_map: Tensor,
        grid: Tensor,
        regions: Tensor,
        neighbor_indices: Tensor,
        cameras: Tensor,
    ) -> Tensor:
        """Return Y (B M, C, H, W), the output of the correspondence encoding (CE) layer.

        `feature_map`, `grid` and `regions` are X in the three layouts of `hybrid_forward`.
        """
        # Equation 11: f^j is row j of X.
        features = regions.reshape((-1, self.channels))  # (B M P, C)
        # Equation 12: each region has the coordinates (v^j, h^j, w^j).
        coordinates = None if cameras is None else self._compute_coordinates(F, grid, cameras)
        # Equation 13: the correspondences' features f^jk. Equation 14 gathers their coordinates.
        neighbor_features = F.take(features, neighbor_indices)  # (B M, P, K, C)
        # Equation 14: the descriptors d, multiplied by the MLP's first layer.
        projected = self._project_descriptors(
            F, feature_map, regions, coordinates, neighbor_indices
        )
        # Equation 15: q = MLP(d).
        gates = to_channels_last(self.mlp(projected))  # (B M, P, K, C)
        # Equation 16: y^jk = f^jk * q, element-wise.
        gated_features = self._apply_gates(F, neighbor_features, gates)
        # Equation 17: y^j = FC(max over k of y^jk).
        pooled = self._pool_neighbors(F, gated_features)  # (B M, P, 1, C)
        return self.output(to_feature_map(F, pooled, grid))

    def _compute_coordinates(self, F: Any, grid: Tensor, cameras: Tensor) -> Tensor:
        """Equation 12: return the coordinates (B, M, P, 5) of the regions in `grid` (B M, H, W, C).

        They are the region's viewpoint from `cameras` (1, M, 1, 3), then its row and column in [0,
        1].
        """
        zeros = F.zeros_like(F.slice_axis(F.stop_gradient(grid), axis=3, begin=0, end=1))
        positions = []
        for axis, broadcast_shape in ((1, (1, -1, 1, 1)), (2, (1, 1, -1, 1))):
            indices = F.contrib.arange_like(zeros, axis=axis)
            max_index = F.clip(F.max(indices, axis=0, keepdims=True), 1, 1e9)
            normalized = F.broadcast_div(indices, max_index).reshape(broadcast_shape)
            positions.append(F.broadcast_add(zeros, normalized))
        viewpoints = F.broadcast_add(group_by_view(zeros, self.view_count, 1), cameras)
        view_positions = group_by_view(F.concat(*positions, dim=3), self.view_count, 2)
        return F.concat(viewpoints, view_positions, dim=3)

    def _project_descriptors(
        self,
        F: Any,
        feature_map: Tensor,
        regions: Tensor,
        coordinates: Tensor,
        neighbor_indices: Tensor,
    ) -> Tensor:
        """Equation 14: return the MLP's first layer applied to the descriptors, (B M, C/4, P, K).

        A descriptor has a region's features from `feature_map`, and geometry terms from the
        `coordinates` (B, M, P, 5) of the region and of one of its `neighbor_indices` (B M, P, K).
        `coordinates` is None if there are no such terms. `regions` is `feature_map` as (B M, P, C).
        """
        hidden_size = self.channels // 4
        source_indices = F.stop_gradient(
            F.broadcast_axis(_enumerate_regions(F, regions), axis=2, size=self._neighbor_count)
        )

        def project_and_gather(layer: Any, indices: Tensor) -> Tensor:
            projected_regions = to_regions(layer(feature_map), hidden_size)
            return to_channels_first(_gather_rows(F, projected_regions, hidden_size, indices))

        projected = project_and_gather(self.from_source, source_indices)
        if coordinates is not None:
            source_coordinates = _gather_rows(F, coordinates, _COORDINATE_COUNT, source_indices)
            neighbor_coordinates = _gather_rows(F, coordinates, _COORDINATE_COUNT, neighbor_indices)
            terms = self._compute_geometry_terms(F, source_coordinates, neighbor_coordinates)
            geometry = to_channels_first(F.concat(*terms, dim=3))
            projected = projected + self.from_geometry(F.stop_gradient(geometry))
        if self.options.descriptor == "with-neighbour":
            projected = projected + project_and_gather(self.from_neighbour, neighbor_indices)
        return projected

    def _compute_geometry_terms(
        self, F: Any, source_coordinates: Tensor, neighbor_coordinates: Tensor
    ) -> list[Tensor]:
        """Equation 14: return the enabled viewpoint and position terms, each (B M, P, K, 1 to 3).

        `source_coordinates` and `neighbor_coordinates` (B M, P, K, 5) are those of equation 12.
        """
        options = self.options

        def compute_terms(begin: int, end: int) -> list[Tensor]:
            neighbor = F.slice_axis(neighbor_coordinates, axis=3, begin=begin, end=end)
            source = F.slice_axis(source_coordinates, axis=3, begin=begin, end=end)
            return [neighbor, source] if options.descriptor == "absolute" else [neighbor - source]

        terms = []
        if options.viewpoint_terms:
            terms += compute_terms(0, 3)
            if options.descriptor in ("relative", "with-neighbour"):
                terms.append(F.sum(F.square(terms[0]), axis=3, keepdims=True))
        if options.position_terms:
            terms += compute_terms(3, 5)
        return terms

    def _apply_gates(self, F: Any, features: Tensor, gates: Tensor) -> Tensor:
        """Equation 16: return `features` times `gates`, all (B M, P, K, C)."""
        # OpenVINO multiplies 2-D operands in place, but converts the layout of 4-D ones.
        matrix_shape = (-1, self._neighbor_count * self.channels)
        product = features.reshape(matrix_shape) * gates.reshape(matrix_shape)
        return F.reshape_like(product, features)

    def _pool_neighbors(self, F: Any, gated_features: Tensor) -> Tensor:
        """Equation 17: pool `gated_features` (B M, P, K, C) over the K neighbors."""
        # Pooling is faster than `max`, which also gives the full gradient to every tied element.
        pool_type = "max" if self.options.pooling == "max" else "avg"
        pooled = F.Pooling(gated_features, kernel=(self._neighbor_count, 1), pool_type=pool_type)
        return pooled * self._neighbor_count if self.options.pooling == "sum" else pooled


@set_node_prefix("neighboursearch")
class NeighborSearch(gluon.HybridBlock):
    """Equation 8: maps region features (B M, P, C) to int32 neighbor indices (B M, P, K1 + K2).

    An index counts over all B M P regions. The `k1` neighbors in the query's own view come first,
    then the `k2` in the shape's other views; each group is sorted by increasing L2 distance.

    For a query a and a key b, -|a - b|^2 / 2 = a.b - |b|^2 / 2 + a term that depends only on a.
    One matrix product of augmented rows therefore ranks the keys. M further columns mask the
    query's own view. `views_per_search` query views are scored at a time, to bound the memory.
    """

    def __init__(
        self, channels: int, view_count: int, k1: int, k2: int, views_per_search: int
    ) -> None:
        super().__init__()
        self.channels, self.view_count, self.k1, self.k2 = channels, view_count, k1, k2
        self.views_per_search = views_per_search
        one_hot_views = np.eye(view_count, view_count + 1, 1).reshape(1, view_count, 1, -1)
        first_column = np.eye(view_count + 1, 1)
        with self.name_scope():
            # A query's 1 + M extra columns: 1, then its view, one-hot.
            self.view_code = self.params.get_constant("view_code", one_hot_views + first_column.T)
            if k2:
                # A key's last M columns: `_MASKED_SCORE` at its own view.
                self.barrier = self.params.get_constant("barrier", one_hot_views * _MASKED_SCORE)
            # Maps a key's squared features to its first extra column, -|b|^2 / 2.
            self.halves = self.params.get_constant("halves", first_column * np.full(channels, -0.5))

    def hybrid_forward(
        self, F: Any, regions: Tensor, view_code: Tensor, halves: Tensor, barrier: Tensor = None
    ) -> Tensor:
        regions, extra_column_count = F.stop_gradient(regions), self.view_count + 1
        # A matrix product sums the squares several times faster than `sum` does.
        norm_columns = F.FullyConnected(
            F.square(regions), halves, no_bias=True, num_hidden=extra_column_count, flatten=False
        )

        def append_columns(columns: Tensor, per_view_offsets: Tensor) -> Tensor:
            columns = group_by_view(columns, self.view_count, extra_column_count)
            columns = F.reshape_like(F.broadcast_add(columns, per_view_offsets), norm_columns)
            return F.concat(regions, columns, dim=2)  # (B M, P, C + 1 + M)

        queries = append_columns(F.zeros_like(norm_columns), view_code)
        region_indices = _enumerate_regions(F, regions)
        neighbor_indices = []
        if self.k1:
            keys = F.concat(regions, norm_columns, dim=2)
            neighbor_indices.append(self._search_same_view(F, queries, keys, region_indices))
        if self.k2:
            keys = append_columns(norm_columns, barrier)
            neighbor_indices.append(self._search_other_views(F, queries, keys, region_indices))
        return F.stop_gradient(F.concat(*neighbor_indices, dim=2))

    def _search_same_view(
        self, F: Any, queries: Tensor, keys: Tensor, region_indices: Tensor
    ) -> Tensor:
        """Return the indices (B M, P, K1) of each query's nearest other regions in its own view.

        `queries` and `keys` are the augmented rows (B M, P, C + 1 + M), and `region_indices`
        (B M, P, 1) is the flat index of each row.
        """
        positions = F.contrib.arange_like(queries, axis=1)
        diagonal = F.broadcast_equal(positions.reshape((1, -1, 1)), positions.reshape((1, 1, -1)))
        scores = F.batch_dot(queries, keys, transpose_b=True)
        scores = F.broadcast_add(scores, diagonal * _MASKED_SCORE)
        local_indices = F.topk(scores, axis=2, k=self.k1, dtype="int32")
        view_offsets = F.slice_axis(region_indices, axis=1, begin=0, end=1)
        return F.broadcast_add(local_indices, view_offsets)

    def _search_other_views(
        self, F: Any, queries: Tensor, keys: Tensor, region_indices: Tensor
    ) -> Tensor:
        """Return the indices (B M, P, K2) of each query's nearest regions in the other views.

        `queries`, `keys` and `region_indices` are as in `_search_same_view`.
        """
        view_count, column_count = self.view_count, self.channels + 1 + self.view_count
        queries = group_by_view(queries, view_count, column_count)
        keys = group_by_shape(keys, view_count, column_count)
        index_blocks = []
        for begin in range(0, view_count, self.views_per_search):
            end = min(begin + self.views_per_search, view_count)
            query_block = F.slice_axis(queries, axis=1, begin=begin, end=end)
            scores = F.batch_dot(query_block.reshape((0, -1, column_count)), keys, transpose_b=True)
            index_blocks.append(F.topk(scores, axis=2, k=self.k2, dtype="int32"))
        local_indices = F.concat(*index_blocks, dim=1)  # (B, M P, K2), counted within the shape
        shape_offsets = F.slice_axis(
            group_by_shape(region_indices, view_count, 1), axis=1, begin=0, end=1
        )
        indices = F.broadcast_add(local_indices, shape_offsets)
        indices = indices.reshape((0, view_count, -1, self.k2))
        return indices.reshape((-1, 1, 0, self.k2)).reshape((0, -1, self.k2))


def _enumerate_regions(F: Any, regions: Tensor) -> Tensor:
    """Return the flat index (B M, P, 1) of each row of `regions` (B M, P, C).

    The indices are int32, which stays exact under bfloat16.
    """
    return F.cast(F.contrib.arange_like(F.slice_axis(regions, axis=2, begin=0, end=1)), "int32")


def _gather_rows(F: Any, table: Tensor, column_count: int, indices: Tensor) -> Tensor:
    """Return the rows of `table` at `indices` (B M, P, K), as (B M, P, K, `column_count`)."""
    return F.take(table.reshape((-1, column_count)), indices)


def _count_geometry_channels(options: CAROptions) -> int:
    """Return the channel count of the viewpoint and position terms that `options` enable."""
    sizes_by_descriptor = {"absolute": (6, 4), "no-distance": (3, 2)}
    viewpoint_size, position_size = sizes_by_descriptor.get(options.descriptor, (4, 2))
    return viewpoint_size * options.viewpoint_terms + position_size * options.position_terms
