"""Inference with the Gluon blocks: the reference for the other engines, on a CPU or a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.data.sampling import stack_views
from gluon_car.models.mxnet_compat import MXNET_LOCK, mx, resolve_contexts
from gluon_car.models.serialization import build_network
from gluon_car.runtime.classifier import ShapeClassifier
from gluon_car.runtime.engine import Engine, ModelOutput
from gluon_car.store.model_file import StoredModel, read_safetensors_model

_GPU_BATCH_SIZE = 4


class GluonEngine(Engine):
    """Runs `model` in float32 on `device`, which must name a single device."""

    name, precision = "gluon", "float32"

    def __init__(self, model: StoredModel, device: str) -> None:
        self._context, *extra_contexts = resolve_contexts(device, "device")
        require(
            not extra_contexts,
            t"{Option('device')} must name a single device for inference, got {device!r}",
        )
        self._network = build_network(model, "the model", self._context)
        self._network.hybridize(static_alloc=True, static_shape=True)

    def infer(self, views: np.ndarray, expected_count: int = 1) -> ModelOutput:
        return self._run_batch([views])[0]

    def run(self, view_sets: Iterable[np.ndarray], expected_count: int) -> Iterator[ModelOutput]:
        # One shape's views already saturate a CPU's cores and caches.
        batch_size = _GPU_BATCH_SIZE if self._context.device_type == "gpu" else 1
        for batch in batched(view_sets, batch_size, strict=False):
            yield from self._run_batch(batch)

    def _run_batch(self, view_sets: Sequence[np.ndarray]) -> list[ModelOutput]:
        with MXNET_LOCK:
            outputs = self._network(mx.nd.array(stack_views(view_sets), self._context))
            arrays = [output.asnumpy() for output in outputs]
        return list(map(ModelOutput, *arrays, strict=True))


def load_gluon_classifier(path: Path, device: str) -> ShapeClassifier:
    """Load the safetensors model at `path` as a classifier that runs on Gluon, on `device`."""
    stored_model = read_safetensors_model(path)
    return ShapeClassifier(path, stored_model, GluonEngine(stored_model, device))
