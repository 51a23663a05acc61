"""The `Dataset` type: a list of samples with their labels and splits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from gluon_car.base.errors import BadFileError
from gluon_car.data.samples import Sample
from gluon_car.data.selection import Selection


@dataclass
class Dataset:
    name: str
    root: Path
    samples: list[Sample]
    selection: Selection
    errors: list[BadFileError] = field(default_factory=list)  # detected without reading a shape
    has_automatic_split: bool = False  # neither its directories nor its labels define a split
    wrapper_prefix: str = ""  # the path from the `data` directory to `root`, as in "unpacked/"
    shrec17_labels: Path | None = None  # SHREC17's label CSV, if the labels came from it

    def get_split(self, name: str) -> list[Sample]:
        """Return the samples of the split `name`: train, val, test or all."""
        return [sample for sample in self.samples if name in (sample.split, "all")]

    def get_target(self, sample: Sample) -> str:
        """Return the class to predict for `sample`, at the selected label level."""
        return sample.sublabel if self.selection.level == "subcategory" else sample.label

    def get_classes(self) -> list[str]:
        """Return the sorted classes of the training split."""
        return sorted({self.get_target(sample) for sample in self.get_split("train")})

    def with_splits(self, splits: Sequence[str]) -> Self:
        """Return a copy in which `samples[i]` belongs to the split `splits[i]`."""
        pairs = zip(self.samples, splits, strict=True)
        return replace(self, samples=[replace(sample, split=split) for sample, split in pairs])
