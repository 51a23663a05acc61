"""The Numba decorator that all compiled kernels use."""

from collections.abc import Callable
from typing import Any

import numba

from gluon_car.base.cache import acquire_cache_path


def jit[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return `numba.njit(**options)` with disk caching enabled and the GIL released."""
    options["no_cfunc_wrapper"] = (
        True  # no kernel is called from C, and the wrapper compiles slowly
    )
    compile_function = numba.njit(cache=True, nogil=True, **options)

    def compile_with_cache(function: F) -> F:
        try:
            return compile_function(function)
        except RuntimeError:  # neither __pycache__ nor the user's cache directory is writable
            config: Any = numba.config
            previous_directory = config.CACHE_DIR
            config.CACHE_DIR = str(acquire_cache_path("numba", "kernels"))
            try:
                return compile_function(function)
            finally:
                config.CACHE_DIR = previous_directory

    return compile_with_cache
