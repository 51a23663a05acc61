"""Layout detection and column selection for point clouds in delimited text."""

import numpy as np
import pytest

from gluon_car.base.errors import BadFileError
from gluon_car.shapes import is_shape_file, read_shape
from tests.support.prism import write_and_read

POINTS = np.random.default_rng(0).integers(1, 999, (40, 3)) / 8
IDS = np.random.default_rng(0).choice(9000, 40, replace=False)
REPEATED_TIME_ROWS = np.column_stack([np.arange(40) // 4 / 7, POINTS[:, 1:]])


def encode_table(row, header="", points=POINTS):
    """Return `header`, then the format string `row` applied to each of `points`."""
    rows = (
        row.format(*point, i=i, id=IDS[i], t=i / 30, track=" 4 0" * (i % 5))
        for i, point in enumerate(points)
    )
    return (header + "\n".join(rows) + "\n").encode()


VALID_TABLES = {
    "semicolons and decimal commas": encode_table("{};{};{}", "X;Y;Z\n").replace(b".", b","),
    "spaces and decimal commas": encode_table("{} {} {}").replace(b".", b","),
    "comma and space": encode_table("{}, {}, {}"),
    "quotes": encode_table('"{}","{}","{}"', '"x","y","z"\n'),
    "title": encode_table("{},{},{}", "Scan of 3 May\n\nx,y,z\n"),
    "empty rows": encode_table("{},{},{}\n,,") + b" \n",
    "named order": encode_table("{2},0,{0},{1}", "Z [mm],normal_x,X [mm],Y [mm]\n"),
    "index column": encode_table("{i},{},{},{}", ",a,b,c\n"),
    "pandas' default header": encode_table("{i},{},{},{}", ",0,1,2\n"),
    "names": encode_table("P{i}\t{}\t{}\t{}"),
    "numpy's header": encode_table("{2} {0} {1}", "#1 2 3 4\n# z x y\n"),
    "comment header": encode_table("{} {} {} 255 0 0", "//X Y Z R G B\n"),
    "invalid returns": encode_table("{} {} {}\nnan nan nan"),
    "trailing delimiter": encode_table("{},{},{},"),
    "utf-16": encode_table("{}\t{}\t{}").decode().encode("utf-16"),
    "cr": encode_table("{} {} {}").replace(b"\n", b"\r"),
    "unordered ids": encode_table("{id},{},{},{},TOPO"),
    "ids written as floats": encode_table("{id:.3e} {} {} {}"),
    "colmap": encode_table(
        "{id} {} {} {} 1 2 3 0.5{track}", "#  POINT3D_ID, X, Y, Z, R\n# 40 points\n"
    ),
    "x, y, z and intensity": encode_table("{} {} {} {id}"),
    "empty first cell": encode_table("{},{},{},7", ",1.5,2.5,7\n"),
    "empty first id": encode_table("{id},{},{},{}").lstrip(b"0123456789"),
    "missing cells": encode_table("{};{};{}\n1;;2\nNA;1;2", "1;2;\n"),
    "scans": encode_table("{} {} {} -9", "9\n", POINTS[:9])
    + encode_table("{} {} {} -9", "0\n31\n", POINTS[9:]),
    "concatenated files": b"".join(
        encode_table("{},{},{}", "x,y,z\n", half) for half in np.split(POINTS, 2)
    ),
    "survey": encode_table("{id},{1},{0},{2}", "Point,Northing (m),Easting (m),Elevation (m)\n"),
    "survey letters": encode_table("{1}\t{0}\t{2}", "N\tE\tH\n"),
    "units after spaces": encode_table("{2} {1} {0}", "Z [m] Y [m] X [m]\n"),
    "normals first": encode_table("0,0.5,1,{},{},{}", "nx,ny,nz,PositionX,PositionY,PositionZ\n"),
    "paraview": encode_table("0.5,{},{},{}", '"Heat","Points:0","Points:1","Points:2"\n'),
    "third column unnamed": encode_table("{id},{},{},{}", "id,x,y,depth\n"),
    "named time column": encode_table("{id}.5,{},{},{}", "Time,a,b,c\n"),
    "constant-rate timestamps": encode_table("{t:.4f} {} {} {}"),
    "unix time": encode_table("17000000{i:02}.25,{},{},{}"),
    "dates": encode_table("2026-05-01 12:00:{i:02},{},{},{}"),
    "R's row names": encode_table('"{id}" {} {} {}', '"V1" "V2" "V3"\n'),
    "quoted decimal commas": encode_table('"{}";"{}";"{}"').replace(b".", b",").replace(b";", b","),
    "missing cell with a text column": encode_table("{},{},{},TOPO", "x,y,z,code\n,1,2,TOPO\n"),
    "title in a comment": encode_table("{} {} {} 9", "# scan of my desk\n"),
    "title in a spreadsheet": encode_table("{},{},{},9", "Scan A,,,\n"),
    "unnamed ids": encode_table("{id} {2} {1} {0} 9", "# z y x\n"),
    "a row of units": encode_table("{id},{1},{0},{2}", "Point,Northing,Easting,Height\n,m,m,m\n"),
    "header with a separator line": encode_table(
        "{2} {0} {1}", "Z X Y\n(m) (m) (m)\n--- --- ---\n"
    ),
    "two-word column names": encode_table(
        "{id} {1} {0} {2}", "Point No. Northing Easting Elevation\n"
    ),
    "comments above": encode_table("{} {} {} 9", "# origin x y z\n# made on Monday\n"),
    "ids with thousands points": encode_table("{id:_};{};{};{}").translate(
        bytes.maketrans(b"._", b",.")
    ),
    "ids with thousands commas": encode_table("{id:,}\t{}\t{}\t{}"),
    "missing-value tokens": encode_table("{},{},{}\n1,n/a,2\nnull,1,2", "x,y,z\nN/A,1,2\n"),
    "markdown code fence": b"```csv\n" + encode_table("{},{},{}") + b"```\n",
    "alignment tabs": encode_table("{}\t\t{}\t{}"),
}


@pytest.mark.parametrize("case", VALID_TABLES)
def test_table_variants_give_the_same_points(tmp_path, case):
    np.testing.assert_array_equal(
        write_and_read(tmp_path, "a.csv", VALID_TABLES[case]).vertices, POINTS
    )
    assert is_shape_file(tmp_path / "a.csv") or case in ("missing cells", "missing-value tokens")


@pytest.mark.parametrize(
    "row", ['7,"−1,234.5",2,3', "7;-1.234,5;2;3", "7\t-1\xa0234,5\t2\t3", "7;-1'234.5;2;3"]
)
def test_thousands_separators_are_removed(tmp_path, row):
    cloud = write_and_read(tmp_path, "a.csv", f"{row}\n{row.replace('7', '8')}4\n")
    np.testing.assert_array_equal(cloud.vertices, [[-1234.5, 2, 3], [-1234.5, 2, 34]])


@pytest.mark.parametrize("extra_cells", ["0 0.6 0.8", "17", "255 0 0"])
def test_sorted_x_column_is_not_treated_as_timestamps(tmp_path, extra_cells):
    points = np.unique(POINTS, axis=0)
    cloud = write_and_read(tmp_path, "a.xyz", encode_table("{} {} {} " + extra_cells, "", points))
    np.testing.assert_array_equal(cloud.vertices, points)


def test_grid_axis_is_not_treated_as_timestamps(tmp_path):
    points = np.argwhere(np.ones((3, 3, 4))) / 4 + 1
    cloud = write_and_read(tmp_path, "a.xyz", encode_table("{} {} {} {t}", "", points))
    np.testing.assert_array_equal(cloud.vertices, points)


def test_geographic_columns_are_projected_to_meters(tmp_path):
    text = "lat,lon,alt\n60,10,5\n60.001,10,5\n60,10.002,8\n"
    expected = [[0, 0, 5], [0, 111.2, 5], [111.2, 0, 8]]
    np.testing.assert_allclose(write_and_read(tmp_path, "a.csv", text).vertices, expected, atol=0.1)


INVALID_TABLES = {
    "prose": (b"a note\n", "not a table"),
    "truncated row": (encode_table("{} {} {}") + b"1 2", "truncated"),
    "truncated scan": (encode_table("{} {} {}", "41\n") + b"12", "truncated"),
    "text in first row": (encode_table("{},{},{}", "x,y,z\nsoon,1,2\n"), "corrupt"),
    "formula": (encode_table("{},{},{}") + b"#DIV/0!,1,2\n", "spreadsheet error"),
    "label or x": (encode_table("3 {} {} {}"), "ambiguous.*label"),
    "id or x": (encode_table("{id} {id}1 {i} 7"), "ambiguous.*an ID"),
    "time or x": (encode_table("{0} {1} {2} {1}", "", POINTS.cumsum(axis=0)), "ambiguous.*time"),
    "time before small numbers": (
        encode_table("{} {t} 0.5 0.{i}", "", POINTS.cumsum(0)),
        "ambig.*time",
    ),
    "repeated times": (encode_table("{} {} {} 9.{i}", "", REPEATED_TIME_ROWS), "ambiguous.*time"),
    "no z": (encode_table("{},{},{},1.5", "x,y,a,b\n"), "ambiguous.*named z"),
    "thousands or decimals": (encode_table('"1,{i:03}",{id},{i}'), "'1,000'"),
    "units in cells": (encode_table("{id},{} m,{},{}"), "corrupt"),
    "grid": (encode_table("{} {} {}", "ncols 3\nnrows 40\n"), "elevation grid"),
}


@pytest.mark.parametrize("case", INVALID_TABLES)
def test_invalid_table_error_has_cause(tmp_path, case):
    with pytest.raises(BadFileError, match=INVALID_TABLES[case][1]):
        write_and_read(tmp_path, "a.asc", INVALID_TABLES[case][0])


@pytest.mark.parametrize(
    ("header", "row_suffix"),
    [("id,x,y,z", ","), ("id,x,y", ""), ("Point No,Easting,Northing,Height", ",")],
)
def test_id_column_is_not_used_when_z_is_missing(header, row_suffix, tmp_path):
    rows = [f"{i + 1},{i * 7 % 11}.5,{i * 5 % 13}.25{row_suffix}" for i in range(20)]
    (path := tmp_path / "plan.csv").write_text("\n".join([header, *rows]))
    with pytest.raises(BadFileError, match="3 numeric columns besides the ID, got 2"):
        read_shape(path)


@pytest.mark.parametrize("row_index", [0, 50])
@pytest.mark.parametrize(
    ("encoding", "cell"),
    [("utf-8", "１２．５"), ("utf-8", "voilà"), ("cp932", "測定不能"), ("cp1252", "ungültig")],
)
def test_error_quotes_a_cell_in_the_encoding_of_its_file(tmp_path, encoding, cell, row_index):
    rows = [f"{index}.5,{index % 7}.25,{index % 3}.75,wall" for index in range(60)]
    rows[row_index] = f"{cell},1,2,wall"
    with pytest.raises(BadFileError, match=cell):
        write_and_read(tmp_path, "a.csv", "\n".join(["x,y,z,note", *rows]).encode(encoding))
