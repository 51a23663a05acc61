"""A reduced precision is used only where it matches float32."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gluon_car import UserError
from gluon_car.encoders.siglip import SiglipEncoder
from gluon_car.runtime import compiled_graph, openvino_engine
from gluon_car.runtime.compiled_graph import CompiledGraph
from gluon_car.runtime.openvino_core import ov
from gluon_car.runtime.openvino_engine import OpenVinoEngine
from gluon_car.store.model_file import read_model
from tests.support.networks import generate_noise_views
from tests.support.tiny_siglip import write_tiny_siglip

INPUT = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "cache"))


def create_scaling_graph(reduced_scale, built_precisions):
    """Return a graph that is the identity in float32, and scales by `reduced_scale` in int8."""

    def build_graph(precision):
        built_precisions.append(precision)
        if precision == "int8" and reduced_scale is None:
            raise RuntimeError("no kernel")
        parameter = ov.opset13.parameter([4], np.float32)
        scale = np.float32(1 if precision == "float32" else reduced_scale)
        return ov.Model([ov.opset13.multiply(parameter, scale)], [parameter])

    return CompiledGraph("scaling", build_graph, "int8", lambda shape: INPUT)


@pytest.mark.parametrize("reduced_scale", [0, 0.5, -1, 2, np.nan, np.inf, None])
def test_incorrect_precision_is_replaced_by_float32(reduced_scale):
    graph = create_scaling_graph(reduced_scale, [])
    assert np.array_equal(graph.infer(INPUT)[0], INPUT)
    assert np.array_equal(next(graph.run([INPUT], 100))[0], INPUT)
    assert graph.precision == "float32"


def test_check_runs_once_for_each_machine(monkeypatch):
    built_precisions = []
    for _ in range(2):
        graph = create_scaling_graph(1.125, built_precisions)
        assert graph.infer(INPUT)[0][1] == 1.125 and graph.precision == "int8"
    assert built_precisions == ["float32", "int8"]
    monkeypatch.setattr(compiled_graph, "get_machine_key", lambda: ["another CPU"])
    assert create_scaling_graph(0.5, []).precision == "float32"


@pytest.mark.slow
def test_model_falls_back_to_float32_if_int8_kernels_are_incorrect(trained_run, monkeypatch):
    quantize = openvino_engine.quantize_convolutions
    monkeypatch.setattr(
        openvino_engine,
        "quantize_convolutions",
        lambda graph, ranges: quantize(graph, dict.fromkeys(ranges, (0, 0.01))),
    )
    model = read_model(trained_run / "model.safetensors")
    model = replace(model, info=replace(model.info, precision="int8"))
    views = generate_noise_views(3, 3, 64, 64).astype(np.uint8)
    engine = OpenVinoEngine(model)
    expected = OpenVinoEngine(model, "float32").infer(views).descriptor
    assert np.array_equal(engine.infer(views).descriptor, expected)
    assert engine.precision == "float32"
    with pytest.raises(UserError, match="incorrect results for this model on this CPU"):
        OpenVinoEngine(model, "int8")


def test_siglip_falls_back_to_float32_if_int8_kernels_are_incorrect(tmp_path, monkeypatch):
    multiply = compiled_graph.create_int8_matmul
    monkeypatch.setattr(
        compiled_graph, "create_int8_matmul", lambda inputs, weight: multiply(inputs, -3 * weight)
    )
    directory, image = write_tiny_siglip(tmp_path / "siglip"), Image.radial_gradient("L")
    siglip, reference = SiglipEncoder(directory), SiglipEncoder(directory, "float32")
    assert np.array_equal(siglip.encode_image(image), reference.encode_image(image))
    assert siglip.precision == "float32"
