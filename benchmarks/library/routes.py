"""Latency of the routes for browsing, comparing, reviewing and labeling, through HTTP.

The library is padded with symlinks as in `benchmarks.library.serve`, so its copies form groups.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import time_job
from benchmarks.library.serve import CATEGORIES, BenchmarkClient, create_padded_library, run_server
from gluon_car.library.duplicates.comparison_cache import CACHE_FILE_NAME

READ_ROUTES = [
    "/status", "/shapes?stacked=true", "/keys?stacked=true", "/facets", "/skipped", "/unsupported",
    "/shapes/{key}", "/shapes/{key}/geometry?color=true", "/shapes/{key}/download",
    "/shapes/{key}/dependencies", "/shapes/{key}/copies", "/shapes/{key}/revisions",
    "/compare?first={key}&second={other}", "/compare/geometry?first={key}&second={other}",
    "/search?text=chair&top=48&cards=true", "/search?like={key}&top=48&cards=true",
    "/classify?key={key}", "/duplicates", "/duplicates?unreviewed=true", "/duplicates.csv",
    "/cleanup", "/proposals", "/labels.csv?with_proposals=true",
]  # fmt: skip


def wait_for_duplicates(client):
    while (stage := client.get_json("/duplicates")["activity"]["stage"]) != "Done":
        assert stage != "Failed"
        time.sleep(0.5)


def create_requests(client):
    """Return, by name, functions that send one request about the shapes `key` and `other`."""
    http, keys = client.http, client.get_json("/keys")
    table = client.http.get("/labels.csv", params={"with_proposals": True}).content

    def send_read(route, key, other):
        http.get(route.format(key=key, other=other))

    return {f"GET {route}": partial(send_read, route) for route in READ_ROUTES} | {
        "POST /keys/resolve, all": lambda *_: http.post("/keys/resolve", json={"keys": keys}),
        "PUT /duplicates/keep-all": lambda key, _: http.put(
            "/duplicates/keep-all", json={"key": key}
        ),
        "PUT /labels": lambda key, _: http.put("/labels", json={"keys": [key], "label": "car"}),
        "POST /undo": lambda *_: http.post("/undo", json={}),
        "POST /labels.csv, all": lambda *_: http.post("/labels.csv?name=labels.csv", content=table),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", required=True, type=Path, help="a default index, to pad")
    parser.add_argument("--work", required=True, type=Path, help="caches the padded library")
    parser.add_argument("--shapes", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    work_directory = options.work / str(options.shapes)
    _, index_directory = create_padded_library(options.index, options.shapes, work_directory)
    (index_directory / CACHE_FILE_NAME).unlink(missing_ok=True)
    with run_server(index_directory) as (url, _):
        client = BenchmarkClient(url)
        client.wait_until_warm()
        client.http.post("/categories", json={"names": CATEGORIES})
        print(f"Finding duplicates: {time_job(partial(wait_for_duplicates, client)):.1f} s")
        keys = client.rng.sample(client.keys, 2 * options.repeats)
        print(f"{options.shapes:,} shapes: ms for the first request, and the median")
        for name, send_request in create_requests(client).items():
            seconds = [
                time_job(partial(send_request, key, other))
                for key, other in zip(keys[::2], keys[1::2], strict=True)
            ]
            print(
                f"  {name:52}{1000 * seconds[0]:7.0f}{1000 * statistics.median(seconds):7.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
