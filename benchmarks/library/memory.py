"""Peak memory of commands on meshes of 300,000 faces, by the number of threads that read files.

Each command's thread pools are sized for the given core count, whatever the machine has. So the
work in flight is that of such a machine, but the times are not.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import run_command
from tests.support import parts
from tests.support.mesh_variants import transform_randomly, write_mesh

LAUNCHER = """
import runpy, sys
from gluon_car.base import concurrency
core_count = int(sys.argv.pop(1))
map_in_threads = concurrency.map_in_threads
concurrency.map_in_threads = lambda function, items, thread_count=None: map_in_threads(
    function, items, thread_count or core_count
)
runpy.run_module("gluon_car", run_name="__main__")
"""


def write_library(library, pair_count, face_count):
    """Write `pair_count` differently proportioned rings, each with a moved copy."""
    rng, (vertices, faces) = np.random.default_rng(0), parts.make_free_form_ring(face_count)
    for index in range(pair_count):
        mesh = vertices * [1 + 0.2 * index, 1, 1], faces
        write_mesh(library / f"{index}--original.stl", mesh)
        write_mesh(library / f"{index}--moved.stl", transform_randomly(mesh, rng))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--faces", type=int, default=300_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        library, index_directory = Path(directory, "library"), Path(directory, "index")
        write_library(library, options.pairs, options.faces)
        commands = [
            ["index", library, "--out", index_directory],
            ["duplicates", "--index", index_directory],
            ["classify", library, "--up", "z"],
        ]
        for core_count in options.cores:
            for command in commands:
                _, seconds, megabytes = run_command(
                    core_count, *command, python_arguments=("-c", LAUNCHER)
                )
                print(f"{command[0]}, {core_count} threads: {megabytes:.0f} MB, {seconds:.0f} s")
            shutil.rmtree(index_directory)


if __name__ == "__main__":
    main()
