"""CPU time and peak memory of `index` on very large meshes, against reading and drawing them."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from gluon_car import build_index, read_shape
from gluon_car.rendering.renderer import render
from gluon_car.rendering.settings import ViewSettings

ROWS_PER_BLOCK = 64
STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def write_bumpy_torus(path, face_count, seed):
    """Write a binary STL of about `face_count` faces, in blocks, so that it takes little memory."""
    side = int((face_count / 2) ** 0.5)
    angles = np.linspace(0, 2 * np.pi, side + 1)
    with path.open("wb") as file:
        file.write(bytes(80) + (2 * side * side).to_bytes(4, "little"))
        for start in range(0, side, ROWS_PER_BLOCK):
            u, v = np.meshgrid(angles[start : start + ROWS_PER_BLOCK + 1], angles, indexing="ij")
            radii = (
                10 + 3 * np.sin((seed + 2) * u) + np.cos(u) + 0.3 * np.sin(30 * u) * np.sin(9 * v)
            )
            distances = 30 + radii * np.cos(v)
            grid = np.stack(
                [1.3 * distances * np.cos(u), distances * np.sin(u), radii * np.sin(v)], -1
            )
            a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
            faces = np.zeros(2 * a[..., 0].size, STL_FACE)
            faces["corners"] = np.stack([a, b, c, a, c, d], -2).reshape(-1, 3, 3)
            faces.tofile(file)


def measure_cpu_seconds(job):
    start_seconds = time.process_time()
    job()
    return time.process_time() - start_seconds


def render_one_view_each(library):
    for path in library.iterdir():
        render(read_shape(path), ViewSettings(views=12, image_size=224), np.array([1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--faces", type=int, default=3_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        library, index_directory = Path(directory, "library"), Path(directory, "index")
        library.mkdir()
        write_bumpy_torus(library / "warm_up.stl", 250_000, 0)  # loads the models and the kernels
        build_index(library, index_directory)
        (library / "warm_up.stl").unlink()
        for seed in range(options.files):
            write_bumpy_torus(library / f"{seed}.stl", options.faces, seed)
        index_seconds = measure_cpu_seconds(lambda: build_index(library, index_directory))
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        floor_seconds = measure_cpu_seconds(lambda: render_one_view_each(library))
    print(f"Reading and drawing one view of each: {floor_seconds:.1f} s of CPU time")
    print(f"index, once loaded: {index_seconds:.1f} s of CPU time, {peak_gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
