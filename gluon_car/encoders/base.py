"""The `Encoder` protocol and its input type. Encoders do not depend on the index."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gluon_car.encoders.upright_orientation import (
    UpAxisPrior,
    estimate_upright_rotation,
    render_canonical_view,
)
from gluon_car.geometry.canonical_pose import to_canonical_pose
from gluon_car.geometry.surfels import build_surfel_mesh
from gluon_car.shapes import PointCloud, Shape


class OutputShape(NamedTuple):
    """The shape of an encoder's output array."""

    vector_count: int  # embeddings per shape; several form an unordered set
    dimension: int


@dataclass(frozen=True)
class EncoderInput:
    """A shape and its derived representations, which are computed lazily and shared by encoders."""

    shape: Shape
    up_axis_prior: UpAxisPrior = field(default_factory=UpAxisPrior)
    use_surfels: bool = True  # False for a version 1 index, which rendered points as spheres

    @cached_property
    def surface(self) -> Shape:
        """The shape itself or, for a point cloud with `use_surfels`, its surfel mesh."""
        if self.use_surfels and isinstance(self.shape, PointCloud):
            return build_surfel_mesh(self.shape)
        return self.shape

    @cached_property
    def canonical_surface(self) -> Shape:
        """The surface, centred and aligned with its principal axes."""
        return replace(to_canonical_pose(self.surface), up="z")

    @cached_property
    def upright_rotation(self) -> np.ndarray:
        """The rotation (3, 3) from file coordinates to the estimated upright pose, with +Z up."""
        return estimate_upright_rotation(self.shape, self.up_axis_prior)

    @cached_property
    def canonical_view(self) -> np.ndarray:
        """A uint8 grayscale view (height, width) of the upright shape."""
        return render_canonical_view(self.surface, self.upright_rotation)


class Encoder(Protocol):
    """The protocol of an encoder, which maps a shape to one or more embeddings."""

    @property
    def output_shape(self) -> OutputShape: ...

    @property
    def precision(self) -> str: ...

    def encode(self, encoder_input: EncoderInput, expected_count: int = 1) -> np.ndarray:
        """Return the L2-normalized embeddings of `encoder_input`, in `output_shape`. Thread-safe.

        `expected_count` is the approximate number of shapes in the job, by which an encoder may
        optimize for latency or for throughput.
        """
