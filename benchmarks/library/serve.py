"""Latency of `gluon-car serve` on a large library, through HTTP and in Chromium.

The library is padded with symlinks to an existing index's files. A file with a known content hash
reuses the stored embeddings and thumbnail, so the full-size index is built without encoding.
A larger index, with only names and thumbnails, is used for browsing.
"""

import argparse
import os
import random
import shutil
import sqlite3
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path

import httpx2
import psutil
from playwright.sync_api import sync_playwright

from benchmarks.harness import sample_paths_evenly, time_job
from gluon_car import Index, build_index

CATEGORIES = [
    "chair", "table", "car", "airplane", "tree", "person", "ship", "sword", "house", "fish",
]  # fmt: skip
PARTS = ["page", "requests", "load", "browse"]
CLIENT_COUNT = 8
THUMBNAILS_LOADED_SCRIPT = """() => {
    const images = [...document.querySelectorAll(".card img")];
    const visible = images.filter((image) => image.getBoundingClientRect().top < innerHeight);
    return visible.length > 0 && visible.every((image) => image.naturalWidth);
}"""
SCROLL_SCRIPT = """async () => {
    scrollTo(0, document.body.scrollHeight / 2);
    const timestamps = [];
    while (timestamps.length < 300) {
        timestamps.push(await new Promise(requestAnimationFrame));
        scrollBy(0, 30);
    }
    return timestamps;
}"""


def create_padded_library(source_index, shape_count, work_directory):
    """Return a library of `shape_count` symlinks and its index, reusing those of an earlier run."""
    library, index_directory = work_directory / "library", work_directory / "index"
    if not index_directory.exists():
        shutil.copytree(source_index, index_directory)
        with Index(source_index) as index:
            source_library, entries = index.library, index.list_entries()
        for position, entry in enumerate(islice(cycle(entries), shape_count)):
            path = library / str(position // len(entries)) / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(source_library / entry.name)
    with Index(index_directory) as index:
        is_up_to_date = len(index) == shape_count
    if not is_up_to_date:  # the index is new, or the previous load test added shapes
        build_index(library, index_directory, prune=True)
    return library, index_directory


def create_browse_only_index(source_index, shape_count, work_directory):
    """Return an index padded to `shape_count` entries with thumbnails but no embeddings."""
    index_directory = work_directory / "index"
    if index_directory.exists():
        return index_directory
    shutil.copytree(source_index, index_directory)
    with closing(sqlite3.connect(index_directory / "index.sqlite")) as connection, connection:
        ids = [entry_id for (entry_id,) in connection.execute("SELECT id FROM entries")]
        column_names = [row[1] for row in connection.execute("PRAGMA table_info(entries)")]
        columns = ", ".join(name for name in column_names if name not in ("id", "name"))
        for position, source_id in enumerate(islice(cycle(ids), len(ids), shape_count), len(ids)):
            connection.execute(
                f"INSERT INTO entries (name, {columns}) "
                f"SELECT CAST(? || name AS BLOB), {columns} FROM entries WHERE id = ?",
                [f"{position // len(ids)}/", source_id],
            )
            connection.execute(
                "INSERT INTO previews (id, thumbnail) "
                "SELECT last_insert_rowid(), thumbnail FROM previews WHERE id = ?",
                [source_id],
            )
    return index_directory


@contextmanager
def run_server(index_directory, *flags):
    """Yield the URL and the process of a server that starts with no annotations."""
    data_directory = index_directory.with_name("data")
    shutil.rmtree(data_directory, ignore_errors=True)
    arguments = ["serve", "--index", index_directory, "--port", "0", *flags]
    command = [sys.executable, "-m", "gluon_car", *arguments]
    environment = os.environ | {"GLUON_CAR_DATA": str(data_directory)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), psutil.Process(process.pid)
        finally:
            process.terminate()


def print_latency(name, seconds):
    median, maximum = 1000 * statistics.median(seconds), 1000 * max(seconds)
    print(f"{name:44}{median:8.0f} ms, max {maximum:.0f} ms, n={len(seconds)}", flush=True)


def measure_page(index_directory, *flags, start_count):
    """Time `start_count` startups until thumbnails show, then the frames while scrolling."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        startup_seconds = []
        for _ in range(start_count):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            start_time = time.perf_counter()
            with run_server(index_directory, *flags) as (url, _):
                page.goto(url)
                while not page.evaluate(THUMBNAILS_LOADED_SCRIPT):
                    time.sleep(0.03)
                startup_seconds.append(time.perf_counter() - start_time)
                if len(startup_seconds) == start_count:
                    print_latency("from the command to thumbnails", startup_seconds)
                    BenchmarkClient(url).wait_until_warm()
                    timestamps = page.evaluate(SCROLL_SCRIPT)[10:]
                    frame_seconds = [(end - start) / 1000 for start, end in pairwise(timestamps)]
                    print_latency("frame time, scrolling 30 px per frame", frame_seconds)
                    slow_frame_count = sum(seconds > 0.025 for seconds in frame_seconds)
                    print(f"  frames over 25 ms: {slow_frame_count}")
            page.close()


class BenchmarkClient:
    """Sends randomized versions of the page's requests. An error status raises."""

    def __init__(self, url, mesh_paths=(), seed=0):
        origin, _, token = url.partition("/?token=")
        hooks = {"response": [httpx2.Response.raise_for_status]}
        self.http = httpx2.Client(
            base_url=f"{origin}/api",
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=120,
            event_hooks=hooks,
        )
        self.mesh_paths, self.rng = mesh_paths, random.Random(seed)
        self.shape_count = self.get_json("/status")["shapes"]
        self.keys = [shape["key"] for shape in self.get_json("/shapes", limit=800)["shapes"]]

    def get_json(self, path, **query):
        return self.http.get(path, params=query).json()

    def wait_for_stage(self, *stages):
        while self.get_json("/status")["activity"]["stage"] not in stages:
            time.sleep(0.5)

    def wait_until_warm(self):
        self.wait_for_stage("Watching", "Off")
        self.search_by_text()
        time.sleep(3)  # lets the server's warm-up finish

    def search_by_text(self):
        # The random number prevents cache hits.
        text = " with a ".join(self.rng.sample(CATEGORIES, 2)) + f" {self.rng.randrange(1000)}"
        self.get_json("/search", text=text, top=48, cards=True)

    def search_by_indexed_shape(self):
        self.get_json("/search", like=self.rng.choice(self.keys), top=48, cards=True)

    def search_by_uploaded_mesh(self):
        path = self.rng.choice(self.mesh_paths)
        query = {"name": path.name, "top": 96, "cards": True}
        self.http.post("/search", params=query, content=path.read_bytes())

    def label_and_get_suggestions(self):
        body = {"keys": [self.rng.choice(self.keys)], "label": self.rng.choice(CATEGORIES)}
        self.http.put("/labels", json=body)
        self.get_json("/proposals", limit=13)

    def list_shapes(self):
        self.get_json("/shapes", offset=self.rng.randrange(self.shape_count), limit=120)

    def filter_by_name(self):
        name = str(self.rng.randrange(1000))
        self.get_json("/facets", name=name)
        self.get_json("/shapes", name=name, limit=120)

    def get_thumbnail(self):
        self.http.get(f"/shapes/{self.rng.choice(self.keys)}/thumbnail")


BROWSING_OPERATIONS = [BenchmarkClient.list_shapes, BenchmarkClient.filter_by_name]
OPERATIONS = [
    BenchmarkClient.search_by_text,
    BenchmarkClient.search_by_indexed_shape,
    BenchmarkClient.search_by_uploaded_mesh,
    BenchmarkClient.label_and_get_suggestions,
    *BROWSING_OPERATIONS,
    BenchmarkClient.get_thumbnail,
]


def run_load_test(url, server, mesh_paths, duration_seconds):
    """Run CLIENT_COUNT concurrent clients, each pausing 0.5 s between random operations."""
    deadline = time.monotonic() + duration_seconds

    def run_client(seed):
        client, latencies = BenchmarkClient(url, mesh_paths, seed), []
        while time.monotonic() < deadline:
            latencies.append(time_job(partial(client.rng.choice(OPERATIONS), client)))
            time.sleep(0.5)
        return latencies

    memory_samples, initial_shape_count = [], BenchmarkClient(url).shape_count
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        results = pool.map(run_client, range(1, CLIENT_COUNT + 1))
        for _ in range(6):
            time.sleep(duration_seconds / 6)
            child_rss = sum(child.memory_info().rss for child in server.children(recursive=True))
            memory_samples.append(f"{server.memory_info().rss >> 20}+{child_rss >> 20}")
        latencies = [seconds for result in results for seconds in result]
    print_latency(f"{CLIENT_COUNT} clients, during indexing", latencies)
    status = BenchmarkClient(url).get_json("/status")
    added_count = status["shapes"] - initial_shape_count
    print(f"  no errors; {added_count} shapes added; update status: {status['activity']}")
    print(f"  RSS in MiB, server + children: {', '.join(memory_samples)}")


def measure_operations(client, server, operations, repeat_count):
    """Print each operation's latency, and its CPU time, which depends less on the system load."""

    def get_cpu_seconds():
        """Return the CPU time of the server and its reader subprocesses, without the watcher."""
        readers = [child for child in server.children() if "_watch" not in str(child.cmdline())]
        return sum(sum(process.cpu_times()[:2]) for process in (server, *readers))

    for operation in operations:
        operation(client)
        initial_cpu_seconds = get_cpu_seconds()
        latencies = [time_job(partial(operation, client)) for _ in range(repeat_count)]
        cpu_seconds = (get_cpu_seconds() - initial_cpu_seconds) / repeat_count
        print_latency(operation.__name__.replace("_", " "), latencies)
        print(f"  mean server CPU time: {1000 * cpu_seconds:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", required=True, type=Path, help="a default index, to pad")
    parser.add_argument("--others", required=True, type=Path, help="a directory of OFF queries")
    parser.add_argument("--work", required=True, type=Path, help="caches the padded library")
    parser.add_argument("--shapes", type=int, default=10_000)
    parser.add_argument("--browsed", type=int, default=100_000, help="shapes in the larger index")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=60, help="duration of the load test")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    work_directory = options.work / str(options.shapes)
    (work_directory / "library" / "new").unlink(missing_ok=True)
    library, index_directory = create_padded_library(options.index, options.shapes, work_directory)
    print(f"{options.shapes:,} shapes; load average {os.getloadavg()[0]:.1f}")
    if "page" in options.parts:
        measure_page(index_directory, start_count=options.starts)
    if {"requests", "load"} & {*options.parts}:
        mesh_paths = sample_paths_evenly(options.others, "**/*.off", 100)
        with run_server(index_directory) as (url, server):
            client = BenchmarkClient(url, mesh_paths)
            client.wait_until_warm()
            client.http.post("/categories", json={"names": CATEGORIES})
            if "requests" in options.parts:
                measure_operations(client, server, OPERATIONS, options.repeats)
            if "load" in options.parts:
                (library / "new").symlink_to(options.others.resolve())
                client.wait_for_stage("Indexing")
                run_load_test(url, server, mesh_paths, options.seconds)
    if "browse" in options.parts:
        browse_index = create_browse_only_index(
            options.index, options.browsed, options.work / f"browsed {options.browsed}"
        )
        print(f"{options.browsed:,} shapes")
        measure_page(browse_index, "--no-watch", start_count=1)
        with run_server(browse_index, "--no-watch") as (url, server):
            client = BenchmarkClient(url)
            client.wait_until_warm()
            measure_operations(client, server, BROWSING_OPERATIONS, options.repeats)


if __name__ == "__main__":
    main()
