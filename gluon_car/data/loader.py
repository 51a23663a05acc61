"""Loading of a labeled dataset from a `DatasetSource`. Automatic splits are in `splits`."""

from pathlib import Path

from gluon_car.base.errors import format_list, require
from gluon_car.base.messages import Option
from gluon_car.data.dataset import Dataset
from gluon_car.data.generated_directories import GeneratedOutputFilter
from gluon_car.data.label_csv import label_from_csv
from gluon_car.data.layouts import (
    label_from_directories,
    label_from_hdf5,
    label_from_shrec17_csv,
    skip_wrapper_directories,
)
from gluon_car.data.named_datasets import BUILT_IN_NAME, resolve_dataset_directory
from gluon_car.data.samples import find_samples
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.data.shrec17_labels import is_shrec17
from gluon_car.data.split_lists import apply_split_lists, find_split_lists
from gluon_car.data.spreadsheets import Spreadsheet


def load_dataset(
    source: DatasetSource, selection: Selection, output_directory: Path | None = None
) -> Dataset:
    """Return the labeled samples of `source`, restricted to the classes in `selection`.

    If the dataset defines no split, every sample is in `train`. `output_directory` is never treated
    as a class. Raises UserError if there are no labeled shapes, or only some shapes have a split.
    """
    labels_path = Path(source.labels).expanduser() if source.labels else None
    if labels_path and source.data is None:
        directory = labels_path.parent
    else:
        directory = resolve_dataset_directory(source.data)
    spreadsheet = Spreadsheet(labels_path) if labels_path else None
    if spreadsheet and not is_shrec17(spreadsheet):
        name = spreadsheet.path.stem if source.data is None else directory.resolve().name
        dataset = Dataset(name, directory, [], selection)
        label_from_csv(dataset, spreadsheet, report_unlisted=source.data is not None)
    else:
        dataset = _load_directory(directory, labels_path, source, selection, output_directory)
    _filter_classes(dataset)
    return _initialize_splits(dataset)


def _load_directory(
    directory: Path,
    labels_path: Path | None,
    source: DatasetSource,
    selection: Selection,
    output_directory: Path | None,
) -> Dataset:
    output_filter = GeneratedOutputFilter(directory, output_directory)
    root = skip_wrapper_directories(directory, output_filter)
    labels_path = labels_path or min(root.glob("all.csv*"), default=None)
    split_lists = find_split_lists(dict.fromkeys([root, directory]))
    samples = find_samples(
        root,
        ignored_name=labels_path.name if labels_path else "",
        ignored_paths={path for lists in split_lists for path in lists},
    )
    samples = [sample for sample in samples if not output_filter.is_generated_csv(sample.path)]
    require(
        samples,
        f"dataset {root} contains no meshes, point clouds or numbered views, "
        "expected at least 1 shape",
    )
    name = BUILT_IN_NAME if source.is_built_in() else root.resolve().name
    wrapper_prefix = "".join(f"{part}/" for part in root.relative_to(directory).parts)
    dataset = Dataset(name, root, samples, selection, wrapper_prefix=wrapper_prefix)
    if labels_path:
        label_from_shrec17_csv(dataset, labels_path, source.perturbed)
    elif all(sample.row is not None for sample in samples):
        label_from_hdf5(dataset)
    else:
        label_from_directories(dataset, output_filter)
        apply_split_lists(dataset, split_lists)
    return dataset


def _filter_classes(dataset: Dataset) -> None:
    if selected := set(dataset.selection.classes):
        available = sorted({sample.label for sample in dataset.samples})
        unknown = ", ".join(sorted(selected - set(available)))
        require(
            not unknown,
            t"{Option('classes')}: dataset {dataset.name} has no class {unknown}, expected any of "
            t"{', '.join(available)}",
        )
        dataset.samples = [sample for sample in dataset.samples if sample.label in selected]


def _initialize_splits(dataset: Dataset) -> Dataset:
    """Return `dataset` with its own splits, or with every sample in `train` if it defines none.

    Raises UserError if only some samples have a split, or if the `validation` option is set
    although `dataset` has a val split.
    """
    unassigned = [sample for sample in dataset.samples if not sample.split]
    if len(unassigned) == len(dataset.samples):
        dataset.has_automatic_split = True
        return dataset.with_splits(["train"] * len(unassigned))
    require(
        not unassigned,
        f"{len(unassigned)} of {len(dataset.samples)} shapes are not in a train, val or test "
        f"split:{format_list(unassigned[:10])}",
        "assign a split to every shape, or to none",
    )
    require(
        not (dataset.selection.validation and dataset.get_split("val")),
        t"{Option('validation', dataset.selection.validation)} does not apply to dataset "
        t"{dataset.name}, which already has a val split",
        t"omit {Option('validation')}",
    )
    return dataset
