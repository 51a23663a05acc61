"""Fixtures that are shared by all tests."""

import http.server
import os
import threading
from functools import partial

import pytest

from tests.support.helpers import (
    DETERMINISTIC_TRAINING_OPTIONS,
    TINY_TRAINING_OPTIONS,
    write_dataset,
)
from tests.support.tiny_siglip import write_tiny_siglip

pytest_plugins = ["tests.support.libraries", "tests.support.serving", "tests.support.browser"]

# The tests run in two processes, whose OpenMP threads would otherwise oversubscribe the CPUs.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Redirect the cache and data directories, and replace SigLIP with a small random model."""
    os.environ["GLUON_CAR_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["GLUON_CAR_DATA"] = str(tmp_path_factory.mktemp("user_data"))
    os.environ["GLUON_CAR_SIGLIP"] = str(write_tiny_siglip(tmp_path_factory.mktemp("siglip")))
    os.environ.pop("GLUON_CAR_REPO", None)


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    """Three classes of two subcategories, with three training and two test shapes in each."""
    return write_dataset(tmp_path_factory.mktemp("data") / "tiny")


@pytest.fixture(scope="session")
def trained_run(dataset_directory, tmp_path_factory):
    """The run directory of a small, calibrated CAR-Net, fine-tuned on `dataset_directory`."""
    from gluon_car import train

    run_directory = tmp_path_factory.mktemp("run")
    options = TINY_TRAINING_OPTIONS | {
        "imagenet": "huggingface", "epochs": 6, "calibrate": True, "image_size": 64,
    }  # fmt: skip
    train(**options, data=dataset_directory, out=run_directory, rate=0.003, checkpoint_seconds=1e9)
    return run_directory


@pytest.fixture(scope="session")
def single_process_run(dataset_directory, tmp_path_factory):
    """The directory of the reference run for multi-device, multi-worker and micro-batch tests."""
    from gluon_car import train

    run_directory = tmp_path_factory.mktemp("single_process_run")
    train(**DETERMINISTIC_TRAINING_OPTIONS, data=dataset_directory, out=run_directory)
    return run_directory


@pytest.fixture
def narrow_resnet(monkeypatch):
    """Reduce ResNet's channel counts to a quarter, for tests dominated by copying weights."""
    from gluon_car.models.mxnet_compat import import_gluoncv
    from gluon_car.store.architecture import Architecture

    resnet_class, get_channel_count = import_gluoncv().ResNetV1b, Architecture.get_channel_count
    make_layer, initialize = resnet_class._make_layer, resnet_class.__init__

    def make_narrow_layer(self, stage, block, planes, *args, **options):
        return make_layer(self, stage, block, planes // 4, *args, **options)

    def initialize_narrow_resnet(self, *args, **options):
        initialize(self, *args, **options)
        self.fc = type(self.fc)(1)  # the ImageNet classifier is unused, but its shape is checked

    monkeypatch.setattr(resnet_class, "_make_layer", make_narrow_layer)
    monkeypatch.setattr(resnet_class, "__init__", initialize_narrow_resnet)
    monkeypatch.setattr(
        Architecture, "get_channel_count", lambda self, stage: get_channel_count(self, stage) // 4
    )


@pytest.fixture
def file_server(tmp_path):
    """An HTTP server on loopback that serves `directory` at `url`, and logs paths in `requests`.

    It adds `headers` to each response, and sends half of each body if `truncates_responses`.
    """

    class RequestHandler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def end_headers(self):
            for name, value in server.headers.items():
                self.send_header(name, value)
            super().end_headers()

        def copyfile(self, source, output):
            server.requests.append(self.path)
            body = source.read()
            output.write(body[: len(body) // 2] if server.truncates_responses else body)

    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(RequestHandler, directory=directory)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.directory, server.requests, server.headers = directory, [], {}
    server.truncates_responses = False
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
