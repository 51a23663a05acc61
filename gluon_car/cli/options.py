"""Click options that several commands share, and factories for them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gluon_car.base.options import OptionField, format_flag, get_option_fields
from gluon_car.data.selection import SPLITS, DatasetSource
from gluon_car.rendering.settings import ViewSettings
from gluon_car.reports import VECTOR_FORMATS
from gluon_car.runtime.constants import ENGINES, PRECISIONS

type Decorator = Callable[[Any], Any]
type ListParser = Callable[[click.Context, click.Parameter, str | None], tuple[Any, ...] | None]

PATH = click.Path(path_type=Path, readable=False)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds all of `decorators`, in this order in `--help`."""

    def apply_decorators(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def make_boolean_option(name: str, help_text: str) -> Decorator:
    """Return a `--name/--no-name` option, whose value is None if neither flag is given."""
    return click.option(f"--{name}/--no-{name}", default=None, help=help_text)


def make_choice_option(
    flag: str, choices: tuple[str, ...], help_text: str, **attributes: Any
) -> Decorator:
    """Return the option `flag`, which accepts one of `choices`, ignoring case."""
    choice_type = click.Choice(choices, case_sensitive=False)
    return click.option(flag, type=choice_type, help=help_text, **attributes)


def make_list_parser(element_type: type) -> ListParser:
    """Return a Click callback that parses `a,b,c` as a tuple of `element_type`, `none` as ()."""

    def parse_list(
        context: click.Context, parameter: click.Parameter, text: str | None
    ) -> tuple[Any, ...] | None:
        if text is None:
            return None
        tokens = [] if text == "none" else [token.strip() for token in text.split(",")]
        try:
            return tuple(element_type(token) for token in tokens if token)
        except ValueError:
            raise click.BadParameter(
                f"expected comma-separated {element_type.__name__} values, got {text!r}"
            ) from None

    return parse_list


def make_dataclass_options(settings_class: type, *field_names: str) -> Decorator:
    """Return the options for `field_names` of `settings_class`, by default for all its fields.

    The value of an omitted option is None.
    """
    fields = get_option_fields(settings_class)
    return combine_options(
        *(_make_field_option(name, fields[name]) for name in field_names or fields)
    )


def _make_field_option(name: str, field: OptionField) -> Decorator:
    flag, flag_name = field.flag, format_flag(name)
    if field.value_type is bool and flag.negatable:
        return make_boolean_option(flag_name.removeprefix("--"), flag.help)
    if flag.choices:
        return make_choice_option(flag_name, flag.choices, flag.help)
    attributes: dict[str, Any]
    if field.is_list:
        attributes = {"callback": make_list_parser(field.value_type)}
    elif field.value_type is bool:
        attributes = {"is_flag": True, "default": None}
    else:
        attributes = {"type": PATH if field.value_type is Path else field.value_type}
    aliases = [flag.alias] if flag.alias else []
    return click.option(
        flag_name, *aliases, name, help=flag.help, metavar=flag.metavar, **attributes
    )


def make_params_option(description: str = "The model", **attributes: Any) -> Decorator:
    """Return the `--params` option, with help text that starts with `description`."""
    sources = "a run directory, a model file, a URL, hf:owner/repository or a pretrained model name"
    return click.option("--params", metavar="P", help=f"{description}: {sources}.", **attributes)


def make_out_option(help_text: str, **attributes: Any) -> Decorator:
    """Return an `--out` path option with `help_text`. `attributes` go to `click.option`."""
    return click.option("--out", type=PATH, help=help_text, **attributes)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
force_option = click.option(
    "--force", is_flag=True, help="Overwrite files that this command did not generate."
)
skip_bad_option = click.option(
    "--skip-bad", is_flag=True, help="Skip invalid files, and record them in the result."
)
split_option = make_choice_option("--split", SPLITS, "The split to evaluate.", default="test")
up_axis_option = make_dataclass_options(ViewSettings, "up")
dataset_options = make_dataclass_options(DatasetSource)
view_options = make_dataclass_options(ViewSettings)
inference_options = combine_options(
    make_choice_option(
        "--engine",
        ENGINES,
        "auto: openvino on a CPU; onnxruntime or gluon on a GPU.",
        default="auto",
    ),
    make_choice_option(
        "--precision", ("auto", *PRECISIONS), "auto: the model's default.", default="auto"
    ),
    click.option("--device", "--devices", default="auto", help="One of auto, cpu, gpu0, ..."),
    up_axis_option,
)
index_option = click.option(
    "--index",
    "index_directory",
    type=PATH,
    required=True,
    help="The directory written by `index --out`.",
)
index_query_options = combine_options(
    index_option,
    click.option("--size-within", type=float, help="Maximum relative size difference: 0.2 is 20%."),
    click.option("--html", type=PATH, help="Also write an HTML report with thumbnails."),
    json_option,
)
plot_format_option = make_choice_option(
    "--plot-format", VECTOR_FORMATS, "Write each plot in this format too, beside its PNG."
)
