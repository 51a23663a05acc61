"""The ONNX Runtime engine, on its CPU provider."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from gluon_car import Model, UserError
from gluon_car.base import cuda
from gluon_car.encoders.siglip import SiglipEncoder
from gluon_car.runtime import onnxruntime_engine
from tests.support.helpers import invoke_cli, run_python, write_shape
from tests.support.networks import generate_noise_views
from tests.support.tiny_siglip import write_tiny_siglip

VIEW_SETS = [generate_noise_views(3, 3, 64, 64, seed=seed).astype(np.uint8) for seed in range(7)]


@pytest.fixture
def engine(trained_run, monkeypatch):
    """An engine with a batch size of 3, which records each batch in `batch_sizes`."""
    monkeypatch.setattr(onnxruntime_engine, "_MAX_BATCH_PIXELS", 3 * 3 * 64 * 64)
    engine = Model(trained_run, engine="onnxruntime").engine
    engine.batch_sizes, run_batch = [], engine._session._run_batch
    engine._session._run_batch = lambda batch: (
        engine.batch_sizes.append(len(batch)) or run_batch(batch)
    )
    return engine


@pytest.fixture(scope="module")
def gluon_outputs(trained_run):
    return list(Model(trained_run, engine="gluon").engine.run(VIEW_SETS, len(VIEW_SETS)))


def assert_outputs_match(outputs, references):
    for output, reference in zip(outputs, references, strict=True):
        for actual, expected in zip(output, reference, strict=True):
            assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def test_batches_match_gluon(engine, gluon_outputs):
    assert_outputs_match(engine.run(iter(VIEW_SETS), len(VIEW_SETS)), gluon_outputs)
    assert sorted(engine.batch_sizes) == [1, 3, 3]


def test_concurrent_calls_are_batched(engine, gluon_outputs):
    with ThreadPoolExecutor(len(VIEW_SETS)) as pool:
        with engine._session._session_lock:
            outputs = pool.map(engine.infer, VIEW_SETS)
            while len(engine._session._pending) < len(VIEW_SETS):
                threading.Event().wait(0.005)
        assert_outputs_match(outputs, gluon_outputs)
    assert engine.batch_sizes == [3, 3, 1]


def test_failed_batch_does_not_affect_the_next(engine, gluon_outputs):
    with pytest.raises(Exception, match="invalid dimensions"):
        engine.infer(VIEW_SETS[0][:2])
    assert_outputs_match([engine.infer(VIEW_SETS[0])], gluon_outputs[:1])


def test_evaluate_reports_the_engine(trained_run, dataset_directory):
    onnx_result, gluon_result = (
        invoke_cli(
            "evaluate",
            "--params",
            trained_run,
            "--data",
            dataset_directory,
            "--engine",
            name,
            "--json",
        )
        for name in ("onnxruntime", "gluon")
    )
    assert (
        onnx_result["engine"] == "onnxruntime"
        and onnx_result["confusion"] == gluon_result["confusion"]
    )


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_gpu_never_falls_back_to_cpu(trained_run, monkeypatch):
    monkeypatch.setattr(onnxruntime_engine, "has_gpu_build", lambda: False)
    with pytest.raises(UserError, match=r"not installed.*\[gpu\]"):
        Model(trained_run, device="gpu0")

    # A build that offers CUDA and cannot load it, as when a library is missing.
    runtime = onnxruntime_engine._import_onnxruntime()
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime_engine, "has_gpu_build", lambda: True)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(cuda, "list_gpus", lambda: [cuda.Gpu("H100", (9, 0), 80 << 30)])
    with pytest.raises(UserError, match="'gpu0' could not be initialized"):
        Model(trained_run, device="gpu0")
    with pytest.raises(UserError, match="there is no gpu1"):
        Model(trained_run, device="gpu1")
    with pytest.raises(UserError, match="runs on cpu only"):
        Model(trained_run, device="gpu0", engine="openvino")
    with pytest.raises(UserError, match="int8 is for OpenVINO"):
        Model(trained_run, device="gpu0", precision="int8")


def test_cuda_provider_disables_tf32(monkeypatch):
    monkeypatch.setattr(cuda, "list_gpus", lambda: [cuda.Gpu("H100", (9, 0), 80 << 30)])
    monkeypatch.setattr(onnxruntime_engine._import_onnxruntime(), "preload_dlls", lambda: None)
    assert onnxruntime_engine._prepare_cuda_provider(0)[1]["use_tf32"] == 0


def test_gpu_build_overwritten_by_cpu_build_raises_user_error(monkeypatch):
    monkeypatch.setattr(cuda, "is_installed", lambda distribution: True)
    with pytest.raises(UserError, match=r"overwritten.*uninstall -y onnxruntime onnxruntime-gpu"):
        onnxruntime_engine.create_session(b"", "gpu0")


def test_siglip_on_a_gpu_device_matches_openvino(tmp_path, monkeypatch):
    devices, create_session = [], onnxruntime_engine.create_session
    monkeypatch.setattr(
        onnxruntime_engine,
        "create_session",
        lambda graph, device: devices.append(device) or create_session(graph, "cpu"),
    )
    directory = write_tiny_siglip(tmp_path)
    siglip, reference = SiglipEncoder(directory, device="gpu1"), SiglipEncoder(directory, "float32")
    images = [Image.fromarray(views[0, 0]) for views in VIEW_SETS[:3]]
    session = siglip._get_image_tower()
    with ThreadPoolExecutor(len(images)) as pool:
        with session._session_lock:
            embeddings = pool.map(siglip.encode_image, images)
            while len(session._pending) < len(images):  # so that they run as one batch
                threading.Event().wait(0.005)
        assert np.allclose(list(embeddings), list(map(reference.encode_image, images)), atol=1e-5)
    assert np.allclose(siglip.encode_texts(["cab"]), reference.encode_texts(["cab"]), atol=1e-5)
    assert devices == ["gpu1", "gpu1"] and siglip.precision == "float32"


def test_telemetry_is_disabled(trained_run, tmp_path):
    """Telemetry would write a device ID and an event queue to the home directory."""
    (home := tmp_path / "home").mkdir()
    code = (
        "import sys, gluon_car as g; g.Model(sys.argv[1], engine='onnxruntime').embed(sys.argv[2])"
    )
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"], str(home))
    run_python(
        code,
        trained_run,
        write_shape(tmp_path / "chair.off"),
        env=environment | {"ORT_DISABLE_TELEMETRY": ""},
    )
    assert not list(home.rglob("*"))
