"""Network configuration. Every model and ablation is one `Architecture` value.

The dataclass fields are command-line flags, are stored in model files and are hashed into a
model's identity, so they cannot be renamed.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any

from gluon_car.base.errors import require, require_choice
from gluon_car.base.messages import Option
from gluon_car.base.options import Flag

MODELS = ("carnet", "baseline", "mvcnn", "nonlocal", "relation")
BACKBONES = ("resnet18", "resnet34", "resnet50")
VIEW_POOLINGS = ("mean", "max")
POOLINGS = ("max", "sum", "mean")
DESCRIPTORS = ("relative", "absolute", "no-distance", "with-neighbour")
GATES = ("sigmoid", "relu")
NORMALIZATIONS = ("both", "across", "inside")
_DEFAULT_STAGES = {"carnet": (4,), "nonlocal": (4,), "relation": (5,)}


@dataclass(frozen=True)
class CAROptions:
    """Hyperparameters of the CAR block. The defaults are the paper's."""

    k1: Annotated[int, Flag("Neighbours in the same view. [2]")] = 2
    k2: Annotated[int, Flag("Neighbours in other views. [8]")] = 8
    descriptor: Annotated[str, Flag("The MLP's input. [relative]", DESCRIPTORS)] = "relative"
    viewpoint_terms: Annotated[bool, Flag("Camera viewpoints in the descriptor. [on]")] = True
    position_terms: Annotated[bool, Flag("Region positions in the descriptor. [on]")] = True
    pooling: Annotated[str, Flag("Pooling over the neighbours. [max]", POOLINGS)] = "max"
    gate: Annotated[str, Flag("The MLP's last activation. [sigmoid]", GATES)] = "sigmoid"

    def __post_init__(self) -> None:
        require(
            min(self.k1, self.k2) >= 0 and self.k1 + self.k2 > 0,
            t"{Option('k1')} and {Option('k2')} cannot be negative or both 0, "
            t"got {self.k1} and {self.k2}",
        )
        require_choice("descriptor", self.descriptor, DESCRIPTORS)
        require_choice("pooling", self.pooling, POOLINGS)
        require_choice("gate", self.gate, GATES)


@dataclass(frozen=True)
class Architecture:
    """A backbone, the blocks that are added to it, and the pooling over views.

    In each of `stages`, an added block follows each of the last `per_stage` residual blocks. None
    selects the default of `model`. Raises UserError for an invalid combination. Plugin names
    are checked only when the network is built, so that a model file loads without its plugins.
    """

    model: Annotated[
        str, Flag(f"{', '.join(MODELS)}, or a registered block. [carnet]", metavar="NAME")
    ] = "carnet"
    backbone: Annotated[
        str,
        Flag(
            f"{', '.join(BACKBONES)}, a GluonCV classifier, or a registered one. [resnet18]",
            metavar="NAME",
        ),
    ] = "resnet18"
    stages: Annotated[Sequence[int] | None, Flag("RES stages with added blocks, as in 4,5.")] = None
    per_stage: Annotated[int | None, Flag("Added blocks per stage: 1 or 2.")] = None
    car: CAROptions = CAROptions()
    normalisation: Annotated[str, Flag("In the Reinforcing block. [both]", NORMALIZATIONS)] = "both"
    integrating: Annotated[bool, Flag("The Relation Network's weighting of views. [on]")] = True
    view_pooling: Annotated[
        str | None, Flag("mean, max, or a registered pooling. [the model's]", metavar="NAME")
    ] = None

    def __post_init__(self) -> None:
        require_choice("normalisation", self.normalisation, NORMALIZATIONS)
        default_stages = _DEFAULT_STAGES.get(self.model, () if self.model in MODELS else (4,))
        stages = default_stages if self.stages is None else tuple(sorted(set(self.stages)))
        object.__setattr__(self, "stages", stages)
        if self.per_stage is None:
            object.__setattr__(self, "per_stage", 1 if self.model == "relation" else 2)
        require(
            set(stages) <= {2, 3, 4, 5},
            t"{Option('stages')} must be integers from 2 to 5, got {list(stages)}",
        )
        require_choice("per_stage", self.per_stage, (1, 2))
        require(
            default_stages or not stages,
            t"{Option('stages')} does not apply to {self.model}, which adds no block",
        )
        require(
            stages or not default_stages or self.model == "relation",
            t"{Option('stages')} cannot be empty for {self.model}, "
            t"expected at least 1 stage from 2 to 5",
            t"use {Option('model', 'baseline')} for a network with no added block",
        )
        for car_field in fields(CAROptions):
            require(
                self.model == "carnet" or getattr(self.car, car_field.name) == car_field.default,
                t"{Option(car_field.name)} applies to {Option('model', 'carnet')} only, "
                t"got {self.model}",
            )
        require(
            self.model == "relation" or (self.normalisation == "both" and self.integrating),
            t"{Option('normalisation')} and {Option('integrating', False)} apply to "
            t"{Option('model', 'relation')} only, got {self.model}",
        )

    @property
    def has_only_built_in_parts(self) -> bool:
        """Whether no part comes from a user's module or from GluonCV's model zoo."""
        return (
            self.model in MODELS
            and self.backbone in BACKBONES
            and self.view_pooling in (None, *VIEW_POOLINGS)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. An unset `view_pooling` is omitted, to keep identities stable."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def get_added_block_count(self, stage: int) -> int:
        """Return the number of blocks added to RES stage `stage`."""
        return (self.per_stage or 0) if stage in (self.stages or ()) else 0

    def get_channel_count(self, stage: int) -> int:
        """Return the number of output channels of RES stage `stage` in a built-in backbone."""
        return (64 if self.backbone == "resnet50" else 16) << stage

    def get_min_view_count(self, image_size: int) -> int:
        """Return the fewest views of `image_size` pixels that give each region `car.k2` neighbours.

        Those neighbours must be in other views. A model without CAR blocks needs 1 view.
        """
        if self.model != "carnet":
            return 1
        region_count = get_feature_map_size(image_size, max(self.stages or ())) ** 2
        return 1 + math.ceil(self.car.k2 / region_count)

    def validate_neighbor_counts(self, view_count: int, image_size: int) -> None:
        """Raise UserError if `car.k1` or `car.k2` exceeds the number of candidate regions.

        The candidates are the regions of `view_count` views of `image_size` pixels, in the last of
        `stages`.
        """
        if self.model != "carnet":
            return
        stage = max(self.stages or ())
        region_count = get_feature_map_size(image_size, stage) ** 2
        reason = f"at {image_size} px a view has {region_count} regions in RES{stage}"
        require(
            self.car.k1 < region_count,
            t"{Option('k1', self.car.k1)} is too large, expected at most "
            t"{region_count - 1}: {reason}",
        )
        require(
            view_count >= self.get_min_view_count(image_size),
            t"{Option('k2', self.car.k2)} is too large, expected at most "
            t"{(view_count - 1) * region_count}: {reason}, "
            t"and there are {view_count - 1} other views",
        )


def get_feature_map_size(image_size: int, stage: int) -> int:
    """Return the side length of RES stage `stage`'s output: ceil(image_size / 2**stage)."""
    return -(-image_size >> stage)
