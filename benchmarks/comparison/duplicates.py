"""Measure the figures of docs/duplicates.md. Name the benchmarks to run, or none for all."""

import argparse
import json
import os
import tempfile
import time
from collections import Counter, defaultdict
from itertools import takewhile
from pathlib import Path

import numpy as np

from benchmarks.comparison import known_copies
from benchmarks.harness import measure_median_seconds, run_command
from gluon_car import Index, compare
from gluon_car.library.duplicates.candidates import (
    CANDIDATE_RADIUS,
    CandidateIndex,
    compute_search_coordinates,
)
from gluon_car.library.duplicates.comparison_cache import CACHE_FILE_NAME
from gluon_car.shapes.structures import make_mesh
from tests.support import mesh_variants, parts
from tests.support.quick_index import build_point_pair_index

# Each edit's part family, and the variant in which the edit measures `size` millimeters.
EDITS = {
    "a plate's thickness": (parts.make_plate, lambda size: {"thickness": 4 + size}),
    "a hole through a plate": (parts.make_plate, lambda size: {"pinhole": size}),
    "a cavity in a cube": (parts.make_cube, lambda size: {"cavity": size}),
    "a hole's position": (parts.make_plate, lambda size: {"hole_offset": size}),
    "a shaft's diameter": (parts.make_shaft, lambda size: {"diameter": 16 + size}),
    "a groove in a shaft": (parts.make_shaft, lambda size: {"groove": size}),
    "a flat on a shaft": (parts.make_shaft, lambda size: {"flat": size}),
    "a flat on a ball": (parts.make_knob, lambda size: {"flat": size}),
}
EDIT_SIZES = [2, 1, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001]


def get_cpu_seconds():
    """Return the CPU time of this process and its children, which other load hardly affects."""
    return sum(os.times()[:4])


def print_group_scores(library, groups):
    """Print false merges and recall. A duplicate is found if it is in its original's group."""
    names = [[Path(member["path"]).stem.split("--") for member in group] for group in groups]
    group_indices = {
        tuple(name): group_index for group_index, group in enumerate(names) for name in group
    }
    files = [path.stem.split("--") for path in sorted(library.rglob("*--*"))]
    public_shapes = {path.stem.split("--")[0] for path in library.rglob("*--original.off")}
    mixed_groups, public_deviations = [], []
    for group, members in zip(names, groups, strict=True):
        if len(shapes := {shape for shape, _ in group}) > 1 and shapes <= public_shapes:
            public_deviations.append(
                max(member["deviation"] / np.linalg.norm(member["size"]) for member in members)
            )
        elif len(shapes) > 1:
            mixed_groups.append(shapes)
    print(f"  {len(files):,} files of {len({shape for shape, _ in files}):,} shapes")
    examples = [sorted(shapes) for shapes in mixed_groups[:8]]
    print(f"  groups that mix shapes: {len(mixed_groups)} {examples}")
    if public_deviations:
        print(
            f"  of public files alone: {len(public_deviations)}, "
            f"within {max(public_deviations):.4%} of their size"
        )
    variant_counts, missed = Counter(), defaultdict(list)
    for shape, variant in (name for name in files if name[1] != "original"):
        variant_counts[variant] += 1
        if group_indices.get((shape, variant), -1) != group_indices.get((shape, "original")):
            missed[variant].append(shape)
    for variant, count in sorted(variant_counts.items()):
        missed_shapes = missed[variant]
        print(f"  {variant}: {count - len(missed_shapes)} of {count} {missed_shapes[:8] or ''}")
    retained_variants = Counter(
        group[0][1] for group in names if any("coarse" in variant for _, variant in group)
    )
    if retained_variants:
        print(f"  kept, where a coarser copy has more faces: {dict(retained_variants)}", flush=True)


def benchmark_library(directory, write_library):
    """Time and score `duplicates`. An existing library and index in `directory` are reused."""
    library, index = directory / "library", directory / "index"
    if not library.exists():
        write_library(library)
    if not index.exists():
        build_point_pair_index(library, index)
    (index / CACHE_FILE_NAME).unlink(missing_ok=True)
    for run in ("first", "second"):
        start_cpu_seconds = get_cpu_seconds()
        output, seconds, peak_megabytes = run_command("duplicates", "--index", index, "--json")
        cpu_seconds = get_cpu_seconds() - start_cpu_seconds
        print(
            f"  {run} run: {seconds:.1f} s, {cpu_seconds:.1f} core-s, {peak_megabytes:.0f} MB",
            flush=True,
        )
    print_group_scores(library, json.loads(output))


def measure_detection_limits(rng):
    """Print the size from which each edit is always detected, with 48 and with 28 segments."""
    for name, (family, get_variant) in EDITS.items():
        part, limits = make_mesh(*parts.to_arrays(family(48, 1))), []
        for segment_count in (48, 28):

            def is_detected(
                size, family=family, get_variant=get_variant, segment_count=segment_count, part=part
            ):
                edited = mesh_variants.transform_randomly(
                    parts.to_arrays(family(segment_count, 1, **get_variant(size))), rng
                )
                return not compare(part, make_mesh(*edited)).relation.is_copy

            limits.append(min(takewhile(is_detected, EDIT_SIZES), default=None))
        print(
            f"  {name}: {limits[0]} mm with the same tessellation, {limits[1]} mm remeshed",
            flush=True,
        )


def measure_compare_speed(rng):
    shapes = {"ring": (parts.make_ring, 158, 170), "screw": (parts.make_screw, 65, 62)}
    for name, (family, segment_count, other_segment_count) in shapes.items():
        mesh = parts.to_arrays(family(segment_count, 1))
        variants = {
            "moved": mesh,
            "remeshed": parts.to_arrays(family(other_segment_count, 1)),
            "scaled": (mesh[0] * 25.4, mesh[1]),
            "reflected": (mesh[0] * [-1, 1, 1], mesh[1]),
            "dented": mesh_variants.add_dent(mesh, rng),
            "remeshed and dented": mesh_variants.add_dent(
                parts.to_arrays(family(other_segment_count, 1)), rng
            ),
            "remeshed and 0.2% longer": parts.to_arrays(family(other_segment_count, 1.002)),
            "unrelated": parts.to_arrays(parts.make_knob(316, 1, bore=8)),
        }
        for variant, variant_mesh in variants.items():
            first, second, results = (
                make_mesh(*mesh),
                make_mesh(*mesh_variants.transform_randomly(variant_mesh, rng)),
                [],
            )
            start_cpu_seconds = get_cpu_seconds()
            seconds = measure_median_seconds(
                {
                    variant: lambda first=first, second=second, results=results: results.append(
                        compare(first, second)
                    )
                },
                3,
            )[variant]
            faces = f"{len(first.faces):,} and {len(second.faces):,} faces"
            cpu_seconds = (get_cpu_seconds() - start_cpu_seconds) / len(results)
            cost = f"{seconds:.2f} s, {cpu_seconds:.2f} core-s"
            print(f"  {name}, {variant} ({faces}): {results[0].relation} in {cost}", flush=True)


def measure_candidate_search(rng, index, count=1_000_000):
    """Time the candidate search on an index's perturbed moment invariants, a fifth duplicated.

    Every shape gets a large tessellation error, so that the whole search radius is used.
    """
    indexed_invariants = np.array(
        [entry.moment_invariants for entry in Index(index).list_entries()]
    )
    invariants = indexed_invariants[
        rng.integers(len(indexed_invariants), size=count)
    ] * rng.lognormal(0, 0.1, (count, 9))
    invariants[:, :4] *= rng.lognormal(0, 0.5, (count, 1))
    duplicate_count = count // 5
    invariants[-duplicate_count:] = invariants[:duplicate_count] * rng.lognormal(
        0, 0.002, (duplicate_count, 9)
    )
    units, errors = np.full(count, np.nan), np.ones((count, 2))
    start_time, start_cpu_seconds = time.perf_counter(), get_cpu_seconds()
    candidate_index = CandidateIndex(invariants, units, any_size=False)
    candidate_rows = candidate_index.find_rows_with_candidates()
    pair_count = (
        sum(len(candidate_index.find_candidates(row, errors)) for row in candidate_rows.tolist())
        // 2
    )
    cpu_seconds = get_cpu_seconds() - start_cpu_seconds
    cost = f"{time.perf_counter() - start_time:.0f} s, {cpu_seconds:.0f} core-s"
    print(f"  {cost}: {len(candidate_rows):,} of {count:,} shapes are in {pair_count:,} pairs")
    columns, expected_count, missed = compute_search_coordinates(invariants).T.copy(), 0, 0
    for row in rng.choice(count, 1000, replace=False):
        rows = np.flatnonzero(np.abs(columns[0] - columns[0, row]) <= CANDIDATE_RADIUS)
        rows = rows[(np.abs(columns[:, rows] - columns[:, [row]]) <= CANDIDATE_RADIUS).all(axis=0)]
        candidates = candidate_index.find_candidates(row, errors) if row in candidate_rows else []
        expected_count, missed = (
            expected_count + len(rows) - 1,
            missed + len(set(rows) - {row, *candidates}),
        )
    print(f"  brute force for 1,000 shapes finds {expected_count:,}; the tree misses {missed}")


def main():
    benchmarks = {
        "parts": lambda: benchmark_library(
            work_directory / "parts", lambda path: known_copies.write_parts_library(path, rng)
        ),
        "real": lambda: benchmark_library(
            work_directory / "real",
            lambda path: known_copies.write_public_mesh_library(
                path, rng, arguments.data, arguments.real
            ),
        ),
        "smallest": lambda: measure_detection_limits(rng),
        "speed": lambda: measure_compare_speed(rng),
        "large": lambda: benchmark_library(
            work_directory / "large",
            lambda path: known_copies.write_large_library(path, rng, arguments.data, 10_000),
        ),
        "million": lambda: measure_candidate_search(rng, work_directory / "large/index"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "benchmarks", nargs="*", choices=benchmarks, help="`million` needs `large` first"
    )
    parser.add_argument(
        "--data", required=True, type=Path, help="contains PSB-train and ModelNet10"
    )
    parser.add_argument("--work", type=Path, help="keep the libraries here for reuse")
    parser.add_argument("--real", type=int, default=40, help="number of public meshes to copy")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = arguments.work or Path(temporary_directory)
        for name in arguments.benchmarks or benchmarks:
            print(name, flush=True)
            rng = np.random.default_rng(arguments.seed)
            benchmarks[name]()


if __name__ == "__main__":
    main()
