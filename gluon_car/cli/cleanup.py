"""The `cleanup` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gluon_car.cli import options
from gluon_car.cli.output import format_command_line, print_json, print_table

if TYPE_CHECKING:
    from gluon_car.library.cleanup.results import CleanupResult


@click.command()
@options.index_option
@click.option("--apply", is_flag=True, help="Move the files, or continue an interrupted cleanup.")
@click.option("--undo", is_flag=True, help="Restore the files and labels of the last --apply.")
@options.json_option
def cleanup(index_directory: Path, apply: bool, undo: bool, as_json: bool) -> None:
    """Move redundant copies to a trash directory in the library. With no flag, print the plan."""
    from gluon_car.api import cleanup as api

    result = api.cleanup(index_directory, apply=apply, undo=undo)
    if as_json:
        print_json(result.to_json())
    else:
        _print_result(result, index_directory)
    if result.failed:
        click.echo(f"Error: {len(result.failed):,} files were not moved.", err=True)
        sys.exit(1)


def _print_result(result: CleanupResult, index_directory: Path) -> None:
    if result.moves:
        rows = [
            [move.path, move.keeper or "-", move.reason, f"{move.bytes:,}"] for move in result.moves
        ]
        print_table([["path", "keeper", "reason", "bytes"], *rows], left_column_count=3)
    for heading, files in (("stays", result.kept), ("not moved", result.failed)):
        if files:
            print_table([[heading, "cause"], *([file.path, file.cause] for file in files)], 2)

    def echo_command(text: str, flag: str) -> None:
        click.echo(f"{text}:\n  {format_command_line('cleanup', '--index', index_directory, flag)}")

    total = f"{len(result.moves):,} files ({result.bytes:,} bytes)"
    if result.action == "undo":
        click.echo(f"Restored {total} in {result.library}.")
    elif result.interrupted:
        echo_command(f"A cleanup was interrupted, with {total} left. To continue it", "--apply")
        echo_command("To undo it", "--undo")
    elif not result.moves:
        click.echo("No file was moved." if result.failed else "There is nothing to move.")
    elif result.action == "plan":
        echo_command(f"Nothing has changed. To move {total} to {result.trash}", "--apply")
    else:
        echo_command(f"Moved {total} to {result.trash}. To restore them", "--undo")


COMMANDS = (cleanup,)
