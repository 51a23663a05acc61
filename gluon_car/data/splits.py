"""Stratified splits that keep near-duplicates together, and their recovery for evaluation."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gluon_car.base.hashing import compute_fingerprint
from gluon_car.data.dataset import Dataset
from gluon_car.data.near_duplicates import (
    compute_readable_mask,
    compute_signatures,
    group_near_duplicates,
    has_near_duplicate,
)
from gluon_car.data.samples import Sample
from gluon_car.data.signatures import SIGNATURE_LENGTH
from gluon_car.shapes.file_access import is_archive_member

TEST_FRACTION = 0.2
MIN_CLASS_SIZE_FOR_TEST = 10  # a smaller class needs all of its samples for training
_NO_SIGNATURES = np.empty((0, SIGNATURE_LENGTH), np.float32)
_VERSION_1_SUFFIXES = (
    ".off", ".obj", ".ply", ".stl", ".xyz", ".pts", ".txt", ".csv", ".npy", ".glb", ".gltf",
    ".3mf", ".step", ".stp", ".h5", ".hdf5",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class TrainingSignatures:
    """The signatures (N, SIGNATURE_LENGTH) of a model's training and validation shapes."""

    training: np.ndarray
    validation: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset, pretrained: Self | None = None) -> Self:
        """Return the train and val signatures of `dataset`, plus `pretrained.training` if given."""
        training = compute_split_signatures(dataset, "train")
        training = np.concatenate([pretrained.training if pretrained else _NO_SIGNATURES, training])
        return cls(np.unique(training, axis=0), compute_split_signatures(dataset, "val"))

    @classmethod
    def from_model_extras(cls, extras: Mapping[str, np.ndarray]) -> Self | None:
        """Return the signatures stored in a model's `extras`, or None for a version 1 model."""
        if "training_shapes" not in extras:
            return None
        return cls(extras["training_shapes"], extras.get("validation_shapes", _NO_SIGNATURES))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the non-empty arrays, under their keys in a model's extras."""
        arrays = {"training_shapes": self.training, "validation_shapes": self.validation}
        return {name: array for name, array in arrays.items() if len(array)}


def compute_split_signatures(dataset: Dataset, split: str = "all") -> np.ndarray:
    return compute_signatures(dataset.get_split(split), dataset.root)


def split_by_geometry(dataset: Dataset, pretrained: TrainingSignatures | None = None) -> Dataset:
    """Return `dataset` split for a new run, with each group of near-duplicates in one split.

    Unreadable samples, and those that the `pretrained` model was trained on, are never held out.
    """
    signatures = compute_split_signatures(dataset)
    references = pretrained.training if pretrained else _NO_SIGNATURES
    is_fixed = ~compute_readable_mask(signatures) | has_near_duplicate(signatures, references)
    groups = [group for group in group_near_duplicates(signatures) if not is_fixed[group].any()]
    return _assign_splits(dataset, groups, MIN_CLASS_SIZE_FOR_TEST)


def split_by_name(dataset: Dataset) -> Dataset:
    """Return `dataset` split by file name as in version 1, without formats added since then."""
    dataset = replace(dataset, samples=list(filter(is_readable_by_version_1, dataset.samples)))
    singletons = [[index] for index in range(len(dataset.samples))]
    return _assign_splits(dataset, singletons, min_class_size=0)


def is_readable_by_version_1(sample: Sample) -> bool:
    has_old_suffix = sample.path.suffix.lower() in _VERSION_1_SUFFIXES
    return bool(sample.images) or (has_old_suffix and not is_archive_member(sample.path))


def split_as_trained(dataset: Dataset, model_signatures: TrainingSignatures | None) -> Dataset:
    """Return `dataset` split for evaluating the model that stores `model_signatures`.

    In an automatic split, every shape that matches none of `model_signatures` is a test shape. A
    version 1 model has no signatures, so its split is recomputed from the file names.
    """
    if not (dataset.has_automatic_split or dataset.selection.validation):
        return dataset
    samples = dataset.samples
    defaults = ["test" if dataset.has_automatic_split else sample.split for sample in samples]
    if model_signatures is None:
        splits_by_name = {sample.name: sample.split for sample in split_by_name(dataset).samples}
        pairs = zip(samples, defaults, strict=True)
        return dataset.with_splits(
            [splits_by_name.get(sample.name, default) for sample, default in pairs]
        )
    signatures = compute_split_signatures(dataset)
    is_reassignable = np.array([sample.split == "train" for sample in samples])
    masks = [
        is_reassignable & has_near_duplicate(signatures, references)
        for references in (model_signatures.training, model_signatures.validation)
    ]
    return dataset.with_splits(np.select(masks, ["train", "val"], np.array(defaults)).tolist())


def find_split_leakage(dataset: Dataset) -> list[list[str]]:
    """Return the sample names of each near-duplicate group that spans splits of `dataset`."""
    index_groups = group_near_duplicates(compute_split_signatures(dataset))
    groups = ([dataset.samples[index] for index in indices] for indices in index_groups)
    return [
        [sample.name for sample in group]
        for group in groups
        if len({sample.split for sample in group}) > 1
    ]


def _assign_splits(dataset: Dataset, groups: list[list[int]], min_class_size: int) -> Dataset:
    if dataset.has_automatic_split:
        dataset = _move_to_split(dataset, groups, "test", TEST_FRACTION, min_class_size)
    if fraction := dataset.selection.validation:
        dataset = _move_to_split(dataset, groups, "val", fraction, min_class_size=0)
    return dataset


def _move_to_split(
    dataset: Dataset, groups: list[list[int]], split: str, fraction: float, min_class_size: int
) -> Dataset:
    """Move `fraction` of each class of at least `min_class_size` from `train` to `split`.

    Each group of sample indices moves as a unit. Groups are ordered by a hash of their names, so
    adding files reassigns few other samples. Each stratum keeps at least one training sample, and
    the result does not depend on the label level.
    """
    samples, seed = dataset.samples, dataset.selection.split_seed
    strata = _assign_strata(dataset.get_split("train"))
    class_sizes = Counter(sample.label for sample in strata)
    stratum_sizes, moved_counts = Counter(strata.values()), Counter[str]()
    candidates = [[index for index in group if samples[index] in strata] for group in groups]
    candidates = [
        group
        for group in candidates
        if group and all(class_sizes[samples[index].label] >= min_class_size for index in group)
    ]
    splits = [sample.split for sample in samples]

    def hash_group(group: list[int]) -> str:
        return min(compute_fingerprint([seed, split, samples[index].name]) for index in group)

    def move_group_within_limits(group: list[int], limits: Mapping[str, int]) -> None:
        counts = Counter(strata[samples[index]] for index in group)
        if all(moved_counts[name] + count <= limits[name] for name, count in counts.items()):
            moved_counts.update(counts)
            for index in group:
                splits[index] = split

    candidates.sort(key=hash_group)
    quotas = {
        name: min(max(round(fraction * size), 1), size - 1) for name, size in stratum_sizes.items()
    }
    for group in candidates:
        move_group_within_limits(group, quotas)
    # If every group exceeds a stratum's quota, move the smallest, so that the stratum is evaluated.
    half_sizes = {name: size // 2 for name, size in stratum_sizes.items()}
    for group in sorted(candidates, key=len):
        if not any(moved_counts[strata[samples[index]]] for index in group):
            move_group_within_limits(group, half_sizes)
    return dataset.with_splits(splits)


def _assign_strata(samples: Sequence[Sample]) -> dict[Sample, str]:
    """Return the stratum of each of `samples`, which is normally its subcategory.

    A class that has a subcategory of one sample is a single stratum. This occurs in layouts that
    have a directory for each shape.
    """
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        sizes[sample.label][sample.sublabel] += 1
    has_subcategories = {label: min(counts.values()) > 1 for label, counts in sizes.items()}
    return {
        sample: sample.sublabel if has_subcategories[sample.label] else sample.label
        for sample in samples
    }
