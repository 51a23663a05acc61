"""Incremental index updates: change detection, errors, resumption and concurrency."""

import os
import sqlite3
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import threadpoolctl

from gluon_car import Index, UserError, build_index
from gluon_car.base.concurrency import limit_blas_threads
from gluon_car.base.errors import BadFileError
from gluon_car.base.hashing import get_stat_signature
from gluon_car.base.progress import Stage
from gluon_car.library.indexing import shape_features
from gluon_car.library.indexing.update import create_index, update_index
from gluon_car.library.storage import embedding_store
from gluon_car.shapes import synthetic
from tests.support.helpers import (
    invoke_cli,
    start_cli_process,
    wait_for_process,
    wait_while_running,
    write_shape,
)


def test_update_processes_only_changed_files(indexed_library_copy):
    library, index_directory = indexed_library_copy
    index = Index(index_directory)
    assert build_index(library, index_directory).described == 0
    assert len(index.search(library / "nut.off", top=99)) == 14
    (library / "cube.off").unlink()
    (library / "nut.off").rename(library / os.fsdecode(b"renamed \xff.off"))
    write_shape(library / "chair/0.off", ("sofa", "corner"))
    write_shape(library / "new.OFF", ("table", "legged"))
    (library / "lamp/0.off").write_text("OFF\n9 9 0\n")
    (library / "lamp/up").symlink_to(library)
    (library / "self").symlink_to(library / "self")
    signatures = {path: get_stat_signature(path) for path in library.glob("[!s]*")}
    result = build_index(library, index_directory)
    assert (result.shapes, result.described, result.removed) == (13, 2, 1)
    assert [error.name for error in result.skipped] == [str(library / "lamp/0.off")]
    assert signatures == {path: get_stat_signature(path) for path in library.glob("[!s]*")}
    matches = index.search(library / "chair/0.off", top=99)
    assert matches[0].path == library / "chair/0.off" and matches[0].distance < 0.02
    assert len(matches) == 13 and all(match.path.exists() for match in matches)


def test_update_of_unchanged_library_opens_only_skipped_files(indexed_library_copy, monkeypatch):
    library, index_directory = indexed_library_copy
    write_shape(library / "new.off", ("sofa", "corner"))
    (library / "notes.pdf").touch()

    def raise_transient_error(path, _):
        raise BadFileError(path, "out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(shape_features, "read_colored_shape", raise_transient_error)
        assert len(build_index(library, index_directory).skipped) == 1
    monkeypatch.delattr("gluon_car.library.indexing.updater.list_shapes")
    results = [build_index(library, index_directory) for _ in range(2)]
    assert [(r.shapes, r.described, r.skipped) for r in results] == [(15, 1, []), (15, 0, [])]
    assert results[1].passed_over.paths == [library / "notes.pdf"]


@pytest.mark.slow
def test_killed_update_is_searchable_and_resumes(tmp_path):
    library, index_directory = tmp_path / "library", tmp_path / "index"
    paths = [
        write_shape(library / f"{seed}.off", synthetic.SUBCATEGORIES[seed % 16], seed)
        for seed in range(36)
    ]
    process = start_cli_process("index", library, "--out", index_directory)
    wait_while_running(
        lambda: (index_directory / "index.sqlite").exists() and len(Index(index_directory)), process
    )
    process.kill()
    wait_for_process(process)
    committed_count = len(Index(index_directory).search(paths[0], top=99))
    result = build_index(library, index_directory)
    assert committed_count and (result.shapes, result.described) == (36, 36 - committed_count)
    assert Index(index_directory).search(paths[30])[0].path == paths[30]


def test_other_model_newer_version_and_corrupt_index_raise(indexed_library_copy, trained_run):
    library, index_directory = indexed_library_copy
    with pytest.raises(UserError, match="built with another model"):
        build_index(library, index_directory, params=trained_run)
    with closing(sqlite3.connect(index_directory / "index.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="newer gluon-car"):
        Index(index_directory)
    (index_directory / "index.sqlite").write_bytes(b"nonsense" * 100)
    with pytest.raises(UserError, match="is corrupt"):
        Index(index_directory)


@pytest.mark.parametrize("name", ["descriptor.onnx", "notes.txt"])
def test_nonempty_output_directory_is_rejected(indexed_library, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(UserError, match="contains other files"):
        build_index(indexed_library / "library", tmp_path)
    assert (tmp_path / name).read_text() == "user data"


def test_update_reports_archive_members_and_unsupported_files(indexed_library_copy, tmp_path):
    library, index_directory = indexed_library_copy
    with zipfile.ZipFile(library / "kit.zip", "w") as archive:
        archive.write(write_shape(tmp_path / "sofa.off", ("sofa", "corner")), "parts/sofa.off")
        archive.writestr("broken.off", "OFF\n9 9 0\n")
    (library / "bracket.SLDPRT").write_text("native")
    report = invoke_cli("index", library, "--out", index_directory, "--json", "--list-unsupported")
    assert (report["shapes"], report["passed_over"]) == (15, {".sldprt": 1})
    assert report["unsupported"] == [str(library / "bracket.SLDPRT")]
    index = Index(index_directory)
    assert index.list_unsupported_files() == ["bracket.SLDPRT"]
    assert index.search(tmp_path / "sofa.off")[0].path == library / "kit.zip/parts/sofa.off"
    assert list(map(str, index.list_skipped_files())) == report["skipped"]
    assert "broken.off" in report["skipped"][0]

    revision = index.get_revision()
    build_index(library, index_directory)
    assert index.get_revision() == revision
    (library / "kit.zip").write_bytes(b"PK truncated")
    # The members of an unreadable archive are not treated as deleted.
    assert build_index(library, index_directory).shapes == 15
    assert [error.name for error in index.list_skipped_files()] == [str(library / "kit.zip")]


def test_concurrent_searches_during_stopped_update(indexed_library, tmp_path, monkeypatch):
    monkeypatch.setattr("gluon_car.library.indexing.job_runner._COMMIT_INTERVAL_SECONDS", 0)
    library, index_directory = indexed_library / "library", tmp_path / "index"
    stop, futures = threading.Event(), []
    create_index(index_directory)
    index = Index(index_directory)
    assert (index.list_entries(), index.search_text("chair")) == ((), [])
    assert index.search(library / "nut.off") == []

    def count_searchable_shapes(entry):
        return len(index.ask(entry, 99).matches) + 1, len(index.search_text("chair", 99))

    def submit_searches(event):
        if event.stage == Stage.INDEXING and event.done:
            for entry in index.list_entries():
                futures.append(pool.submit(count_searchable_shapes, entry))
            if event.done == 2:
                stop.set()

    with ThreadPoolExecutor(4) as pool:
        result = update_index(library, index_directory, progress=submit_searches, stop=stop)
    assert result.stopped and 2 <= result.described == len(index) < 14
    for future in futures:
        shape_query_count, text_query_count = future.result()
        assert 1 <= shape_query_count <= text_query_count <= len(index)
    assert futures[-1].result() == (len(index), len(index))


def test_blas_thread_count_is_restored_after_overlapping_limits():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    first_limit, second_limit = limit_blas_threads(), limit_blas_threads()
    with blas.limit(limits=2):
        first_limit.__enter__()
        second_limit.__enter__()
        first_limit.__exit__(None, None, None)
        assert {info["num_threads"] for info in blas.info()} == {1}
        second_limit.__exit__(None, None, None)
        assert {info["num_threads"] for info in blas.info()} == {2}


def test_update_limits_blas_to_one_thread(indexed_library_copy):
    """Multithreaded BLAS makes the PCA fit very slow when the CPU is oversubscribed."""
    thread_counts = []

    def record_thread_counts(event):
        if event.stage == Stage.PREPARING:
            thread_counts.extend(info["num_threads"] for info in blas.info())

    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2):
        update_index(*indexed_library_copy, progress=record_thread_counts)
    assert set(thread_counts) == {1}


def test_projections_are_refitted_before_the_files_outside_their_sample(
    indexed_library_copy, monkeypatch
):
    library, index_directory = indexed_library_copy
    for seed in range(8):
        write_shape(library / f"new {seed}.off", ("table", "legged"), 50 + seed)
    shape_counts, refit_projections = [], embedding_store.refit_projections

    def record_refit(database):
        shape_counts.append(database.fetch_value("SELECT count(*) FROM entries"))
        return refit_projections(database)

    monkeypatch.setattr(embedding_store, "PCA_SAMPLE_SIZE", 3)
    monkeypatch.setattr(embedding_store, "refit_projections", record_refit)
    result = build_index(library, index_directory)
    assert (shape_counts, result.described) == ([result.shapes - 5], 8)
