"""The `train` and `reproduce` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gluon_car.base.errors import format_list
from gluon_car.base.options import format_flag
from gluon_car.cli import options
from gluon_car.cli.output import (
    METRIC_DISPLAY_NAMES,
    format_command_line,
    format_interval,
    format_percent,
    print_json,
    print_leakage_warning,
    print_table,
)
from gluon_car.training.options import TrainingOptions
from gluon_car.training.recipes import FIXED_RECIPES

if TYPE_CHECKING:
    from gluon_car.experiments.results import ReproductionResult, TableCell
    from gluon_car.training.result import TrainingResult


@click.command("train")
@options.make_dataclass_options(TrainingOptions)
@options.json_option
def train_model(as_json: bool, **flags: Any) -> None:
    """Train a model. Run the same command again to resume.

    An option with no [default] takes its value from the recipe.
    """
    from gluon_car.training.config_file import merge_config_file
    from gluon_car.training.train import train

    flags = merge_config_file(flags)
    result = train(**flags)
    if as_json:
        print_json(result.to_json() if result.run else {})
    elif result.run:
        _print_metrics(result)
        _print_next_commands(result, flags)


def _print_metrics(result: TrainingResult) -> None:
    from gluon_car.data.splits import MIN_CLASS_SIZE_FOR_TEST

    rows = [
        [
            split,
            metrics.shapes,
            *(format_percent(metrics[name]) for name in METRIC_DISPLAY_NAMES),
            format_interval(metrics.accuracy_interval),
        ]
        for split in ("val", "test")
        if (metrics := result.get(split)) and metrics.shapes
    ]
    if rows:
        print_table([["float32", "shapes", *METRIC_DISPLAY_NAMES.values(), "accuracy, 95%"], *rows])
    print_leakage_warning(result.test.twins, result.test.shapes, result.test.accuracy_without_twins)
    if not result.test.shapes:
        click.echo(
            "The test split is empty, so there are no test metrics. Test shapes come from test "
            "directories or, if there are no train directories, from classes of at least "
            f"{MIN_CLASS_SIZE_FOR_TEST} shapes."
        )


def _print_next_commands(result: TrainingResult, flags: dict[str, Any]) -> None:
    run_directory = Path(result.run)
    dataset_arguments = []
    for name in ("data", "labels"):
        if flags.get(name):
            dataset_arguments += [format_flag(name), flags[name]]
    dataset_arguments += [
        format_flag(name) for name in ("perturbed", "skip_bad") if flags.get(name)
    ]
    model_arguments = ["--params", run_directory]
    commands: list[list[object]] = []
    if result.test.shapes:
        commands.append(["evaluate", *model_arguments, *dataset_arguments])
    if result.test.map is not None:
        output_arguments = ["--out", run_directory / "retrieval"]
        commands.append(["retrieval", *model_arguments, *dataset_arguments, *output_arguments])
    commands += [
        ["classify", result.example, *model_arguments],
        ["visualize", result.example, *model_arguments, "--out", run_directory / "pictures"],
    ]
    command_lines = [format_command_line(*arguments) for arguments in commands]
    click.echo(f"\nThe model is in {run_directory}. Next:{format_list(command_lines)}")


@click.command()
@click.argument("table", required=False)
@options.dataset_options
@options.make_choice_option(
    "--recipe", FIXED_RECIPES, "The training recipe. [paper; quick for the built-in dataset]"
)
@click.option(
    "--seeds",
    callback=options.make_list_parser(int),
    default="0",
    help="Random seeds, as in 0,1,2. [0]",
)
@options.make_dataclass_options(
    TrainingOptions, "epochs", "image_size", "up", "imagenet", "skip_bad"
)
@options.make_dataclass_options(
    TrainingOptions,
    "plugins",
    "engine",
    "compile",
    "arithmetic",
    "devices",
    "micro_batch",
    "stem_cache",
)
@options.make_out_option("The parent directory of the runs. [runs/tables]", default="runs/tables")
@options.plot_format_option
@options.force_option
@options.json_option
def reproduce(table: str | None, as_json: bool, **flags: Any) -> None:
    """Train the missing rows of a paper's table, and print them beside the published results.

    With no TABLE, list the tables.
    """
    from gluon_car.experiments.tables import load_tables

    if table is None:
        titles = {name: definition.title for name, definition in load_tables().items()}
        if as_json:
            print_json(titles)
        else:
            print_table(list(titles.items()), left_column_count=2)
        return
    from gluon_car.experiments import runner

    result = runner.reproduce(table, **flags)
    if as_json:
        print_json(asdict(result)["rows"])
    else:
        _print_reproduction(result)


def _print_reproduction(result: ReproductionResult) -> None:
    header = ["row", "metric", "mean", "95% interval", "paired vs. row 1", "std", "paper"]
    rows = [
        [row.name if row.fitted else f"{row.name} (!)", metric_name, *_format_cell(cell)]
        for row in result.rows
        for metric_name, cell in row.measures.items()
    ]
    print_table([header, *rows], left_column_count=2)
    click.echo(
        f"\nLast epoch, test split, float32; micro-batch size {result.micro_batch} and a "
        f"{'frozen' if result.frozen_stem else 'trained'} stem. Confidence intervals cover the "
        "sampling of test shapes; std is the standard deviation over seeds."
    )
    for row in result.rows:
        if not row.fitted:
            click.echo(
                f"(!) No result: {row.name} did not fit its training data "
                f"(training accuracy {format_percent(row.training_accuracy)}%)."
            )
    chart_clause = f", and its chart in {result.chart}" if result.chart else ""
    click.echo(f"The table is in {result.file}{chart_clause}.")


def _format_cell(cell: TableCell) -> list[str]:
    """Return `cell`'s mean, interval, paired difference, standard deviation and paper columns."""
    scale = 100 if cell.interval else 1  # sizes and times have no interval and are not percentages
    published = ", ".join(f"{dataset} {scale * value:.2f}" for dataset, value in cell.paper.items())
    difference = "-"
    if cell.difference is not None:
        difference_interval = format_interval(cell.difference_interval, signed=True)
        difference = f"{100 * cell.difference:+.2f} ({difference_interval})"
    standard_deviation = "-" if cell.spread is None else f"{scale * cell.spread:.2f}"
    return [
        f"{scale * cell.mean:.2f}",
        format_interval(cell.interval),
        difference,
        standard_deviation,
        published or "-",
    ]


COMMANDS = (train_model, reproduce)
