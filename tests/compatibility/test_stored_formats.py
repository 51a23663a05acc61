"""Files of each released format version, which every later release must open unmodified."""

import lzma
from pathlib import Path

import numpy as np
import pytest

from gluon_car import Model, UserError, export
from gluon_car.models import mxnet_install, serialization
from gluon_car.models.network import MultiViewNet
from gluon_car.store.architecture import Architecture
from gluon_car.store.model_file import read_model_info, read_weights
from gluon_car.training.config import create_config
from gluon_car.training.run_directory import RunDirectory

FIXTURE_DIRECTORY = Path(__file__).with_name("stored") / "1"


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_version_1_model_info_is_readable(name):
    info = read_model_info(FIXTURE_DIRECTORY / name)
    assert (info.architecture.stages, info.architecture.car.k2) == ((4, 5), 3)
    assert (info.views.views, info.views.up, info.classes) == (20, "y", ("bed", "chair"))
    assert (info.precision, info.ranges) == ("int8", {"conv1.weight": [-2.0, 2.5]})


def test_version_1_weights_are_readable_and_parameter_names_are_stable():
    assert read_weights(FIXTURE_DIRECTORY / "model.safetensors")["w"].tolist() == [
        [0, 1, 2],
        [3, 4, 5],
    ]
    names = {
        f"{model} {name} {parameter.shape}"
        for model in ("carnet", "relation")
        for name, parameter in MultiViewNet(Architecture(model), 2).get_named_parameters().items()
    }
    assert names == set((FIXTURE_DIRECTORY / "weights.txt").read_text().splitlines())


@pytest.fixture
def version_1_directory(tmp_path, monkeypatch):
    """A CAR-Net and its export as 0.1.0 wrote them. Its repetitive weights compress well."""
    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "home"))
    for compressed_path in (FIXTURE_DIRECTORY / "whole").glob("*.xz"):
        (tmp_path / compressed_path.stem).write_bytes(lzma.decompress(compressed_path.read_bytes()))
    return tmp_path


def assert_outputs_match_version_1(path):
    model, expected = Model(path), np.load(FIXTURE_DIRECTORY / "whole/descriptor.npy")
    np.testing.assert_allclose(
        model.embed(FIXTURE_DIRECTORY / "whole/chair.off"), expected, 1e-3, 1e-4
    )
    assert model.classify(FIXTURE_DIRECTORY / "whole/chair.off").label in ("bed", "chair")


def test_version_1_model_is_converted_once_and_not_modified(version_1_directory, monkeypatch):
    path = version_1_directory / "model.safetensors"
    original_bytes = path.read_bytes()
    assert_outputs_match_version_1(path)
    monkeypatch.setattr(serialization, "attach_onnx_graph", None)
    assert_outputs_match_version_1(export(path, version_1_directory / "again.onnx"))
    assert path.read_bytes() == original_bytes


def test_version_1_export_runs_without_mxnet_and_safetensors_does_not(
    version_1_directory, monkeypatch
):
    monkeypatch.setattr(mxnet_install, "WHEEL_HASHES", {})
    monkeypatch.setattr(mxnet_install, "find_package", lambda: None)
    assert_outputs_match_version_1(version_1_directory / "model.onnx")
    with pytest.raises(UserError, match=r"(?s)version 1 model.*Apple Silicon.*gluon-car export"):
        Model(version_1_directory / "model.safetensors")


def test_version_1_run_directory_is_readable():
    run = RunDirectory(FIXTURE_DIRECTORY)
    progress, state = run.load_checkpoint()
    assert (progress.step, progress.history, state["momentum/w"].sum()) == (7, [{"epoch": 1}], 15)
    settings = create_config(recipe="paper", views=20).get_settings()
    run.validate_settings(settings)
    assert run.load_settings().settings.keys() <= settings.keys()
    with pytest.raises(UserError, match="sampled_views: the run has 0"):
        run.validate_settings(settings | {"sampled_views": 4})
