"""Train on 5 shapes from each of 15 classes of the Princeton Shape Benchmark.

    python -m benchmarks.small_data PSB_DIRECTORY [options] [flags of train]

Tune settings with --tuning, which uses other classes than the reported ones.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import gluon_car
from benchmarks.harness import time_job
from gluon_car.data.samples import collect_samples

CLASS_COUNT, TRAINING_SHAPES_PER_CLASS, OOD_SHAPE_COUNT = 15, 5, 45


def copy_files(paths, destination):
    destination.mkdir(parents=True)
    for path in paths:
        shutil.copy(path, destination)


def sample_dataset(psb_directory, is_tuning, seed, output_directory):
    """Write `examples` to train on, `test` of the same classes, and `ood` of other categories."""
    paths_by_class = {
        directory: sorted(directory.glob("*.off"))
        for directory in sorted(psb_directory.glob("*/*"))
    }
    classes_by_size = sorted(paths_by_class, key=lambda directory: -len(paths_by_class[directory]))
    class_directories = classes_by_size[CLASS_COUNT * is_tuning :][:CLASS_COUNT]
    class_size = min(len(paths_by_class[directory]) for directory in class_directories)
    rng = np.random.default_rng(seed)
    for directory in class_directories:
        paths = rng.permutation(paths_by_class[directory])[:class_size]
        training_paths, test_paths = np.split(paths, [TRAINING_SHAPES_PER_CLASS])
        copy_files(training_paths, output_directory / "examples" / directory.name)
        copy_files(test_paths, output_directory / "test" / directory.name)
    categories = {directory.parent for directory in class_directories}
    ood_paths = [
        path
        for directory, paths in paths_by_class.items()
        if directory.parent not in categories
        for path in paths
    ]
    copy_files(rng.permutation(ood_paths)[:OOD_SHAPE_COUNT], output_directory / "ood")


def time_training(program, flags, directory):
    """Train in a child process, and return its wall time and CPU time."""
    path_flags = ["--data", directory / "examples", "--out", directory / "run"]
    command = [*program, "train", *path_flags, *flags]
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = time_job(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime
    return {"seconds": round(seconds), "core_seconds": round(cpu_seconds)}


def evaluate_classify(directory):
    """Score `classify`, which, unlike `evaluate`, detects the up axis and rejects OOD shapes."""
    model = gluon_car.Model(directory / "run")
    test_samples, ood_samples = (collect_samples([directory / name]) for name in ("test", "ood"))
    test_labels = [prediction.label for prediction in model.classify_all(test_samples)]
    ood_labels = [prediction.label for prediction in model.classify_all(ood_samples)]
    return {
        "classify_correct": sum(
            sample.path.parent.name == label
            for sample, label in zip(test_samples, test_labels, strict=True)
        ),
        "test_rejected": test_labels.count(None),
        "ood_count": len(ood_samples),
        "ood_rejected": ood_labels.count(None),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("psb", type=Path, help="A directory of <category>/<class>/*.off.")
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1], help="Sampling seeds.")
    parser.add_argument("--tuning", action="store_true", help="Use the next 15 largest classes.")
    parser.add_argument("--classify", action="store_true", help="Also count OOD rejections.")
    parser.add_argument("--program", help="Train with another release's gluon-car.")
    parser.add_argument("--keep", type=Path, help="Keep the datasets and runs in this directory.")
    options, flags = parser.parse_known_args()
    program = [options.program] if options.program else [sys.executable, "-m", "gluon_car"]
    for seed in options.draws:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = (options.keep or Path(temporary_directory)) / f"draw{seed}"
            if not directory.exists():
                sample_dataset(options.psb, options.tuning, seed, directory)
            row = {"draw": seed, "flags": flags} | time_training(program, flags, directory)
            report = gluon_car.evaluate(directory / "run", directory / "test", split="all")
            row |= {"correct": round(report.accuracy * report.shapes), "total": report.shapes}
            row |= {"near_duplicates": report.twins, "precision": report.precision}
            if options.classify:
                row |= evaluate_classify(directory)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
