"""Options, each declared once as an annotated dataclass field.

    epochs: Annotated[int, Flag("Passes over the training shapes.")] = 60

That field defines the command-line flag, the Python keyword and the stored setting.
"""

import difflib
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from gluon_car.base.errors import UserError, require

_ACCEPTED_TYPES: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    bool: numbers.Integral,
}


@dataclass(frozen=True)
class Flag:
    """The command-line metadata of an option."""

    help: str
    choices: tuple[str, ...] = ()
    metavar: str | None = None
    alias: str | None = None  # an alternative flag name
    negatable: bool = True  # whether a boolean flag also has a --no- form


@dataclass(frozen=True)
class OptionField:
    flag: Flag
    value_type: type  # bool, int, float, str or Path; the element type if `is_list`
    is_list: bool


def format_flag(name: str) -> str:
    """Return the command-line flag for the field `name`: `image_size` gives `--image-size`."""
    return "--" + name.replace("_", "-")


@functools.cache
def get_option_fields(settings_class: Any) -> dict[str, OptionField]:
    """Return the fields of the dataclass `settings_class` that are annotated with a `Flag`."""
    option_fields, hints = {}, get_type_hints(settings_class, include_extras=True)
    for name in (field.name for field in fields(settings_class)):
        if get_origin(hints[name]) is Annotated:
            hint, flag = get_args(hints[name])
            # Values of a union type are converted to its first member.
            primary_type = hint if get_origin(hint) is Sequence else (*get_args(hint), hint)[0]
            is_list = get_origin(primary_type) is Sequence
            value_type = get_args(primary_type)[0] if is_list else primary_type
            option_fields[name] = OptionField(flag, value_type, is_list)
    return option_fields


def select_options(settings_class: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `options` that `settings_class` declares."""
    return {name: options[name] for name in get_option_fields(settings_class) if name in options}


def validate_options(settings_class: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` converted to their declared types, omitting None, which means the default.

    Raises UserError for an unknown name or a value of the wrong type.
    """
    option_fields, values = get_option_fields(settings_class), {}
    for name, value in options.items():
        if name not in option_fields:
            matches = difflib.get_close_matches(name, option_fields, 1)
            raise UserError(f"unknown option: {name}", f"use {matches[0]}" if matches else None)
        if value is None:
            continue
        value_type = option_fields[name].value_type
        if option_fields[name].is_list:
            require(isinstance(value, list | tuple), f"{name} must be a list, got {value!r}")
            values[name] = tuple(_convert_value(value_type, name, element) for element in value)
        else:
            values[name] = _convert_value(value_type, name, value)
    return values


def _convert_value(value_type: type, name: str, value: Any) -> Any:
    require(
        isinstance(value, _ACCEPTED_TYPES.get(value_type, str | Path)),
        f"{name} must be of type {value_type.__name__}, got {value!r}",
    )
    return Path(value).expanduser() if value_type is Path else value_type(value)


def add_option_keywords[**P, R](
    settings_class: Callable[P, Any],
) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Return a decorator that lists `settings_class`'s options in a `**options` signature.

    Editors and `help` then show them as keyword-only parameters.
    """

    def set_signature(function: Callable[..., R]) -> Callable[P, R]:
        hints, signature = get_type_hints(settings_class), inspect.signature(function)
        annotations = {name: hints[name] | None for name in get_option_fields(settings_class)}
        parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            for name, hint in annotations.items()
        ]
        function.__annotations__ = annotations | {"return": signature.return_annotation}
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return set_signature
