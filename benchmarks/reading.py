"""Benchmark shape reading: each format at two sizes, oversized scenes, and another build."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import laspy
import numpy as np
import trimesh

from benchmarks.harness import sample_paths_evenly

# Prints the min CPU seconds, the peak memory in MB of the process and its children, and the
# outcome. A terminated child is excluded from both figures.
MEASURE_SCRIPT = """
import json, psutil, resource, sys, time
from gluon_car import UserError, read_shape
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
def get_cpu_seconds():  # less sensitive to machine load than wall time
    children = psutil.Process().children()
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)
def time_read():
    started, outcome = get_cpu_seconds(), "read"
    try:
        for path in sys.argv[2:]:
            read_shape(path)
    except UserError as error:
        outcome = error.cause
    return get_cpu_seconds() - started, outcome
seconds, outcome = min(time_read() for _ in range(int(sys.argv[1])))
processes = [psutil.Process(), *psutil.Process().children()]
lines = [line for process in processes for line in open(f"/proc/{process.pid}/status")]
peak = sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
print(json.dumps([seconds, peak / 1024, outcome]))
"""
READER_SCRIPT = """
import json, sys, time
from gluon_car import read_shape
for line in sys.stdin:
    started = time.process_time()
    for path in json.loads(line):
        read_shape(path)
    print(time.process_time() - started, flush=True)
"""


def measure_reading(paths, repeat_count):
    command = [sys.executable, "-c", MEASURE_SCRIPT, *map(str, [repeat_count, *paths])]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def start_reader(python):
    """Start READER_SCRIPT outside the checkout, so that `python` imports its own installation."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONPATH" or python == sys.executable
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([python, "-c", READER_SCRIPT], env=env, cwd="/", **pipes)


def time_reader(reader, paths):
    print(json.dumps(paths, default=str), file=reader.stdin, flush=True)
    return float(reader.stdout.readline())


def format_rows(row_format, table):
    return row_format * len(table) % tuple(table.ravel().tolist())


def write_formats(directory, count):
    """Write a torus of `count` faces, or a cloud of `count` points, in each format."""
    directory.mkdir()
    mesh = trimesh.creation.torus(3, 1, count // 200, 100)
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    for suffix in ("ply", "stl", "glb"):
        mesh.export(directory / f"a.{suffix}")
    vertex_rows, face_rows = (
        format_rows("%.6f %.6f %.6f\n", vertices),
        format_rows("%d %d %d\n", faces),
    )
    cloud = np.random.default_rng(0).normal(size=(count, 3))
    texts = {
        "off": f"OFF\n{len(vertices)} {len(faces)} 0\n{vertex_rows}"
        + format_rows("3 %d %d %d\n", faces),
        "obj": format_rows("v %.6f %.6f %.6f\n", vertices) + format_rows("f %d %d %d\n", faces + 1),
        "xyz": format_rows("%.5f %.5f %.5f\n", cloud),
        "dae": encode_collada(
            '<node><instance_geometry url="#g"/></node>', "", vertex_rows, face_rows
        ),
    }
    for suffix, text in texts.items():
        (directory / f"a.{suffix}").write_text(text)
    write_3mf(directory / "a.3mf", vertices, faces)
    (directory / "a.stl.gz").write_bytes(gzip.compress((directory / "a.stl").read_bytes(), 1))
    header = f"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS {count}\nDATA binary\n"
    (directory / "a.pcd").write_bytes(header.encode() + cloud.astype("<f4").tobytes())
    las_data = laspy.create()
    las_data.x, las_data.y, las_data.z = 100 * cloud.T
    las_data.write(directory / "a.laz")
    write_usd(directory / "a.usdc", vertices, faces)


def write_3mf(path, vertices, faces, doubling_count=0):
    text = (
        '<model><resources><object id="0"><mesh><vertices>'
        + format_rows('<vertex x="%.6f" y="%.6f" z="%.6f"/>\n', vertices)
        + "</vertices><triangles>"
        + format_rows('<triangle v1="%d" v2="%d" v3="%d"/>\n', faces)
        + "</triangles></mesh></object>"
    )
    for i in range(doubling_count):
        reference = f'<component objectid="{i}"/>'
        text += f'<object id="{i + 1}"><components>{reference}{reference}</components></object>'
    text += f'</resources><build><item objectid="{doubling_count}"/></build></model>'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as package:
        package.writestr("3D/3dmodel.model", text)


def encode_doubling_fbx(levels):
    models = "".join(f'Model: {i}, "Model::{i}", "Mesh" {{\n}}\n' for i in range(2, 2 * levels + 2))
    pairs = [
        (i, parent) for i in range(4, 2 * levels + 2) for parent in (i // 2 * 2 - 2, i // 2 * 2 - 1)
    ]
    connections = "".join(
        f'C: "OO",{a},{b}\n' for a, b in [(2, 0), (3, 0), *pairs, (1, 2 * levels)]
    )
    return (
        "FBXHeaderExtension: {\nFBXVersion: 7400\n}\nObjects: {\n"
        'Geometry: 1, "Geometry::a", "Mesh" {\nVertices: *9 {\na: 0,0,0,1,0,0,0,1,0\n}\n'
        f"PolygonVertexIndex: *3 {{\na: 0,1,-3\n}}\n}}\n{models}}}\n"
        f"Connections: {{\n{connections}}}\n"
    )


def write_usd(path, vertices, faces):
    from pxr import Usd, UsdGeom, Vt

    stage = Usd.Stage.CreateNew(str(path))
    mesh = UsdGeom.Mesh.Define(stage, "/a")
    mesh.CreatePointsAttr(Vt.Vec3fArray.FromNumpy(vertices.astype(np.float32)))
    mesh.CreateFaceVertexCountsAttr(Vt.IntArray.FromNumpy(np.full(len(faces), 3, np.int32)))
    mesh.CreateFaceVertexIndicesAttr(Vt.IntArray.FromNumpy(faces.astype(np.int32).ravel()))
    stage.Save()


def encode_collada(scene, library_nodes, vertex_rows="0 0 0\n1 0 0\n0 1 0\n", face_rows="0 1 2\n"):
    count, axes = (
        vertex_rows.count("\n"),
        "".join(f'<param name="{axis}" type="float"/>' for axis in "XYZ"),
    )
    return f"""<COLLADA version="1.4.1"><library_geometries><geometry id="g"><mesh><source id="s">
<float_array id="f" count="{3 * count}">{vertex_rows}</float_array><technique_common>
<accessor source="#f" count="{count}" stride="3">{axes}</accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
<triangles count="{face_rows.count("\n")}"><input semantic="VERTEX" source="#v" offset="0"/>
<p>{face_rows}</p></triangles></mesh></geometry></library_geometries>
<library_nodes>{library_nodes}</library_nodes><library_visual_scenes><visual_scene id="all">{scene}
</visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#all"/></scene></COLLADA>"""


def write_oversized_files(directory):
    """Write and return small files with 2**40 or 10**9 instances, and decompression bombs."""
    directory.mkdir()
    levels = range(40)
    nodes = [{"children": [i + 1, i + 1]} for i in levels] + [{"mesh": 0}]
    meshes = [{"primitives": [{"attributes": {"POSITION": 0}}]}]
    gltf = {"nodes": nodes, "meshes": meshes, "accessors": [{"count": 3}]}
    (directory / "nested.gltf").write_text(json.dumps(gltf))
    instancing = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 1}}}
    gltf |= {"nodes": [{"mesh": 0, "extensions": instancing}]}
    gltf["accessors"].append({"count": 10**9})
    (directory / "instanced.gltf").write_text(json.dumps(gltf))
    write_3mf(directory / "nested.3mf", np.eye(3), np.array([[0, 1, 2]]), len(levels))
    (directory / "nested.fbx").write_text(encode_doubling_fbx(len(levels)))
    library_nodes = "".join(
        f'<node id="n{i}">{f'<instance_node url="#n{i + 1}"/>' * 2}</node>' for i in levels
    )
    library_nodes += '<node id="n40"><instance_geometry url="#g"/></node>'
    (directory / "nested.dae").write_text(
        encode_collada('<node><instance_node url="#n0"/></node>', library_nodes)
    )
    for name, instanceable in (("instanced", "true"), ("referenced", "false")):
        text = (
            '#usda 1.0\ndef "top" (references = </n0>) {\n}\nclass "n40" {\ndef Cube "a" {\n}\n}\n'
        )
        for i in levels:
            reference = f"(\ninstanceable = {instanceable}\nreferences = </n{i + 1}>\n) {{\n}}\n"
            text += f'class "n{i}" {{\ndef "a" {reference}def "b" {reference}}}\n'
        (directory / f"{name}.usda").write_text(text)
    (directory / "zeros.stl.gz").write_bytes(gzip.compress(bytes(1 << 24)) * 512)
    with zipfile.ZipFile(directory / "zeros.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.stl", bytes(1 << 27))
    return sorted(directory.iterdir())


def benchmark_formats(directory):
    print(f"{'':10}{'100,000':>20}{'1,000,000':>20}")
    for path in sorted((directory / "small").iterdir()):
        cells = [measure_reading([directory / size / path.name], 3) for size in ("small", "large")]
        assert all(outcome == "read" for *_, outcome in cells), cells
        print(
            f"{path.name:10}",
            *(f"{1e3 * seconds:8.1f} ms{peak_mb:5.0f} MB" for seconds, peak_mb, _ in cells),
            flush=True,
        )


def compare_builds(python, directory, modelnet):
    workloads = {
        suffix: [directory / f"large/a.{suffix}"] for suffix in ("off", "obj", "ply", "stl")
    }
    if modelnet:
        workloads["200 ModelNet files"] = sample_paths_evenly(modelnet, "*/*/*.off", 200)
    print(f"{'':20}{'this':>11}{'other':>11}")
    with start_reader(sys.executable) as current_reader, start_reader(python) as other_reader:
        for name, paths in workloads.items():
            timings = [
                [time_reader(reader, paths) for reader in (current_reader, other_reader)]
                for _ in range(12)
            ]
            print(
                f"{name:20}", *(f"{1e3 * seconds:7.0f} ms" for seconds in np.min(timings, axis=0))
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["formats", "oversized", "compare"])
    parser.add_argument("--directory", type=Path, help="keeps the files for the next run")
    parser.add_argument("--python", help="for `compare`: the other build's Python")
    parser.add_argument("--modelnet", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.directory or Path(temporary_directory)).absolute()
        if options.benchmark == "oversized":
            for path in write_oversized_files(Path(temporary_directory, "oversized")):
                seconds, peak_mb, outcome = measure_reading([path], 1)
                print(f"{path.name:18}{seconds:6.2f} s{peak_mb:5.0f} MB  {outcome}", flush=True)
            return
        for name, count in (("small", 100_000), ("large", 1_000_000)):
            if not (directory / name).exists():
                write_formats(directory / name, count)
        if options.benchmark == "formats":
            benchmark_formats(directory)
        else:
            compare_builds(options.python, directory, options.modelnet)


if __name__ == "__main__":
    main()
