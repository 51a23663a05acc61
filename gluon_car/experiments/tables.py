"""Load table specifications from `tables.yaml`, or from a user's file in the same format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gluon_car.base.errors import UserError, require
from gluon_car.evaluation.retrieval_metrics import METRIC_NAMES

_BUILT_IN_TABLES_PATH = Path(__file__).with_name("tables.yaml")

TWO_STAGE_METRICS = tuple(
    f"{average}_{name}" for average in ("micro", "macro") for name in METRIC_NAMES
)
SCORE_METRICS = (
    "accuracy", "class_accuracy", "map", "map_unit_length", *TWO_STAGE_METRICS, "noisy_accuracy",
)  # fmt: skip
# Each is the ratio of an absolute metric to that of the table's first row.
RELATIVE_METRICS = {"relative_time": "seconds", "relative_training_time": "training_seconds"}
COST_METRICS = ("megabytes", *RELATIVE_METRICS, *RELATIVE_METRICS.values())


@dataclass(frozen=True)
class RowSpec:
    """One model variant. The field names are YAML keys."""

    name: str
    flags: dict[str, Any] = field(default_factory=dict)  # options for `train`
    paper: dict[str, dict[str, float]] = field(default_factory=dict)  # by metric, then by dataset
    # Which quarter of the classes to use, from 0, if the dataset lacks the classes in `flags`
    quarter: int | None = None


@dataclass(frozen=True)
class TableSpec:
    """The rows and metrics of one table. The field names are YAML keys."""

    title: str
    rows: list[RowSpec]
    measures: list[str] = field(default_factory=lambda: ["accuracy"])
    chart: bool = False  # also plot the first metric, with one bar per row


def load_tables(path: Path = _BUILT_IN_TABLES_PATH) -> dict[str, TableSpec]:
    """Return the tables in the YAML file at `path`, by name. Raises UserError if it is invalid."""
    try:
        return {
            name: TableSpec(**table | {"rows": [RowSpec(**row) for row in table["rows"]]})
            for name, table in yaml.safe_load(path.read_bytes()).items()
        }
    except (yaml.YAMLError, TypeError, LookupError, AttributeError) as error:
        raise UserError(
            f"{path} is not a valid table file: expected YAML that maps each table's name to its "
            f"`title` and `rows` ({error})"
        ) from error


def resolve_table(name_or_path: str) -> tuple[str, TableSpec]:
    """Return the name and the specification of the table `name_or_path`.

    `name_or_path` is the name of a built-in table, or a YAML file with exactly one table. Raises
    UserError if the table is unknown or invalid.
    """
    if Path(name_or_path).is_file():
        tables = load_tables(Path(name_or_path))
        require(len(tables) == 1, f"{name_or_path} must contain 1 table, got {len(tables)}")
        (name,) = tables
    else:
        tables, name = load_tables(), name_or_path.lower()
        require(
            name in tables,
            f"table must be a YAML file or one of {', '.join(tables)}, got {name_or_path!r}",
        )
    _validate_table(tables[name], name_or_path)
    return str(name), tables[name]


def _validate_table(table: TableSpec, source: str) -> None:
    known_metrics = (*SCORE_METRICS, *COST_METRICS)
    for metric in table.measures:
        require(
            metric in known_metrics,
            f"{source}: `measures` must be among {', '.join(known_metrics)}, got {metric!r}",
        )
    row_names = [row.name for row in table.rows]
    require(
        0 < len(row_names) == len(set(row_names)),
        f"{source}: `rows` must be non-empty, with unique names, got {row_names}",
    )
    require(
        table.measures, f"{source}: `measures` must list at least 1 metric, got {table.measures!r}"
    )
    require(
        not table.chart or table.measures[0] in SCORE_METRICS,
        f"{source}: with `chart`, the first of `measures` must be one of "
        f"{', '.join(SCORE_METRICS)}, got {table.measures[0]!r}",
    )
