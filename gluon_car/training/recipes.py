"""Training hyperparameters, and the presets `paper`, `quick`, `auto` and `refine`."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from gluon_car.base.errors import require, require_choice
from gluon_car.base.messages import Option
from gluon_car.base.options import Flag
from gluon_car.rendering.settings import ViewSettings

TRAINING_DTYPES = ("auto", "float32", "bfloat16")
SCHEDULES = ("step", "cosine")
VIEW_SAMPLING_FRACTION = 0.95  # `sampled_views` applies to this initial fraction of a run
_NON_NEGATIVE_FIELDS = (
    "epochs", "average_epochs", "thaw_epochs", "stretch", "sampled_views", "added_rate_factor",
    "weight_decay", "classifier_scale",
)  # fmt: skip
_FRACTION_FIELDS = ("dropout", "label_smoothing", "warmup", "momentum")


@dataclass(frozen=True)
class Recipe:
    """Training hyperparameters, with the paper's as defaults. Field names are stored in runs."""

    name: str = "paper"
    epochs: Annotated[int, Flag("Epoch count; 0 saves the initial model.")] = 60
    batch_size: Annotated[int, Flag("Shapes per step, over all devices.")] = 128
    rate: Annotated[float, Flag("The backbone's initial learning rate.")] = 0.01
    added_rate_factor: Annotated[
        float, Flag("Learning rate multiplier for CAR and attention blocks. [10]")
    ] = 10
    schedule: Annotated[
        str, Flag("Learning rate schedule; step divides by 10 every 20 epochs.", SCHEDULES)
    ] = "step"
    warmup: Annotated[float, Flag("Fraction of the run with learning rate warmup.")] = 0.0
    momentum: Annotated[float, Flag("SGD momentum. [0.9]")] = 0.9
    weight_decay: Annotated[float, Flag("L2 penalty. [0.0005]")] = 5e-4
    dropout: Annotated[float, Flag("Dropout rate before the classifier. [0.5]")] = 0.5
    label_smoothing: Annotated[float, Flag("Target probability spread over all classes.")] = 0.0
    classifier_scale: Annotated[float, Flag("Scales a new classifier's MSRA weights.")] = 1.0
    stretch: Annotated[float, Flag("Randomly scale each axis by up to this fraction. [0]")] = 0.0
    sampled_views: Annotated[int, Flag("Views per step in the first 95% of the run; 0: all.")] = 0
    balance: Annotated[float, Flag("Oversampling of rare classes, from 0 to 1.")] = 0.0
    average_epochs: Annotated[int, Flag("Average the weights over the last N epochs. [0]")] = 0
    frozen_stem: Annotated[bool, Flag("Do not train CONV1 to RES3.")] = False
    thaw_epochs: Annotated[int, Flag("Unfreeze the stem for the last N epochs. [0]")] = 0
    fixed_batchnorm: Annotated[bool, Flag("Freeze all BatchNorm statistics. [off]")] = False
    arithmetic: Annotated[
        str, Flag("Training dtype; auto is bfloat16 on a CPU that supports it.", TRAINING_DTYPES)
    ] = "float32"

    def __post_init__(self) -> None:
        def require_range(name: str, is_valid: bool, expected: str) -> None:
            require(is_valid, t"{Option(name)} must be {expected}, got {getattr(self, name)}")

        for name in _NON_NEGATIVE_FIELDS:
            require_range(name, 0 <= getattr(self, name) < math.inf, "finite and at least 0")
        for name in _FRACTION_FIELDS:
            require_range(name, 0 <= getattr(self, name) < 1, "in [0, 1)")
        require_choice("schedule", self.schedule, SCHEDULES)
        require_range("balance", 0 <= self.balance <= 1, "in [0, 1]")
        require_range("batch_size", self.batch_size >= 1, "at least 1")
        require_range("rate", 0 < self.rate < math.inf, "finite and greater than 0")
        require_choice("arithmetic", self.arithmetic, TRAINING_DTYPES)

    def compute_learning_rate(self, parameter_name: str, elapsed_epochs: float) -> float:
        """Return the learning rate of `parameter_name` after `elapsed_epochs`, a real number.

        The schedule is stateless, so a resumed run gets exactly the same rates.
        """
        if self.schedule == "step":
            learning_rate = self.rate / 10 ** int(elapsed_epochs // 20)
        else:
            learning_rate = self.rate * (1 + math.cos(math.pi * elapsed_epochs / self.epochs)) / 2
        # A new classifier's first gradients are noise, which would degrade the pretrained features.
        warmup_epochs = self.warmup * self.epochs
        if elapsed_epochs < warmup_epochs and not parameter_name.startswith("classifier"):
            learning_rate *= elapsed_epochs / warmup_epochs
        if parameter_name.startswith("added"):
            learning_rate *= self.added_rate_factor
        return learning_rate

    def is_stem_trainable(self, epoch: int) -> bool:
        """Return whether the stem is trained in the zero-based `epoch`."""
        return not self.frozen_stem or epoch >= self.epochs - self.thaw_epochs

    def get_view_count(self, elapsed_epochs: float, rig_view_count: int) -> int:
        """Return the number of views per shape in the step at `elapsed_epochs`.

        The last steps use all `rig_view_count` views, to adapt the statistics to the full rig.
        """
        is_sampling = self.sampled_views and elapsed_epochs < VIEW_SAMPLING_FRACTION * self.epochs
        return min(self.sampled_views, rig_view_count) if is_sampling else rig_view_count

    def should_average_weights(self, epoch: int) -> bool:
        """Return whether the steps of the zero-based `epoch` count toward the weight average."""
        return epoch >= self.epochs - self.average_epochs


_QUICK_RECIPE = Recipe(
    "quick",
    epochs=8,
    batch_size=16,
    rate=0.005,  # at this batch size, 0.01 makes the classifier oscillate for an epoch or two
    schedule="cosine",
    warmup=0.05,
    label_smoothing=0.1,
    classifier_scale=0.1,
    sampled_views=4,
    balance=0.5,
    frozen_stem=True,
    arithmetic="auto",
)
RECIPES = {
    "auto": replace(_QUICK_RECIPE, name="auto"),  # `duration_estimation` chooses its epoch count
    "paper": Recipe(),
    "quick": _QUICK_RECIPE,
    # Continues a trained model on all views, so it has no view settings of its own.
    "refine": replace(
        _QUICK_RECIPE, name="refine", epochs=1, rate=0.003, sampled_views=0, balance=0.0
    ),
}
FIXED_RECIPES = ("paper", "quick")  # independent of model and machine, as `reproduce` requires
# The 20-camera rig covers all directions, so `auto` does not depend on the up axis.
RECIPE_VIEW_SETTINGS = {
    "auto": ViewSettings(views=20, image_size=112, style="geometry", crop=True),
    "paper": ViewSettings(),
    "quick": ViewSettings(image_size=112),
}
