"""The wall time of the library commands, optionally beside that of another installed version."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.comparison.known_copies import write_parts_library
from benchmarks.harness import measure_median_seconds, sample_paths_evenly, time_job

SHAPE_COUNT = 50


def run_gluon_car(python, work_directory, *arguments):
    subprocess.run(
        [python, "-m", "gluon_car", *map(str, arguments)],
        cwd=work_directory,
        capture_output=True,
        check=True,
    )


def print_seconds(title, seconds):
    print(f"{title:44}", *(f"{value:7.2f}" for value in seconds), flush=True)


def benchmark_shared_commands(runners, library, parts_library):
    """Time the commands that every version has, with one function in `runners` for each version."""
    first, second, *_ = sorted(library.iterdir())
    for run in runners:  # fills the caches of compiled code
        run("index", parts_library.with_name("few"), "--out", "warm-up")
    for title, arguments in {
        f"index, {SHAPE_COUNT} shapes": ("index", library, "--out", "index"),
        "index --no-words, machine parts": ("index", parts_library, "--out", "parts", "--no-words"),
    }.items():
        print_seconds(title, [time_job(partial(run, *arguments)) for run in runners])
    for run in runners:
        run("duplicates", "--index", "warm-up")
    jobs = [partial(run, "duplicates", "--index", "parts") for run in runners]
    print_seconds("duplicates, machine parts", list(map(time_job, jobs)))
    for title, arguments in {
        "--help": ["--help"],
        "classify, one file": ["classify", first],
        f"render, {SHAPE_COUNT} files": ["render", library, "--out", "views"],
        "compare": ["compare", first, second],
        "index, no change": ["index", library, "--out", "index"],
        "search by a mesh": ["search", first, "--index", "index"],
        "search by text": ["search", "--text", "chair", "--index", "index"],
        "label --classes": ["label", "--classes", "chair,bed,table", "--index", "index"],
        "duplicates, cached": ["duplicates", "--index", "parts"],
    }.items():
        jobs = {index: partial(run, *arguments) for index, run in enumerate(runners)}
        print_seconds(title, measure_median_seconds(jobs, 2).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="ModelNet10's directory")
    parser.add_argument("--other", help="the Python of another version, for the second column")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        library, few, parts = (Path(directory, name) for name in ("library", "few", "parts"))
        for path in (library, few):
            path.mkdir()
        for path in sample_paths_evenly(options.data, "*/test/*.off", SHAPE_COUNT):
            shutil.copy(path, library)
        write_parts_library(parts, np.random.default_rng(0))
        for rank, path in enumerate(sorted(parts.iterdir())):
            if rank < 9:
                shutil.copy(path, few)
            if rank >= 2 * SHAPE_COUNT:
                path.unlink()
        runners = [
            partial(run_gluon_car, python, tempfile.mkdtemp(dir=directory))
            for python in filter(None, [sys.executable, options.other])
        ]
        benchmark_shared_commands(runners, library, parts)
        for title, arguments in {
            f"embed, {SHAPE_COUNT} files": [
                "embed",
                library,
                "--params",
                "modelnet10",
                "--out",
                "d.npz",
            ],
            "duplicates --similar, machine parts": ["duplicates", "--index", "parts", "--similar"],
            "cleanup, the plan": ["cleanup", "--index", "parts"],
            "cleanup --apply": ["cleanup", "--index", "parts", "--apply"],
            "cleanup --undo": ["cleanup", "--index", "parts", "--undo"],
        }.items():
            print_seconds(title, [time_job(partial(runners[0], *arguments))])


if __name__ == "__main__":
    main()
