"""Accuracy of `classify` on rotated and out-of-distribution shapes, and its wall time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import measure_median_seconds, run_command
from gluon_car import read_shape
from gluon_car.rendering.cameras import ROTATIONS_TO_Z_UP
from gluon_car.shapes.formats.off import write_off

# The Princeton Shape Benchmark's categories that overlap with ModelNet10's classes.
FURNITURE_CATEGORIES = {"furniture", "display_device"}


def run_classify(*arguments):
    return json.loads(run_command("classify", *arguments, "--json")[0])


def format_rate(outcomes):
    return f"{100 * sum(outcomes) / len(outcomes):5.1f}% of {len(outcomes)}"


def measure_up_axis_accuracy(modelnet_directory, params):
    """Classify ModelNet10's test meshes upright, and rotated so that +Y is up."""
    paths = sorted(modelnet_directory.glob("*/test/*.off"))
    with tempfile.TemporaryDirectory() as rotated_directory:
        for path in paths:
            shape = read_shape(path)
            rotated = replace(shape, vertices=shape.vertices @ ROTATIONS_TO_Z_UP["y"])
            rotated_path = Path(rotated_directory, path.relative_to(modelnet_directory))
            rotated_path.parent.mkdir(parents=True, exist_ok=True)
            rotated_path.write_bytes(write_off(rotated))
        rows_by_condition = {
            "upright, with --up z": run_classify(*paths, "--params", params, "--up", "z"),
            "as +Y up": run_classify(rotated_directory, "--params", params),
        }
    for condition, rows in rows_by_condition.items():
        print_accuracy(condition, rows)


def print_accuracy(condition, rows):
    labeled_rows = [(row, Path(row["path"]).parts[-3]) for row in rows]
    is_top_1_correct = [row["candidates"][0]["label"] == label for row, label in labeled_rows]
    is_label_correct = [row["label"] == label for row, label in labeled_rows]
    print(f"ModelNet10's test meshes, {condition}")
    print("  top-1 class correct", format_rate(is_top_1_correct))
    print("  label correct      ", format_rate(is_label_correct))
    print("  unknown            ", format_rate(list(map(is_unknown, rows))), flush=True)


def measure_up_axis_cost(modelnet_directory, file_count):
    """Compare `classify` with and without `--up z`, on evenly spaced upright test meshes."""
    paths = sorted(modelnet_directory.glob("*/test/*.off"))
    paths = [paths[index * len(paths) // file_count] for index in range(file_count)]
    run_classify(*paths[:9])  # fills the caches
    for options in ["--up", "z"], []:
        start_seconds = sum(os.times()[2:4])
        rows = run_classify(*paths, *options)
        cpu_seconds = sum(os.times()[2:4]) - start_seconds
        print_accuracy(f"upright, with options {options}: {cpu_seconds:.1f} CPU s", rows)


def is_unknown(row):
    return row["label"] is None


def measure_ood_detection(psb_directory, params):
    """Classify the odd classes in path order. The threshold rule was tuned on the even ones."""
    class_directories = sorted(psb_directory.glob("*/*"))[1::2]
    rows = run_classify(
        *(path for path in class_directories if path.parent.name not in FURNITURE_CATEGORIES),
        "--params",
        params,
    )
    print("PSB's odd classes, not furniture: unknown", format_rate(list(map(is_unknown, rows))))


def time_command(path, is_cold):
    """With `is_cold`, each run starts with empty caches, as after an installation."""

    def run_process():
        with tempfile.TemporaryDirectory() as empty_directory:
            variables = ["GLUON_CAR_HOME", "NUMBA_CACHE_DIR"] if is_cold else []
            environment = os.environ | dict.fromkeys(variables, empty_directory)
            arguments = [sys.executable, "-m", "gluon_car", "classify", path]
            subprocess.run(arguments, env=environment, capture_output=True, check=True)

    seconds = measure_median_seconds({"classify": run_process}, 2 if is_cold else 9)["classify"]
    print(path.name, "cold" if is_cold else "warm", f"{seconds:.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modelnet10", type=Path)
    parser.add_argument(
        "--cost", type=int, metavar="N", help="only time the up axis search, on N ModelNet10 files"
    )
    parser.add_argument(
        "--params", default="modelnet10", help="the model whose accuracy to measure"
    )
    parser.add_argument("--psb", type=Path)
    parser.add_argument("--time", type=Path, nargs="+", default=[], help="files to time one by one")
    parser.add_argument("--cold", action="store_true", help="time the first run after an install")
    arguments = parser.parse_args()
    if arguments.cost:
        measure_up_axis_cost(arguments.modelnet10, arguments.cost)
    elif arguments.modelnet10:
        measure_up_axis_accuracy(arguments.modelnet10, arguments.params)
    if arguments.psb:
        measure_ood_detection(arguments.psb, arguments.params)
    for path in arguments.time:
        time_command(path, arguments.cold)


if __name__ == "__main__":
    main()
