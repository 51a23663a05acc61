"""Training batches. Each is a function of the seed and the step, so a run resumes exactly.

In array shapes, B is the number of shapes, M the view count and S the image size.
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gluon_car.data.dataset import Dataset
from gluon_car.data.samples import Sample
from gluon_car.data.sampling import (
    count_batches,
    create_epoch_batches,
    create_sample_rng,
    sample_views,
    stretch_shape,
)
from gluon_car.data.view_cache import ViewCache, create_views
from gluon_car.rendering.settings import ViewSettings
from gluon_car.training.recipes import Recipe


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward and backward pass on one device."""

    views: Any  # (B, M, 1 or 3, S, S): uint8 from the loader, then as the trainer converts them
    labels: np.ndarray  # (B,) class indices
    device_index: int  # among the trainer's devices
    dropout_seed: int


class DataLoader:
    """Samples and loads batches from the training split of `dataset`."""

    def __init__(
        self,
        dataset: Dataset,
        view_settings: ViewSettings,
        recipe: Recipe,
        seed: int,
        micro_batch_size: int,
    ) -> None:
        self.dataset, self.micro_batch_size = dataset, micro_batch_size
        self._view_settings, self._recipe, self._seed = view_settings, recipe, seed
        self._view_cache = ViewCache(view_settings)
        self._class_indices = {name: index for index, name in enumerate(dataset.get_classes())}
        self.samples = dataset.get_split("train")
        self._labels = self.get_labels(self.samples)
        self.steps_per_epoch = count_batches(len(self.samples), recipe.batch_size)

    def create_batches(self, epoch: int) -> list[np.ndarray]:
        """Return the batches of the zero-based `epoch`, as arrays of indices into `samples`."""
        return create_epoch_batches(
            self._labels, self._recipe.batch_size, self._seed, epoch, self._recipe.balance
        )

    def count_processed_samples(self, step_count: int) -> int:
        """Return the total size of the run's first `step_count` batches."""
        epoch, step_in_epoch = divmod(step_count, self.steps_per_epoch)
        return epoch * len(self.samples) + sum(map(len, self.create_batches(epoch)[:step_in_epoch]))

    def sample_view_indices(self, step: int) -> np.ndarray:
        """Return the indices of the rig's cameras that `step` uses."""
        rig_view_count = self._view_settings.views
        view_count = self._recipe.get_view_count(step / self.steps_per_epoch, rig_view_count)
        return sample_views(rig_view_count, view_count, self._seed, step)

    def load_micro_batch(
        self, step: int, device_index: int, sample_indices: np.ndarray
    ) -> MicroBatch:
        """Load the samples at `sample_indices`, with the views and augmentation of `step`."""
        seed_key = json.dumps([self._seed, step, int(sample_indices[0])])
        dropout_seed = zlib.crc32(seed_key.encode()) >> 1
        view_indices = self.sample_view_indices(step)
        views = _stack_views(
            [self._load_views(self.samples[index], view_indices, step) for index in sample_indices]
        )
        return MicroBatch(views, self._labels[sample_indices], device_index, dropout_seed)

    def load_all_views(self, samples: list[Sample]) -> np.ndarray:
        """Return every view of `samples`, without augmentation, as uint8 (B, M, 1 or 3, S, S)."""
        return _stack_views([self._view_cache.load_views(sample) for sample in samples])

    def get_labels(self, samples: list[Sample]) -> np.ndarray:
        """Return the class indices (B,) of `samples`."""
        return np.array(
            [self._class_indices[self.dataset.get_target(sample)] for sample in samples]
        )

    def _load_views(self, sample: Sample, view_indices: np.ndarray, step: int) -> np.ndarray:
        if not self._recipe.stretch:
            return self._view_cache.load_views(sample)[view_indices]
        rng = create_sample_rng(sample.name, self._seed, step)
        return create_views(
            sample,
            self._view_settings,
            lambda shape: stretch_shape(shape, self._recipe.stretch, rng),
            view_indices,
        )


def _stack_views(views: Sequence[np.ndarray]) -> np.ndarray:
    """Stack uint8 `views` (M, 1 or 3, S, S) to (B, M, C, S, S). C is 1 if all are grayscale."""
    shape = np.broadcast_shapes(*{shape_views.shape for shape_views in views})
    return np.stack([np.broadcast_to(shape_views, shape) for shape_views in views])
