"""Names that released programs and files rely on. Names may be added, and never removed."""

import inspect
import json
import lzma
import pkgutil
from annotationlib import Format
from importlib import import_module
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from fastapi import FastAPI

import gluon_car
import gluon_car.cli
from gluon_car.store.model_file import read_model

STORED = Path(__file__).with_name("stored")
RELEASED_NAMES = json.loads((STORED / "public_names.json").read_text())


def get_command_group():
    return next(x for x in vars(gluon_car.cli).values() if isinstance(x, click.Group))


def list_cli_options(command=None, prefix=""):
    command = command or get_command_group()
    names = [
        f"{prefix}{flag}"
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for flag in parameter.opts + parameter.secondary_opts
    ]
    for name, subcommand in getattr(command, "commands", {}).items():
        names += [f"{prefix}{name}", *list_cli_options(subcommand, f"{prefix}{name} ")]
    return names


def list_python_keywords():
    members = {name: getattr(gluon_car, name) for name in RELEASED_NAMES["python members"]}
    for owner, methods in RELEASED_NAMES["python methods"].items():
        members |= {f"{owner}.{name}": getattr(members[owner], name) for name in methods}
    return [
        f"{name}({keyword})"
        for name, member in members.items()
        if callable(member) and name != "UserError"
        for keyword in inspect.signature(member, annotation_format=Format.STRING).parameters
    ]


def list_http_names():
    """Return each route, and each of its parameters and JSON keys."""
    routes, app = import_module("gluon_car.server.routes"), FastAPI()
    for module in pkgutil.iter_modules(routes.__path__, f"{routes.__name__}."):
        app.include_router(import_module(module.name).router)
    specification = app.openapi()

    def list_schema_keys(schema):
        if isinstance(schema, list):
            return [key for member in schema for key in list_schema_keys(member)]
        if not isinstance(schema, dict):
            return []
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            return list_schema_keys(specification["components"]["schemas"][name])
        return [*schema.get("properties", ()), *list_schema_keys(list(schema.values()))]

    return [
        f"{method} {path} {name}".strip()
        for path, operations in specification["paths"].items()
        for method, operation in operations.items()
        for name in [
            "",
            *(f"?{parameter['name']}" for parameter in operation.get("parameters", ())),
            *list_schema_keys([operation.get("requestBody"), operation["responses"].get("200")]),
        ]
    ]


def list_json_keys(value, prefix):
    if isinstance(value, list):
        return [key for member in value for key in list_json_keys(member, prefix)]
    members = value.items() if isinstance(value, dict) else ()
    return [prefix, *(x for key, item in members for x in list_json_keys(item, f"{prefix}.{key}"))]


def list_cli_json_keys(directory):
    source = STORED / "1-indexes/library"
    for class_name in ("chair", "table"):
        (directory / "shapes" / class_name).mkdir(parents=True)
        for copy_name in ("a.off", "b.off"):
            content = (source / f"{class_name}.off").read_bytes()
            (directory / "shapes" / class_name / copy_name).write_bytes(content)
    shapes, index, chair = directory / "shapes", directory / "index", source / "chair.off"
    model = ["--params", "modelnet10", "--precision", "float32"]
    keys = []
    for arguments in (
        ["classify", chair, "--up", "z", *model],
        ["evaluate", "--data", shapes, "--split", "all", *model],
        ["retrieval", "--data", shapes, "--split", "all", "--out", directory / "scores", *model],
        ["compare", chair, chair],
        ["index", shapes, "--out", index, "--params", "modelnet10", "--no-words"],
        ["search", chair, "--index", index],
        ["duplicates", "--index", index],
    ):
        result = CliRunner().invoke(
            get_command_group(), [*map(str, arguments), "--json"], catch_exceptions=False
        )
        keys += list_json_keys(json.loads(result.stdout), arguments[0])
    return keys


@pytest.mark.parametrize(
    ("kind", "list_names"),
    [("cli", list_cli_options), ("python", list_python_keywords), ("http", list_http_names)],
)
def test_released_interface_names_exist(kind, list_names):
    assert set(RELEASED_NAMES[kind]) - set(list_names()) == set()


def test_released_json_keys_exist(tmp_path):
    assert set(RELEASED_NAMES["json"]) - set(list_cli_json_keys(tmp_path)) == set()


def test_model_identity_is_stable(tmp_path):
    """An index refers to its model by this hash."""
    path = tmp_path / "model.safetensors"
    path.write_bytes(lzma.decompress((STORED / "1/whole/model.safetensors.xz").read_bytes()))
    assert read_model(path).identity == RELEASED_NAMES["model identity"]
