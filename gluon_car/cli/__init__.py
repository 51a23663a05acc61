"""The command-line interface. A command parses flags, calls the Python API and prints the result.

Commands import their implementation lazily, so that `--help` does not load NumPy.
"""

import atexit
import gc
import signal
import sys
from typing import NoReturn

import click

from gluon_car import __version__
from gluon_car.base.errors import UserError
from gluon_car.base.messages import Interface, set_default_interface
from gluon_car.cli import (
    cleanup,
    diagnostics,
    duplicates,
    evaluate,
    index,
    label,
    models,
    predict,
    render,
    search,
    serve,
    train,
)

_COMMAND_MODULES = (
    cleanup, diagnostics, duplicates, evaluate, index, label, models, predict, render, search,
    serve, train,
)  # fmt: skip
_INTERRUPTED_EXIT_CODE = 130


@click.group(
    commands=[command for module in _COMMAND_MODULES for command in module.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def gluon_car() -> None:
    """Multi-view 3D shape classification, retrieval and search with CAR-Net."""


def main(command_name: str | None = None) -> None:
    """Run the CLI on `sys.argv`, and report expected errors without a traceback.

    The scripts in tools/ pass `command_name` to run a single subcommand.
    """
    # Imports allocate millions of objects. Garbage collection during imports and at exit would
    # take 20% of a short command's run time.
    gc.set_threshold(100_000)
    # Triton, which PyTorch imports, reports frozen objects as leaks.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    set_default_interface(Interface.CLI)
    command = gluon_car.commands[command_name] if command_name else gluon_car
    try:
        command.main(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        _exit_with_message(
            "Interrupted. Run the same command to resume training or indexing.",
            _INTERRUPTED_EXIT_CODE,
        )
    except UserError as error:
        _exit_with_message(f"Error: {error}")
    except OSError as error:
        filename_prefix = f"{error.filename}: " if error.filename else ""
        _exit_with_message(f"Error: {filename_prefix}{error.strerror or error}")
    except RuntimeError as error:
        if type(error).__name__ != "MXNetError":  # matched by name to avoid importing MXNet
            raise
        last_line = str(error).strip().splitlines()[-1]
        _exit_with_message(
            f"Error: MXNet failed: {last_line}\nIf it ran out of memory, lower --micro-batch."
        )
    except MemoryError:
        _exit_with_message("Error: out of memory; use a smaller --image-size or fewer --views")


def _exit_with_message(message: str, exit_code: int = 1) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(exit_code)
