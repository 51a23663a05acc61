"""Loading of a saved model as a PyTorch module."""

from pathlib import Path
from typing import TYPE_CHECKING

from gluon_car.api.models import load_model_with_graph
from gluon_car.base.errors import require
from gluon_car.runtime.constants import DEFAULT_MODEL
from gluon_car.torch_engine import require_torch

if TYPE_CHECKING:
    from gluon_car.torch_engine.module import GraphModule


def load_torch_module(params: str | Path = DEFAULT_MODEL) -> GraphModule:
    """Return the model `params` as a `torch.nn.Module`, on the CPU and in evaluation mode.

    The module maps views (B, M, 1 or 3, S, S) from 0 to 255, as `render` returns them, to logits
    (B, classes) and descriptors (B, C). After `.train()`, dropout and BatchNorm act as in Gluon.
    Raises UserError if PyTorch is not installed, or if `params` is an ONNX export.
    """
    require_torch()
    from gluon_car.torch_engine.module import GraphModule

    model = load_model_with_graph(params)
    require(
        model.weights,
        f"{params} is an ONNX export, expected a model with named weights",
        "pass its run directory or its .safetensors file",
    )
    return GraphModule(model.graph, model.weights).eval()
