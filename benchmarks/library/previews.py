"""CPU time of a new library's previews in `serve`, against that of its full features."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.harness import sample_paths_evenly
from gluon_car.base.progress import Stage
from gluon_car.library.indexing.update import update_index

WARM_UP_SHAPE_COUNT = 2


def measure_stages(paths):
    """Return the CPU seconds until every preview is stored, and those of the encoding stage."""
    start_times = {}
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "library")
        library.mkdir()
        for file_index, path in enumerate(paths):
            shutil.copy(path, library / f"{file_index}.off")

        def record_time(event):
            start_times.setdefault(event.stage, time.process_time())
            if event.stage is Stage.INDEXING:
                start_times["end"] = time.process_time()

        update_index(library, Path(directory, "index"), progress=record_time, interactive=True)
    return (
        start_times[Stage.PREPARING] - start_times[Stage.LISTING],
        start_times["end"] - start_times[Stage.INDEXING],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a directory of OFF files")
    parser.add_argument("--shapes", type=int, default=300)
    options = parser.parse_args()
    paths = sample_paths_evenly(options.data, "**/*.off", options.shapes)
    measure_stages(paths[:WARM_UP_SHAPE_COUNT])  # loads the models and the kernels
    for name, seconds in zip(("Previews", "Full features"), measure_stages(paths), strict=True):
        print(f"{name}: {1000 * seconds / len(paths):.0f} ms of CPU time per shape")


if __name__ == "__main__":
    main()
