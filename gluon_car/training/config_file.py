"""Options of `train` from a YAML, JSON or TOML file, or from another run's settings."""

import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.base.options import OptionField, get_option_fields, validate_options
from gluon_car.training.config import create_config
from gluon_car.training.options import TrainingOptions
from gluon_car.training.run_directory import SETTINGS_FILE_NAME

_PARSERS: dict[str, Callable[[str], Any]] = {".json": json.loads, ".toml": tomllib.loads}


def merge_config_file(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options in the file `options["config"]`, overridden by the non-None `options`.

    Raises UserError if the file is missing or invalid.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if "config" not in given:
        return given
    path = Path(given.pop("config")).expanduser()
    path = path / SETTINGS_FILE_NAME if path.is_dir() else path
    require(
        path.is_file(),
        t"{Option('config')} must be a file or a run directory, but {path} does not exist",
    )
    try:
        document = _PARSERS.get(path.suffix.lower(), yaml.safe_load)(path.read_text("utf-8-sig"))
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be parsed: {error}") from error
    require(
        isinstance(document, dict),
        f"{path} must map option names to values, as in `views: 20`, got {type(document).__name__}",
    )
    try:
        if isinstance(document.get("settings"), dict):
            return _convert_run_settings(document, given) | given
        return _convert_options(document) | given
    except UserError as error:
        raise UserError(t"{path}: {error.message}", error.remediation) from error


def _convert_options(document: dict[Any, Any]) -> dict[str, Any]:
    """Return the validated options in `document`, whose keys are Python keywords or CLI flags."""
    fields, options = get_option_fields(TrainingOptions), {}
    aliases = {field.flag.alias: name for name, field in fields.items()}
    for key, value in document.items():
        name = str(key).lstrip("-").replace("-", "_")
        name = aliases.get(f"--{name}", name)
        if name.removeprefix("no_") != name and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        require(
            name != "config",
            f"nested config files are not supported, got {key}: {value!r}",
            "copy that file's options into this one",
        )
        options[name] = _convert_value(fields[name], value) if name in fields else value
    return validate_options(TrainingOptions, options)


def _convert_value(field: OptionField, value: Any) -> Any:
    def convert_scalar(scalar: Any) -> Any:
        if field.value_type in (int, float) and isinstance(scalar, str):  # YAML reads 1e-3 as text
            try:
                return field.value_type(scalar)
            except ValueError:
                return scalar
        return str(scalar) if field.value_type is str and type(scalar) is int else scalar

    if value is None or not field.is_list:
        return convert_scalar(value)
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    return list(map(convert_scalar, value if isinstance(value, list) else [value]))


def _convert_run_settings(document: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that reproduce the run whose parsed `settings.json` is `document`.

    Settings equal to their defaults are omitted, so that they do not apply to another `model`.
    """
    settings, fields = document["settings"], get_option_fields(TrainingOptions)
    options = dict(document.get("inputs", {}))
    require(
        "inputs" in document or given.keys() & {"data", "labels"},
        "the run's settings have no `inputs` section, so its dataset is unknown",
        t"pass {Option('data')} too",
    )
    if given.keys() & {"data", "labels"}:
        options = {name: options[name] for name in options.keys() - {"data", "labels", "perturbed"}}
    explicit_names = ("recipe", "model", "views", "epochs", "micro_batch")
    options |= {name: settings[name] for name in explicit_names if name in settings}
    defaults = json.loads(json.dumps(create_config(**options).get_settings()))
    return options | {
        name: value
        for name, value in settings.items()
        if name in fields and value != defaults.get(name)
    }
