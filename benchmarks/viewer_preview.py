"""Time the viewer's preview of a large binary STL file: the first request, and a cached one."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from gluon_car import read_shape
from gluon_car.server.services.previews import load_viewer_geometry
from gluon_car.shapes.triangulation import revolve_profile

_STL_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def write_rippled_sphere(path, face_count):
    ring_count = round((face_count / 4) ** 0.5)
    angles = np.linspace(0.01, np.pi - 0.01, ring_count)
    radii = np.sin(angles) * (1 + 0.1 * np.sin(20 * angles))
    vertices, faces = revolve_profile(
        list(zip(radii, -np.cos(angles), strict=True)), 2 * ring_count
    )
    facets = np.zeros(len(faces), _STL_FACET)
    facets["corners"] = vertices.astype("<f4")[faces]
    path.write_bytes(bytes(80) + len(faces).to_bytes(4, "little") + facets.tobytes())
    return path


def get_cpu_seconds():
    """Return the CPU time of this process and its reader processes."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure_job(name, job):
    cpu_start, start = get_cpu_seconds(), time.perf_counter()
    result = job()
    seconds = time.perf_counter() - start
    print(f"{name}: {get_cpu_seconds() - cpu_start:.2f} CPU s, {seconds:.3f} s")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faces", type=int, default=3_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["GLUON_CAR_HOME"] = str(directory / "cache")
        # A small file first starts the reader process and loads the kernels.
        warm_up_path = write_rippled_sphere(directory / "warm-up.stl", 510_000)
        load_viewer_geometry(warm_up_path, np.eye(3), directory)
        read_shape(warm_up_path)
        path = write_rippled_sphere(directory / "large.stl", options.faces)
        measure_job("Reading alone", lambda: read_shape(path))
        for label in ("First preview", "Cached preview"):
            geometry = measure_job(label, lambda: load_viewer_geometry(path, np.eye(3), directory))
        print(f"{np.frombuffer(geometry, '<u4', 2)[1]:,} faces in {len(geometry) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
