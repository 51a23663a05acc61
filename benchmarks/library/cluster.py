"""Throughput of the Dask client and the index writer, in shapes per second.

The workers extract one real shape's features and return them for every file, so that feature
extraction is not the bottleneck.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import distributed

from gluon_car import build_index
from gluon_car.shapes.formats.off import write_off
from gluon_car.shapes.synthetic import generate_shape

WARM_UP_SHAPE_COUNT = 1100  # not timed, because the first 1,024 shapes also fit the PCA projection


def patch_feature_extraction(sample_path):
    """On a worker, make every file's features those of `sample_path`, extracted once."""
    from gluon_car.library.indexing import feature_extraction

    extract_file_features, cached_features = feature_extraction.extract_file_features, []

    def get_cached_features(path, **options):
        cached_features[:] = cached_features or [extract_file_features(sample_path, **options)]
        return copy.deepcopy(cached_features[0])  # pickle would send a shared object only once

    feature_extraction.extract_file_features = get_cached_features


def write_unique_files(library, indices):
    """Write one mesh repeatedly, with a distinct comment so that the content hashes differ."""
    mesh_bytes = write_off(generate_shape("chair", "arm", 0))
    for index in indices:
        (library / f"{index}.off").write_bytes(mesh_bytes + b"# %d\n" % index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=16_000)
    shape_count = parser.parse_args().shapes
    cluster = distributed.SubprocessCluster(
        n_workers=1, threads_per_worker=4, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with tempfile.TemporaryDirectory() as directory, cluster, cluster.get_client() as client:
        library, index_directory = Path(directory, "library"), Path(directory, "index")
        library.mkdir()
        client.wait_for_workers(1)
        write_unique_files(library, range(WARM_UP_SHAPE_COUNT))
        client.run(patch_feature_extraction, library / "0.off")
        build_index(library, index_directory, scheduler=cluster.scheduler_address)

        write_unique_files(library, range(WARM_UP_SHAPE_COUNT, WARM_UP_SHAPE_COUNT + shape_count))
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        result = build_index(library, index_directory, scheduler=cluster.scheduler_address)
        seconds = time.perf_counter() - start_time
        cpu_seconds = time.process_time() - start_cpu_time
        bytes_per_shape = (index_directory / "index.sqlite").stat().st_size / result.shapes
    print(f"{result.described / seconds:.0f} shapes/s, {bytes_per_shape / 1e3:.1f} kB per shape")
    cpu_milliseconds = 1000 * cpu_seconds / result.described
    print(f"Client and writer: {cpu_milliseconds:.1f} ms of CPU time per shape")


if __name__ == "__main__":
    main()
