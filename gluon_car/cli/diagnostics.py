"""The `cache` and `doctor` commands."""

from dataclasses import asdict

import click

from gluon_car.base.errors import require
from gluon_car.cli import options
from gluon_car.cli.output import print_json, print_table


@click.command("cache")
@click.option("--clear", is_flag=True, help="Remove every entry that no running job is using.")
@options.json_option
def show_cache_usage(clear: bool, as_json: bool) -> None:
    """Show the cache's disk usage, by kind of entry."""
    from gluon_car.api.cache import cache

    report = cache(clear=clear)
    if as_json:
        print_json(asdict(report) | {"folder": str(report.folder)})
        return
    if clear:
        click.echo(f"Freed {report.freed / 1e6:,.0f} MB.")
    rows = [
        [usage.kind, usage.description, usage.entries, f"{usage.bytes / 1e6:,.1f}"]
        for usage in report.kinds
    ]
    if rows:
        print_table([["kind", "", "entries", "MB"], *rows], left_column_count=2)
    click.echo(
        f"{report.folder} uses {report.bytes / 1e9:.2f} GB. The limit is {report.cap / 1e9:g} GB; "
        "set GLUON_CAR_CACHE_GB to change it."
    )


@click.command()
@options.json_option
def doctor(as_json: bool) -> None:
    """Check the installation, and print a fix for each failed check."""
    from gluon_car.api.diagnostics import run_diagnostics

    results = list(run_diagnostics())
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        for result in results:
            status = "ok" if result.works else "BROKEN" if result.needed else "absent"
            click.echo(f"{status:7}{result.topic}: {result.detail}")
    failed_topics = [result.topic for result in results if result.needed and not result.works]
    require(not failed_topics, f"required checks failed: {', '.join(failed_topics)}")


COMMANDS = (show_cache_usage, doctor)
