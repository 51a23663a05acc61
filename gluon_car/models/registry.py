"""The registry of user-defined blocks, view poolings and backbones, and plugin loading."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.store.architecture import BACKBONES, MODELS, VIEW_POOLINGS, Architecture

type Factory = Callable[..., Any]

_BUILT_IN_NAMES = {"model": MODELS, "view_pooling": VIEW_POOLINGS, "backbone": BACKBONES}
_factories: dict[str, dict[str, Factory]] = {option: {} for option in _BUILT_IN_NAMES}


def register_block[F: Factory](name: str) -> Callable[[F], F]:
    """Return a decorator that makes a block available as the option `model=name`.

    The block replaces CAR. The decorated class or function is called with the channel count C and
    the view count M, and must return a HybridBlock whose input and output are (B M, C, H, W).
    """
    return _create_decorator("model", name)


def register_view_pooling[F: Factory](name: str) -> Callable[[F], F]:
    """Return a decorator that makes a pooling available as the option `view_pooling=name`.

    The decorated class or function is called with the channel count C and the view count M, and
    must return a HybridBlock that maps (B, M, C) to (B, C).
    """
    return _create_decorator("view_pooling", name)


def register_backbone[F: Factory](name: str) -> Callable[[F], F]:
    """Return a decorator that makes a network available as the option `backbone=name`.

    The decorated function is called with the keyword `pretrained`, and must return a network that
    has a HybridSequential `features`, or the attributes of GluonCV's `ResNetV1b`.
    """
    return _create_decorator("backbone", name)


def _create_decorator[F: Factory](option_name: str, name: str) -> Callable[[F], F]:
    require(
        isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name),
        f"a registered name must consist of letters, digits, '_', '.' and '-', got {name!r}",
    )
    require(
        name not in _BUILT_IN_NAMES[option_name],
        f"cannot register {name!r}: it is the name of a built-in {option_name}",
        f"choose a name other than {', '.join(_BUILT_IN_NAMES[option_name])}",
    )

    def register_factory(factory: F) -> F:
        _factories[option_name][name] = factory
        return factory

    return register_factory


def is_registered(option_name: str, name: str) -> bool:
    return name in _factories[option_name]


def has_registered_part(architecture: Architecture) -> bool:
    return any(is_registered(option, getattr(architecture, option)) for option in _factories)


def get_factory(option_name: str, name: str) -> Factory:
    """Return the factory registered as `name` for `option_name`. Raises UserError if unknown."""
    names = ", ".join([*_BUILT_IN_NAMES[option_name], *_factories[option_name]])
    names += ", or a classifier in GluonCV's model zoo" if option_name == "backbone" else ""
    require(
        is_registered(option_name, name),
        t"{Option(option_name)} must be one of {names}, got {name!r}",
        t"if a module registers it, pass that module in {Option('plugins')}",
    )
    return _factories[option_name][name]


def validate_names(architecture: Architecture) -> None:
    """Raise UserError if the block or the view pooling of `architecture` is unknown."""
    for option_name in ("model", "view_pooling"):
        name = getattr(architecture, option_name)
        if name not in (None, *_BUILT_IN_NAMES[option_name]):
            get_factory(option_name, name)


def import_plugins(references: Iterable[str]) -> None:
    """Import each module name or `.py` path in `references`, once.

    Raises UserError if one does not exist. An error inside the user's module keeps its traceback.
    """
    for reference in references:
        path = find_plugin_file(reference)
        if path is None:
            names = reference.split(".")
            require(
                not reference.endswith(".py")
                and all(map(str.isidentifier, names))
                and importlib.util.find_spec(names[0]),
                t"{Option('plugins')} must name Python files or modules, got {reference!r}",
            )
            importlib.import_module(reference)
        elif (module_name := f"gluon_car_plugin:{path}") not in sys.modules:
            specification: Any = importlib.util.spec_from_file_location(module_name, path)
            module = sys.modules[module_name] = importlib.util.module_from_spec(specification)
            try:
                specification.loader.exec_module(module)
            except BaseException:
                del sys.modules[module_name]
                raise


def find_plugin_file(reference: str) -> Path | None:
    """Return the absolute path of the file `reference` or `reference.py`, if there is one."""
    path = Path(reference.removesuffix(".py") + ".py").expanduser()
    return path.resolve() if path.is_file() else None
