"""Loading a trained model on an inference engine, and exporting it."""

from dataclasses import replace
from pathlib import Path

from gluon_car.base import cuda
from gluon_car.base.atomic_write import validate_output_path
from gluon_car.base.errors import UserError, require, require_choice
from gluon_car.base.messages import Command, Option
from gluon_car.base.progress import print_notice
from gluon_car.models import mxnet_install
from gluon_car.runtime import onnxruntime_engine
from gluon_car.runtime.classifier import ShapeClassifier
from gluon_car.runtime.constants import DEFAULT_MODEL, ENGINES, PRECISIONS
from gluon_car.runtime.engine import Engine
from gluon_car.shapes import Shape
from gluon_car.store.migrations import ensure_graph
from gluon_car.store.model_file import (
    StoredModel,
    is_onnx,
    read_model,
    read_safetensors_model,
    write_model,
)
from gluon_car.store.registry import resolve_model_path


class Model(ShapeClassifier):
    """A trained model on an inference engine. `classify` labels a shape, and `embed` encodes it.

    Args:
        params: A run directory, a `.safetensors` or `.onnx` file, a URL, "hf:owner/repository",
            or the name of a bundled model.
        engine: "openvino" (CPU only), "onnxruntime", "gluon" (needs MXNet), or "auto", which
            selects OpenVINO on a CPU, and on a GPU the engine that has a GPU build installed.
        precision: "int8", "bfloat16", "float32", or "auto" for the model's calibrated precision.
            Only OpenVINO supports int8 and bfloat16, and only where they match float32.
        device: "cpu", a GPU such as "gpu0", or "auto".
        up: The up axis of the input files, such as "y" or "z". By default, the model's setting.

    Raises:
        UserError: The model cannot be found or read, or the options are invalid or incompatible.
    """

    def __init__(
        self,
        params: str | Path = DEFAULT_MODEL,
        *,
        engine: str = "auto",
        precision: str = "auto",
        device: str = "auto",
        up: str | None = None,
    ) -> None:
        require_choice("engine", engine, ENGINES)
        require_choice("precision", precision, ("auto", *PRECISIONS))
        device_kind = cuda.parse_device(device).kind
        path = resolve_model_path(params)
        if engine == "auto":
            engine = _select_engine(path, precision, device)
        require(
            engine == "openvino" or precision in ("auto", "float32"),
            t"{Option('precision')} {precision} is for OpenVINO on a CPU; "
            t"the {engine} engine supports only float32",
        )
        inference_engine: Engine
        if engine == "gluon":
            stored_model = read_safetensors_model(path)
            from gluon_car.models.gluon_engine import GluonEngine

            inference_engine = GluonEngine(stored_model, device)
        elif engine == "onnxruntime":
            stored_model = load_model_with_graph(path)
            inference_engine = onnxruntime_engine.OnnxRuntimeEngine(
                stored_model, "cpu" if device_kind == "auto" else device
            )
        else:
            require(
                device_kind != "gpu",
                t"OpenVINO runs on cpu only, got {Option('device', device)}",
                t"omit {Option('engine')} to use the GPU",
            )
            from gluon_car.runtime.openvino_engine import OpenVinoEngine

            stored_model = load_model_with_graph(path)
            inference_engine = OpenVinoEngine(stored_model, precision)
        super().__init__(path, stored_model, inference_engine, up, _estimate_up_axis_likelihoods)


def _estimate_up_axis_likelihoods(shape: Shape) -> dict[str, float]:
    from gluon_car.encoders.upright_orientation import (
        UP_AXIS_HYPOTHESES,
        compute_up_axis_likelihoods,
    )

    likelihoods = compute_up_axis_likelihoods(replace(shape, up="z"))  # in file coordinates
    return dict(zip(UP_AXIS_HYPOTHESES, likelihoods, strict=True))


def _select_engine(path: Path, precision: str, device: str) -> str:
    """Return the name of the engine that "auto" selects for the model at `path` on `device`.

    Gluon is selected only on a GPU, and only if `precision` is "auto" or "float32".
    """
    can_use_gluon = cuda.has_gpu_build() and not is_onnx(path) and precision in ("auto", "float32")
    if cuda.parse_device(device).kind != "gpu":
        return "gluon" if can_use_gluon and cuda.selects_gpu(device) else "openvino"
    return "gluon" if can_use_gluon and not onnxruntime_engine.has_gpu_build() else "onnxruntime"


def load_model_with_graph(params: str | Path) -> StoredModel:
    """Read the model `params` with its ONNX graph, which is exported and cached for version 1."""
    path = resolve_model_path(params)
    model = read_model(path)

    def export_graph() -> bytes:
        command = Command("export", "--params", path, "--out", "new.safetensors")
        require(
            mxnet_install.has_wheel() or mxnet_install.find_package(),
            f"{path} is a version 1 model, whose graph must be exported with MXNet, and "
            f"{mxnet_install.NO_WHEEL_MESSAGE}",
            t"run {command} once on Linux or in WSL, and use the new file",
        )
        print_notice(f"Exporting the ONNX graph of {path} to the cache. The file is not modified.")
        from gluon_car.models.serialization import attach_onnx_graph

        return attach_onnx_graph(model, path).graph

    return ensure_graph(model, export_graph)


def export(params: str | Path, out: str | Path, *, force: bool = False) -> Path:
    """Export a model as ONNX, or as a float16 `.safetensors` file for distribution.

    Args:
        params: The model, as for `Model`. It cannot be an ONNX file.
        out: The output path. Its extension, `.onnx` or `.safetensors`, selects the format.
        force: Overwrite `out` even if it is not an export of the same model. The input is never
            overwritten.

    Returns:
        The path of the written file.

    Raises:
        UserError: The model cannot be read, or `out` has another extension or cannot be written.
    """
    input_path, output_path = resolve_model_path(params), Path(out).expanduser()
    require(
        output_path.suffix.lower() in (".onnx", ".safetensors"),
        t"{Option('out')} must end in .onnx or .safetensors, got {output_path}",
    )
    read_safetensors_model(input_path)  # rejects an ONNX input
    model = load_model_with_graph(input_path)
    if not is_onnx(output_path):
        model = model.to_float16()

    def is_same_model(existing_path: Path) -> bool:
        try:
            return read_model(existing_path).identity == model.identity
        except UserError:
            return False

    validate_output_path(output_path, is_same_model, [input_path], force)
    write_model(output_path, model)
    return output_path
