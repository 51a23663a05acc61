"""Helpers for loading, counting and writing test datasets."""

from collections import Counter

from PIL import Image

from gluon_car import ViewSettings
from gluon_car.data.loader import load_dataset
from gluon_car.data.selection import DatasetSource, Selection
from gluon_car.data.splits import split_by_geometry

SMALL_VIEW_SETTINGS = ViewSettings(3, 32)


def load_split_dataset(root, labels=None, **selection):
    """Load the dataset at `root` with `labels` and `selection`, split as in a new training run."""
    dataset = load_dataset(DatasetSource(root, labels), Selection(**selection))
    needs_split = dataset.has_automatic_split or "validation" in selection
    return split_by_geometry(dataset) if needs_split else dataset


def count_samples(dataset):
    """Return the number of samples in `dataset` for each (label, split)."""
    return Counter((sample.label, sample.split) for sample in dataset.samples)


def write_view_images(directory, pattern, view_numbers, size=(16, 16)):
    """Write a uniform image of `size` to `directory` for each of `view_numbers`.

    The file name is `pattern.format(view_number)`, and the gray level is 3 times the image's index.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for index, view_number in enumerate(view_numbers):
        Image.new("L", size, 3 * index).save(directory / pattern.format(view_number), quality=100)
