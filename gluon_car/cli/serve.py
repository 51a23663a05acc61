"""The `serve` command."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from gluon_car.cli import options


@click.command()
@click.argument("library", type=options.PATH, required=False)
@click.option("--index", type=options.PATH, help="The index directory. [in the data directory]")
@click.option(
    "--port", type=int, metavar="N", help="0 selects any free port. [8642, or the next free one]"
)
@click.option("--host", default="127.0.0.1", help="The address to listen on. [127.0.0.1]")
@click.option(
    "--allow-host",
    "allow_hosts",
    multiple=True,
    metavar="NAME",
    help="Also accept requests for this host name.",
)
@options.make_params_option("A trained model for the Classify page")
@options.make_boolean_option(
    "words", "Enable text and image queries; SigLIP is an 815 MB download. [on]"
)
@click.option("--watch/--no-watch", default=True, help="Update the index when files change. [on]")
@click.option("--allow-cleanup", is_flag=True, help="Let the page apply and undo a cleanup.")
@options.make_boolean_option("open", "Open the page in a browser. [on in a desktop terminal]")
def serve(library: Path | None, index: Path | None, open: bool | None, **flags: Any) -> None:
    """Serve a web app to browse, search and label a directory of shapes."""
    from gluon_car.server import runner

    open_browser = _is_desktop_terminal() if open is None else open
    runner.serve(library, index, open_browser=open_browser, **flags)


def _is_desktop_terminal() -> bool:
    """Return whether stdout is a terminal in a graphical session.

    Without a display, `webbrowser` would start a text-mode browser in this terminal.
    """
    has_display = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
    return bool(has_display) and sys.stdout.isatty()


COMMANDS = (serve,)
