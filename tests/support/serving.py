"""Server fixtures: a small indexed library, a loopback server for it, and an HTTP client."""

import csv
import io
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
import numpy as np
import pytest
import trimesh

from gluon_car import build_index, read_shape
from gluon_car.server.runner import run_server_in_background
from tests.support.helpers import write_shape
from tests.support.writers import encode_binary_stl, encode_off

SHAPE_COUNT = 15
SPECIAL_CHARACTERS_NAME = "odd/=<img src=x onerror=alert(1)> \"é'#%.off"
_SHAPE_KINDS = ("airplane", "jet"), ("chair", "side"), ("lamp", "standing")


class ServedDirectories(NamedTuple):
    library: Path
    index: Path


def _write_library(library):
    """Fill `library` with `SHAPE_COUNT` shapes, one corrupt file and one non-shape file.

    Some of the shapes are duplicates.
    """
    for kind in _SHAPE_KINDS:
        for seed in range(3):
            write_shape(library / kind[0] / f"{seed}.off", kind, seed)
    write_shape(library / SPECIAL_CHARACTERS_NAME, ("sofa", "straight"))

    (library / "parts").mkdir()
    brick = trimesh.creation.box([40, 20, 10])
    faces = brick.faces.tolist()
    (library / "parts/brick.off").write_bytes(encode_off(brick.vertices, faces))
    shutil.copy(library / "parts/brick.off", library / "parts/brick (1).off")
    (library / "parts/brick moved.stl").write_bytes(encode_binary_stl(brick.vertices + 8, faces))
    (library / "parts/brick in metres.glb").write_bytes(
        brick.copy().apply_scale(0.002).export(None, "glb")
    )

    points = read_shape(library / "lamp/0.off").vertices
    np.savetxt(library / "scan.xyz", np.random.default_rng(0).normal(points.repeat(4, 0), 0.01))
    (library / "broken.off").write_text("OFF\n3 1 0\n0 0 0\n")
    (library / "notes.txt").write_text("not a shape")


@pytest.fixture(scope="session")
def served_directories(tmp_path_factory, isolated_environment):
    """A library and its index, shared by the session. Tests must not modify them."""
    root = tmp_path_factory.mktemp("served")
    directories = ServedDirectories(root / "library", root / "index")
    _write_library(directories.library)
    build_index(directories.library, directories.index)
    return directories


@pytest.fixture
def served_directories_copy(served_directories, tmp_path, monkeypatch):
    """A copy of `served_directories` that the test can modify, with its own data directory."""
    monkeypatch.setenv("GLUON_CAR_DATA", str(tmp_path / "user_data"))  # isolates the labels
    return ServedDirectories(
        *(shutil.copytree(directory, tmp_path / directory.name) for directory in served_directories)
    )


@pytest.fixture(scope="session")
def shared_server(served_directories):
    with run_server_in_background(*served_directories, port=0, watch=False) as server:
        yield server


@pytest.fixture
def api_client(shared_server):
    """A client of `shared_server`. The server's annotations are reset after the test."""
    with create_client(shared_server.url) as client:
        yield client
        while client.post("/undo").is_success:
            pass
    store = shared_server.workspace.annotations
    store.apply_changes({("keeper", key): None for key in store.get_records("keeper")})


class ApiClient(httpx2.Client):
    """A client whose base URL is the `/api` of the server at `origin`."""

    def __init__(self, origin, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=f"{origin}/api", headers=headers, trust_env=False, timeout=180)
        self.origin, self.token = origin, token

    def get_json(self, path, **query):
        response = self.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def send_json(self, method, path, **body):
        response = self.request(method, path, json=body)
        assert response.is_success, response.text

    def upload_file(self, path, name, content, **query):
        return self.post(path, params={"name": name, **query}, content=content)

    def list_shapes(self, **filters):
        """Return the summaries of the shapes that match `filters`, by name."""
        return {shape["name"]: shape for shape in self.get_json("/shapes", **filters)["shapes"]}

    def get_key(self, name):
        return self.list_shapes()[name]["key"]

    def set_label(self, label, *names):
        self.send_json("PUT", "/labels", keys=list(map(self.get_key, names)), label=label)

    def get_labels(self):
        return {name: shape["label"] for name, shape in self.list_shapes(labelled=True).items()}

    def wait_for_duplicates(self, **query):
        """Return the response of `/duplicates` once the detection has succeeded."""

        def has_finished():
            return self.get_json("/duplicates", **query)["activity"]["stage"] in ("Done", "Failed")

        wait_until(has_finished)
        page = self.get_json("/duplicates", **query)
        assert page["activity"]["stage"] == "Done", page
        return page


@contextmanager
def create_client(url, *, authenticate=True):
    """Yield a client of the server that printed `url`. It sends the token if `authenticate`."""
    origin, _, token = url.partition("/?token=")
    with ApiClient(origin, token if authenticate else None) as client:
        yield client


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def snapshot_directory(directory):
    """Return the content and modification time of each file under `directory`, by path."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in directory.rglob("*")
        if path.is_file()
    }


def wait_until(predicate, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"predicate still false after {timeout_seconds} s"
        time.sleep(0.1)
