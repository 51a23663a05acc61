"""Opening of an index and validation of report paths, for the commands that read an index."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from gluon_car.base.atomic_write import OutputPredicate, validate_output_path
from gluon_car.base.errors import require

if TYPE_CHECKING:
    from gluon_car.library.index import Index


def open_nonempty_index(index_directory: Path) -> Index:
    """Open the index in `index_directory`. Raises UserError if it contains no shapes."""
    from gluon_car.library.index import Index

    index = Index(index_directory)
    require(
        len(index),
        f"the index in {index_directory} contains no shapes, expected at least one",
        "run `gluon-car index` to completion",
    )
    return index


def validate_report_path(
    report_path: Path,
    is_generated_output: OutputPredicate,
    index: Index,
    input_paths: Iterable[Path],
    force: bool,
) -> None:
    """Raise UserError if `report_path` exists and must not be overwritten.

    `input_paths`, the files of `index` and the indexed shapes are never overwritten. Any other
    file is overwritten only if `is_generated_output` accepts it or `force` is true.
    """
    from gluon_car.shapes.file_access import get_disk_path

    if not report_path.exists():
        return
    library_directory = index.library
    indexed_paths = [library_directory / entry.name for entry in index.list_entries()]
    protected_paths = [*index.folder.iterdir(), *map(get_disk_path, [*input_paths, *indexed_paths])]
    validate_output_path(report_path, is_generated_output, protected_paths, force)
