"""Selection of the samples on which models are evaluated, consistent with their training splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gluon_car.base.errors import require, require_choice
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.loader import load_dataset
from gluon_car.data.near_duplicates import has_near_duplicate
from gluon_car.data.samples import Sample
from gluon_car.data.selection import SPLITS, DatasetSource
from gluon_car.data.splits import (
    MIN_CLASS_SIZE_FOR_TEST,
    TrainingSignatures,
    compute_split_signatures,
    split_as_trained,
)
from gluon_car.data.validation import validate_dataset
from gluon_car.data.view_cache import ViewCache
from gluon_car.runtime.classifier import ShapeClassifier


@dataclass(frozen=True)
class EvaluationSplit:
    """The split named `split` of the dataset in `source`, as each model's training defined it."""

    source: DatasetSource
    split: str = "test"
    skip_bad: bool = False  # skip invalid samples instead of raising

    def select_samples(
        self, models: Sequence[ShapeClassifier], allow_unknown_classes: bool = False
    ) -> tuple[Dataset, list[str]]:
        """Return the valid samples in the split of all `models`, and the skipped samples' errors.

        Unless `allow_unknown_classes`, a sample is invalid if a model lacks its class. Raises
        UserError if no sample remains.
        """
        require_choice("split", self.split, SPLITS)
        dataset = load_dataset(self.source, models[0].info.selection)
        names_by_model = [
            {sample.name for sample in self._select_model_samples(model, dataset)}
            for model in models
        ]
        common_names = set.intersection(*names_by_model)
        require(
            common_names,
            f"no shape of {dataset.name} is in the {self.split} split of every model, expected at "
            "least 1 common shape to compare the models on",
            t"train them with the same {Option('split_seed')}, or pass other {Option('data')}",
        )
        if any(len(names) > len(common_names) for names in names_by_model):
            print_notice(
                f"The models' splits differ, so their {len(common_names)} common shapes are scored."
            )
        samples = [sample for sample in dataset.samples if sample.name in common_names]
        dataset = replace(dataset, samples=samples)
        if self.split != "all":
            dataset = dataset.with_splits([self.split] * len(samples))
        skipped: list[str] = []
        for model in models:
            known_classes = None if allow_unknown_classes else model.info.classes
            view_cache = ViewCache(model.view_settings)
            validation = validate_dataset(dataset, view_cache, self.skip_bad, known_classes)
            dataset, skipped = validation.dataset, skipped + validation.skipped
        require(
            dataset.samples,
            f"the {self.split} split of {dataset.name} has no valid shape: "
            f"all {len(samples)} were skipped, expected at least 1 valid shape",
        )
        return dataset, skipped

    def _select_model_samples(self, model: ShapeClassifier, dataset: Dataset) -> list[Sample]:
        info = model.info
        signatures = TrainingSignatures.from_model_extras(model.stored_model.extras)
        if info.selection != dataset.selection:
            dataset = load_dataset(self.source, info.selection)
        require(
            not self.source.is_built_in() or set(dataset.get_classes()) <= set(info.classes),
            t"without {Option('data')} the built-in dataset is used, but the model was trained on "
            t"{info.about.get('data')}",
            t"pass {Option('data')}",
        )
        if self.split == "all" or (self.split == "test" and not dataset.has_automatic_split):
            samples = dataset.get_split(self.split)
        else:
            require(
                not (signatures and dataset.has_automatic_split and dataset.samples[0].images)
                or info.views.source == "images",
                f"{dataset.name} contains pre-rendered views and has no predefined split, but the "
                "model identifies its training shapes by their geometry",
                t"pass the shape files or, if the model was trained on none of these, "
                t"{Option('split', 'all')}",
            )
            samples = split_as_trained(dataset, signatures).get_split(self.split)
            if dataset.has_automatic_split and self.split == "test":
                _report_automatic_split(dataset, len(samples), signatures)
        require(
            samples,
            f"dataset {dataset.name} has no {self.split} split: expected at least 1 of its "
            f"{len(dataset.samples)} shapes in it, got 0",
            t"pass another {Option('split')}",
        )
        return samples


def _report_automatic_split(
    dataset: Dataset, test_count: int, signatures: TrainingSignatures | None
) -> None:
    """Print how the `test_count` test samples of `dataset` were selected.

    Raises UserError if `test_count` is 0 and the model has training `signatures`.
    """
    require(
        test_count or not signatures,
        f"all {len(dataset.samples)} shapes in {dataset.name} are training or validation shapes of "
        "the model, so nothing is left to test on",
        t"pass other shapes as {Option('data')}, or train with at least "
        t"{MIN_CLASS_SIZE_FOR_TEST} shapes in a class",
    )
    criterion = (
        t"those that the model was not trained on."
        if signatures
        else t"selected by name, as in training. If the model was trained on none of them, "
        t"use {Option('split', 'all')}."
    )
    print_notice(
        t"{dataset.name} has no predefined split, so {test_count} of its {len(dataset.samples)} "
        t"shapes are scored: {criterion}"
    )


def find_training_duplicates(
    model: ShapeClassifier, dataset: Dataset, split: str = "all"
) -> np.ndarray | None:
    """Return a mask of the samples of `dataset` in `split` that duplicate a training shape.

    Near-duplicates count. Returns None if `model` stores no signatures of its training shapes.
    """
    signatures = TrainingSignatures.from_model_extras(model.stored_model.extras)
    if not signatures:
        return None
    return has_near_duplicate(compute_split_signatures(dataset, split), signatures.training)
