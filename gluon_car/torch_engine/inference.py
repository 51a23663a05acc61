"""The float32 PyTorch inference engine, which evaluates a run on the GPU that it trained on."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
import torch

from gluon_car.base.cuda import Device
from gluon_car.data.sampling import stack_views
from gluon_car.runtime.engine import Engine, ModelOutput
from gluon_car.store.model_file import StoredModel
from gluon_car.torch_engine.devices import configure_cudnn, to_torch_device, upload_array
from gluon_car.torch_engine.module import GraphModule

_BATCH_SIZE = 8


class TorchEngine(Engine):
    name, precision = "torch", "float32"

    def __init__(self, model: StoredModel, device: Device) -> None:
        self._device = to_torch_device(device)
        self._module = GraphModule(model.graph, model.weights).to(self._device).eval()

    def infer(self, views: np.ndarray, expected_count: int = 1) -> ModelOutput:
        return next(self.run([views], 1))

    def run(self, view_sets: Iterable[np.ndarray], expected_count: int) -> Iterator[ModelOutput]:
        for batch in batched(view_sets, _BATCH_SIZE, strict=False):
            with torch.no_grad(), configure_cudnn(should_autotune=False):
                outputs = self._module(upload_array(stack_views(batch, np.uint8), self._device))
            yield from map(ModelOutput, *(output.cpu().numpy() for output in outputs), strict=True)
