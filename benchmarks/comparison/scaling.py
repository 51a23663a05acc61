"""The cost of `duplicates` on many near-identical name plates, and on a few very large meshes."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.comparison.duplicates import benchmark_library
from gluon_car import read_shape
from gluon_car.rendering.renderer import render
from gluon_car.rendering.settings import ViewSettings
from tests.support import mesh_variants, parts
from tests.support.mesh_variants import transform_randomly, write_mesh


def write_plates(library, count, rng):
    """Write `count` plates with serial numbers. Each twentieth has a moved and a remeshed copy."""
    for number in range(count):
        text = f"Room {number:04}"
        write_mesh(library / f"{number}--original.stl", mesh := parts.make_name_plate(text))
        if number % 20 == 7:
            for variant, copy in (("moved", mesh), ("remeshed", parts.make_name_plate(text, 6))):
                write_mesh(library / f"{number}--{variant}.stl", transform_randomly(copy, rng))


def write_large_meshes(library, face_count, rng):
    """Write a mesh, a copy in another format, a moved and reordered copy, and a dented mesh."""
    mesh = parts.make_free_form_ring(face_count)
    write_mesh(library / "ring--original.stl", mesh)
    write_mesh(library / "ring--exported.ply", mesh)
    write_mesh(library / "ring--moved.stl", transform_randomly(mesh, rng))
    write_mesh(library / "dented--original.stl", mesh_variants.add_dent(mesh, rng))


def measure_read_and_render(library):
    """Print the CPU time to read each file and render one view, with the kernels loaded."""
    paths = sorted(library.iterdir())
    for batch in (paths[:1], paths):
        start_seconds = time.process_time()
        for path in batch:
            render(read_shape(path), ViewSettings(), np.array([0]))
    print(f"  reading and rendering one view: {time.process_time() - start_seconds:.1f} core-s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["plates", "large"])
    parser.add_argument("--count", type=int, help="of plates (1,000) or of faces (3,000,000)")
    parser.add_argument("--work", type=Path, help="keep the library here for reuse")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.work or Path(temporary_directory)
        if arguments.benchmark == "plates":
            count = arguments.count or 1000
            benchmark_library(directory, lambda path: write_plates(path, count, rng))
        else:
            count = arguments.count or 3_000_000
            benchmark_library(directory, lambda path: write_large_meshes(path, count, rng))
            measure_read_and_render(directory / "library")


if __name__ == "__main__":
    main()
