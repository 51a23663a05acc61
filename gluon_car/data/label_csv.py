"""Reading of dataset labels from a CSV file with the columns `path` and `label`."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from gluon_car.base.errors import BadFileError, UserError, format_list, require
from gluon_car.base.messages import Option
from gluon_car.base.paths import get_natural_sort_key
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.relocation import relocate_paths, to_path_key
from gluon_car.data.samples import Sample, collect_samples, find_samples
from gluon_car.data.shrec17_labels import parse_split_name
from gluon_car.data.spreadsheets import Spreadsheet, SpreadsheetRow
from gluon_car.shapes.file_access import exists
from gluon_car.shapes.formats.registry import get_format

_COLUMN_ALIASES = {
    "path": ["path", "filepath", "file", "filename"],
    "label": ["label", "class", "category"],
}
# ANSI color codes, NUL padding and zero-width spaces.
_INVISIBLE_PATTERN = re.compile("\x1b\\[[0-9;]*m|[\x00\u200b\ufeff]")


def label_from_csv(dataset: Dataset, spreadsheet: Spreadsheet, report_unlisted: bool) -> None:
    """Set `dataset.samples` from `spreadsheet`, and append missing files to `dataset.errors`.

    A relative path is resolved against the dataset's root, then against the CSV file's directory.
    Absolute paths from the root's former location are relocated. `report_unlisted` prints the
    number of shapes under the root that have no row. Raises UserError if rows conflict, or if no
    row matches a shape.
    """
    csv_path = spreadsheet.path
    base_directories = list(dict.fromkeys([dataset.root, csv_path.parent]))
    samples_by_name: dict[str, Sample] = {}
    rows, unlabeled_count = _read_labeled_rows(spreadsheet)
    samples_by_path = _resolve_rows(rows, base_directories, csv_path)
    for location, row in rows:
        samples = samples_by_path[row["path"]]
        if not samples:
            searched = " or ".join(str(directory.absolute()) for directory in base_directories)
            cause = f"shape `{row['path']}` not found in {searched}"
            dataset.errors.append(BadFileError(location, cause))
        label = row["label"]
        split = parse_split_name(row["split"], location) if row.get("split") else ""
        for sample in samples:
            name = _get_relative_name(sample, dataset.root)
            first = samples_by_name.setdefault(
                name, replace(sample, name=name, label=label, split=split)
            )
            require(
                get_label_key(first.label) == get_label_key(label),
                f"{location}: {row['path']} has a different label in an earlier row: "
                f"expected {first.label!r}, got {label!r}",
                "remove one of the rows",
            )
            require(
                first.split == split,
                f"{location}: {row['path']} has a different split in an earlier row: "
                f"expected {first.split!r}, got {split!r}",
                "remove one of the rows",
            )
    require(
        samples_by_name,
        f"no row of {csv_path} labels an existing shape, expected at least 1"
        f"{format_list(dataset.errors[:3])}",
        t"if its paths are relative to another directory, pass that as {Option('data')}",
    )
    if unlabeled_count:
        print_notice(f"Skipped {unlabeled_count} rows of {csv_path} that have no label.")
    all_samples = find_samples(dataset.root, ignored_name=csv_path.name) if report_unlisted else []
    if unlisted := {sample.name for sample in all_samples} - samples_by_name.keys():
        print_notice(
            f"Skipped {len(unlisted)} shapes in {dataset.root} that have no label in {csv_path}."
        )
    # Sorted by name, so that reordering the rows does not change a training run.
    names = sorted(samples_by_name, key=get_natural_sort_key)
    dataset.samples = _merge_label_spellings([samples_by_name[name] for name in names])


def match_label_rows(
    spreadsheet: Spreadsheet, root: Path, names: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the label of each of `names` in `spreadsheet`, and the row paths that match no name.

    `names` are shape paths relative to `root`. Raises UserError if rows conflict or none matches.
    """
    rows, _ = _read_labeled_rows(spreadsheet)
    names_by_key = {to_path_key(path): name for name in names for path in (name, str(root / name))}
    paths = dict.fromkeys(row["path"] for _, row in rows)
    matches = {path: name for path in paths if (name := names_by_key.get(to_path_key(path)))}
    if len(matches) < len(paths) / 2:
        matches = relocate_paths(paths, names) | matches
    require(
        matches,
        f"no row of {spreadsheet.path} names a shape in the library {root}, expected at least 1"
        + format_list(list(paths)[:3]),
    )
    labels: dict[str, str] = {}
    for location, row in rows:
        if name := matches.get(row["path"]):
            require(
                get_label_key(labels.setdefault(name, row["label"])) == get_label_key(row["label"]),
                f"{location}: {row['path']} has a different label in an earlier row: "
                f"expected {labels[name]!r}, got {row['label']!r}",
                "remove one of the rows",
            )
    return labels, [path for path in paths if path not in matches]


def _read_labeled_rows(spreadsheet: Spreadsheet) -> tuple[list[SpreadsheetRow], int]:
    """Return the labeled rows of `spreadsheet`, with cleaned labels, and the unlabeled count."""
    rows = [
        (location, row | {"label": clean_label(row["label"])})
        for location, row in _read_rows(spreadsheet)
    ]
    labeled_rows = [(location, row) for location, row in rows if row["label"]]
    require(
        rows, f"label file {spreadsheet.path} has no rows below its header, expected at least 1"
    )
    require(
        labeled_rows,
        f"every label in {spreadsheet.path} is empty: the label column has no value in any of its "
        f"{len(rows):,} rows",
        "fill in the label column",
    )
    return labeled_rows, len(rows) - len(labeled_rows)


def _resolve_rows(
    rows: list[SpreadsheetRow], base_directories: list[Path], csv_path: Path
) -> dict[str, list[Sample]]:
    """Return the samples for the path of each of `rows`, resolved against `base_directories`.

    If more than half are missing absolute paths, they are relocated to `base_directories[0]`.
    """
    samples = {row["path"]: _resolve_samples(row["path"], base_directories) for _, row in rows}
    # A Windows path has a root under both conventions.
    missing_paths = [path for path in samples if not samples[path] and PureWindowsPath(path).root]
    if len(missing_paths) > len(samples) / 2:
        root = base_directories[0]
        names = (sample.name for sample in find_samples(root, ignored_name=csv_path.name))
        new_names = relocate_paths(missing_paths, names)
        samples |= {path: _resolve_samples(name, [root]) for path, name in new_names.items()}
        if new_names:
            print_notice(f"Found {len(new_names)} moved shapes of {csv_path} in {root}.")
    return samples


def _read_rows(spreadsheet: Spreadsheet) -> Iterator[SpreadsheetRow]:
    def is_data_row(cells: list[str]) -> bool:
        return len(list(filter(None, cells))) == 2 and get_format(Path(cells[0])) is not None

    rows = spreadsheet.read_rows_with_header(_COLUMN_ALIASES, ["split"])
    rows = rows or spreadsheet.read_rows_without_header(is_data_row, list(_COLUMN_ALIASES))
    if rows is None:
        raise UserError(
            f"label file {spreadsheet.path} must be saved as CSV, with a header row that has the "
            "columns path and label, or SHREC17's id, synsetId, subSynsetId and split"
        )
    return rows


def _resolve_samples(path_text: str, base_directories: list[Path]) -> list[Sample]:
    """Return the samples at `path_text`, which may have backslashes or be in Unicode NFC or NFD."""
    posix_text = path_text.replace("\\", "/")
    normalized = [unicodedata.normalize(form, posix_text) for form in ("NFC", "NFD")]
    for directory in base_directories if path_text else []:
        for candidate in dict.fromkeys([path_text, posix_text, *normalized]):
            # Path.expanduser would raise for a file named `~a.off`.
            samples = collect_samples([directory / os.path.expanduser(candidate)])  # noqa: PTH111
            if all(exists(sample.list_files()[0]) for sample in samples):
                return samples
    return []


def _get_relative_name(sample: Sample, root: Path) -> str:
    """Return the path of `sample`, relative to `root` if possible, without resolving symlinks."""
    path, root = Path(os.path.abspath(str(sample))), Path(os.path.abspath(root))  # noqa: PTH100
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def clean_label(text: str) -> str:
    """Return `text` in Unicode NFC, without invisible characters and with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_PATTERN.sub("", text)).split())


def get_label_key(label: str) -> str:
    """Return `label` case-folded and without a final period; a single character is unchanged."""
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".") if label[1:] else label


def _merge_label_spellings(samples: list[Sample]) -> list[Sample]:
    """Return `samples` with each label replaced by the most frequent spelling of its key."""
    counts_by_key: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        counts_by_key[get_label_key(sample.label)][sample.label] += 1
    canonical = {
        label: max(counts, key=counts.__getitem__)
        for counts in counts_by_key.values()
        for label in counts
    }
    if merges := [f"{label} as {target}" for label, target in canonical.items() if label != target]:
        print_notice(f"Reading the labels {', '.join(merges)}.")
    return [
        replace(sample, label=canonical[sample.label], sublabel=canonical[sample.label])
        for sample in samples
    ]
