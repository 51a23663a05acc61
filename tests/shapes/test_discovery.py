"""Discovery of shapes in directories and archives, and the file names of rendered views."""

import gzip
import hashlib
import re
from dataclasses import replace

import numpy as np
import pytest

from gluon_car import UserError, read_shape
from gluon_car.base.messages import Interface
from gluon_car.data.samples import collect_samples, find_samples
from gluon_car.shapes import file_access, list_shapes
from gluon_car.shapes.formats.registry import FORMATS
from tests.support import writers
from tests.support.datasets import load_split_dataset
from tests.support.helpers import invoke_cli
from tests.support.prism import TRIANGLES, VERTICES, assert_same_triangles, write_and_read
from tests.support.writers import encode_zip

STL_DATA = writers.encode_binary_stl(VERTICES, TRIANGLES)


def write_files(root, data_by_name):
    for name, data in data_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def get_relative_names(root, paths):
    return [path.relative_to(root).as_posix() for path in paths]


@pytest.mark.parametrize("name", writers.MESH_WRITERS)
def test_each_format_is_read_from_gzip_and_zip(tmp_path, name):
    data = writers.MESH_WRITERS[name](VERTICES, TRIANGLES)
    assert_same_triangles(write_and_read(tmp_path, f"{name}.GZ", gzip.compress(data)))
    assert_same_triangles(write_and_read(tmp_path, "one.zip", encode_zip({f"in\\{name}": data})))
    member = tmp_path / "one.zip/in" / name
    assert file_access.compute_content_hash(member) == hashlib.sha256(data).hexdigest()
    assert (file_access.get_file_size(member), file_access.get_disk_path(member)) == (
        len(data),
        tmp_path / "one.zip",
    )


def test_unsupported_files_and_corrupt_archives_are_reported(tmp_path, capsys):
    members = {
        "b.stl": STL_DATA,
        "../../a.stl": STL_DATA,
        "__MACOSX/._b.stl": "x",
        "c.SLDPRT": "x",
        "in.zip": "x",
    }
    other_names = ["d.sldprt", "e.prt.12", "f.rar", "notes.txt", "LICENSE", "#recycle/g.stl"]
    write_files(
        tmp_path,
        {
            "kit.zip": encode_zip(members),
            "corrupt.zip": encode_zip(members)[:99],
            "dir.zip/h.stl": STL_DATA,
        },
    )
    write_files(tmp_path, dict.fromkeys(other_names, b"x"))
    errors = []
    listing = list_shapes(tmp_path, errors)
    assert get_relative_names(tmp_path, listing.shapes) == [
        "dir.zip/h.stl",
        "kit.zip/a.stl",
        "kit.zip/b.stl",
    ]
    assert list(map(file_access.is_archive_member, listing.shapes)) == [False, True, True]
    assert [error.name for error in errors] == [str(tmp_path / "corrupt.zip")]
    assert listing.unsupported_files.counts == {
        ".sldprt": 2,
        ".prt": 1,
        ".rar": 1,
        ".zip": 1,
        ".txt": 1,
        "": 1,
    }
    assert "To use .sldprt, .prt: export STEP" in listing.unsupported_files.format_summary()

    samples = collect_samples([tmp_path])
    assert listing.unsupported_files.list_conversion_advice() == [
        "To use .sldprt, .prt: export STEP or STL from the CAD program.",
        "To use .rar, .zip: extract the archive.",
    ]
    assert capsys.readouterr().err == listing.unsupported_files.format_summary() + "\n"
    assert [sample.path for sample in collect_samples(map(str, samples[1:]))] == listing.shapes
    with pytest.raises(UserError, match=r"corrupt\.zip: corrupt or truncated archive"):
        samples[0].read_shape()
    with pytest.raises(
        UserError, match=r"contains 2 shapes, expected 1; .* such as .*kit\.zip/a\.stl"
    ):
        read_shape(tmp_path / "kit.zip")


def test_decompression_bombs_are_rejected(tmp_path):
    gzip_bomb = gzip.compress(bytes(1 << 22), 9) * 2000

    def encode_zip_with_declared_size(size, member_count):
        archive = bytearray(encode_zip({f"{i}.stl": STL_DATA for i in range(member_count)}))
        for entry in re.finditer(b"PK\1\2", bytes(archive)):
            archive[entry.start() + 24 : entry.start() + 28] = size.to_bytes(4, "little")
        return archive

    cases = {
        "a.stl.gz": gzip_bomb,
        "a.zip": encode_zip_with_declared_size(1 << 30, 1),
        "b.zip": encode_zip_with_declared_size(1 << 25, 50),
    }
    for name, data in cases.items():
        with pytest.raises(UserError, match=r"(decompressed size.*|ratio) exceeds the limit"):
            write_and_read(tmp_path, name, data)


def test_archive_beside_its_extracted_copy_is_skipped(tmp_path, capsys):
    archive = encode_zip({"a.stl": STL_DATA})
    write_files(
        tmp_path,
        {"all.zip": archive, "x/kit.zip": archive, "x/kit/a.stl": STL_DATA, "x/more.zip": archive},
    )
    assert [sample.name for sample in find_samples(tmp_path)] == ["x/kit/a.stl", "x/more.zip/a.stl"]
    assert "2 .zip" in capsys.readouterr().err


def test_reader_version_changes_cache_keys_of_its_format_only(tmp_path, monkeypatch):
    samples = collect_samples([write_files(tmp_path, {"a.off": b"x", "b.stl": STL_DATA})])
    old_keys = [sample.compute_cache_key() for sample in samples]
    monkeypatch.setitem(FORMATS, ".stl", replace(FORMATS[".stl"], version=99))
    assert [
        sample.compute_cache_key() == key for sample, key in zip(samples, old_keys, strict=True)
    ] == [True, False]


def test_scanobjectnn_loads_one_variant_with_its_classes(tmp_path):
    h5py = pytest.importorskip("h5py")
    default_variant = "_augmentedrot_scale75"
    for directory, variant in [
        ("main_split", ""),
        ("main_split", default_variant),
        ("split1", default_variant),
    ]:
        (tmp_path / directory).mkdir(exist_ok=True)
        for split in ("training", "test"):
            with h5py.File(
                tmp_path / directory / f"{split}_objectdataset{variant}.h5", "w"
            ) as file:
                file["data"], file["label"] = np.stack([VERTICES] * 2), [4, 14]
                file["mask"] = np.zeros((2, 12))
    samples = load_split_dataset(tmp_path).samples
    assert {sample.path.parent.name for sample in samples} == {"main_split"}
    assert sorted(
        (sample.split, sample.label, default_variant in sample.name, sample.read_shape().up)
        for sample in samples
    ) == [(split, label, True, "y") for split in ("test", "train") for label in ("chair", "toilet")]
    assert (
        collect_samples([str(samples[1])])[0].compute_cache_key() == samples[1].compute_cache_key()
    )


def run_render(*arguments, view_count=2):
    return invoke_cli("render", *arguments, "--views", view_count, "--image-size", 16)


def test_render_names_views_and_removes_stale_ones(tmp_path):
    shapes = {
        "a.stl.gz": gzip.compress(STL_DATA),
        "kit.zip": encode_zip({"part.stl": STL_DATA, "in/b.stl": STL_DATA}),
    }
    root, output_directory = (
        write_files(tmp_path / "in", shapes),
        write_files(tmp_path / "out", {"a_b_009.png": b"user data"}),
    )
    run_render(root, "--out", output_directory, view_count=5)
    run_render(root, "--out", output_directory)
    stems = ["a", "kit.zip_in_b", "kit.zip_part"]
    expected = {f"{stem}_00{n}.png" for stem in stems for n in (1, 2)} | {"a_b_009.png"}
    assert set(get_relative_names(output_directory, output_directory.iterdir())) == expected


@pytest.mark.parametrize("name", ["b_001.png", "b_007.png"])
def test_render_overwrites_unrelated_images_only_with_force(tmp_path, name):
    root, output_directory = (
        write_files(tmp_path / "in", {"a.stl": STL_DATA, "b.stl": STL_DATA}),
        tmp_path / "out",
    )
    write_files(output_directory, {name: b"user data"})
    with pytest.raises(UserError, match=f"{name}.* exists") as raised:
        run_render(root, "--out", output_directory)
    assert "--force" in raised.value.format(Interface.CLI)
    assert [path.read_bytes() for path in output_directory.iterdir()] == [b"user data"]
    run_render(root, "--out", output_directory, "--force")
    assert [path.read_bytes()[1:4] for path in output_directory.iterdir()] == [b"PNG"] * 4
