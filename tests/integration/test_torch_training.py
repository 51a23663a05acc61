"""End-to-end tests of `train --engine torch`: SIGKILL, engine changes and multiple processes."""

import socket

import psutil
import pytest

from gluon_car import load_network, retrieval, train
from tests.support.helpers import (
    DETERMINISTIC_TRAINING_OPTIONS,
    format_cli_flags,
    start_cli_process,
    wait_for_process,
    wait_while_running,
)
from tests.support.networks import assert_runs_match, read_checkpoint_step

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

HOST = "127.0.0.2"  # a loopback address that no default setting would select


def list_listening_addresses(processes):
    return {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }


def test_run_resumes_after_sigkill_with_other_engine_and_process_count(
    dataset_directory, single_process_run, tmp_path
):
    """The run's six steps execute on two devices, then on two workers, then on the Gluon engine."""
    options = DETERMINISTIC_TRAINING_OPTIONS | {"data": dataset_directory}
    command = ["train", *format_cli_flags(options), "--engine", "torch", "--checkpoint-seconds", 0]
    run_directory = tmp_path / "rank0"

    process = start_cli_process(*command, "--devices", "cpu0,cpu1", "--out", run_directory)
    wait_while_running(lambda: read_checkpoint_step(run_directory) >= 1, process)
    parent = psutil.Process(process.pid)
    replicas = [
        child
        for child in parent.children()
        if "gluon_car.training.engines.replicas" in child.cmdline()
    ]
    assert len(replicas) == 1
    assert list_listening_addresses([parent, *replicas]) == {"127.0.0.1"}
    process.kill()
    wait_for_process(process)  # the replica holds the pipes until it has exited too
    step = read_checkpoint_step(run_directory)

    with socket.create_server((HOST, 0)) as port_probe:
        cluster_flags = ["--cluster", f"{HOST}:{port_probe.getsockname()[1]}", "--workers", 2]
    workers = [
        start_cli_process(
            *command, *cluster_flags, "--rank", rank, "--out", tmp_path / f"rank{rank}"
        )
        for rank in (0, 1)
    ]
    wait_while_running(lambda: read_checkpoint_step(run_directory) > step, workers[0])
    assert list_listening_addresses(psutil.Process(worker.pid) for worker in workers) == {HOST}
    workers[1].kill()
    status, _, stderr = wait_for_process(workers[0])
    assert status == 1 and "Resuming" in stderr and "another worker has exited" in stderr
    wait_for_process(workers[1])

    assert read_checkpoint_step(run_directory) < 6
    train(**options, engine="gluon", out=run_directory)
    assert_runs_match(run_directory, single_process_run)


@pytest.mark.usefixtures("narrow_resnet")
def test_torch_model_loads_in_gluon_and_stem_cache_preserves_weights(dataset_directory, tmp_path):
    options = DETERMINISTIC_TRAINING_OPTIONS | {
        "data": dataset_directory, "engine": "torch", "imagenet": "none", "recipe": "quick",
        "views": 4, "sampled_views": 3, "dropout": 0.5, "fixed_batchnorm": False, "validation": 0.2,
    }  # fmt: skip
    result = train(**options, out=tmp_path / "uncached")
    train(**options, out=tmp_path / "cached", stem_cache=tmp_path / "cache")
    assert result.settings["engine"] == "torch"
    uncached, cached = (
        load_network(tmp_path / name / "model.safetensors").get_weights()
        for name in ("uncached", "cached")
    )
    for name, weight in uncached.items():
        assert cached[name] == pytest.approx(weight, rel=1e-2, abs=1e-4), name
    scores = retrieval(tmp_path / "uncached", dataset_directory)
    assert scores.micro.map == pytest.approx(result.test.map)
