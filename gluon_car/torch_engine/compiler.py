"""Detection of the compilers and headers that `torch.compile` requires."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path


def has_compiler(device_type: str) -> bool:
    """Return whether kernels for `device_type`, "cpu" or "cuda", can be built and loaded."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return False
    if device_type == "cuda":  # Triton builds its launchers in C
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        return importlib.util.find_spec("triton") is not None and any(map(shutil.which, compilers))
    return (
        shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
        is not None
    )
