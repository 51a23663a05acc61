"""The `label` command."""

from itertools import chain
from pathlib import Path

import click

from gluon_car.cli import options
from gluon_car.cli.index_access import open_nonempty_index, validate_report_path
from gluon_car.cli.output import format_command_line, print_json, print_table


@click.command()
@options.index_option
@click.option(
    "--examples", type=options.PATH, help="A directory with one subdirectory of shapes per class."
)
@click.option(
    "--classes",
    callback=options.make_list_parser(str),
    help="Class names in English, as in chair,table.",
)
@options.make_out_option("Also write a CSV file for `train --labels`.")
@options.json_option
@options.force_option
def label(
    index_directory: Path,
    examples: Path | None,
    classes: tuple[str, ...] | None,
    out: Path | None,
    as_json: bool,
    force: bool,
) -> None:
    """Predict labels for indexed shapes, from examples (few-shot) or class names (zero-shot)."""
    from gluon_car.library.label_csv import is_generated_label_csv, write_label_csv
    from gluon_car.library.label_prediction import list_example_files

    index = open_nonempty_index(index_directory)
    if out:
        example_paths = chain(*list_example_files(examples).values()) if examples else []
        validate_report_path(out, is_generated_label_csv, index, example_paths, force)
    labeled_shapes = index.label(classes or (), examples)
    if out:
        write_label_csv(out, labeled_shapes)
    if as_json:
        print_json([shape.to_json() for shape in labeled_shapes])
        return
    rows = [
        [shape.label or "-", f"{shape.probability:.2f}", shape.path] for shape in labeled_shapes
    ]
    print_table([["label", "probability", "path"], *rows], left_column_count=3)
    unlabeled_count = sum(shape.label is None for shape in labeled_shapes)
    click.echo(f"{len(labeled_shapes)} shapes; {unlabeled_count} match no class.")
    if out:
        train_command = format_command_line(
            "train", "--data", index.library, "--labels", out, "--recipe", "quick"
        )
        click.echo(f"Review and correct the labels in {out}. Next:\n  {train_command}")


COMMANDS = (label,)
