"""The model file: weights, settings and an ONNX graph, as safetensors or as an ONNX export.

Training writes it and inference reads it, so inference does not depend on MXNet. In a safetensors
file the graph has no weight data, so that the weights are stored only once.
"""

import base64
import hashlib
import json
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.data.selection import Selection
from gluon_car.rendering.settings import ViewSettings
from gluon_car.store.architecture import Architecture, CAROptions
from gluon_car.store.safetensors_io import (
    create_metadata,
    get_description,
    read_tensor_file,
    write_tensor_file,
)

MODEL_FILE_NAME = "model.safetensors"
NEIGHBOR_TENSOR_NAME = "neighbours"  # the last CAR block's neighbour indices, in the graph
# Weight names contain no slash, so these cannot collide with them.
_GRAPH_KEY, _EXTRA_PREFIX = "graph/onnx", "extra/"


@dataclass(frozen=True)
class ModelInfo:
    """The metadata that is stored with a model's weights. The field names are its JSON keys."""

    architecture: Architecture
    views: ViewSettings
    classes: tuple[str, ...]
    selection: Selection = field(default_factory=Selection)
    precision: str = "float32"  # the fastest precision that passed calibration
    ranges: dict[str, list[float]] = field(default_factory=dict)  # activation ranges, for int8
    about: dict[str, Any] = field(default_factory=dict)  # training provenance

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"architecture": self.architecture.to_dict()})

    @staticmethod
    def from_json(text: str, source_name: object) -> ModelInfo:
        """Parse `text` from `to_json`. Raises UserError, naming `source_name`, if it is invalid."""
        try:
            values = json.loads(text)
            car_options = CAROptions(**values["architecture"].pop("car"))
            return ModelInfo(
                Architecture(**values["architecture"], car=car_options),
                ViewSettings(**values["views"]),
                tuple(values["classes"]),
                Selection(**values["selection"]),
                values["precision"],
                values["ranges"],
                values["about"],
            )
        except (ValueError, LookupError, TypeError, AttributeError, UserError) as error:
            cause = error.message if isinstance(error, UserError) else error
            raise UserError(t"{source_name} is corrupt: invalid settings ({cause})") from error


@dataclass(frozen=True, eq=False)
class StoredModel:
    """The contents of a model file."""

    info: ModelInfo
    weights: dict[str, np.ndarray]  # empty for an ONNX export, whose graph contains them
    graph: bytes = b""  # serialized ONNX without the data of `weights`; may be empty
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # OOD detector, split signatures
    exported_from: str = ""  # for an ONNX export, the identity of the source model

    @cached_property
    def identity(self) -> str:
        """A hash of the weights, architecture, view settings and classes, but not calibration."""
        if self.exported_from:
            return self.exported_from
        settings = [self.info.architecture.to_dict(), asdict(self.info.views), self.info.classes]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for name, weight in sorted(self.weights.items()):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(weight).data)
        if not self.weights:
            digest.update(self.graph)
        return digest.hexdigest()[:32]

    @property
    def descriptor_size(self) -> int:
        """The length of the model's descriptors."""
        if "classifier.weight" in self.weights:
            return self.weights["classifier.weight"].shape[1]
        if self.info.architecture.has_only_built_in_parts:
            return self.info.architecture.get_channel_count(5)
        import onnx

        tensors = onnx.load_from_string(self.graph).graph.initializer
        return next(tensor.dims[1] for tensor in tensors if tensor.name == "classifier.weight")

    def require_graph(self) -> None:
        """Raise UserError if the model has no ONNX graph."""
        require(
            self.graph,
            f"the {self.info.architecture.model} model has no ONNX graph, which the engine needs",
            t"use {Option('engine', 'gluon')}",
        )

    def to_onnx(self) -> bytes:
        """Return the serialized ONNX model, including its weights."""
        return insert_weights(self.graph, self.weights) if self.weights else self.graph

    def to_float16(self) -> Self:
        """Return a copy whose weights of two or more dimensions are float16.

        Vectors keep their dtype: they are small, and BatchNorm statistics can overflow float16.
        """
        weights = {
            name: weight.astype(np.float16) if weight.ndim > 1 else weight
            for name, weight in self.weights.items()
        }
        return replace(self, weights=weights)


def strip_weights(onnx_model: bytes, weight_names: Container[str]) -> bytes:
    """Return `onnx_model` without the data of the initializers named in `weight_names`."""
    import onnx

    model = onnx.load_from_string(onnx_model)
    for tensor in model.graph.initializer:
        if tensor.name in weight_names:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    return model.SerializeToString()


def insert_weights(graph: bytes, weights: Mapping[str, np.ndarray]) -> bytes:
    """Return the serialized ONNX `graph` with `weights` as its float32 initializer data."""
    import onnx

    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.raw_data = weights[tensor.name].astype("<f4", copy=False).tobytes()
    return model.SerializeToString()


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_model(path: Path) -> StoredModel:
    """Read the safetensors model or ONNX export at `path`. Raises UserError if it is invalid."""
    if is_onnx(path):
        return _read_onnx_model(path, path)
    description, arrays = read_tensor_file(path, "model")
    graph = arrays.pop(_GRAPH_KEY).tobytes() if _GRAPH_KEY in arrays else b""
    extra_keys = [key for key in arrays if key.startswith(_EXTRA_PREFIX)]
    extras = {key.removeprefix(_EXTRA_PREFIX): arrays.pop(key) for key in extra_keys}
    return StoredModel(ModelInfo.from_json(description, path), arrays, graph, extras)


def read_model_info(path: Path, source_name: object = None) -> ModelInfo:
    """Return the metadata of the model at `path`. Errors name `source_name`, by default `path`."""
    source_name = source_name or path
    if is_onnx(path):
        return _read_onnx_model(path, source_name).info
    description, _ = read_tensor_file(path, "model", load_arrays=False, source_name=source_name)
    return ModelInfo.from_json(description, source_name)


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Return the weights of the safetensors model at `path`, as float32 arrays by name."""
    weights = read_safetensors_model(path).weights
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def read_safetensors_model(path: Path) -> StoredModel:
    """Read the safetensors model at `path`. Raises UserError if `path` is an ONNX export."""
    require(
        not is_onnx(path),
        f"expected a run directory or a .safetensors model file, got the ONNX export {path}",
    )
    return read_model(path)


def write_model(path: Path, model: StoredModel) -> None:
    """Write `model` atomically: as ONNX if `path` ends in .onnx, otherwise as safetensors."""
    if is_onnx(path):
        return write_bytes(path, _serialize_onnx_model(model))
    arrays = model.weights | {_EXTRA_PREFIX + name: array for name, array in model.extras.items()}
    if model.graph:
        arrays[_GRAPH_KEY] = np.frombuffer(model.graph, np.uint8)
    return write_tensor_file(path, "model", model.info.to_json(), arrays)


def _serialize_onnx_model(model: StoredModel) -> bytes:
    import onnx

    onnx_model = onnx.load_from_string(model.to_onnx())
    extras = base64.b64encode(safetensors.numpy.save(model.extras)).decode()
    metadata = create_metadata("onnx model", model.info.to_json())
    metadata |= {"identity": model.identity, "extras": extras}
    onnx.helper.set_model_props(onnx_model, metadata)
    return onnx_model.SerializeToString()


def _read_onnx_model(path: Path, source_name: object) -> StoredModel:
    import onnx
    from google.protobuf.message import DecodeError

    graph = path.read_bytes()
    try:
        metadata = {entry.key: entry.value for entry in onnx.load_from_string(graph).metadata_props}
        description = get_description(metadata, "onnx model", source_name)
        info = ModelInfo.from_json(description, source_name)
        serialized_extras = base64.b64decode(metadata.get("extras", ""))
        extras = safetensors.numpy.load(serialized_extras) if serialized_extras else {}
    except (DecodeError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{source_name} is corrupt, truncated or not an ONNX file ({error})"
        ) from error
    return StoredModel(info, {}, graph, extras, metadata.get("identity", ""))
