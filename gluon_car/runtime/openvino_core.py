"""The OpenVINO import, with telemetry disabled, and its CPU features and compile options."""

import os
import platform
import sys
from functools import cache
from typing import Any

from gluon_car.base.concurrency import get_cpu_count
from gluon_car.base.system import (
    get_isa_limit,
    hide_module,
    import_native,
    is_bfloat16_allowed,
    read_cpu_flags,
)

# If its telemetry package cannot be imported, OpenVINO uses a stub, and neither reads nor writes
# the consent file in the user's home directory.
with hide_module("openvino_telemetry"):
    ov: Any = import_native("openvino")


@cache
def get_core() -> Any:
    """Return the process-wide `ov.Core`."""
    return ov.Core()


def get_machine_key() -> list[Any]:
    """Return the OpenVINO version, platform and CPU features, as a key for compiled models."""
    from llvmlite.binding import get_host_cpu_name

    cpu = [get_host_cpu_name(), sorted(read_cpu_flags()), get_isa_limit()]
    return [ov.get_version(), sys.platform, platform.machine(), *cpu]


def has_bfloat16() -> bool:
    """Return whether the CPU supports bfloat16 and oneDNN's ISA limit allows it.

    OpenVINO reports the capability despite that limit, and then computes incorrect results.
    """
    return is_bfloat16_allowed() and "BF16" in get_core().get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    )


def has_vnni() -> bool:
    """Return whether VNNI is usable. Without it, int8 products are summed pairwise in 16 bits."""
    return not get_isa_limit() and bool({"avx512_vnni", "avx_vnni"} & read_cpu_flags())


def get_compile_options(precision: str, performance_hint: str) -> dict[str, Any]:
    """Return the CPU options for `precision` and `performance_hint` (LATENCY or THROUGHPUT).

    The precision is always explicit, because OpenVINO otherwise lowers it. With "int8", the
    unquantized layers use bfloat16 where it is available.
    """
    use_bfloat16 = precision != "float32" and has_bfloat16()
    options: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 else "f32",
        "PERFORMANCE_HINT": performance_hint,
    }
    # By default OpenVINO starts one thread per visible core, ignoring a container's CPU quota.
    if get_cpu_count() < (os.process_cpu_count() or 1):
        options["INFERENCE_NUM_THREADS"] = get_cpu_count()
    return options


def read_graph(onnx_model: bytes) -> Any:
    """Parse `onnx_model` with a static batch size of 1, so that index arithmetic is folded."""
    graph = get_core().read_model(onnx_model, b"")
    _, *dimensions = graph.input().partial_shape
    graph.reshape([1, *(dimension.get_length() for dimension in dimensions)])
    return graph
