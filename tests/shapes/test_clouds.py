"""PCD, LAS and Gaussian splat reading, and outlier removal for clouds and meshes."""

import struct

import laspy
import numpy as np
import pyproj
import pytest

from gluon_car import read_shape
from gluon_car.base.errors import BadFileError
from gluon_car.shapes import ExtraAttribute, synthetic
from gluon_car.shapes.structures import sample_points
from tests.support import writers
from tests.support.prism import (
    TRIANGLES,
    VERTICES,
    assert_same_triangles,
    make_prism_triangles,
    make_transform,
    write_and_read,
)

POINTS = np.random.default_rng(0).integers(1, 999, (300, 3)) / 8


def compress_lzf(data):
    """Encode `data` as LZF, with a back-reference for each 20-byte run of the previous byte."""
    compressed, offset = b"", 0
    while offset < len(data):
        if offset and data[offset : offset + 20] == data[offset - 1 : offset] * 20:
            compressed, offset = compressed + bytes([7 << 5, 20 - 9, 0]), offset + 20
        else:
            literal = data[offset : offset + 32]
            compressed, offset = (
                compressed + bytes([len(literal) - 1]) + literal,
                offset + len(literal),
            )
    return compressed


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_reads_each_encoding_and_rejects_truncation(tmp_path, encoding):
    records = np.zeros(
        301, [("_", "u1", 3), ("x", "<f4"), ("y", "<f8"), ("z", "<f4"), ("rgb", "<u4")]
    )
    records["x"], records["y"], records["z"] = np.vstack([POINTS, [np.nan] * 3]).T
    fields = b"".join(records[name].tobytes() for name in records.dtype.names)
    body = {
        "ascii": "".join(f"0 0 0 {x} {y} {z} 0\n" for _, x, y, z, _ in records).encode(),
        "binary": records.tobytes(),
        "binary_compressed": struct.pack("<2I", len(compress_lzf(fields)), len(fields))
        + compress_lzf(fields),
    }[encoding]
    data = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS _ x y z rgb\nSIZE 1 4 8 4 4\nTYPE U F F F U\n"
        f"COUNT 3 1 1 1 1\nWIDTH 43\nHEIGHT 7\nVIEWPOINT 9 9 9 1 0 0 0\nDATA {encoding}\n"
    ).encode() + body
    cloud = write_and_read(tmp_path, "a.pcd", data)
    np.testing.assert_array_equal(cloud.vertices, POINTS)
    assert cloud.extras == {ExtraAttribute.COLORS}
    with pytest.raises(BadFileError, match="truncated"):
        write_and_read(tmp_path, "truncated.pcd", data[:-40])


@pytest.mark.parametrize(("name", "point_format"), [("a.las", 3), ("a.laz", 6)])
def test_las_keeps_georeferenced_precision_and_drops_noise(tmp_path, name, point_format):
    header = laspy.LasHeader(point_format=point_format, version="1.4")
    header.scales, header.offsets = [0.001] * 3, [5e5, 4e6, 0]
    wkt = pyproj.CRS("EPSG:2994").to_wkt("WKT1_GDAL")
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    las_data = laspy.LasData(header)
    las_data.x, las_data.y, las_data.z = (POINTS + header.offsets).T
    las_data.classification[:5] = 7
    las_data.write(tmp_path / name)
    cloud = read_shape(tmp_path / name)
    np.testing.assert_allclose(cloud.vertices - header.offsets, POINTS[5:], atol=1e-6)
    assert (cloud.unit, cloud.up, cloud.up_stated) == (0.3048, "z", True)
    with pytest.raises(BadFileError, match="truncated"):
        write_and_read(tmp_path, name, (tmp_path / name).read_bytes()[:-340])


def test_geographic_las_is_projected_to_meters(tmp_path):
    las_data = laspy.create(point_format=6)
    las_data.change_scaling([1e-7, 1e-7, 0.01])
    las_data.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(4326).to_wkt()))
    las_data.x, las_data.y, las_data.z = np.array([[10, 10.002], [60, 60.001], [5, 8]])
    las_data.write(tmp_path / "a.las")
    size = np.ptp(read_shape(tmp_path / "a.las").vertices, axis=0)
    np.testing.assert_allclose(size, [111.2, 111.2, 3], atol=0.1)


US_FOOT = 1200 / 3937


@pytest.mark.parametrize(
    ("crs", "expected_size"),
    [
        (("EPSG:2991+6360", "WKT1_GDAL"), [2, 1, 3 * US_FOOT]),
        (("EPSG:2994+5703", "WKT2_2019"), [0.6096, 0.3048, 3]),
        (("EPSG:4326+6360", "WKT1_GDAL"), [222356, 111195, 3 * US_FOOT]),
        (("EPSG:4978", "WKT2_2019"), [2, 1, 3]),
        ({3072: 2994}, [0.6096, 0.3048, 0.9144]),
        ({3072: 32632, 4096: 6360}, [2, 1, 3 * US_FOOT]),
        ({3072: 32104, 3076: 9003, 4099: 9001}, [2 * US_FOOT, US_FOOT, 3]),
        ({1024: 2, 2048: 4326, 4099: 9002}, [222356, 111195, 0.9144]),
        ({3072: 32767}, None),
    ],
)
def test_las_horizontal_and_vertical_units_are_both_applied(tmp_path, crs, expected_size):
    las_data, records = laspy.create(point_format=6), laspy.vlrs.known
    if isinstance(crs, dict):
        record = records.GeoKeyDirectoryVlr()
        record.geo_keys = [records.GeoKeyEntryStruct(key, 0, 1, code) for key, code in crs.items()]
        record.geo_keys_header.number_of_keys = len(crs)
    else:
        record = records.WktCoordinateSystemVlr(pyproj.CRS(crs[0]).to_wkt(crs[1]))
    las_data.vlrs.append(record)
    las_data.x, las_data.y, las_data.z = np.array([[10, 12], [0, 1], [5, 8]])
    las_data.write(tmp_path / "a.las")
    cloud = read_shape(tmp_path / "a.las")
    if expected_size:
        np.testing.assert_allclose(np.ptp(cloud.vertices, axis=0) * cloud.unit, expected_size, 1e-4)
    else:
        assert cloud.unit is None


def test_low_opacity_splats_are_dropped(tmp_path):
    names = ["x", "y", "z", "f_dc_0", "opacity", "scale_0"]
    header = "ply\nformat binary_little_endian 1.0\nelement vertex 300\n"
    header += "".join(f"property float {name}\n" for name in names) + "end_header\n"
    records = np.hstack([POINTS, np.zeros((300, 3))]).astype("<f4")
    records[100:, 4] = -5
    cloud = write_and_read(tmp_path, "a.ply", header.encode() + records.tobytes())
    np.testing.assert_array_equal(cloud.vertices, POINTS[:100])


@pytest.mark.parametrize("seed", range(8))
def test_cloud_filter_removes_outliers_and_keeps_thin_features(tmp_path, seed):
    rng = np.random.default_rng(seed)
    scan = sample_points(
        synthetic.generate_shape(*synthetic.SUBCATEGORIES[2 * seed], seed), 2000
    ).vertices
    size = np.ptp(scan, axis=0).max()
    scan = np.add(scan, [2 * size, 0, 0])
    directions = rng.normal(size=(seed + 1, 3))
    outliers = (
        directions / np.linalg.norm(directions, axis=1)[:, None] * size * 10 ** rng.uniform(1, 7)
    )
    antenna = scan.mean(axis=0) + np.outer(np.arange(10), [0, 0, size / 4])
    distant_part = scan[::100] / 10 + 30 * size

    def read_points(*parts):
        return write_and_read(tmp_path, "a.npy", writers.encode_npy(np.vstack(parts))).vertices

    invalid_returns = np.zeros((rng.integers(2, 5000), 3))
    np.testing.assert_array_equal(read_points(outliers, scan, invalid_returns), scan)
    np.testing.assert_array_equal(read_points(scan, antenna), np.vstack([scan, antenna]))
    np.testing.assert_array_equal(read_points(scan, distant_part), np.vstack([scan, distant_part]))
    through_origin = np.vstack([scan - scan[0], np.zeros((3, 3))])
    assert len(read_points(through_origin)) == len(scan)


@pytest.mark.parametrize(
    ("point_count", "outlier_count", "extent"), [(300, 12, 50), (20_000, 40, 0.1)]
)
def test_scattered_outliers_and_small_clusters_are_removed(
    tmp_path, point_count, outlier_count, extent
):
    rng = np.random.default_rng(0)
    scan = rng.random((point_count, 3))
    outliers = 20 + extent * rng.random((outlier_count, 3))
    cloud = write_and_read(tmp_path, "a.npy", writers.encode_npy(np.vstack([scan, outliers])))
    np.testing.assert_array_equal(cloud.vertices, scan)


def encode_triangles_as_stl(*triangles):
    vertices = np.concatenate(triangles).reshape(-1, 3)
    return writers.encode_ascii_stl(vertices, np.arange(len(vertices)).reshape(-1, 3))


@pytest.mark.parametrize("seed", range(6))
def test_small_distant_components_are_removed(tmp_path, seed):
    rng = np.random.default_rng(seed)
    positions = rng.choice([-1, 1], (seed + 1, 1, 3)) * 10 ** rng.uniform(1, 6, (seed + 1, 1, 3))
    fragments = positions + rng.uniform(0, 0.05, (seed + 1, 3, 3))
    tiny_prism = make_prism_triangles(make_transform([0, 0, 90], scale=[0.002] * 3))
    assert_same_triangles(
        write_and_read(
            tmp_path, "a.stl", encode_triangles_as_stl(fragments, VERTICES[TRIANGLES], tiny_prism)
        )
    )


@pytest.mark.parametrize(
    "extra_triangles",
    [
        make_prism_triangles(make_transform([1e5, 0, 0])),
        make_prism_triangles(make_transform([999, 0, 0], scale=[0.04] * 3)),
        make_prism_triangles(make_transform([12, 0, 0], scale=[0.01] * 3)),
        make_prism_triangles(make_transform([3, 0, 0], scale=[0.001] * 3))[:1],
        np.array([[[90, 0, 0], [93, 0, 0], [90, 0.01, 0]]]),
    ],
    ids=[
        "distant copy",
        "distant small part",
        "near tiny part",
        "adjacent fragment",
        "distant sliver",
    ],
)
def test_mesh_filter_keeps_thin_features(tmp_path, extra_triangles):
    triangles = np.concatenate([VERTICES[TRIANGLES], extra_triangles])
    assert_same_triangles(
        write_and_read(tmp_path, "a.stl", encode_triangles_as_stl(triangles)), triangles
    )
