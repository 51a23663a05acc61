"""Model files of earlier format versions. They are upgraded in memory and never rewritten.

Version 1 differs from the current format as follows:

- A safetensors file has no ONNX graph. `ensure_graph` adds one.
- Neither kind of file has extra arrays, so `StoredModel.extras` is empty: there is no
  out-of-distribution detector, and there are no signatures of the training shapes.
- An ONNX export records no identity, so `StoredModel.identity` hashes its graph.
"""

from collections.abc import Callable
from dataclasses import replace

from gluon_car.base.cache import get_or_create_bytes
from gluon_car.store.model_file import StoredModel

_EXPORT_VERSION = 1  # part of the cache key: increment it when the exporter's output changes


def ensure_graph(model: StoredModel, export_graph: Callable[[], bytes]) -> StoredModel:
    """Return `model` with an ONNX graph.

    If it has none, `export_graph` is called once and its result is cached by the model's identity.
    """
    if model.graph:
        return model
    graph = get_or_create_bytes("models", [_EXPORT_VERSION, model.identity], export_graph)
    return replace(model, graph=graph)
