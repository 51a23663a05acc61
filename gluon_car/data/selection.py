"""The options that select a dataset, its labels and its splits. This module imports no NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gluon_car.base.errors import require, require_choice
from gluon_car.base.messages import Option
from gluon_car.base.options import Flag

LEVELS = ("category", "subcategory")
SPLITS = ("test", "val", "train", "all")


@dataclass(frozen=True)
class DatasetSource:
    """The location of a dataset and of its label file."""

    data: Annotated[
        str | Path | None,
        Flag("A directory, modelnet10 or modelnet40. [built-in set]", metavar="D"),
    ] = None
    labels: Annotated[Path | str | None, Flag("A CSV of path,label, or SHREC17's all.csv.")] = None
    perturbed: Annotated[bool, Flag("Use SHREC17's rotated variant.", negatable=False)] = False

    def is_built_in(self) -> bool:
        return self.data is None and self.labels is None


@dataclass(frozen=True)
class Selection:
    """Label and split options. A model stores them, so evaluation reproduces its training split."""

    level: Annotated[str, Flag("The label level to train on. [category]", LEVELS)] = "category"
    classes: Annotated[Sequence[str], Flag("Use only these classes, as in bed,chair.")] = ()
    # Independent of the training seed, so that runs with different seeds have the same test split.
    split_seed: Annotated[int, Flag("The seed of automatic splits. [0]")] = 0
    validation: Annotated[float, Flag("The fraction of training shapes to hold out. [0]")] = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(sorted(self.classes)))
        require_choice("level", self.level, LEVELS)
        require(
            0 <= self.validation < 1,
            t"{Option('validation')} must be at least 0 and below 1, got {self.validation}",
        )
