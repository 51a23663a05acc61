"""Environment checks for the `doctor` command. Each returns a description or raises."""

import platform
import shutil
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gluon_car.base import cache, cuda
from gluon_car.base.concurrency import get_cpu_count
from gluon_car.base.errors import UserError, require
from gluon_car.base.paths import get_cache_directory
from gluon_car.base.system import import_native
from gluon_car.models import mxnet_install
from gluon_car.runtime import onnxruntime_engine
from gluon_car.runtime.constants import DEFAULT_MODEL
from gluon_car.store.model_file import StoredModel, read_model
from gluon_car.store.registry import read_manifest, resolve_bundled_model
from gluon_car.training.backend import select_backend


class DiagnosticResult(NamedTuple):
    """The outcome of one check. The field names are the keys of the command's JSON."""

    topic: str
    works: bool
    needed: bool  # False for an optional feature, whose failure is not an error
    detail: str  # the detected configuration, or the error message and its remediation


def run_diagnostics() -> Iterator[DiagnosticResult]:
    """Run every check and yield its result. A failed check does not stop the others."""
    checks: list[tuple[str, bool, Callable[[], str]]] = [
        ("Machine", True, _check_machine),
        ("Cache", True, _check_cache),
        ("Renderer", True, _check_renderer),
        ("Images", True, lambda: f"OpenCV {import_native('cv2').__version__}"),
        ("Prediction", True, _check_cpu_inference),
        ("Training", mxnet_install.has_wheel(), _check_training),
        ("Training engine", False, lambda: str(select_backend())),
        ("GPU for training", cuda.has_gpu_build(), _check_gpu_training),
        ("GPU for prediction", onnxruntime_engine.has_gpu_build(), _check_gpu_inference),
        ("Shipped models", True, _check_bundled_models),
        ("STEP files", False, _check_step_support),
    ]
    for topic, is_required, check in checks:
        try:
            yield DiagnosticResult(topic, True, is_required, check())
        except UserError as error:
            yield DiagnosticResult(topic, False, is_required, str(error))
        except Exception as error:  # a broken installation can raise anything
            yield DiagnosticResult(topic, False, is_required, f"{type(error).__name__}: {error}")


def _check_machine() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"{system}, {get_cpu_count()} cores, Python {platform.python_version()}"


def _check_cache() -> str:
    directory = cache.get_writable_root()
    detail = f"{directory}, {shutil.disk_usage(directory).free / 1e9:.0f} GB free"
    if directory == get_cache_directory().absolute():
        return detail
    return (
        f"{detail}. This directory is temporary, because {get_cache_directory()} is read-only; "
        "set GLUON_CAR_HOME to a writable directory"
    )


def _check_renderer() -> str:
    from gluon_car.rendering.renderer import render
    from gluon_car.rendering.settings import ViewSettings
    from gluon_car.shapes.synthetic import generate_shape

    views = render(generate_shape("chair", "arm", 0), ViewSettings(2, 32))
    require(
        (views < 255).any(),
        "the test render is blank: expected foreground pixels, got only the background value 255",
        "reinstall numba",
    )
    return f"Numba {import_native('numba').__version__}"


def _check_cpu_inference() -> str:
    from gluon_car.runtime.openvino_core import get_core, has_bfloat16, ov
    from gluon_car.runtime.openvino_engine import OpenVinoEngine

    cpu_name = get_core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    bfloat16_support = "with bfloat16" if has_bfloat16() else "no bfloat16"
    model = _read_default_model()
    precision = OpenVinoEngine(model).precision
    if precision != model.info.precision:
        precision += f", because {model.info.precision} is not accurate on this CPU"
    return (
        f"OpenVINO {ov.get_version()} on {cpu_name}, {bfloat16_support}; "
        f"{DEFAULT_MODEL} runs in {precision}"
    )


def _read_default_model() -> StoredModel:
    return read_model(resolve_bundled_model(DEFAULT_MODEL))


def _check_training() -> str:
    package_path = mxnet_install.find_package()
    if package_path is None:
        require(mxnet_install.has_wheel(), mxnet_install.NO_WHEEL_MESSAGE, "use WSL or a container")
        return f"MXNet {mxnet_install.VERSION} is not installed; the first training downloads it"
    from gluon_car.models.gpu_probe import probe_mxnet

    return f"{probe_mxnet()}, in {package_path}"


def _check_gpu_training() -> str:
    require(
        cuda.list_gpus(),
        "expected at least one NVIDIA GPU, but the driver is missing or reports none",
    )
    backend = select_backend()
    if backend.notice:
        raise UserError(backend.notice)
    if backend.gpus and backend.engine == "gluon":
        from gluon_car.models.gpu_probe import probe_gpu

        probe_gpu(backend.devices[0].device_id)
    return ", ".join([str(backend), *(gpu.name for gpu in backend.gpus)])


def _check_gpu_inference() -> str:
    graph = _read_default_model().to_onnx()
    return f"gpu0, through {onnxruntime_engine.create_session(graph, 'gpu0').get_providers()[0]}"


def _check_bundled_models() -> str:
    names = list(read_manifest())
    for name in names:
        resolve_bundled_model(name)
    return ", ".join(names)


def _check_step_support() -> str:
    try:
        import_native("cascadio")
    except ImportError as error:
        raise UserError(
            "reading STEP files requires the package cascadio, which is not installed",
            "in the checkout, run pip install '.[step]'",
        ) from error
    return "cascadio"
