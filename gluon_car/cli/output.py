"""Formatting of command output: JSON, tables, metrics and suggested command lines."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gluon_car.base.errors import BadFileError, UserError, format_list
from gluon_car.base.shell import join_command

if TYPE_CHECKING:
    from gluon_car.evaluation.confidence_intervals import Interval

METRIC_DISPLAY_NAMES = {
    "accuracy": "accuracy",
    "class_accuracy": "class accuracy",
    "map": "mAP",
    "map_unit_length": "unit-length mAP",
}


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]], left_column_count: int = 1) -> None:
    """Print `rows`, with the first `left_column_count` columns left-aligned and the rest right."""
    from tabulate import tabulate

    if not rows:
        return
    cells = [[_escape_unprintable(str(cell)) for cell in row] for row in rows]
    alignments = ["left" if i < left_column_count else "right" for i in range(len(cells[0]))]
    click.echo(
        tabulate(
            cells,
            tablefmt="plain",
            colalign=alignments,
            disable_numparse=True,
            preserve_whitespace=True,
        )
    )


def _escape_unprintable(text: str) -> str:
    """Escape unprintable characters in `text`, which could move the cursor or add a table row."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage without the % sign, or "-" for None."""
    return "-" if fraction is None else f"{100 * fraction:.2f}"


def format_interval(interval: Interval | None, *, signed: bool = False) -> str:
    """Return `interval` as "LOW to HIGH" in percent, or "-" for None."""
    if not interval:
        return "-"
    return " to ".join(format(100 * bound, "+.2f" if signed else ".2f") for bound in interval)


def format_provenance(result: dict[str, Any]) -> str:
    """Return the precision and engine of `result`, as in "int8 on openvino"."""
    return f"{result['precision']} on {result['engine']}"


def print_leakage_warning(
    leaked_count: int | None, shape_count: int, accuracy_without_leakage: float | None = None
) -> None:
    """Print that `leaked_count` of `shape_count` shapes match training shapes, unless none do."""
    if not leaked_count:
        return
    message = f"{leaked_count} of these {shape_count} are training shapes or their near-duplicates"
    if accuracy_without_leakage is not None:
        message += f"; accuracy without them is {format_percent(accuracy_without_leakage)}%"
    click.echo(f"{message}.")


def format_command_line(*arguments: object) -> str:
    """Return a shell command that runs gluon-car with `arguments` and this process's launcher."""
    script = Path(sys.argv[0])
    if Path(sys.prefix) == Path.cwd() / ".venv" and Path("uv.lock").exists():
        launcher = ["uv", "run", "gluon-car"]
    elif script.parent.name == "tools" or script.name == "__main__.py":
        launcher = ["python", "-m", "gluon_car"]
    else:
        launcher = ["gluon-car"]
    return join_command([*launcher, *arguments])


def raise_file_errors(errors: Sequence[BadFileError]) -> None:
    """Raise one UserError that lists `errors`, if any. Call after processing the valid files."""
    if errors:
        noun = "file" if len(errors) == 1 else "files"
        raise UserError(f"{len(errors)} {noun} could not be processed:{format_list(errors)}")
