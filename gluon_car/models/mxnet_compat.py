"""Compatibility layer for MXNet 1.9.1 and GluonCV. Import both only through this module."""

import importlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from gluon_car.base import cuda
from gluon_car.base.concurrency import get_cpu_count
from gluon_car.base.system import hide_module, import_native
from gluon_car.models import mxnet_install

__all__ = ["gluon", "mx", "nn"]

mxnet_install.ensure_importable()

# MXNet is not thread-safe. Code that a user's threads can call must hold this lock.
MXNET_LOCK = threading.RLock()

# By default MXNet uses half of the cores.
os.environ.setdefault("OMP_NUM_THREADS", str(get_cpu_count()))
# cuDNN's autotuning allocates memory for every new batch size.
os.environ.setdefault("MXNET_CUDNN_AUTOTUNE_DEFAULT", "0")

# Importing MXNet reads these names, which NumPy 2 removed. Only `mx.np` wraps the functions.
_REMOVED_NUMPY_CONSTANTS = {
    "PZERO": 0.0, "NZERO": -0.0, "NINF": -np.inf, "PINF": np.inf, "Inf": np.inf,
    "NAN": np.nan, "NaN": np.nan,
}  # fmt: skip
_REMOVED_NUMPY_FUNCTIONS = (
    "alltrue", "sometrue", "in1d", "msort", "round_", "product", "trapz",
    "mirr", "npv", "pmt", "ppmt", "pv", "rate",
)  # fmt: skip


@contextmanager
def _patch_attributes(module: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Set `attributes` on `module` and suppress warnings until the block exits."""
    originals = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(originals)


def _create_numpy_stub(name: str) -> Any:
    def raise_not_implemented(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"numpy.{name} was removed from NumPy")

    return raise_not_implemented


cuda.load_libraries()
_NUMPY_STUBS = {name: _create_numpy_stub(name) for name in _REMOVED_NUMPY_FUNCTIONS}
with _patch_attributes(np, _REMOVED_NUMPY_CONSTANTS | _NUMPY_STUBS):
    mx: Any = import_native("mxnet")
gluon: Any = mx.gluon
nn: Any = gluon.nn

# MXNet identifies bfloat16 by this structured dtype, and has no string name for it.
_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


def import_gluoncv() -> ModuleType:
    """Import and return `gluoncv.model_zoo`.

    GluonCV raises if it finds torch 2, so torch is hidden. It swallows its own import errors, so
    OpenCV, which can fail for lack of libGL, is imported first. It also makes Pillow accept
    truncated images, so that setting is restored.
    """
    from PIL import ImageFile

    import_native("cv2")
    loads_truncated_images = ImageFile.LOAD_TRUNCATED_IMAGES
    with hide_module("torch"), warnings.catch_warnings(action="ignore"):
        model_zoo = importlib.import_module("gluoncv.model_zoo")
    ImageFile.LOAD_TRUNCATED_IMAGES = loads_truncated_images
    return model_zoo


def find_blocks(root: Any, block_type: type) -> list[Any]:
    """Return the instances of `block_type` among the block `root` and its descendants."""
    matches: list[Any] = []
    root.apply(lambda block: matches.append(block) if isinstance(block, block_type) else None)
    return matches


def get_named_parameters(block: Any) -> dict[str, Any]:
    """Return the non-constant parameters of `block` by attribute path, such as `mlp.fc2.weight`.

    Gluon's own parameter names depend on the order in which blocks were created.
    """
    return {
        name: parameter
        for name, parameter in block._collect_params_with_prefix().items()
        if not isinstance(parameter, gluon.Constant)
    }


def freeze_batchnorm_statistics(block: Any, is_frozen: bool = True) -> None:
    """Set whether each BatchNorm in `block` uses its running statistics in training mode too."""
    for batchnorm in find_blocks(block, nn.BatchNorm):
        batchnorm._kwargs["use_global_stats"] = is_frozen  # Gluon has no setter


def has_frozen_statistics(batchnorm: Any) -> bool:
    """Return whether `batchnorm` uses its running statistics in training mode too."""
    return batchnorm._kwargs["use_global_stats"]


def enable_bfloat16_convolutions(block: Any) -> None:
    """Run the 3 x 3 convolutions of `block` in bfloat16, with float32 weights and outputs.

    MXNet's own mixed precision does not train on a CPU, and its other bfloat16 operators are
    slower than their float32 versions. A layer with a bias, an activation or a subclass's own
    forward pass stays in float32.
    """

    def convolve_in_bfloat16(options: dict[str, Any], F: Any, inputs: Any, weight: Any) -> Any:
        inputs, weight = F.amp_cast(inputs, dtype=_BFLOAT16), F.amp_cast(weight, dtype=_BFLOAT16)
        return F.amp_cast(F.Convolution(inputs, weight, **options), dtype="float32")

    for convolution in find_blocks(block, nn.Conv2D):
        is_plain = type(convolution) is nn.Conv2D and convolution.bias is convolution.act is None
        if is_plain and convolution._kwargs["kernel"] == (3, 3):
            convolution.hybrid_forward = partial(convolve_in_bfloat16, convolution._kwargs)


@contextmanager
def patch_onnx_exporter(opset: int) -> Iterator[Any]:
    """Yield MXNet's ONNX exporter, patched for the installed onnx. All patches are undone on exit.

    The exporter reads `onnx.mapping`, which was removed. It writes nodes of `opset`, but labels
    and checks them as onnx's newest opset. It also copies weights through Python lists, which
    takes seconds.
    """
    import onnx

    numpy_dtypes = {
        tensor_type: onnx.helper.tensor_dtype_to_np_dtype(tensor_type)
        for tensor_type in onnx.helper.get_all_tensor_dtypes()
    }
    mapping = SimpleNamespace(
        TENSOR_TYPE_TO_NP_TYPE=numpy_dtypes,
        NP_TYPE_TO_TENSOR_TYPE={dtype: tensor_type for tensor_type, dtype in numpy_dtypes.items()},
    )
    exporter = mx.onnx.mx2onnx._export_onnx.MXNetGraph()
    converters = exporter.registry_[12]  # opset 13 falls back to these converters
    original_converter = converters["null"]

    def convert_variable(node: dict[str, Any], **context: Any) -> Any:
        if context["is_input"]:
            return original_converter(node, **context)
        array = context["weights"][node["name"]]
        context["initializer"].append(tensor := onnx.numpy_helper.from_array(array, node["name"]))
        value_info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, array.shape)
        return [value_info], (array.dtype,)

    converters["null"] = convert_variable
    checker = onnx.checker.DEFAULT_CONTEXT
    original_opsets, checker.opset_imports = checker.opset_imports, {"": opset}
    # The exporter logs each node through the root logger.
    original_disable_level = logging.root.manager.disable
    logging.disable(max(original_disable_level, logging.INFO))
    try:
        with (
            _patch_attributes(onnx, {"mapping": mapping}),
            _patch_attributes(onnx.defs, {"onnx_opset_version": lambda: opset}),
        ):
            yield exporter
    finally:
        logging.disable(original_disable_level)
        checker.opset_imports, converters["null"] = original_opsets, original_converter


def resolve_contexts(devices: str, option_name: str = "devices") -> list[Any]:
    """Return the MXNet contexts for `devices`, which is "auto" or a list such as "gpu0,gpu1".

    Raises UserError, which names `option_name`, if the list is invalid or a GPU is unusable.
    """
    contexts = []
    for device in cuda.parse_devices(devices, option_name):
        if device.kind == "auto":
            return [mx.gpu(cuda.choose_gpu())] if cuda.is_gpu_default() else [mx.cpu()]
        if device.kind == "gpu":
            cuda.require_mxnet_gpu(device.device_id, option_name)
        contexts.append(mx.Context(device.kind, device.device_id))
    return contexts
