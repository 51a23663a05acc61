"""Encoders of test files. A mesh encoder takes vertices (V, 3) and polygons, and returns bytes."""

import io
import struct
import zipfile
from functools import partial

import numpy as np
import trimesh


def _format_points(points, prefix="", suffix="", delimiter=" "):
    return "".join(
        prefix + delimiter.join(map(repr, point)) + suffix + "\n"
        for point in np.asarray(points).tolist()
    )


def _format_faces(faces, suffix=""):
    return "".join(f"{len(face)} {' '.join(map(str, face))}{suffix}\n" for face in faces)


def encode_off(vertices, faces, has_colors=False):
    color = " 200 10 10 255" * has_colors
    header = f"{'C' * has_colors}OFF\n{len(vertices)} {len(faces)} 0\n"
    return (header + _format_points(vertices, suffix=color) + _format_faces(faces, color)).encode()


def encode_obj(vertices, faces, has_colors=False):
    index_format = "{}/1/1" if has_colors else "{}"
    vertex_lines = _format_points(vertices, "v ", " 0.5 0.5 0.5" * has_colors)
    face_lines = "".join(
        f"f {' '.join(index_format.format(index + 1) for index in face)}\n" for face in faces
    )
    return (vertex_lines + "vt 0 0\nvn 0 0 1\n" + face_lines).encode()


def _encode_ply_header(encoding, vertices, faces, has_colors):
    red_property = "property uchar red\n" * has_colors
    return (
        f"ply\nformat {encoding} 1.0\ncomment end_header is not here\n"
        f"element vertex {len(vertices)}\n{red_property}"
        "property double x\nproperty double y\nproperty double z\n"
        f"element face {len(faces)}\n{red_property}property list uchar int vertex_indices\n"
        + "property list uchar float texcoord\n" * has_colors
        + "end_header\n"
    ).encode()


def encode_ascii_ply(vertices, faces, has_colors=False):
    red, texcoords = "7 " * has_colors, " 2 0.5 0.5" * has_colors
    body = _format_points(vertices, red)
    body += "".join(red + _format_faces([face], texcoords) for face in faces)
    return _encode_ply_header("ascii", vertices, faces, has_colors) + body.encode()


def encode_binary_ply(vertices, faces, has_colors=False, byte_order="<"):
    red, texcoords = b"\x07" * has_colors, struct.pack(f"{byte_order}B2f", 2, 0.5, 0.5) * has_colors
    records = [red + struct.pack(f"{byte_order}3d", *vertex) for vertex in vertices]
    records += [
        red + struct.pack(f"{byte_order}B{len(face)}i", len(face), *face) + texcoords
        for face in faces
    ]
    encoding = "binary_little_endian" if byte_order == "<" else "binary_big_endian"
    return _encode_ply_header(encoding, vertices, faces, has_colors) + b"".join(records)


def encode_big_endian_ply(vertices, faces, has_colors=False):
    return encode_binary_ply(vertices, faces, has_colors, ">")


def encode_ascii_stl(vertices, faces):
    loops = (_format_points(vertices[face], "vertex ") for face in np.array(faces))
    facets = (f"facet normal 0 0 0\nouter loop\n{loop}endloop\nendfacet\n" for loop in loops)
    return f"solid part\n{''.join(facets)}endsolid part\n".encode()


def encode_binary_stl(vertices, faces):
    facets = (struct.pack("<12fH", 0, 0, 0, *vertices[face].ravel(), 0) for face in np.array(faces))
    return b"solid but binary".ljust(80) + struct.pack("<I", len(faces)) + b"".join(facets)


def _encode_with_trimesh(file_type, vertices, faces):
    return trimesh.Trimesh(vertices, faces, process=False).export(file_type=file_type)


def encode_zip(members):
    """Return a zip archive of `members`, which maps each name to its bytes or text."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


# Each table maps a file name to its encoder.
POLYGON_WRITERS = {
    "a.off": encode_off,
    "a.obj": encode_obj,
    "a.ply": encode_ascii_ply,
    "le.ply": encode_binary_ply,
    "be.ply": encode_big_endian_ply,
}
TEXT_WRITERS = {
    "a.off": encode_off,
    "a.obj": encode_obj,
    "a.ply": encode_ascii_ply,
    "a.stl": encode_ascii_stl,
}
MESH_WRITERS = {
    **POLYGON_WRITERS,
    **TEXT_WRITERS,
    "binary.stl": encode_binary_stl,
    "a.glb": partial(_encode_with_trimesh, "glb"),
    "a.3mf": partial(_encode_with_trimesh, "3mf"),
}
FLOAT32_FILE_NAMES = ("binary.stl", "a.glb")
CLOUD_WRITERS = {
    "a.xyz": lambda points: _format_points(points).encode(),
    "a.txt": lambda points: _format_points(points, suffix=",0,0,1", delimiter=",").encode(),
    "a.csv": lambda points: b"x,y,z\r\n" + _format_points(points, delimiter=",").encode(),
    "a.pts": lambda points: f"{len(points)}\n{_format_points(points)}".encode(),
    "a.npy": encode_npy,
    "a.obj": lambda points: encode_obj(points, []),
    "a.off": lambda points: encode_off(points, []),
    "a.ply": lambda points: encode_ascii_ply(points, []),
    "le.ply": lambda points: encode_binary_ply(points, [], has_colors=True),
}
