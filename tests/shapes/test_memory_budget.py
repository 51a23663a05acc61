"""Admission of concurrent work against the memory budget."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trimesh

from gluon_car import UserError
from gluon_car.base import concurrency
from gluon_car.shapes import loader, memory_budget
from gluon_car.shapes.memory_budget import MemoryBudget, estimate_working_bytes
from tests.support.helpers import invoke_cli, write_shape


def test_memory_budget_bounds_concurrent_work():
    budget, active_sizes, observations = MemoryBudget(10), [], []

    def run_work(byte_count):
        with budget.reserve_bytes(byte_count):
            active_sizes.append(byte_count)
            time.sleep(0.01)
            observations.append(list(active_sizes))
            active_sizes.remove(byte_count)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_work, [4, 4, 4, 99, 1, 6, 6, 4] * 3))
    assert all(sum(sizes) <= 10 or sizes == [99] for sizes in observations)
    assert max(map(len, observations)) > 1


def test_nested_reservation_does_not_block_and_error_releases_bytes():
    budget = MemoryBudget(10)

    def reserve_nested_bytes():
        with budget.reserve_bytes(8), budget.reserve_bytes(8):
            raise ZeroDivisionError

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(reserve_nested_bytes) for _ in range(4)]
        assert all(isinstance(future.exception(10), ZeroDivisionError) for future in futures)


def test_closing_a_map_cancels_the_work_that_awaits_admission():
    budget, admitted_items = MemoryBudget(1), []

    def run_work(item):
        with budget.reserve_bytes(1):
            admitted_items.append(item)
            time.sleep(0.2 * bool(item))

    results = concurrency.map_in_threads(run_work, range(99), thread_count=16)
    next(results)
    results.close()
    assert len(admitted_items) < 8


def test_invalid_budget_raises_for_a_small_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_MEMORY_GB", "4G")
    path = write_shape(tmp_path / "table.off", ("table", "legged"))
    with pytest.raises(UserError, match="GLUON_CAR_MEMORY_GB must be a number"):
        invoke_cli("render", path, "--out", tmp_path / "views")


def test_estimate_ignores_an_invalid_buffer_path(tmp_path):
    path = tmp_path / "shape.gltf"
    buffers = [{"uri": "a\0.bin", "byteLength": 1}]
    path.write_text(json.dumps({"asset": {"version": "2.0"}, "buffers": buffers}))
    assert estimate_working_bytes(path) > path.stat().st_size


def test_estimate_includes_external_buffers(tmp_path):
    for name, data in trimesh.exchange.gltf.export_gltf(trimesh.creation.icosphere(4)).items():
        (tmp_path / name).write_bytes(data)
    total_bytes = sum(path.stat().st_size for path in tmp_path.iterdir())
    (path,) = tmp_path.glob("*.gltf")
    assert 20 * path.stat().st_size < total_bytes < estimate_working_bytes(path)


@pytest.mark.parametrize("command", ["index", "duplicates", "search", "classify", "render"])
def test_commands_read_files_above_the_budget_one_at_a_time(
    command, indexed_library_copy, tmp_path, monkeypatch
):
    library, index_directory = indexed_library_copy
    for seed in range(3):
        path = write_shape(library / "new" / f"{seed}.off", ("table", "legged"), 50 + seed)
        path.with_stem(f"copy {seed}").write_bytes(path.read_bytes() + b"# copy\n")
    index_arguments = [library, "--out", index_directory]
    if command == "duplicates":
        invoke_cli("index", *index_arguments)
    reading_threads, concurrent_counts, read_file = set(), [], loader._read_file

    def read_file_with_delay(*arguments):
        reading_threads.add(threading.get_ident())
        time.sleep(0.02)
        concurrent_counts.append(len(reading_threads))
        reading_threads.remove(threading.get_ident())
        return read_file(*arguments)

    monkeypatch.setattr(loader, "_read_file", read_file_with_delay)
    monkeypatch.setattr(concurrency, "get_cpu_count", lambda: 4)
    monkeypatch.setattr(memory_budget, "_MIN_RESERVATION_BYTES", 0)
    monkeypatch.setattr(memory_budget, "_process_budget", MemoryBudget(1))
    arguments = {
        "index": index_arguments,
        "duplicates": ["--index", index_directory, "--similar"],
        "search": [library / "new", "--index", index_directory],
        "classify": [library / "new", "--up", "z"],
        "render": [library / "new", "--out", tmp_path / "views"],
    }
    invoke_cli(command, *arguments[command])
    assert len(concurrent_counts) >= 6
    assert set(concurrent_counts) == {1}
