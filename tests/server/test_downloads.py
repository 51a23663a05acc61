"""Downloads that include a file's dependencies."""

import io
import zipfile

import pytest

from gluon_car.server.services import downloads

_TRIANGLE_OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\nusemtl paint\nf 1 2 3\n"


@pytest.fixture(autouse=True)
def in_process_reader(monkeypatch):
    monkeypatch.setattr(downloads, "run_in_subprocess", lambda function, path: function(path))


def _write_files(directory, contents_by_name):
    for name, text in contents_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def _read_archive(download):
    with zipfile.ZipFile(io.BytesIO(b"".join(download.chunks))) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


@pytest.mark.parametrize("is_zipped", [False, True])
def test_archive_keeps_the_relative_paths_of_dependencies(tmp_path, is_zipped):
    contents = {
        "obj/café.obj": f"mtllib paint.mtl\n{_TRIANGLE_OBJ}",
        "obj/paint.mtl": "newmtl paint\nmap_Kd ../textures/red.png\n",
        "textures/red.png": "pixels" * 100_000,
    }
    kit_path = tmp_path / ("kit.zip" if is_zipped else "kit")
    if is_zipped:
        with zipfile.ZipFile(kit_path, "w") as archive:
            for name, text in contents.items():
                archive.writestr(name, text)
    else:
        _write_files(kit_path, contents | {"obj/unrelated.mtl": ""})
    download = downloads.prepare_asset_download(kit_path / "obj/café.obj", tmp_path)
    assert download.file_name == "café.zip"
    assert _read_archive(download) == contents


def test_file_without_dependencies_is_not_zipped(tmp_path):
    _write_files(tmp_path, {"a.obj": f"mtllib absent.mtl\n{_TRIANGLE_OBJ}"})
    download = downloads.prepare_asset_download(tmp_path / "a.obj", tmp_path)
    assert download.file_name == "a.obj"
    assert b"".join(download.chunks) == (tmp_path / "a.obj").read_bytes()


def test_hidden_files_and_files_outside_the_library_are_not_served(tmp_path):
    library = tmp_path / "library"
    textures = ["../outside.png", tmp_path / "outside.png", "link.png", ".hidden/a.png"]
    materials = "".join(f"newmtl m{i}\nmap_Kd {name}\n" for i, name in enumerate(textures))
    _write_files(tmp_path, {"outside.png": "private"})
    _write_files(
        library,
        {"a.obj": f"mtllib a.mtl\n{_TRIANGLE_OBJ}", "a.mtl": materials, ".hidden/a.png": "private"},
    )
    (library / "link.png").symlink_to(tmp_path / "outside.png")
    download = downloads.prepare_asset_download(library / "a.obj", library)
    assert _read_archive(download).keys() == {"a.obj", "a.mtl"}
    dependencies = downloads.describe_dependencies(library / "a.obj", library)
    assert dependencies.included == ["a.mtl"] and dependencies.excluded >= 2
