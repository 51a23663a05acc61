"""The `render` command."""

from pathlib import Path
from typing import Any

import click

from gluon_car.cli import options
from gluon_car.cli.output import raise_file_errors
from gluon_car.rendering.settings import ViewSettings


@click.command()
@click.argument("paths", nargs=-1, required=True, type=options.PATH)
@options.view_options
@options.make_out_option("The output directory for <name>_001.png, ...", required=True)
@options.force_option
def render(paths: tuple[Path, ...], out: Path, force: bool, **flags: Any) -> None:
    """Render the views of each file, or of every shape in a directory."""
    from gluon_car.data.view_export import render_files

    settings = ViewSettings(**{name: value for name, value in flags.items() if value is not None})
    result = render_files(paths, out, settings, force)
    click.echo(f"Rendered {settings.views} views of each of {result.shapes} shapes to {out}.")
    raise_file_errors(result.problems)


COMMANDS = (render,)
