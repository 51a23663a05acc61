"""The result types of surface comparison."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from gluon_car.geometry.units import find_unit_conversion_name, format_scale

# Part of the comparison cache key. Increment it when a change of logic may change a result;
# `compute_tolerances_fingerprint` covers changes of thresholds.
COMPARISON_VERSION = 7


class Relation(StrEnum):
    IDENTICAL = "identical"
    REMESHED = "remeshed"
    SCALED = "scaled"
    MIRRORED = "mirrored"
    SIMILAR = "similar"  # only of a member of a duplicate group: different, with a large overlap
    DIFFERENT = "different"

    @property
    def is_copy(self) -> bool:
        return self in (Relation.IDENTICAL, Relation.REMESHED)


@dataclass(frozen=True)
class Comparison:
    """The relation of the second shape to the first, with the scale, deviation and transform."""

    relation: Relation
    scale: float  # the ratio of the second's size to the first's; 1 unless scaled or mirrored
    deviation: float  # the Hausdorff distance after registration, in the first's units
    exact: bool  # whether coordinate quantization explains `deviation`
    matrix: np.ndarray = field(repr=False, compare=False)  # (4, 4) from the second to the first
    overlap: float = 1.0  # the fraction of the two registered surfaces that coincides

    @property
    def units(self) -> str | None:
        """The name of the unit conversion whose factor is `scale`, or None."""
        return find_unit_conversion_name(self.scale)

    def format_summary(self) -> str:
        """Return the relation, scale and deviation as one line of display text."""
        scale = f", {format_scale(self.scale)}" if self.scale != 1 else ""
        text = f"{self.relation}{scale}: the surfaces are up to {self.deviation:.3g} apart"
        is_different = self.relation == Relation.DIFFERENT
        return f"{text}, and {math.floor(100 * self.overlap)}% coincides" if is_different else text

    def to_json(self) -> dict[str, Any]:
        """Return the object that `compare --json` prints."""
        names = ("relation", "scale", "deviation", "overlap", "units")
        return {name: getattr(self, name) for name in names} | {"matrix": self.matrix.tolist()}
