"""The `index` command."""

from pathlib import Path
from typing import Any

import click

from gluon_car.base.errors import format_list
from gluon_car.cli import options
from gluon_car.cli.output import format_command_line, print_json
from gluon_car.library.constants import POSES


@click.command()
@click.argument("library", type=options.PATH)
@options.make_out_option("The index directory, outside LIBRARY.", required=True)
@options.make_params_option("Embed with a trained model instead of ImageNet features")
@options.make_choice_option(
    "--pose", POSES, "Rotate shapes to a canonical pose, or not. [standard; keep with --params]"
)
@options.make_boolean_option(
    "words",
    "Enable text and image queries; SigLIP is an 815 MB download. [on; off with --params]",
)
@click.option("--prune", is_flag=True, help="Remove any number of missing or unreadable files.")
@click.option(
    "--list-unsupported", is_flag=True, help="List the files in unsupported formats by path."
)
@click.option("--device", default="cpu", show_default=True, help="cpu, gpu0, gpu1, ...")
@click.option("--scheduler", metavar="ADDRESS", help="Extract features on this Dask cluster.")
@options.json_option
def index(library: Path, out: Path, as_json: bool, list_unsupported: bool, **flags: Any) -> None:
    """Build or update the search index of a directory of shapes."""
    from gluon_car.api.library import build_index

    result = build_index(library, out, **flags)
    unsupported_files = result.passed_over
    if result.skipped:
        click.echo(f"Skipped:{format_list(result.skipped)}", err=True)
    if unsupported_files:
        click.echo(unsupported_files.format_summary(), err=True)
        if not list_unsupported:
            click.echo("Add --list-unsupported to list them by path.", err=True)
    if result.missing:
        click.echo(
            f"{result.missing:,} indexed files are missing from {library}, and remain in the "
            "index; check that it is mounted, or pass --prune to remove them.",
            err=True,
        )
    unsupported_paths = list(map(str, unsupported_files.paths)) if list_unsupported else []
    if as_json:
        errors = list(map(str, result.skipped))
        report = vars(result) | {"skipped": errors, "passed_over": unsupported_files.counts}
        print_json(report | ({"unsupported": unsupported_paths} if list_unsupported else {}))
        return
    if unsupported_paths:
        click.echo(f"Unsupported:{format_list(unsupported_paths)}")
    example_queries = [["FILE"]]
    if "siglip" in result.encoders:
        example_queries.append(["--text", "office chair"])
    next_commands = [
        format_command_line("search", *query, "--index", out, "--html", "matches.html")
        for query in example_queries
    ]
    click.echo(
        f"{result.shapes} shapes are indexed: {result.described} newly embedded "
        f"({result.precision}), {result.removed} removed, {len(result.skipped)} skipped, "
        f"{unsupported_files.counts.total()} unsupported files. Next:{format_list(next_commands)}"
    )


COMMANDS = (index,)
