"""The `serve` command as a process: background indexing, SIGKILL, restart and SIGINT."""

import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.support.helpers import start_cli_process, wait_for_process
from tests.support.serving import create_client, snapshot_directory, wait_until


@contextmanager
def run_serve_process(library, data_directory):
    """Run `serve` on `library` with `data_directory`, and yield the process and an API client."""
    environment = {"GLUON_CAR_DATA": str(data_directory)}
    process = start_cli_process("serve", library, "--port", 0, "--no-words", env=environment)
    try:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), process.stderr.read()
        with create_client(url) as client:
            yield process, client
    finally:
        process.kill()


def get_update_status(client):
    return client.get_json("/status")["activity"]


def wait_until_indexed(client, *expected_names):
    wait_until(
        lambda: (
            get_update_status(client)["stage"] == "Watching"
            and client.list_shapes().keys() == set(expected_names)
        )
    )


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_annotations_persist_after_sigkill_index_rebuild_and_renames(served_directories, tmp_path):
    library, data_directory = tmp_path / "library", tmp_path / "data"
    library.mkdir()
    with run_serve_process(library, data_directory) as (process, client):
        wait_until_indexed(client)
        assert not get_update_status(client)["problem"]
        for source, name in (("chair/0", "chair"), ("parts/brick", "a"), ("parts/brick", "bb")):
            shutil.copy(served_directories.library / f"{source}.off", library / f"{name}.off")
        wait_until_indexed(client, "chair.off", "a.off", "bb.off")
        (match,) = client.get_json("/search", text="chair")["matches"]  # by name, without SigLIP
        assert match["path"].endswith("chair.off") and match["matched"] == ["name"]
        client.wait_for_duplicates()
        client.send_json("PUT", "/duplicates/keeper", key=client.get_key("bb.off"))
        client.set_label("seat", "chair.off")
        original_key = client.get_key("chair.off")
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
        wait_for_process(process)
    assert children
    wait_until(lambda: all(map(has_exited, children)), timeout_seconds=20)

    (index_directory,) = data_directory.glob("libraries/*/index")
    shutil.rmtree(index_directory)
    (library / "chair.off").rename(library / "stool.off")
    (library / "bb.off").rename(library / "cc.off")
    library_snapshot = snapshot_directory(library)
    with run_serve_process(library, data_directory) as (process, client):
        wait_until_indexed(client, "stool.off", "a.off", "cc.off")
        assert client.get_labels() == {"stool.off": "seat"}
        assert client.get_json(f"/shapes/{original_key}")["shape"]["name"] == "stool.off"
        assert client.wait_for_duplicates()["groups"][0]["chosen"] == client.get_key("cc.off")
        assert client.post("/undo").json()["name"] == "label chair.off as seat"
        assert not client.get_labels()
        process.send_signal(signal.SIGINT)
        assert wait_for_process(process)[0] == 0
    assert snapshot_directory(library) == library_snapshot
