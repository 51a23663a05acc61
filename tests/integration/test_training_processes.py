"""Training in child processes: signals, a full disk, a shared cache and a cluster."""

import json
import resource
import signal
import socket

import psutil
import pytest

from tests.support.helpers import (
    DETERMINISTIC_TRAINING_OPTIONS,
    TINY_TRAINING_OPTIONS,
    format_cli_flags,
    start_cli_process,
    wait_for_process,
    wait_while_running,
)
from tests.support.networks import assert_runs_match, read_checkpoint_step

pytestmark = pytest.mark.slow

HOST = "127.0.0.2"  # a loopback address that no default setting would select


def test_interrupted_run_ends_with_the_weights_of_an_uninterrupted_run(dataset_directory, tmp_path):
    options = TINY_TRAINING_OPTIONS | {
        "data": dataset_directory,
        "epochs": 3,
        "micro_batch": 2,
        "stretch": 0.2,
        "average_epochs": 2,
        "views": 4,
        "sampled_views": 3,
        "balance": 0.5,
        "validation": 0.1,
        "batch_size": 3,
    }
    flags = format_cli_flags(options)
    run_directory, reference_directory = tmp_path / "interrupted", tmp_path / "reference"
    reference_process = start_cli_process("train", *flags, "--out", reference_directory)
    command = ["train", *flags, "--out", run_directory, "--checkpoint-seconds", 0]

    for stop_signal, step in [(signal.SIGINT, 2), (signal.SIGKILL, 6), (signal.SIGTERM, 11)]:
        process = start_cli_process(*command)  # resets SIGINT, which a background job ignores
        wait_while_running(lambda step=step: read_checkpoint_step(run_directory) >= step, process)
        if stop_signal == signal.SIGINT:
            process.send_signal(signal.SIGSTOP)
            status, _, stderr = wait_for_process(start_cli_process(*command))
            assert status == 1 and "another process is training" in stderr
            process.send_signal(signal.SIGCONT)
        if stop_signal == signal.SIGKILL:  # kill it during a write
            wait_while_running(lambda: list(run_directory.glob(".*.partial")), process)
        process.send_signal(stop_signal)
        assert wait_for_process(process)[0] == (-9 if stop_signal == signal.SIGKILL else 130)
        assert step <= read_checkpoint_step(run_directory) < 15

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, 10 << 20))

    last_checkpoint = (run_directory / "checkpoint.safetensors").read_bytes()
    status, _, stderr = wait_for_process(start_cli_process(*command, preexec_fn=limit_file_size))
    assert status == 1 and "cannot write" in stderr
    assert (run_directory / "checkpoint.safetensors").read_bytes() == last_checkpoint

    status, stdout, stderr = wait_for_process(start_cli_process(*command))
    assert (status, wait_for_process(reference_process)[0]) == (0, 0)
    assert "Resuming" in stderr and "retrieval --params" in stdout
    expected_model = (reference_directory / "model.safetensors").read_bytes()
    assert (run_directory / "model.safetensors").read_bytes() == expected_model
    assert len((run_directory / "log.jsonl").read_text().splitlines()) == 3
    assert not list(run_directory.glob(".*.partial"))


def test_concurrent_processes_share_a_cache(dataset_directory, trained_run, tmp_path):
    command = ["evaluate", "--params", trained_run, "--data", dataset_directory, "--json"]
    environment = {"GLUON_CAR_HOME": str(tmp_path)}
    processes = [start_cli_process(*command, env=environment) for _ in range(2)]
    first_result, second_result = (wait_for_process(process)[:2] for process in processes)
    assert first_result == second_result and json.loads(first_result[1])["shapes"] == 12


def start_cluster(dataset_directory, output_directory, *extra_flags):
    """Start two workers that train on `dataset_directory`, and return their processes by rank.

    Each worker writes to its own subdirectory of `output_directory`.
    """
    with socket.create_server((HOST, 0)) as port_probe:
        address = f"{HOST}:{port_probe.getsockname()[1]}"
    cluster_options = {"data": dataset_directory, "cluster": address, "workers": 2}
    flags = [*format_cli_flags(DETERMINISTIC_TRAINING_OPTIONS | cluster_options), *extra_flags]
    return [
        start_cli_process(
            "train", *flags, "--rank", rank, "--out", output_directory / f"rank{rank}"
        )
        for rank in (0, 1)
    ]


def kill_worker_after_one_step(dataset_directory, output_directory, rank):
    """Call `start_cluster`, and kill the worker `rank` after its run saves a new checkpoint.

    The run trains on `dataset_directory` in `output_directory`. Every process must then exit.
    """
    run_directory = output_directory / "rank0"
    initial_step = read_checkpoint_step(run_directory)
    workers = start_cluster(
        dataset_directory, output_directory, "--checkpoint-seconds", 0, "--cluster-timeout", 20
    )
    wait_while_running(lambda: read_checkpoint_step(run_directory) > initial_step, workers[0])
    children = psutil.Process(workers[0].pid).children()
    services = [child for child in children if "DMLC_ROLE" in child.environ()]
    processes = [*services, *(psutil.Process(worker.pid) for worker in workers)]
    listening_addresses = [
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert len(services) == 2
    assert listening_addresses == [HOST] * 4
    workers[rank].kill()
    status, _, stderr = wait_for_process(workers[1 - rank])
    assert status == 1 and "another worker has not responded" in stderr
    wait_for_process(workers[rank])
    _, remaining_children = psutil.wait_procs(children, timeout=1)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining_children)


def test_two_workers_match_one_device_after_each_is_killed(
    dataset_directory, single_process_run, tmp_path
):
    for rank in (0, 1):
        kill_worker_after_one_step(dataset_directory, tmp_path, rank)
    results = [wait_for_process(worker) for worker in start_cluster(dataset_directory, tmp_path)]
    assert [status for status, _, _ in results] == [0, 0] and "Resuming" in results[1][2]
    assert_runs_match(tmp_path / "rank0", single_process_run)
    assert not (tmp_path / "rank1").exists()
