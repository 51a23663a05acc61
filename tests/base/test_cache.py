"""Cache eviction, leases, and the fallback for a read-only cache directory."""

import os
import shutil
import subprocess
import sys

import pytest

from gluon_car.base import cache
from tests.support.helpers import REPOSITORY_ROOT, invoke_cli, run_python, start_process


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GLUON_CAR_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_zero_bytes(path, byte_count, age_seconds=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(byte_count))
    os.utime(path, (1e9 - age_seconds, 1e9 - age_seconds))
    return path


def test_clear_keeps_leased_entries_and_user_files(cache_directory):
    user_files = [
        write_zero_bytes(cache_directory / name, 10)
        for name in ("imagenet/resnet18.safetensors", "models/mine.onnx", "data/mine/a.off")
    ]
    unleased, leased = (
        write_zero_bytes(cache_directory / "views" / (digit * 32) / "ab/entry", 100)
        for digit in "01"
    )
    code = (
        "from gluon_car.base import cache; cache.acquire_cache_path('views', '1' * 32);"
        "print(); input()"
    )
    lease_holder = start_process([sys.executable, "-u", "-c", code], stdin=subprocess.PIPE)
    lease_holder.stdout.readline()
    usages = invoke_cli("cache", "--json")["kinds"]
    assert {usage["kind"]: usage["bytes"] for usage in usages} == {"views": 200, "imagenet": 10}
    assert invoke_cli("cache", "--clear", "--json")["freed"] == 100
    assert leased.exists() and not unleased.exists()
    lease_holder.kill()
    lease_holder.communicate()
    assert "imported weights" in invoke_cli("cache", "--clear")
    assert not leased.exists() and all(path.exists() for path in user_files)


def test_shared_hub_blobs_are_counted_and_evicted_with_their_last_referrer(cache_directory):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    hub_directory = cache_directory / "huggingface"
    for age, (name, digit) in enumerate([("new", "1"), ("old", "1"), ("own", "2"), ("gone", "3")]):
        path = write_zero_bytes(hub_directory / f"models--a--{name}/blobs/etag", 100_000)
        publish_blob_to_shared_store(
            blob_path=str(path), xet_hash=digit * 64, cache_dir=hub_directory, expected_size=100_000
        )
        assert path.is_symlink()
        os.utime(path.parents[1], (1e9 - age, 1e9 - age))
    shutil.rmtree(hub_directory / "models--a--gone")

    assert cache.measure_usage()[0].bytes == pytest.approx(300_000, abs=1000)
    assert cache.evict_lru_entries(250_000) == 100_000  # the blob that has no referrer
    assert cache.evict_lru_entries(100_150) == pytest.approx(100_000, abs=1000)
    assert [path.name for path in hub_directory.glob("models--*")] == ["models--a--new"]
    assert (hub_directory / "models--a--new/blobs/etag").stat().st_size == 100_000
    assert cache.evict_lru_entries(0) == pytest.approx(100_000, abs=1000)
    assert cache.measure_size(hub_directory) < 1000 and not cache.measure_usage()


def test_other_users_cannot_read_previews_or_the_default_cache(cache_directory, monkeypatch):
    assert cache.get_or_create_bytes("previews", 0, lambda: b"mesh") == b"mesh"
    assert (cache_directory / "previews").stat().st_mode & 0o077 == 0
    monkeypatch.delenv("GLUON_CAR_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    assert cache.get_writable_root() == cache_directory / "gluon-car"
    assert cache.get_writable_root().stat().st_mode & 0o077 == 0


def test_process_exit_evicts_oldest_entries_down_to_size_limit(cache_directory):
    entries = [
        write_zero_bytes(cache_directory / "compiled" / (str(age) * 32), 400, age)
        for age in range(3)
    ]
    code = (
        "from gluon_car.base import cache;"
        "cache.get_or_create_bytes('models', 0, lambda: bytes(400))"
    )
    run_python(code, env={"GLUON_CAR_CACHE_GB": "1e-6"})
    assert [path.exists() for path in entries] == [True, False, False]
    assert len(list((cache_directory / "models").iterdir())) == 1


def test_kernels_are_cached_privately_when_install_and_home_are_read_only(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "from gluon_car.base.jit import jit\n@jit()\ndef double(value):\n    return 2 * value\n"
    )
    # A regular file where a directory is expected is unwritable even for root.
    unwritable_path = write_zero_bytes(tmp_path / "__pycache__", 0)
    (tmp_path / "tmp").mkdir()
    env = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(unwritable_path)) | {
        "GLUON_CAR_HOME": "",
        "TMPDIR": str(tmp_path / "tmp"),
        "PYTHONPATH": f"{REPOSITORY_ROOT}:{tmp_path}",
    }
    code = "from kernel import double; print(double(2), sum(double.stats.cache_hits.values()))"
    assert [run_python(code, env=env) for _ in range(2)] == ["4 0\n", "4 1\n"]
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "tmp").iterdir()] == [0o700]
