"""The `duplicates` and `compare` commands."""

from pathlib import Path
from typing import Any

import click

from gluon_car.base.errors import format_list, require
from gluon_car.cli import options
from gluon_car.cli.index_access import validate_report_path
from gluon_car.cli.output import format_command_line, print_json, print_table

_MAX_LISTED_ERRORS = 10


@click.command()
@click.option("--related", is_flag=True, help="Include scaled and mirrored shapes.")
@click.option(
    "--similar", is_flag=True, help="Include revisions of a part. They are never freeable."
)
@click.option("--within", type=float, help="Maximum `search` distance of a group member.")
@options.index_query_options
@click.option("--csv", type=options.PATH, help="Also write a CSV file with one row per member.")
@options.force_option
def duplicates(
    index_directory: Path,
    html: Path | None,
    csv: Path | None,
    as_json: bool,
    force: bool,
    **flags: Any,
) -> None:
    """Find groups of geometrically verified duplicates in an index. No file is deleted."""
    from gluon_car.api import comparison
    from gluon_car.base.atomic_write import write_csv
    from gluon_car.library.index import Index
    from gluon_car.reports.duplicates import (
        format_summary,
        generate_csv_rows,
        is_duplicates_csv,
        is_duplicates_page,
        write_duplicates_page,
    )

    index = Index(index_directory)
    if html and csv:
        require(
            html.resolve() != csv.resolve(), f"--html and --csv must differ, but both are {csv}"
        )
    for path, is_generated_output in ((html, is_duplicates_page), (csv, is_duplicates_csv)):
        if path:
            validate_report_path(path, is_generated_output, index, [], force)
    report = comparison.duplicates(index, **flags)
    if html:
        write_duplicates_page(html, report, index.get_thumbnail)
    if csv:
        write_csv(csv, generate_csv_rows(report))
    if as_json:
        print_json([[member.to_json() for member in group] for group in report.groups])
    else:
        for group in report.groups:
            rows = [
                [
                    member.relation or "keep",
                    f"{member.deviation:.2g}",
                    member.path,
                    "; ".join(member.notes),
                ]
                for member in group
            ]
            print_table([["relation", "deviation", "path", ""], *rows], left_column_count=4)
            click.echo()
        click.echo(format_summary(report))
    if report.unchecked:
        update_command = format_command_line("index", index.library, "--out", index_directory)
        click.echo(
            f"Unchecked files, excluded from all groups: {len(report.unchecked):,}, including"
            f"{format_list(report.unchecked[:_MAX_LISTED_ERRORS])}\n"
            f"Update the index with: {update_command}",
            err=True,
        )


@click.command()
@click.argument("first_path", metavar="A", type=options.PATH)
@click.argument("second_path", metavar="B", type=options.PATH)
@click.option("--html", type=options.PATH, help="Also write an overlay, colored by distance.")
@options.json_option
@options.force_option
def compare(
    first_path: Path, second_path: Path, html: Path | None, as_json: bool, force: bool
) -> None:
    """Register B to A, and report it as identical, remeshed, scaled, mirrored or different."""
    from gluon_car.api import comparison

    result = comparison.compare(first_path, second_path, html=html, force=force)
    if as_json:
        print_json(result.to_json())
    else:
        click.echo(result.format_summary())


COMMANDS = (duplicates, compare)
