"""Estimate the training time on a CPU, to choose the epoch count of recipe `auto`.

The speed comes from a cost model and is not measured, so that a command always chooses the same
epoch count on one machine.
"""

import math
from dataclasses import dataclass

from gluon_car.rendering.settings import ViewSettings
from gluon_car.store.architecture import Architecture
from gluon_car.training.recipes import VIEW_SAMPLING_FRACTION, Recipe

_TARGET_SAMPLE_COUNT = 3000  # over all epochs: a small dataset needs as many steps as a larger one
_MIN_EPOCHS, _MAX_EPOCHS = 8, 60
_BUDGET_BASE_SECONDS, _BUDGET_SECONDS_PER_SAMPLE = 240, 0.6
_MIN_EPOCH_FRACTION = 1 / 3  # of the target epochs; a slower machine exceeds the budget instead

# Core-seconds per 112 px view for ResNet-18 in float32, measured on Zen 5.
_TRAINING_SECONDS_PER_VIEW, _INFERENCE_SECONDS_PER_VIEW = 0.022, 0.012
_OVERHEAD_SECONDS = 30.0
# Costs relative to ResNet-18 in float32 with a frozen stem. An added block's cost is at RES4.
_BFLOAT16_FACTOR, _TRAINABLE_STEM_FACTOR = 0.7, 1.5
_BACKBONE_COSTS = {"resnet18": 1.0, "resnet34": 1.8, "resnet50": 3.0}
_ADDED_BLOCK_COST = 0.25
_SPEEDUP_EXPONENT = 0.8  # n cores are n ** 0.8 times as fast as one


@dataclass(frozen=True)
class Workload:
    """The inputs of the cost model."""

    architecture: Architecture
    view_settings: ViewSettings
    recipe: Recipe
    training_sample_count: int
    held_out_sample_count: int
    core_count: int | None  # over all workers; None on a GPU
    dtype: str

    def choose_epoch_count(self) -> int:
        """Return the epoch count for the dataset's size, reduced on a CPU to the time budget."""
        target_epochs = round(_TARGET_SAMPLE_COUNT / self.training_sample_count)
        target_epochs = min(max(target_epochs, _MIN_EPOCHS), _MAX_EPOCHS)
        if not self.core_count:
            return target_epochs
        budget = _BUDGET_BASE_SECONDS + _BUDGET_SECONDS_PER_SAMPLE * self.training_sample_count
        fixed_seconds = self.estimate_seconds(0)
        budget_epochs = int((budget - fixed_seconds) / (self.estimate_seconds(1) - fixed_seconds))
        min_epochs = math.ceil(_MIN_EPOCH_FRACTION * target_epochs)
        return min(target_epochs, max(budget_epochs, min_epochs))

    def estimate_seconds(self, epoch_count: int) -> float:
        """Return the CPU wall time for `epoch_count` epochs, calibration and evaluation."""
        architecture, rig_view_count = self.architecture, self.view_settings.views
        weighted_block_count = sum(
            architecture.get_added_block_count(stage) * 4 ** (4 - stage) for stage in range(2, 6)
        )
        network_cost = (
            _BACKBONE_COSTS.get(architecture.backbone, _BACKBONE_COSTS["resnet34"])
            + _ADDED_BLOCK_COST * weighted_block_count
        )
        speedup = (self.core_count or 1) ** _SPEEDUP_EXPONENT
        view_cost = network_cost * (self.view_settings.image_size / 112) ** 2 / speedup

        sampled_count = min(self.recipe.sampled_views or rig_view_count, rig_view_count)
        mean_view_count = rig_view_count + VIEW_SAMPLING_FRACTION * (sampled_count - rig_view_count)
        training_seconds = (
            _TRAINING_SECONDS_PER_VIEW * mean_view_count * epoch_count * self.training_sample_count
        )
        training_seconds *= _BFLOAT16_FACTOR if self.dtype == "bfloat16" else 1
        training_seconds *= 1 if self.recipe.frozen_stem else _TRAINABLE_STEM_FACTOR
        # BatchNorm recomputation and precision calibration each use a few hundred training samples.
        inference_count = 2 * min(self.training_sample_count, 330) + self.held_out_sample_count
        inference_seconds = _INFERENCE_SECONDS_PER_VIEW * rig_view_count * inference_count
        return _OVERHEAD_SECONDS + view_cost * (training_seconds + inference_seconds)

    def format_estimate(self, epoch_count: int) -> str:
        """Return a notice with `epoch_count`, the view settings and, on a CPU, the duration."""
        view_settings = self.view_settings
        if view_settings.source == "images":
            style = "pre-rendered"
        else:
            style = f"{'cropped ' * view_settings.crop}{view_settings.style}"
        summary = (
            f"Recipe auto, for {self.training_sample_count} training shapes: {epoch_count} epochs, "
            f"on {view_settings.views} {style} views of {view_settings.image_size} px."
        )
        if not self.core_count:
            return f"{summary} The progress bar will show the remaining time on this GPU."
        duration = _format_duration(self.estimate_seconds(epoch_count))
        cores = f"{self.core_count} core{'s' * (self.core_count > 1)}"
        return f"{summary} Expect about {duration} on {cores}."


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
