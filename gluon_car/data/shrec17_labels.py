"""SHREC17's label CSV: a category, a subcategory and a split for each six-digit shape ID."""

from dataclasses import dataclass
from pathlib import Path

from gluon_car.base.atomic_write import write_csv
from gluon_car.base.errors import UserError, require
from gluon_car.data.spreadsheets import Spreadsheet

COLUMNS = ("id", "synsetId", "subSynsetId", "split")
SPLIT_NAMES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


@dataclass(frozen=True)
class Shrec17Label:
    category: str
    subcategory: str
    split: str


def normalize_shrec17_id(text: str) -> str:
    """Return `text` zero-padded to six digits if it is numeric, since spreadsheets drop zeros."""
    return text.zfill(6) if text.isdecimal() else text


def parse_split_name(text: str, location: str) -> str:
    """Return train, val or test for the alias `text`, or raise UserError that cites `location`."""
    require(
        text.lower() in SPLIT_NAMES, f"{location}: split must be train, val or test, got {text!r}"
    )
    return SPLIT_NAMES[text.lower()]


def is_shrec17(spreadsheet: Spreadsheet) -> bool:
    """Return whether `spreadsheet` has SHREC17's `id` and `synsetId` columns."""
    return spreadsheet.read_rows_with_header({"synsetId": ["synsetid"], "id": ["id"]}) is not None


def read_labels(path: Path) -> dict[str, Shrec17Label]:
    """Return the labels in the SHREC17 CSV file at `path`, keyed by shape ID.

    The file's row order is preserved, because the contest's NDCG depends on it. Raises UserError
    for a missing column, an empty cell, conflicting rows or an empty file.
    """
    rows = Spreadsheet(path).read_rows_with_header({name: [name.lower()] for name in COLUMNS})
    if rows is None:
        raise UserError(
            f"label file {path} must have a header row with the columns {', '.join(COLUMNS)}"
        )
    labels: dict[str, Shrec17Label] = {}
    for location, row in rows:
        empty_columns = [name for name, cell in row.items() if not cell]
        require(
            not empty_columns,
            f"{location}: expected a value in column {', '.join(empty_columns)}, got an empty cell",
        )
        shape_id, category, subcategory, split = row.values()
        label = Shrec17Label(
            _normalize_synset_id(category),
            _normalize_synset_id(subcategory),
            parse_split_name(split, location),
        )
        first_label = labels.setdefault(normalize_shrec17_id(shape_id), label)
        require(
            first_label == label,
            f"{location}: ID {shape_id} has conflicting rows: expected {first_label.category}/"
            f"{first_label.subcategory} in split {first_label.split}, as in an earlier row, got "
            f"{label.category}/{label.subcategory} in split {label.split}",
            "remove one of the rows",
        )
    require(labels, f"label file {path} has no rows below its header, expected at least 1")
    return labels


def write_labels(path: Path, labels: dict[str, Shrec17Label], names: list[str]) -> None:
    """Write `labels` to `path` in SHREC17's CSV format, with `names` as the `modelId` column."""
    rows = [
        (shape_id, label.category, label.subcategory, label.split, name)
        for (shape_id, label), name in zip(labels.items(), names, strict=True)
    ]
    write_csv(path, [(*COLUMNS, "modelId"), *rows])


def _normalize_synset_id(text: str) -> str:
    return text.zfill(8) if text.isdecimal() else text
