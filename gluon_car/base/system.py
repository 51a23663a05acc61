"""Platform support: native imports, allocator settings and CPU feature detection."""

import ctypes
import importlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from gluon_car.base.errors import UserError

SYSTEM_INSTALL_COMMANDS = (
    "Debian or Ubuntu: apt-get update && apt-get install -y libgomp1 libquadmath0 libgl1 "
    "libglib2.0-0\n  Fedora: dnf install -y libgomp libquadmath mesa-libGL glib2"
)
_M_ARENA_MAX = -8  # from malloc.h
_SYSTEM_LIBRARY_PATTERN = re.compile(r"lib(gomp|quadmath|GL|g[a-z]+-2\.0|xcb|X11)\.so[.\d]*")


def import_native(name: str) -> ModuleType:
    """Import the module `name`. A missing system library raises UserError with install commands."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        if match := _SYSTEM_LIBRARY_PATTERN.search(str(error)):
            raise UserError(
                f"{name} needs the system library {match[0]}, which cannot be loaded",
                f"install it with:\n  {SYSTEM_INSTALL_COMMANDS}",
            ) from error
        raise


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Make importing the module `name` raise ImportError within the block."""
    previous_module = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        if previous_module is not None:
            sys.modules[name] = previous_module


def limit_malloc_arenas() -> None:
    """Limit glibc to one malloc arena, because each per-thread arena retains its peak size."""
    if has_glibc():
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def get_isa_limit() -> str:
    """Return oneDNN's instruction set limit from the environment, or "" if there is none."""
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def is_bfloat16_allowed() -> bool:
    """Return whether oneDNN's instruction set limit permits bfloat16 instructions."""
    return bool(re.search("^$|ALL|DEFAULT|BF16|FP16|AMX|AVX10", get_isa_limit()))


def read_cpu_flags() -> set[str]:
    """Return the CPU's feature flags from /proc/cpuinfo, or an empty set on other systems."""
    path = Path("/proc/cpuinfo")
    match = (
        re.search(r"^(?:flags|Features)\s*:(.*)", path.read_text(), re.M) if path.exists() else None
    )
    return set(match[1].split()) if match else set()


def has_glibc() -> bool:
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def release_free_memory() -> None:
    """Return freed heap memory to the system. glibc otherwise keeps each thread's peak."""
    if has_glibc():
        ctypes.CDLL(None).malloc_trim(0)
