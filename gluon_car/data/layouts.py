"""Labels and splits from a dataset's layout: directory names, HDF5 labels or SHREC17 IDs."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

from gluon_car.base.concurrency import capture_file_errors
from gluon_car.base.errors import BadFileError, UserError, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.generated_directories import GeneratedOutputFilter
from gluon_car.data.named_datasets import get_scanobjectnn_classes
from gluon_car.data.samples import Sample
from gluon_car.data.shrec17_labels import SPLIT_NAMES, read_labels


def parse_shrec17_id(sample: Sample) -> str | None:
    """Return the last six-digit number in `sample.name`, as in `model_000772.obj`, or None."""
    ids = re.findall(r"(?<![0-9])[0-9]{6}(?![0-9])", sample.name)
    return ids[-1] if ids else None


def skip_wrapper_directories(root: Path, output_filter: GeneratedOutputFilter) -> Path:
    """Return the dataset root, descending from `root` while there is exactly one subdirectory.

    Stops above a split directory, and above a class directory: one that has no subdirectories, or
    only split directories that have none.
    """
    list_directories = output_filter.list_user_directories
    while len(directories := list_directories(root)) == 1 and not any(root.glob("all.csv*")):
        children = list_directories(directories[0])
        is_class = all(
            child.name.lower() in SPLIT_NAMES and not list_directories(child) for child in children
        )
        if is_class or directories[0].name.lower() in SPLIT_NAMES:
            break
        root = directories[0]
    return root


def _find_split_depth(directory_names: list[list[str]]) -> int | None:
    """Return the path depth of the split directories, or None if there are none.

    `directory_names` has one list per sample: the directories from the dataset root to its file. A
    class can also be named `train`, so a depth qualifies only if it covers most samples or has more
    than one split name.
    """
    matches = [
        (depth, name.lower())
        for names in directory_names
        for depth, name in enumerate(names)
        if name.lower() in SPLIT_NAMES
    ]
    for split_depth, count in Counter(depth for depth, _ in matches).most_common(1):
        split_names = {name for depth, name in matches if depth == split_depth}
        if 2 * count > len(directory_names) or len(split_names) > 1:
            return split_depth
    return None


def label_from_directories(dataset: Dataset, output_filter: GeneratedOutputFilter) -> None:
    """Set the label, sublabel and split of each sample in `dataset` from its directory names.

    Empty classes, and shapes outside any class directory, are appended to `dataset.errors`.
    """
    # macOS stores file names in NFD.
    directory_names = [
        unicodedata.normalize("NFC", sample.name).split("/")[:-1] for sample in dataset.samples
    ]
    depth, labeled_samples = _find_split_depth(directory_names), []
    for sample, names in zip(dataset.samples, directory_names, strict=True):
        has_split = depth is not None and depth < len(names) and names[depth].lower() in SPLIT_NAMES
        split = SPLIT_NAMES[names.pop(depth or 0).lower()] if has_split else ""
        if names:
            subcategory = [name for name in names[1:2] if not name.lower().endswith(".zip")]
            sublabel = "/".join([names[0], *subcategory])
            labeled_samples.append(replace(sample, label=names[0], sublabel=sublabel, split=split))
        elif sample.path.suffix.lower() not in (".txt", ".csv") and not sample.images:
            # Text files and images at this level are assumed to be documentation.
            cause = "not inside a class directory, expected a path such as chair/train/a.off"
            dataset.errors.append(BadFileError(sample, cause))
    require(
        labeled_samples,
        f"dataset {dataset.root} has no class directories, expected a layout such as "
        "chair/train/a.off",
    )
    dataset.samples = labeled_samples

    labels = {sample.label for sample in labeled_samples}
    for top_level in output_filter.list_user_directories(dataset.root):
        is_split = depth == 0 and top_level.name.lower() in SPLIT_NAMES
        for directory in (
            output_filter.list_user_directories(top_level) if is_split else [top_level]
        ):
            name = unicodedata.normalize("NFC", directory.name)
            is_selected = name in (dataset.selection.classes or [name])
            if is_selected and name not in labels:
                cause = "class directory contains no shapes, expected at least 1"
                dataset.errors.append(BadFileError(directory, cause))


def label_from_hdf5(dataset: Dataset) -> None:
    """Set the label and the split of each sample in `dataset`, a dataset of HDF5 files.

    The label is the row's class index, or its name if the class names are known. The split is read
    from the file name. Rows without a valid class index are moved to `dataset.errors`.
    """
    names_path = next(dataset.root.rglob("shape_names.txt"), None)
    listed_names = names_path.read_text("utf-8-sig", "replace").split() if names_path else []
    labeled_samples = []
    for sample in dataset.samples:
        class_names = listed_names or get_scanobjectnn_classes(sample.path)
        if not sample.label or (class_names and not 0 <= int(sample.label) < len(class_names)):
            # An unreadable file also has no label, and its read error is more informative.
            result = capture_file_errors(Sample.read_shape)(sample)
            cause = (
                f"class index must be from 0 to {len(class_names) - 1}, got {sample.label}"
                if sample.label
                else "the HDF5 file has no label for this row, expected an integer class index"
            )
            error = result if isinstance(result, BadFileError) else BadFileError(sample, cause)
            dataset.errors.append(error)
            continue
        label = class_names[int(sample.label)] if class_names else sample.label
        tokens = re.findall("[a-z]+", sample.name.lower())
        split = next((SPLIT_NAMES[token] for token in reversed(tokens) if token in SPLIT_NAMES), "")
        labeled_samples.append(replace(sample, label=label, sublabel=label, split=split))
    dataset.samples = labeled_samples


def label_from_shrec17_csv(dataset: Dataset, csv_path: Path, perturbed: bool) -> None:
    """Label and split `dataset` by joining each sample's six-digit ID to a row of `csv_path`.

    Keeps the perturbed shapes if `perturbed` is true, and otherwise the normal ones. Raises
    UserError if two files have the same ID, or if no ID has a row.
    """
    labels = read_labels(csv_path)
    other_variant = "_normal" if perturbed else "_perturbed"
    samples = [sample for sample in dataset.samples if other_variant not in sample.name]
    require(
        samples,
        f"dataset {dataset.name} has only {other_variant} shapes, expected "
        f"{'_perturbed' if perturbed else '_normal'} shapes",
        t"{'omit' if perturbed else 'pass'} {Option('perturbed', True)}",
    )
    samples_by_id: dict[str, Sample] = {}
    for sample in samples:
        shape_id = parse_shrec17_id(sample)
        if shape_id in labels:
            if shape_id in samples_by_id:
                raise UserError(
                    f"{samples_by_id[shape_id]} and {sample} have the same ID {shape_id}, "
                    "expected 1 file per ID",
                    "remove one of them",
                )
            label = labels[shape_id]
            samples_by_id[shape_id] = replace(
                sample,
                up="y",
                label=label.category,
                sublabel=f"{label.category}/{label.subcategory}",
                split=label.split,
            )
    require(
        samples_by_id,
        f"no file name in {dataset.name} has a six-digit ID from {csv_path}, "
        "expected names such as model_000772.obj",
    )
    if skipped_count := len(samples) - len(samples_by_id):
        print_notice(f"Skipped {skipped_count} shapes that have no row in {csv_path}.")
    missing_counts = Counter(
        label.split for shape_id, label in labels.items() if shape_id not in samples_by_id
    )
    if missing_counts:
        summary = ", ".join(f"{count} {split}" for split, count in missing_counts.items())
        print_notice(f"Rows of {csv_path} that have no file: {summary}.")
    dataset.samples, dataset.shrec17_labels = list(samples_by_id.values()), csv_path
