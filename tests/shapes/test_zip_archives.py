"""Zip archive reading: compression methods, member name encodings and corruption."""

import io
import struct
import zipfile
import zlib

import inflate64
import numpy as np
import psutil
import pytest

from gluon_car import read_shape
from gluon_car.base.errors import BadFileError
from gluon_car.shapes import list_shapes
from tests.support.prism import TRIANGLES, VERTICES, assert_same_triangles, write_and_read
from tests.support.writers import encode_binary_stl, encode_zip

STL_DATA = encode_binary_stl(VERTICES, TRIANGLES)
DEFLATE64 = 9
METHODS = [
    DEFLATE64, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD,
]  # fmt: skip


def encode_compressed_zip(data, method, declared_size=None):
    """Return an archive with `data`, compressed by `method`, as the member `a.stl`.

    The member starts at byte 35. `declared_size` overrides its uncompressed size.
    """
    buffer, deflater = io.BytesIO(), inflate64.Deflater()
    with zipfile.ZipFile(buffer, "w", 0 if method == DEFLATE64 else method) as archive:
        is_deflate64 = method == DEFLATE64
        archive.writestr(
            "a.stl", deflater.deflate(data) + deflater.flush() if is_deflate64 else data
        )
    content = bytearray(buffer.getvalue())
    for method_offset in (8, content.rindex(b"PK\1\2") + 10):
        struct.pack_into("<H", content, method_offset, method)
        struct.pack_into("<I", content, method_offset + 6, zlib.crc32(data))
        struct.pack_into("<I", content, method_offset + 14, declared_size or len(data))
    return content


@pytest.mark.parametrize("method", METHODS)
def test_member_is_read_and_each_corruption_is_a_file_error(tmp_path, method):
    content = encode_compressed_zip(STL_DATA, method)
    assert_same_triangles(write_and_read(tmp_path, "a.zip", content))
    rng = np.random.default_rng(method)
    for index, offset in enumerate(rng.integers(45, content.rindex(b"PK\1\2") - 20, 20)):
        corrupt_content = content.copy()
        corrupt_content[offset : offset + 4] = rng.bytes(4)
        with pytest.raises(BadFileError, match="corrupt or truncated archive"):
            write_and_read(tmp_path, f"{index}.zip", corrupt_content)


def test_deflate64_member_larger_than_declared_is_rejected(tmp_path):
    content = encode_compressed_zip(STL_DATA + bytes(1 << 20), DEFLATE64, len(STL_DATA))
    with pytest.raises(BadFileError, match="bad size"):
        write_and_read(tmp_path, "a.zip", content)


@pytest.mark.parametrize(
    ("encoding", "stems"),
    [
        ("cp932", ["模型/ソケット", "模型/表面パネル", "模型/台座"]),
        ("cp932", ["能面"]),
        ("cp932", ["ネジ"]),
        ("gbk", ["零件/左侧板", "零件/右侧板"]),
        ("gbk", ["支架"]),
        ("cp949", ["모델/받침대", "모델/기어"]),
        ("cp950", ["模型/齒輪", "模型/功能蓋"]),
        ("cp866", ["деталь"]),
        ("cp437", ["Büchse"]),
        ("cp437", ["pièce", "écrou"]),
        ("utf-8", ["模型/café"]),
    ],
)
def test_member_names_without_the_utf8_flag_are_decoded(tmp_path, encoding, stems):
    raw_names = {str(index) * len(stem.encode(encoding)): stem for index, stem in enumerate(stems)}
    content = encode_zip({f"{placeholder}.stl": STL_DATA for placeholder in raw_names})
    for placeholder, stem in raw_names.items():
        content = content.replace(f"{placeholder}.stl".encode(), f"{stem}.stl".encode(encoding))
    (tmp_path / "kit.zip").write_bytes(content)
    paths = list_shapes(tmp_path).shapes
    assert set(paths) == {tmp_path / "kit.zip" / f"{stem}.stl" for stem in stems}
    for path in paths:
        assert_same_triangles(read_shape(path))


def test_archive_is_closed_after_listing_and_reading(tmp_path):
    (tmp_path / "kit.zip").write_bytes(encode_zip({"a.stl": STL_DATA, "b.stl": "x"}))
    valid_path, invalid_path = list_shapes(tmp_path).shapes
    read_shape(valid_path)
    with pytest.raises(BadFileError):
        read_shape(invalid_path)
    assert not [file for file in psutil.Process().open_files() if file.path.endswith("kit.zip")]
