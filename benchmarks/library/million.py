"""Query latency and no-op update time on an index padded to a million shapes.

Each synthetic shape's embedding is a random convex combination of three real ones, plus noise.
So there are no duplicates, and the space between the real classes is filled. Its file is empty.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from benchmarks.harness import run_command, sample_paths_evenly, time_job
from gluon_car import Index
from gluon_car.base.hashing import get_stat_signature
from gluon_car.library.indexing.shape_features import get_reader_key
from gluon_car.library.indexing.update import update_index
from gluon_car.library.storage import search_blocks
from gluon_car.library.storage.compression import (
    COMPRESSION_CONFIGS,
    mean_pool,
    quantize_to_int8,
    to_unit_vectors,
)
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import (
    PCA_SAMPLE_SIZE,
    EmbeddingStore,
    get_embedding_stores,
)
from gluon_car.library.storage.entry_repository import EntryRepository
from gluon_car.store.registry import PARAMS_DIRECTORY

BATCH_SIZE = 1000
NOISE_NORM = 0.25
QUERY_COUNT = 40


def insert_rows(connection, table, rows):
    rows = list(rows)
    connection.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)


def pop_embeddings(database, entry_ids):
    """Delete all embeddings, and return those of `entry_ids` by (encoder name, table suffix)."""
    embeddings = {}
    for encoder_name, store in get_embedding_stores(database).items():
        embeddings[encoder_name, "codes"] = store.read_codes(entry_ids)
        if COMPRESSION_CONFIGS[encoder_name].keeps_raw:
            embeddings[encoder_name, "raw"] = to_unit_vectors(store.read_raw(entry_ids))
        database.set_setting(f"{encoder_name}_basis_shapes", PCA_SAMPLE_SIZE)
        for suffix in ("raw", "codes", "summaries"):
            database.connection.execute(f"DELETE FROM {encoder_name}_{suffix}")
    return embeddings


def insert_blended_embeddings(connection, entry_ids, real_embeddings, parent_indices, rng):
    """Give each entry a noisy blend of its three real shapes in `parent_indices` (3, N)."""
    weights = rng.dirichlet([2, 1, 0.5], len(entry_ids)).T.astype(np.float32)[..., None, None]
    for (encoder_name, suffix), embeddings in real_embeddings.items():
        dimension = embeddings.shape[-1]
        noise = rng.standard_normal((len(entry_ids), 1, dimension), np.float32)
        blended = sum(
            weight * embeddings[indices]
            for weight, indices in zip(weights, parent_indices, strict=True)
        )
        blended = blended + noise * NOISE_NORM / dimension**0.5
        if suffix == "raw":
            arrays = {"raw": blended.astype(np.float16)}
        else:
            arrays = {
                "codes": quantize_to_int8(blended),
                "summaries": quantize_to_int8(mean_pool(blended)),
            }
        for table_suffix, array in arrays.items():
            rows = zip(entry_ids, map(np.ndarray.tobytes, array), strict=True)
            insert_rows(connection, f"{encoder_name}_{table_suffix}", rows)


def insert_entries(connection, library, entry_ids, parent_rows):
    """Create an empty file and an entry for each ID, with the size of its parent's row."""
    (library / str(entry_ids[0])).mkdir(parents=True)
    rows = []
    for entry_id, (_, size, radius, face_count) in zip(entry_ids, parent_rows, strict=True):
        name = f"{entry_ids[0]}/{entry_id}.off"
        path = library / name
        path.touch()
        file_values = name.encode(), f"{entry_id:064x}", json.dumps(get_stat_signature(path))
        geometry_values = size, radius, None, face_count, "null", 0
        other_values = get_reader_key(path), *json.loads(size), None, None
        rows.append((entry_id, *file_values, *geometry_values, *other_values))
    insert_rows(connection, "entries", rows)
    insert_rows(connection, "previews", ((entry_id, b"png", b"", b"") for entry_id in entry_ids))


def create_padded_index(source_index, work_directory, shape_count):
    shutil.copytree(source_index, work_directory / "index")
    library, rng = work_directory / "library", np.random.default_rng(0)
    with closing(IndexDatabase(work_directory / "index")) as database:
        connection = database.connection
        connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        with database.open_transaction(write=True):
            real_rows = connection.execute("SELECT id, size, radius, faces FROM entries").fetchall()
            real_embeddings = pop_embeddings(database, [row[0] for row in real_rows])
            for table in ("entries", "previews", "parts", "color_embeddings"):
                connection.execute(f"DELETE FROM {table}")
            database.set_setting("names_version", None)
            database.set_library(library)
            for first_id in range(1, shape_count, BATCH_SIZE):
                entry_ids = range(first_id, first_id + BATCH_SIZE)
                parent_indices = rng.integers(len(real_rows), size=(3, BATCH_SIZE))
                insert_blended_embeddings(
                    connection, entry_ids, real_embeddings, parent_indices, rng
                )
                parent_rows = [real_rows[index] for index in parent_indices[0]]
                insert_entries(connection, library, entry_ids, parent_rows)
    # The blends are already in the projection's space. The update writes the names and the blocks.
    with mock.patch.object(EmbeddingStore, "refit_projection"):
        update_index(library, work_directory / "index")


def run_queries(index_directory, mesh_paths, texts):
    """Print each query type's latency to standard error, and return its matches' IDs."""
    match_ids = {}
    with Index(index_directory) as index:
        print(f"  loading: {time_job(index.warm_up):.1f} s", file=sys.stderr)
        with closing(IndexDatabase(index_directory)) as database, database.open_transaction():
            entries = EntryRepository(database).list_entries(range(1, 25 * QUERY_COUNT, 25))
        for query_type, search, queries in (
            ("new mesh", index.search, mesh_paths),
            ("indexed shape", lambda entry: index.ask(entry).matches, entries),
            ("text", index.search_text, texts),
        ):
            match_ids[query_type], seconds = [], []
            for query in queries:
                start_time = time.perf_counter()
                match_ids[query_type].append([match.id for match in search(query)])
                seconds.append(time.perf_counter() - start_time)
            latency = f"median {statistics.median(seconds):.3f} s, max {max(seconds):.3f} s"
            print(f"  by {query_type}: {latency}", file=sys.stderr)
        print(f"  final RSS: {psutil.Process().memory_info().rss / 1e9:.2f} GB", file=sys.stderr)
    return match_ids


def compare_search_methods(work_directory, data_directory):
    """Run the queries with each method in its own process, to measure its peak memory."""
    match_ids = {}
    for method in ("faiss", "exact"):
        print(method, flush=True)
        arguments = ["--work", work_directory, "--data", data_directory, "--method", method]
        command = [sys.executable, "-m", "benchmarks.library.million", *arguments]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        match_ids[method] = json.loads(process.stdout.read())
        print(f"  peak RSS: {os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e9:.2f} GB")
    for query_type, exact_ids in match_ids["exact"].items():
        recalls = [
            len({*actual} & {*expected}) / len(expected)
            for actual, expected in zip(match_ids["faiss"][query_type], exact_ids, strict=True)
        ]
        print(f"Recall@10 of FAISS by {query_type}: {statistics.mean(recalls):.1%}")


def format_times(job):
    start_cpu_seconds = time.process_time()
    seconds = time_job(job)
    return f"{seconds:.2f} s, {time.process_time() - start_cpu_seconds:.2f} s of CPU time"


def time_loading(index_directory):
    """Time the first query of each type in a new `Index`, after another has loaded the encoders."""

    def run_first_queries():
        with Index(index_directory) as index:
            index.ask(index.get_entry(1))
            index.search_text("chair")

    run_first_queries()
    print(f"Opening, and a first query by shape and by text: {format_times(run_first_queries)}")


def time_noop_update(work_directory):
    library = work_directory / "library"

    def list_file_sizes():
        return [
            entry.stat().st_size
            for directory in os.scandir(library)
            for entry in os.scandir(directory)
        ]

    list_file_sizes()  # fills the file system's cache
    print(f"Listing the library, with a stat of each file: {format_times(list_file_sizes)}")
    index_directory = work_directory / "index"
    print(f"In-process update: {format_times(lambda: update_index(library, index_directory))}")
    output, seconds, megabytes = run_command(
        "index", library, "--out", work_directory / "index", "--json"
    )
    result = json.loads(output)
    assert result["described"] == result["removed"] == 0
    print(f"An update with no changes: {seconds:.1f} s, {megabytes:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="kept; 9 GB for a million shapes")
    parser.add_argument("--index", type=Path, help="an index with default settings, to pad")
    parser.add_argument("--shapes", type=int, default=1_000_000)
    parser.add_argument("--data", type=Path, help="ModelNet10, whose test meshes are the queries")
    parser.add_argument("--load", action="store_true", help="time the loading of the index")
    parser.add_argument("--update", action="store_true", help="time an update with no changes")
    parser.add_argument("--method", choices=["faiss", "exact"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.method:
        search_blocks.MAX_EXACT_SEARCH_SHAPES = 0 if options.method == "faiss" else sys.maxsize
        vocabulary = (PARAMS_DIRECTORY / "things.txt").read_text().replace("\n", ", ").split(", ")
        mesh_paths = sample_paths_evenly(options.data, "*/test/*.off", QUERY_COUNT)
        texts = vocabulary[::11][:QUERY_COUNT]
        print(json.dumps(run_queries(options.work / "index", mesh_paths, texts)))
        return
    if options.index:
        create_padded_index(options.index, options.work, options.shapes)
    if options.data:
        compare_search_methods(options.work, options.data)
    if options.load:
        time_loading(options.work / "index")
    if options.update:
        time_noop_update(options.work)


if __name__ == "__main__":
    main()
