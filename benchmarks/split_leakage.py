"""Measure the recall, grouping and cost of near-duplicate detection on a directory of meshes."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import sample_paths_evenly
from gluon_car.data.near_duplicates import group_near_duplicates
from gluon_car.data.signatures import compute_shape_signature
from gluon_car.shapes import read_shape


def perturb_mesh(mesh, rng):
    """Return `mesh` stretched by 1% along a random axis, and rounded to six digits."""
    vertices = mesh.vertices * (1 + 0.01 * np.eye(3)[rng.integers(3)])
    quantization_step = np.abs(vertices).max() * 1e-6
    return replace(mesh, vertices=np.round(vertices / quantization_step) * quantization_step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=904)
    options = parser.parse_args()
    paths = sample_paths_evenly(options.directory, "**/*.off", options.count)
    rng = np.random.default_rng(0)
    signatures, detected_count, seconds = [], 0, 0.0
    for mesh in map(read_shape, paths):
        start_time = time.process_time()
        signatures.append(compute_shape_signature(mesh))
        seconds += time.process_time() - start_time
        perturbed_signature = compute_shape_signature(perturb_mesh(mesh, rng))
        detected_count += np.abs(signatures[-1] - perturbed_signature).max() < 1
    groups = [group for group in group_near_duplicates(np.array(signatures)) if len(group) > 1]
    cross_class_count = sum(len({paths[row].parent for row in group}) > 1 for group in groups)
    print(
        f"{detected_count} of {len(paths)} stretched copies detected; "
        f"{1e3 * seconds / len(paths):.1f} ms each"
    )
    print(
        f"{sum(map(len, groups))} of the originals are in {len(groups)} groups, of at most "
        f"{max(map(len, groups), default=1)}; {cross_class_count} span classes"
    )


if __name__ == "__main__":
    main()
