"""Libraries with known duplicates. Files are named `<shape>--<variant>`."""

import itertools
import shutil

import numpy as np

from benchmarks.harness import sample_paths_evenly
from gluon_car import read_shape
from tests.support import mesh_variants, parts
from tests.support.mesh_variants import transform_randomly, write_mesh

SEGMENT_COUNT = 48
PUBLIC_DATASETS = ("PSB-train", "ModelNet10")
EDITS = {
    "dented": mesh_variants.add_dent,
    "studded": mesh_variants.add_stud,
    "stretched": mesh_variants.stretch_longest_axis,
}


def write_duplicates(directory, name, mesh, rng, remeshed_variants):
    write_mesh(directory / f"{name}--original.ply", mesh)
    write_mesh(directory / f"{name}--exported.obj", mesh)
    write_mesh(directory / f"{name}--moved.stl", transform_randomly(mesh, rng))
    write_mesh(directory / f"{name}--moved-far.ply", transform_randomly(mesh, rng, 100))
    write_mesh(directory / f"{name}--moved-rounded.off", transform_randomly(mesh, rng), "%.5g")
    for variant, remeshed in remeshed_variants.items():
        write_mesh(directory / f"{name}--remeshed-{variant}.ply", transform_randomly(remeshed, rng))


def write_parts_library(directory, rng):
    """Write each part in five ways, with a finer tessellation, and with a subdivided coarse one."""
    for family, variants in parts.FAMILIES.items():
        size_factor = rng.uniform(1, 1.1)
        for index, variant in enumerate(variants):
            mesh, fine, coarse = (
                parts.to_arrays(family(segment_count, size_factor, **variant))
                for segment_count in (SEGMENT_COUNT, 72, 28)
            )
            remeshed = {"fine": fine, "coarse": mesh_variants.subdivide(coarse)}
            write_duplicates(directory, f"{get_family_name(family)}{index}", mesh, rng, remeshed)


def write_public_mesh_library(directory, rng, data_directory, mesh_count):
    """Write meshes of both datasets, each with duplicates and with near-duplicate edits."""
    for dataset in PUBLIC_DATASETS:
        for path in sample_paths_evenly(data_directory / dataset, "*/*/*.off", mesh_count // 2):
            mesh = _read_arrays(path)
            remeshed = {
                "subdivided": mesh_variants.subdivide(mesh),
                "split": mesh_variants.split_random_faces(mesh, rng),
            }
            write_duplicates(directory, path.stem, mesh, rng, remeshed)
            for edit_name, apply_edit in EDITS.items():
                edited = transform_randomly(apply_edit(mesh, rng), rng)
                write_mesh(directory / f"{path.stem}-{edit_name}--original.ply", edited)


def write_large_library(directory, rng, data_directory, file_count):
    """Write both datasets and machine parts in size steps. A fifth of the files are duplicates."""
    public_paths = sorted(
        path for dataset in PUBLIC_DATASETS for path in (data_directory / dataset).glob("*/*/*.off")
    )
    part_types = [
        (family, variant) for family, variants in parts.FAMILIES.items() for variant in variants
    ]
    shape_count = file_count - file_count // 5
    duplicated_indices = rng.permutation(shape_count)[: file_count // 5].tolist()
    suffixes = itertools.cycle(["exported.obj", "moved.stl", "remeshed.ply"])
    duplicate_suffixes = dict(zip(duplicated_indices, suffixes, strict=False))
    for index in range(shape_count):
        suffix, finer_mesh = duplicate_suffixes.get(index), None
        if index < len(public_paths):
            path = public_paths[index]
            prefix = directory / path.parent.parent.name / path.stem
            prefix.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, f"{prefix}--original.off")
            mesh = _read_arrays(path) if suffix else None
        else:
            size_step, type_index = divmod(index - len(public_paths), len(part_types))
            family, variant = part_types[type_index]
            size_factor = 1.04 ** (size_step + rng.uniform(0, 0.5))
            prefix = directory / get_family_name(family) / f"{get_family_name(family)}{index}"
            mesh = parts.to_arrays(family(32, size_factor, **variant))
            if suffix:
                finer_mesh = parts.to_arrays(family(SEGMENT_COUNT, size_factor, **variant))
            write_mesh(prefix.with_name(f"{prefix.name}--original.stl"), mesh)
        if suffix == "remeshed.ply":
            mesh = finer_mesh or mesh_variants.split_random_faces(mesh, rng)
        if suffix:
            mesh = mesh if suffix == "exported.obj" else transform_randomly(mesh, rng)
            write_mesh(prefix.with_name(f"{prefix.name}--{suffix}"), mesh)


def get_family_name(family):
    return family.__name__.removeprefix("make_")


def _read_arrays(path):
    shape = read_shape(path)
    return shape.vertices, shape.faces.astype(np.int64)
