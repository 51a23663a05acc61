"""The region correspondences of a CAR-Net's last CAR block, computed from its ONNX graph."""

import hashlib
from typing import Any

import numpy as np

from gluon_car.base.errors import require
from gluon_car.data.sampling import stack_views
from gluon_car.runtime.compiled_graph import CompiledGraph
from gluon_car.runtime.openvino_core import ov, read_graph
from gluon_car.store.model_file import NEIGHBOR_TENSOR_NAME, StoredModel


class CorrespondenceFinder:
    """Computes each region's neighbours in the last CAR block of `model`.

    Raises UserError if `model` is not a CAR-Net.
    """

    def __init__(self, model: StoredModel) -> None:
        model_type = model.info.architecture.model
        require(model_type == "carnet", f"a {model_type} model has no CAR block, expected a carnet")
        self._model = model
        cache_key = [NEIGHBOR_TENSOR_NAME, model.identity, hashlib.sha256(model.graph).hexdigest()]
        self._graph = CompiledGraph(cache_key, self._build_neighbor_graph, "float32")

    def find_neighbors(self, views: np.ndarray) -> np.ndarray:
        """Return the view, row and column (M, H, W, K, 3) of each region's K neighbours.

        `views` is M images (M, channel, height, width), and the feature map has H x W regions. The
        neighbours in the region's own view come first, and each group is sorted by distance.
        """
        (indices,) = self._graph.infer(stack_views([views]))
        map_size = round(indices.shape[1] ** 0.5)
        grid_shape = (len(views), map_size, map_size)
        return np.stack(np.unravel_index(indices.reshape(*grid_shape, -1), grid_shape), axis=-1)

    def _build_neighbor_graph(self, _precision: str) -> Any:
        graph = read_graph(self._model.to_onnx())
        outputs = [
            output
            for node in graph.get_ops()
            for output in node.outputs()
            if NEIGHBOR_TENSOR_NAME in output.get_names()
        ]
        require(
            outputs,
            f"the ONNX graph has no tensor named {NEIGHBOR_TENSOR_NAME!r}, "
            "expected the neighbour indices of its last CAR block",
            "export the model again",
        )
        return ov.Model(outputs, graph.get_parameters())
