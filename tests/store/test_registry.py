"""Reading model files, resolving their names, and loading ImageNet weights."""

import hashlib
import json
import re
import selectors
import shutil
import socket

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from gluon_car import UserError
from gluon_car.base.downloads import download_from_hub
from gluon_car.base.hashing import compute_sha256
from gluon_car.data.selection import Selection
from gluon_car.models.mxnet_compat import import_gluoncv, mx
from gluon_car.models.network import MultiViewNet
from gluon_car.models.pretrained import load_backbone_weights
from gluon_car.rendering.settings import ViewSettings
from gluon_car.store import pretrained_backbones, registry, safetensors_io
from gluon_car.store.architecture import Architecture, CAROptions
from gluon_car.store.model_file import (
    ModelInfo,
    StoredModel,
    read_model_info,
    read_weights,
    write_model,
)
from tests.support.helpers import invoke_cli, start_cli_process, wait_for_process
from tests.support.networks import generate_noise_views

INFO = ModelInfo(
    Architecture(stages=(4, 5), car=CAROptions(k2=3)),
    ViewSettings(20, 64, up="y"),
    ("é", "<b>"),
    Selection(classes=("é",)),
)
WEIGHTS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "home"))
    write_model(tmp_path / "m.safetensors", StoredModel(INFO, WEIGHTS))
    return tmp_path / "m.safetensors"


def test_model_file_round_trips(model_path):
    assert read_model_info(model_path) == INFO
    np.testing.assert_array_equal(read_weights(model_path)["w"], WEIGHTS["w"])


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-3],
        lambda data: data[:-1] + b"\x01",
        lambda data: b"",
        lambda data: b"<html>404</html>",
        lambda data: data.replace(b"64", b"32"),
    ],
)
def test_corrupt_model_is_rejected(model_path, corrupt):
    model_path.write_bytes(corrupt(model_path.read_bytes()))
    with pytest.raises(UserError, match=r"m\.safetensors is corrupt"):
        read_weights(model_path)


def test_newer_version_and_other_file_formats_are_rejected(model_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(safetensors_io.FORMAT_VERSIONS, "model", 99)
        write_model(model_path, StoredModel(INFO, WEIGHTS))
    with pytest.raises(UserError, match=r"newer gluon-car.*; upgrade"):
        read_model_info(model_path)
    safetensors.numpy.save_file(WEIGHTS, model_path)
    with pytest.raises(UserError, match="not a gluon-car model"):
        read_model_info(model_path)


def test_url_is_downloaded_atomically_and_once(model_path, file_server, tmp_path):
    shutil.copy(model_path, file_server.directory)
    url = f"{file_server.url}/m.safetensors"
    file_server.truncates_responses = True
    with pytest.raises(UserError, match="cannot download"):
        registry.resolve_model_path(url)
    assert not list((tmp_path / "home").rglob("[!.]*.safetensors"))
    file_server.truncates_responses = False
    paths = {
        wait_for_process(process)[1]
        for process in [start_cli_process("pretrained", "get", url) for _ in range(2)]
    }
    assert paths == {f"{registry.resolve_model_path(url)}\n"} and len(file_server.requests) == 2
    assert (
        read_model_info(registry.resolve_model_path(f"{url}#sha256={compute_sha256(model_path)}"))
        == INFO
    )
    with pytest.raises(UserError, match="SHA-256 differs"):
        registry.resolve_model_path(f"{url}#sha256={'0' * 64}")


def test_error_page_is_not_cached(model_path, file_server):
    (file_server.directory / "m").write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match=f"{file_server.url}/m is corrupt"):
        registry.resolve_model_path(f"{file_server.url}/m")
    shutil.copy(model_path, file_server.directory / "m")
    assert read_model_info(registry.resolve_model_path(f"{file_server.url}/m")) == INFO


@pytest.mark.parametrize(("name", "revision"), [("", "main"), ("@v2/model.safetensors", "v2")])
def test_hub_repository_is_resolved(model_path, file_server, name, revision):
    directory = file_server.directory / "me/mine/resolve" / revision
    directory.mkdir(parents=True)
    shutil.copy(model_path, directory / "model.safetensors")
    file_server.headers = {"X-Repo-Commit": "a" * 40, "ETag": '"abc"'}
    exit_code, output, stderr = wait_for_process(
        start_cli_process(
            "pretrained", "get", f"hf:me/mine{name}", env={"HF_ENDPOINT": file_server.url}
        )
    )
    assert exit_code == 0, stderr
    assert compute_sha256(registry.resolve_model_path(output.strip())) == compute_sha256(model_path)


def test_large_hub_timeout_does_not_overflow_poll(monkeypatch):
    def poll_with_hub_timeout(*names, **options):
        with (
            selectors.DefaultSelector() as selector,
            socket.socket(type=socket.SOCK_DGRAM) as unconnected_socket,
        ):
            selector.register(unconnected_socket, selectors.EVENT_WRITE)
            return f"{len(selector.select(constants.HF_HUB_ETAG_TIMEOUT))} ready"

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", poll_with_hub_timeout)
    assert download_from_hub("me/mine", "file").name == "1 ready"


def test_bundled_model_is_verified_and_falls_back_to_mirror(
    model_path, file_server, tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "PARAMS_DIRECTORY", tmp_path)
    entry = {"file": model_path.name, "sha256": compute_sha256(model_path)}
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "models": {"mine": entry}}))
    assert registry.resolve_model_path("mine") == model_path
    shutil.copy(model_path, file_server.directory)
    model_path.write_bytes(model_path.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match="SHA-256 does not match the manifest's"):
        registry.resolve_model_path("mine")
    monkeypatch.setenv("GLUON_CAR_REPO", file_server.url)
    assert compute_sha256(registry.resolve_model_path("mine")) == entry["sha256"]


def test_imagenet_weights_are_equal_from_each_source(tmp_path, monkeypatch, file_server):
    weights = load_backbone_weights("resnet18")
    torchvision_weights = safetensors.numpy.load_file(
        pretrained_backbones.resolve_backbone_path("resnet18")
    )
    model_zoo = import_gluoncv()
    resnet = model_zoo.resnet18_v1b()
    resnet.initialize()
    resnet(mx.nd.zeros((1, 3, 32, 32)))
    for name, parameter in resnet._collect_params_with_prefix().items():
        parameter.set_data(
            mx.nd.array(
                torchvision_weights[name.replace("gamma", "weight").replace("beta", "bias")]
            )
        )

    network, views = (
        MultiViewNet(Architecture("baseline"), 2, 1),
        generate_noise_views(1, 1, 3, 64, 64),
    )
    network.initialize_weights(weights, [mx.cpu()])
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = resnet(mx.nd.array((views[0] / 255 - mean) / std))
    np.testing.assert_allclose(
        resnet.fc(network(mx.nd.array(views))[1]).asnumpy(), expected.asnumpy(), atol=1e-3
    )

    params = tmp_path / "resnet18.params"
    resnet.save_parameters(str(params))
    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MXNET_GLUON_REPO", file_server.url)
    monkeypatch.setenv("MXNET_HOME", str(tmp_path / "mxnet"))
    with pytest.raises(UserError, match=r"cannot download .* model zoo"):
        load_backbone_weights("resnet18", "gluoncv")
    digest = hashlib.sha1(params.read_bytes()).hexdigest()
    monkeypatch.setitem(model_zoo.model_store._model_sha1, "resnet18_v1b", digest)
    name = f"resnet18_v1b-{digest[:8]}"
    shutil.copy(params, tmp_path / f"{name}.params")
    shutil.make_archive(
        file_server.directory / "gluon/models" / name, "zip", tmp_path, f"{name}.params"
    )
    assert "resnet18" in invoke_cli("pretrained", "import", params)
    for source_name in ("gluoncv", str(params), "huggingface"):
        loaded_weights = load_backbone_weights("resnet18", source_name)
        assert loaded_weights.keys() == weights.keys() and all(
            np.array_equal(loaded_weights[key], weights[key]) for key in loaded_weights
        )
    with pytest.raises(UserError, match="backbone='resnet18'"):
        load_backbone_weights("resnet50", str(params))


def test_invalid_imagenet_weights_are_rejected(tmp_path):
    safetensors.numpy.save_file({"conv1.weight": WEIGHTS["w"]}, tmp_path / "w.safetensors")
    (tmp_path / "w.params").write_bytes(b"nonsense")
    for name, expected_message in {
        "w.safetensors": "not a complete",
        "w.params": "corrupt",
        "w.pth": "does not exist",
    }.items():
        with pytest.raises(UserError, match=f"{re.escape(name)}.* {expected_message}"):
            load_backbone_weights("resnet18", str(tmp_path / name))
