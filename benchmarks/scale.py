"""Measure the run time and peak memory of commands on small and very large inputs."""

import argparse
import csv
import statistics
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.harness import run_command, sample_paths_evenly, time_job
from gluon_car.evaluation.retrieval_metrics import compute_retrieval_metrics


def benchmark_command(name, *arguments, repeat_count=1):
    if repeat_count > 1:
        run_command(*arguments)  # warms the caches
    _, seconds, memory = zip(*(run_command(*arguments) for _ in range(repeat_count)), strict=True)
    print(f"{name:48}{statistics.median(seconds):8.2f} s{max(memory):7.0f} MB", flush=True)


def write_large_shapes(directory):
    rng, sphere = np.random.default_rng(0), trimesh.creation.icosphere(9)
    sphere.export(directory / "5 million faces.stl")
    sphere.export(directory / "5 million faces.ply")
    with (directory / "5 million faces.obj").open("w") as file:
        for prefix, rows in (
            ("v %.6f %.6f %.6f\n", sphere.vertices),
            ("f %d %d %d\n", sphere.faces + 1),
        ):
            file.write(prefix * len(rows) % tuple(rows.ravel().tolist()))
    points = rng.normal(size=(5_000_000, 3))
    np.save(directory / "5 million points.npy", points)
    (directory / "5 million points.xyz").write_text(
        "%.5f %.5f %.5f\n" * len(points) % tuple(points.ravel().tolist())
    )
    endpoints = rng.normal(size=(100_000, 3))
    endpoints /= np.linalg.norm(endpoints, axis=1, keepdims=True)
    slivers = np.stack(
        [endpoints, -endpoints, endpoints + rng.normal(0, 1e-3, endpoints.shape)], 1
    ).reshape(-1, 3)
    trimesh.Trimesh(slivers, np.arange(len(slivers)).reshape(-1, 3), process=False).export(
        directory / "100,000 slivers.stl"
    )
    return sorted(directory.iterdir())


def write_ranked_lists(directory):
    """Write a ranked list of 1000 results for each of the 10,265 shapes in SHREC17's test split."""
    rng, ids = np.random.default_rng(0), np.array([f"{index:06}" for index in range(10265)])
    with (directory / "all.csv").open("w") as file:
        rows = [
            [shape_id, f"c{index % 55}", f"s{index % 203}", "test"]
            for index, shape_id in enumerate(ids)
        ]
        csv.writer(file).writerows([["id", "synsetId", "subSynsetId", "split"], *rows])
    for shape_id in ids:
        (directory / shape_id).write_text(
            " 0.5\n".join(rng.choice(ids, 1000, replace=False).tolist())
        )


def benchmark_ranking(descriptor_count):
    descriptors = np.random.default_rng(0).normal(size=(descriptor_count, 512)).astype(np.float32)
    labels = [str(index % 55) for index in range(descriptor_count)]
    tracemalloc.start()
    seconds = time_job(lambda: compute_retrieval_metrics(descriptors, labels, labels))
    peak_megabytes = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    name = f"ranking and scoring {descriptor_count:,} descriptors"
    print(f"{name:48}{seconds:8.2f} s{peak_megabytes:7.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="ModelNet10's directory")
    parser.add_argument("--params", required=True, help="a model trained on it")
    options = parser.parse_args()
    (shape_path,) = sample_paths_evenly(options.data, "chair/test/*.off", 1)
    model_flags = ["--params", options.params]
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory, "out")
        benchmark_command("--help", "--help", repeat_count=5)
        benchmark_command("doctor", "doctor")
        benchmark_command(
            "classify, one file", "classify", shape_path, *model_flags, repeat_count=5
        )
        benchmark_command(
            "classify, 100 files", "classify", shape_path.parent, *model_flags, repeat_count=2
        )
        benchmark_command(
            "render, one file", "render", shape_path, "--out", output_directory, repeat_count=3
        )
        benchmark_command(
            "render, 100 files", "render", shape_path.parent, "--out", output_directory
        )
        benchmark_command(
            "evaluate, the test split", "evaluate", "--data", options.data, *model_flags
        )
        benchmark_command(
            "retrieval, the test split",
            "retrieval",
            "--data",
            options.data,
            *model_flags,
            "--out",
            output_directory,
        )
        benchmark_command(
            "visualize", "visualize", shape_path, *model_flags, "--out", output_directory
        )
        benchmark_command(
            "export", "export", *model_flags, "--out", output_directory / "model.onnx"
        )
        for name in ("shapes", "lists"):
            Path(temporary_directory, name).mkdir()
        for path in write_large_shapes(Path(temporary_directory, "shapes")):
            benchmark_command(f"render, {path.name}", "render", path, "--out", output_directory)
        lists_directory = Path(temporary_directory, "lists")
        write_ranked_lists(lists_directory)
        benchmark_command(
            "retrieval --lists, 10,265 full lists",
            "retrieval",
            "--lists",
            lists_directory,
            "--labels",
            lists_directory / "all.csv",
            "--out",
            output_directory,
        )
    benchmark_ranking(10_000)
    benchmark_ranking(50_000)


if __name__ == "__main__":
    main()
