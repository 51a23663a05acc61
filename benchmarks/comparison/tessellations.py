"""The accuracy of `compare` on CAD parts meshed in several ways. See docs/duplicates.md."""

import argparse
import tempfile
from collections import Counter
from functools import partial
from itertools import combinations, permutations, product
from pathlib import Path

import build123d
import gmsh
import numpy as np
from OCP.BRepMesh import BRepMesh_IncrementalMesh
from OCP.BRepTools import BRepTools

from benchmarks.comparison import cad_parts
from benchmarks.comparison.duplicates import benchmark_library
from benchmarks.comparison.known_copies import get_family_name
from gluon_car import compare, read_shape
from gluon_car.shapes.structures import make_mesh
from tests.support import mesh_variants

SIZE_CHANGES = (0, 0.001, 0.004)  # relative changes of one dimension; 0 gives a duplicate
CUT_DEPTHS = (0.03, 0.1, 0.3, 0.5)
MESHING_TOLERANCES = [(0.3, 0.6), (0.08, 0.4), (0.02, 0.22)]  # chord error (mm), angle (radians)


def tessellate_with_open_cascade(part, chord_error, angle):
    BRepTools.Clean_s(part.wrapped)
    BRepMesh_IncrementalMesh(part.wrapped, chord_error, False, angle, False)
    vertices, faces = part.tessellate(10, 3)  # loose enough to reuse the mesh above
    return np.array([tuple(vertex) for vertex in vertices]), np.array(faces)


def tessellate_with_gmsh(path):
    gmsh.clear()
    gmsh.open(str(path))
    gmsh.model.mesh.generate(2)
    tags, coordinates, _ = gmsh.model.mesh.getNodes()
    rows = np.zeros(int(tags.max()) + 1, int)
    rows[tags] = np.arange(len(tags))
    return coordinates.reshape(-1, 3), rows[gmsh.model.mesh.getElementsByType(2)[1]].reshape(-1, 3)


def generate_meshes(part, directory):
    """Return five meshes: three from Open CASCADE, one from Gmsh, one from our STEP reader."""
    build123d.export_step(part, path := directory / "part.step")
    part, step = build123d.import_step(path), read_shape(path)
    step_mesh = step.vertices * step.unit * 1000, step.faces
    return [
        *(tessellate_with_open_cascade(part, *tolerance) for tolerance in MESHING_TOLERANCES),
        tessellate_with_gmsh(path),
        step_mesh,
    ]


def is_copy(first, second, rng):
    """Compare in float32, as in STL files, after a random rigid transform of `second`."""
    pair = first, mesh_variants.transform_randomly(second, rng)
    return compare(
        *(make_mesh(vertices.astype(np.float32), faces) for vertices, faces in pair)
    ).relation.is_copy


def measure_error_rates(families, directory, rng):
    errors, pair_count = {change: Counter() for change in SIZE_CHANGES}, 0
    for family in families:
        versions = {
            change: generate_meshes(family(1 + change), directory) for change in SIZE_CHANGES
        }
        for i, j in combinations(range(len(versions[0])), 2):
            pair_count += 1
            for change, changed in versions.items():
                if is_copy(versions[0][i], changed[j], rng) == bool(change):
                    errors[change][get_family_name(family)] += 1
    for change, counts in errors.items():
        description = f"a change of {change:.1%} taken for a copy" if change else "copies missed"
        print(f"  {description}: {counts.total()} of {pair_count} {dict(counts)}", flush=True)


def measure_cut_detection(directory, rng):
    """Compare each mesh of a part with a shallow cut to every other mesh of the uncut part."""
    for name, (family, make_cutter) in cad_parts.CUTS.items():
        uncut, detected_counts = generate_meshes(family(1), directory), []
        pairs = list(permutations(range(len(uncut)), 2))
        for depth in CUT_DEPTHS:
            cut = generate_meshes(family(1) - make_cutter(depth), directory)
            detected_counts.append(sum(not is_copy(uncut[i], cut[j], rng) for i, j in pairs))
        print(
            f"  {name}, {CUT_DEPTHS} mm deep: seen in {detected_counts} of {len(pairs)}", flush=True
        )


def benchmark_cad_library(directory, rng):
    """Run `duplicates` on five meshes of every part and of its variant with a 0.4% change."""

    def write_library(library):
        for family, change in product(
            cad_parts.DEVELOPMENT_PARTS + cad_parts.HELD_OUT_PARTS, SIZE_CHANGES[::2]
        ):
            names = "coarse", "medium", "original", "gmsh", "step"
            for name, mesh in zip(
                names, generate_meshes(family(1 + change), directory), strict=True
            ):
                path = library / f"{get_family_name(family)}{change * 1000:.0f}--{name}.stl"
                mesh_variants.write_mesh(path, mesh_variants.transform_randomly(mesh, rng))

    benchmark_library(directory, write_library)


def main():
    groups = {
        "development": partial(measure_error_rates, cad_parts.DEVELOPMENT_PARTS),
        "held-out": partial(measure_error_rates, cad_parts.HELD_OUT_PARTS),
        "cuts": measure_cut_detection,
        "library": benchmark_cad_library,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=groups)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    gmsh.initialize()
    options = {"General.Terminal": 0, "Mesh.MeshSizeMax": 3, "Mesh.MeshSizeFromCurvature": 20}
    for name, value in options.items():
        gmsh.option.setNumber(name, value)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.groups or groups:
            print(name, flush=True)
            groups[name](Path(temporary_directory), np.random.default_rng(arguments.seed))


if __name__ == "__main__":
    main()
