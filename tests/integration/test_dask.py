"""Distributed indexing, with a real Dask scheduler and two workers on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
import trimesh

from gluon_car import Index, UserError, build_index
from gluon_car.library.indexing import dask_executor
from tests.support.helpers import (
    REPOSITORY_ROOT,
    start_cli_process,
    wait_for_process,
    wait_while_running,
)

pytestmark = pytest.mark.slow

LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
# A worker always crashes on `crash.off`, crashes once on `once.off`, and sleeps once on `slow.off`.
FAULT_INJECTION_SCRIPT = """
import os, time
from gluon_car.library.indexing import feature_extraction
def extract_with_faults(path, extract=feature_extraction.extract_file_features, **options):
    marker_path = path.parents[1] / "marker"
    if path.name == "crash.off" or (path.name == "once.off" and not marker_path.exists()):
        marker_path.touch()
        os._exit(9)
    if path.name == "slow.off" and not marker_path.exists():
        time.sleep(3)
        marker_path.touch()
        time.sleep(3)
    return extract(path, **options)
feature_extraction.extract_file_features = extract_with_faults
"""


@pytest.fixture(scope="module")
def dask_client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dask")
    (directory / "faults.py").write_text(FAULT_INJECTION_SCRIPT)
    scheduler_file = directory / "address.json"
    env = os.environ | {
        "PYTHONPATH": str(REPOSITORY_ROOT),
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0",
    }

    def start_dask(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_FLAGS]
        command += ["--scheduler-file", scheduler_file.name]
        return subprocess.Popen(command, cwd=directory, env=env, stderr=subprocess.DEVNULL)

    processes = [start_dask("scheduler", "--port", "0")]
    try:
        wait_while_running(scheduler_file.exists, processes[0])
        flags = "--nworkers 2 --nthreads 1 --memory-limit 0 --preload faults.py --local-directory ."
        processes.append(start_dask("worker", *flags.split()))
        address = json.loads(scheduler_file.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, 120)
            yield client
    finally:
        for parent in processes:
            for process in [*psutil.Process(parent.pid).children(recursive=True), parent]:
                process.kill()


@pytest.fixture
def scheduler_address(dask_client):
    dask_client.wait_for_workers(2, 120)
    return dask_client.scheduler.address


@pytest.fixture
def library(indexed_library, tmp_path):
    return shutil.copytree(indexed_library / "library", tmp_path / "library")


def write_box(path, height):
    trimesh.creation.box([1, 2, height]).export(path)


def test_distributed_index_equals_local_index(scheduler_address, indexed_library, tmp_path):
    library = indexed_library / "library"
    result = build_index(library, tmp_path / "index", scheduler=scheduler_address)
    with Index(indexed_library / "index") as expected, Index(tmp_path / "index") as actual:
        assert result.described == len(expected) and result.precision == "int8"
        np.testing.assert_array_equal(
            actual.vectors("siglip").array, expected.vectors("siglip").array
        )
        expected_matches, actual_matches = (
            [(match.path, match.distance) for match in index.search(library / "nut.off")]
            for index in (expected, actual)
        )
    assert actual_matches == expected_matches


def test_worker_crash_skips_only_the_crashing_file(
    scheduler_address, library, tmp_path, monkeypatch
):
    monkeypatch.setattr(dask_executor, "_MAX_PENDING_BATCHES_PER_THREAD", 1)  # larger batches
    for height, name in enumerate(["crash.off", "once.off"], 3):
        write_box(library / name, height)
    (library / "broken.off").write_text("OFF\n3 1 0\n0 0 0\n")
    (library / "box.dae").write_text(COLLADA_TETRAHEDRON)  # read in a child process
    result = build_index(library, tmp_path / "index", scheduler=scheduler_address, words=False)
    causes = {Path(error.name).name: error.cause for error in result.skipped}
    assert causes.keys() == {"crash.off", "broken.off"} and "crashed" in causes["crash.off"]
    assert result.shapes == 16


def test_update_resumes_after_client_is_killed(scheduler_address, library, tmp_path):
    index_directory = tmp_path / "index"
    write_box(library / "slow.off", 3)
    process = start_cli_process(
        "index", library, "--out", index_directory, "--no-words", "--scheduler", scheduler_address
    )
    wait_while_running((tmp_path / "marker").exists, process)
    process.kill()
    wait_for_process(process)
    with Index(index_directory) as index:
        committed_count = len(index)
    result = build_index(library, index_directory, scheduler=scheduler_address)
    assert committed_count < 15
    assert (result.shapes, result.described) == (15, 15 - committed_count)


def test_workers_need_same_version_and_library_access(
    dask_client, scheduler_address, library, tmp_path
):
    def replace_version(version):
        import gluon_car

        previous_version, gluon_car.__version__ = gluon_car.__version__, version
        return previous_version

    original_version, *_ = dask_client.run(replace_version, "0.0.1").values()
    with pytest.raises(UserError, match=r"worker at .* has gluon-car 0\.0\.1"):
        build_index(library, tmp_path / "index", scheduler=scheduler_address)
    dask_client.run(replace_version, original_version)

    def set_library_access(is_accessible):
        from gluon_car.library.indexing import dask_worker
        from gluon_car.shapes.file_access import exists

        dask_worker.exists = exists if is_accessible else lambda path: False

    dask_client.run(set_library_access, False)
    with pytest.raises(UserError, match=r"cannot access .*mount the library"):
        build_index(library, tmp_path / "index", scheduler=scheduler_address, words=False)
    dask_client.run(set_library_access, True)


def test_unreachable_scheduler_raises_before_creating_index(library, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with closing(socket.socket()) as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # bound but not listening
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        with pytest.raises(UserError, match=f"cannot connect to .*{address}"):
            build_index(library, tmp_path / "index", scheduler=address)
    assert not (tmp_path / "index").exists()


COLLADA_TETRAHEDRON = """\
<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<library_geometries><geometry id="g"><mesh><source id="p">
<float_array id="a" count="12">0 0 0 1 0 0 0 2 0 0 0 3</float_array>
<technique_common><accessor source="#a" count="4" stride="3"><param name="X" type="float"/>
<param name="Y" type="float"/><param name="Z" type="float"/></accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#p"/></vertices>
<triangles count="4"><input semantic="VERTEX" source="#v" offset="0"/>
<p>0 2 1 0 1 3 0 3 2 1 2 3</p></triangles></mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="s"><node><instance_geometry url="#g"/></node>
</visual_scene></library_visual_scenes><scene><instance_visual_scene url="#s"/></scene></COLLADA>
"""
