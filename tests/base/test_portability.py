"""Behavior that differs on Windows and macOS. tests/smoke runs on those systems."""

import ctypes
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gluon_car.base import cuda
from gluon_car.base.paths import get_canonical_path
from gluon_car.base.shell import join_command


@pytest.mark.parametrize(
    ("argument", "expected_for_cmd", "expected_for_powershell"),
    [
        (r"C:\Modèles\a.stl", r"C:\Modèles\a.stl", r"C:\Modèles\a.stl"),
        (r"C:\R&D (old)", r'"C:\R&D (old)"', r'"C:\R&D (old)"'),
        ("D:\\my parts\\", r'"D:\my parts\\"', r'"D:\my parts\\"'),
        ("Bob's $5 kit", '"Bob\'s $5 kit"', "'Bob''s $5 kit'"),
        ("%OS%", '""^%"OS"^%""', "'%OS%'"),
        ('2" & up', '"2"" & up"', "'2\" & up'"),
        ("", '""', '""'),
    ],
)
def test_arguments_are_quoted_for_cmd_and_powershell(
    argument, expected_for_cmd, expected_for_powershell
):
    assert join_command(["run", argument], "cmd") == f"run {expected_for_cmd}"
    assert join_command(["run", argument], "powershell") == f"run {expected_for_powershell}"


def test_powershell_calls_a_quoted_program():
    assert join_command([r"C:\a b\python.exe"], "powershell") == r'& "C:\a b\python.exe"'


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text(" a'\"$`%&;\\*é\n", max_size=8))
def test_posix_shell_passes_arguments_unchanged(argument):
    command = join_command(["printf", "%s", argument])
    assert subprocess.check_output(command, shell=True).decode() == argument


def test_canonical_path_has_the_stored_spelling(tmp_path, monkeypatch):
    stored_path = tmp_path / "Modèles" / "Kit"
    stored_path.mkdir(parents=True)
    typed_path = tmp_path / unicodedata.normalize("NFD", "modÈles") / "KIT" / "New"
    assert get_canonical_path(typed_path) == typed_path  # another directory on this disk

    def lstat_ignoring_case(path):
        return os.lstat(tmp_path if path.name != "New" else path)

    monkeypatch.setattr(Path, "lstat", lstat_ignoring_case)
    assert get_canonical_path(typed_path) == stored_path / "New"


def test_windows_loads_nvcuda(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", str)
        assert cuda._load_driver() == "nvcuda.dll"


def test_child_exits_with_a_killed_process_that_is_not_its_direct_parent():
    with subprocess.Popen(["sleep", "60"]) as parent:
        script = (
            "import time; from gluon_car.base.processes import exit_with_parent; "
            f"exit_with_parent({parent.pid}); time.sleep(0.3); print(flush=True); time.sleep(60)"
        )
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline() == b"\n"
            parent.kill()
            assert child.wait(30) == 1
            assert psutil.Process(parent.pid).status() == psutil.STATUS_ZOMBIE
