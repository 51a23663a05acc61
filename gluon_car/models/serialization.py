"""Convert between Gluon networks and model files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.errors import require
from gluon_car.base.progress import print_notice
from gluon_car.models.mxnet_compat import MXNET_LOCK, mx
from gluon_car.models.network import MultiViewNet
from gluon_car.models.onnx_export import ExportError, export_network
from gluon_car.store.model_file import ModelInfo, StoredModel, read_safetensors_model, write_model


def save_model(
    path: Path,
    info: ModelInfo,
    weights: dict[str, np.ndarray],
    extras: dict[str, np.ndarray] | None = None,
) -> None:
    """Write a model file with `weights`, the auxiliary arrays in `extras`, and the ONNX graph.

    If the graph fails verification, prints a notice and writes `path` without the graph. Such a
    file runs only on the Gluon engine.
    """
    model = StoredModel(info, weights, extras=extras or {})
    try:
        model = attach_onnx_graph(model, path)
    except ExportError as error:
        print_notice(f"{path} is saved without its graph: {error}")
    write_model(path, model)


def attach_onnx_graph(model: StoredModel, name: object) -> StoredModel:
    """Return a copy of `model` with a newly exported graph. `name` identifies it in errors."""
    with MXNET_LOCK:
        return replace(model, graph=export_network(build_network(model, name), model.info))


def load_network(path: str | Path, device: Any = None) -> MultiViewNet:
    """Load the model file at `path` as an unhybridized Gluon block.

    `device` is an MXNet context, by default the CPU. Raises UserError if the file is invalid.
    """
    return build_network(read_safetensors_model(Path(path)), path, device)


def build_network(model: StoredModel, name: object, device: Any = None) -> MultiViewNet:
    """Return `model` as a Gluon block on the context `device`. `name` identifies it in errors."""
    info, view_settings = model.info, model.info.views
    with MXNET_LOCK:
        network = MultiViewNet(
            info.architecture, len(info.classes), view_settings.views, view_settings.image_size
        )
        expected_names, actual_names = set(network.get_named_parameters()), set(model.weights)
        require(
            actual_names == expected_names,
            f"{name} is corrupt: its architecture has {len(expected_names)} weights, of which "
            f"{len(expected_names - actual_names)} are missing, and the file has "
            f"{len(actual_names - expected_names)} unexpected ones",
        )
        weights = {
            key: weight.astype(np.float32, copy=False) for key, weight in model.weights.items()
        }
        network.initialize_weights(weights, [device or mx.cpu()])
    return network
