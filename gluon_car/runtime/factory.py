"""Selection of the inference engine for a device."""

from gluon_car.base.cuda import parse_device
from gluon_car.runtime.engine import Engine
from gluon_car.runtime.onnxruntime_engine import OnnxRuntimeEngine
from gluon_car.runtime.openvino_engine import OpenVinoEngine
from gluon_car.store.model_file import StoredModel


def create_engine(device: str, model: StoredModel) -> Engine:
    """Return an engine for `model`: ONNX Runtime if `device` is a GPU, otherwise OpenVINO."""
    if parse_device(device).kind == "gpu":
        return OnnxRuntimeEngine(model, device)
    return OpenVinoEngine(model)
