"""The model file, and the engines that run it."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import loky
import numpy as np
import pytest

from gluon_car import Model, UserError, export, load_network
from gluon_car.base import concurrency
from gluon_car.models import onnx_export
from gluon_car.models.activations import capture_activations
from gluon_car.models.serialization import save_model
from gluon_car.runtime.compiled_graph import CompiledGraph
from gluon_car.runtime.correspondences import CorrespondenceFinder
from gluon_car.runtime.openvino_core import get_compile_options
from gluon_car.store.model_file import read_model
from tests.support.helpers import invoke_cli
from tests.support.networks import generate_noise_views


@pytest.fixture
def stored_model(trained_run):
    return read_model(trained_run / "model.safetensors")


def generate_views(seed=0):
    return generate_noise_views(3, 3, 64, 64, seed=seed).astype(np.uint8)


def test_weights_are_stored_once(trained_run, stored_model):
    weights = sum(weight.nbytes for weight in stored_model.weights.values())
    assert 0 < len(stored_model.graph) < 0.01 * weights < 0.01 * len(stored_model.to_onnx())
    assert (trained_run / "model.safetensors").stat().st_size < 1.02 * weights


def test_identity_depends_only_on_weights_and_settings(trained_run, stored_model, tmp_path):
    uncalibrated = replace(stored_model.info, precision="bfloat16", ranges={}, about={})
    assert (
        replace(stored_model, info=uncalibrated, graph=b"", extras={}).identity
        == stored_model.identity
    )
    exported = read_model(export(trained_run, tmp_path / "model.onnx"))
    assert (exported.identity, exported.extras.keys()) == (
        stored_model.identity,
        stored_model.extras.keys(),
    )
    variants = [
        stored_model.to_float16(),
        replace(
            stored_model,
            weights=stored_model.weights | {"classifier.bias": np.zeros(3, np.float32)},
        ),
        replace(
            stored_model,
            info=replace(stored_model.info, views=replace(stored_model.info.views, crop=True)),
        ),
    ]
    assert len({model.identity for model in [stored_model, *variants]}) == 4


def test_export_overwrites_only_the_same_model(trained_run, tmp_path):
    output_path = tmp_path / "model.safetensors"
    invoke_cli("export", "--params", "modelnet10", "--out", output_path)
    invoke_cli("export", "--params", "modelnet10", "--out", output_path)
    previous_bytes = output_path.read_bytes()
    with pytest.raises(UserError, match="pass force=True"):
        export(trained_run, output_path)
    with pytest.raises(UserError, match="is an input"):
        export(output_path, output_path, force=True)
    assert output_path.read_bytes() == previous_bytes
    invoke_cli("export", "--params", trained_run, "--out", output_path, "--force")
    assert output_path.read_bytes() != previous_bytes


def test_weights_are_saved_without_a_graph_that_fails_verification(
    stored_model, tmp_path, monkeypatch
):
    def corrupt_graph(graph):
        next(node for node in graph.node if node.op_type == "Relu").op_type = "Sigmoid"

    monkeypatch.setattr(onnx_export, "replace_pooling_with_reductions", corrupt_graph)
    info = replace(stored_model.info, classes=("a", "b", "c"))
    save_model(path := tmp_path / "model.safetensors", info, stored_model.weights)
    assert read_model(path).weights.keys() == stored_model.weights.keys()
    with pytest.raises(UserError, match=r"(?s)Gluon.*engine='gluon'"):
        Model(path)


def test_graph_neighbors_match_gluon(trained_run, stored_model):
    expected = capture_activations(
        load_network(trained_run / "model.safetensors"), generate_views()
    )["neighbours"]
    neighbors = CorrespondenceFinder(stored_model).find_neighbors(generate_views())
    assert neighbors.shape == (3, 4, 4, 10, 3)
    np.testing.assert_array_equal((neighbors @ [16, 4, 1]).reshape(expected.shape), expected)


@pytest.mark.parametrize("engine", ["gluon", "openvino"])
def test_engine_is_thread_safe(trained_run, engine):
    model, view_sets = (
        Model(trained_run, engine=engine),
        [generate_views(seed) for seed in range(12)],
    )
    with ThreadPoolExecutor(4) as pool:
        concurrent_descriptors = [
            output.descriptor for output in pool.map(model.engine.infer, view_sets)
        ]
    np.testing.assert_array_equal(
        concurrent_descriptors, [model.engine.infer(views).descriptor for views in view_sets]
    )


def test_first_inference_finishes_before_concurrent_calls_start(monkeypatch):
    events = []

    def record_inference(inputs):
        events.append("start")
        time.sleep(0.05)
        events.append("end")
        return SimpleNamespace(to_tuple=lambda: inputs)

    compiled = SimpleNamespace(
        create_infer_request=lambda: SimpleNamespace(infer=record_inference),
        get_property=lambda name: 3,
    )
    monkeypatch.setattr(CompiledGraph, "_get_compiled_model", lambda self, hint: compiled)
    assert list(CompiledGraph(None, None, "float32").run(range(12), 12)) == list(range(12))
    assert events[:2] == ["start", "end"] and "start start" in " ".join(events)


def test_cpu_quota_limits_inference_threads(monkeypatch, request):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr(loky.backend.context, "_cpu_count_cgroup", lambda count: 1)
    concurrency.get_cpu_count.cache_clear()
    request.addfinalizer(concurrency.get_cpu_count.cache_clear)
    assert (
        concurrency.get_cpu_count()
        == get_compile_options("float32", "LATENCY")["INFERENCE_NUM_THREADS"]
        == 1
    )
