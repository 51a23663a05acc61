"""Train recipe `paper` for 3 epochs on 200 shapes, where stale BatchNorm statistics would matter.

python -m benchmarks.short_run MODELNET10_DIRECTORY [flags of train]
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import run_command, sample_paths_evenly

TRAIN_FLAGS = (
    "--recipe paper --views 6 --image-size 96 --epochs 3 --batch-size 20 --no-calibrate --json"
)
SHAPES_PER_CLASS = 20  # in each split


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("modelnet10", type=Path)
    options, extra_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset_directory = Path(temporary_directory, "data")
        for split_directory in filter(Path.is_dir, options.modelnet10.glob("*/*")):
            destination = dataset_directory / split_directory.relative_to(options.modelnet10)
            destination.mkdir(parents=True)
            for path in sample_paths_evenly(split_directory, "*.off", SHAPES_PER_CLASS):
                shutil.copy(path, destination)
        path_flags = ["--data", dataset_directory, "--out", Path(temporary_directory, "run")]
        output, seconds, megabytes = run_command(
            "train", *TRAIN_FLAGS.split(), *path_flags, *extra_flags
        )
    result = json.loads(output)
    micro_batch_size = result["settings"]["micro_batch"]
    print(f"micro-batch size {micro_batch_size}, {seconds:.0f} s, {megabytes:.0f} MB")
    print(result["test"])


if __name__ == "__main__":
    main()
