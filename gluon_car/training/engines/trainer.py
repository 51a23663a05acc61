"""The abstract `Trainer`: the optimization step that each training engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gluon_car.models.network import MultiViewNet
from gluon_car.training.data_loader import MicroBatch
from gluon_car.training.engines.distributed import ProcessGroup
from gluon_car.training.recipes import Recipe

type Arrays = dict[str, np.ndarray]
type NetworkFactory = Callable[[np.ndarray], MultiViewNet]  # viewpoints (M, 3) -> uninitialized


class Trainer(ABC):
    """Trains `network` by SGD with momentum, with the hyperparameters in `recipe`.

    `network` is initialized, and has the rig's `viewpoints` (M, 3). `create_network` builds the
    same architecture for other viewpoints. Gradients are summed over `process_group`.
    `recipe.arithmetic` must be "float32" or "bfloat16".
    """

    device_count = 1  # in this process
    loader_thread_count = 1

    def __init__(
        self,
        network: MultiViewNet,
        viewpoints: np.ndarray,
        create_network: NetworkFactory,
        recipe: Recipe,
        process_group: ProcessGroup,
    ) -> None:
        self.recipe, self.process_group = recipe, process_group
        self._viewpoints, self._create_network = viewpoints, create_network
        parameters = network.get_named_parameters()
        self._weight_names = list(parameters)
        # The other weights are BatchNorm statistics.
        self._trainable_names = [name for name in parameters if parameters[name].grad_req != "null"]
        self._stem_block_names = set(network.stem.block_names)
        # In the engine's array type
        self._momentum: dict[str, Any] = {}
        self._averaged_weights: dict[str, Any] = {}
        self._averaged_step_count = 0

    def apply_engine_settings(self) -> AbstractContextManager[object]:
        """Return a context that applies the engine's process-wide settings."""
        return nullcontext()

    @abstractmethod
    def select_views(self, view_indices: np.ndarray) -> None:
        """Make the next steps use the rig's cameras at `view_indices`."""

    @abstractmethod
    def convert_views(self, views: np.ndarray) -> Any:
        """Return uint8 `views` (batch, view, channel, height, width) in the engine's input type.

        Called in loader threads.
        """

    def run_step(
        self, micro_batches: Iterable[MicroBatch], batch_size: int, elapsed_epochs: float
    ) -> tuple[float, float]:
        """Apply one update, and return the batch's summed loss and correct prediction count.

        `micro_batches` is this process's part of a batch of `batch_size` shapes; the results cover
        all processes. `elapsed_epochs` is the position in the recipe's schedule. If the loss is not
        finite, the weights are unusable.
        """
        recipe, epoch = self.recipe, int(elapsed_epochs)
        is_stem_trainable = recipe.is_stem_trainable(epoch)
        frozen_blocks = {"pixels"} if is_stem_trainable else self._stem_block_names
        learning_rates = {
            name: recipe.compute_learning_rate(name, elapsed_epochs)
            for name in self._trainable_names
            if name.partition(".")[0] not in frozen_blocks
        }
        statistic_names = [
            name
            for name in self._weight_names
            if name not in learning_rates
            and name.partition(".")[0] not in frozen_blocks
            and not recipe.fixed_batchnorm
        ]
        totals = self._update_weights(
            micro_batches, batch_size, learning_rates, statistic_names, is_stem_trainable
        )
        if recipe.should_average_weights(epoch):
            self._averaged_step_count += 1
            for name, weight in self._get_weights().items():
                if name not in self._averaged_weights:
                    self._averaged_weights[name] = weight + 0  # a copy, in either array type
                average = self._averaged_weights[name]
                average += (weight - average) / self._averaged_step_count
        loss, correct_count = self._to_numpy(totals).tolist()
        return loss, correct_count

    def get_model_weights(self) -> Arrays:
        """Return the averaged weights if averaging has begun, and otherwise the current weights."""
        weights = self._get_weights() | self._averaged_weights
        return {name: self._to_numpy(array) for name, array in weights.items()}

    def get_state(self) -> Arrays:
        """Return the weights, momentum and weight average, under their keys in the checkpoint."""
        sections = {
            "weight": self._get_weights(),
            "momentum": self._momentum,
            "mean": self._averaged_weights,
        }
        return {
            f"{section}/{name}": self._to_numpy(array)
            for section, arrays in sections.items()
            for name, array in arrays.items()
        } | {"count/mean": np.array([self._averaged_step_count], np.float32)}

    def load_state(self, state: Arrays) -> None:
        """Restore a `state` from either engine's `get_state`. An empty `state` is a no-op."""
        sections: dict[str, dict[str, Any]] = {
            "weight": {},
            "momentum": self._momentum,
            "mean": self._averaged_weights,
        }
        for key, value in state.items():
            section, name = key.split("/")
            if section == "count":
                self._averaged_step_count = int(value[0])
            else:
                sections[section][name] = self._from_numpy(value)
        self._set_weights(sections["weight"])

    @abstractmethod
    def measure_batchnorm_inputs(
        self, weights: Arrays, batches: Iterable[np.ndarray], is_stem_trainable: bool
    ) -> Arrays:
        """Run `batches` of uint8 views of the whole rig in training mode, with `weights`.

        Returns, for the name of each BatchNorm that is not frozen, the count, the sum and the sum
        of squares of its inputs in each channel: (3, C). Training is not affected.
        """

    @abstractmethod
    def predict_logits(
        self, weights: Arrays, batches: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield the logits (batch, class) of the network with `weights` for each of `batches`.

        A batch has uint8 views from all of the rig's cameras. Training is not affected.
        """

    def _get_stem_weights(self) -> Arrays:
        return {
            name: self._to_numpy(weight)
            for name, weight in self._get_weights().items()
            if name.partition(".")[0] in self._stem_block_names
        }

    @abstractmethod
    def _update_weights(
        self,
        micro_batches: Iterable[MicroBatch],
        batch_size: int,
        learning_rates: dict[str, float],
        statistic_names: list[str],
        is_stem_trainable: bool,
    ) -> Any:
        """Apply one SGD update from `micro_batches`, and return [summed loss, correct count].

        `learning_rates` has the rate of each weight to update, and gradients are divided by
        `batch_size`. The BatchNorm statistics in `statistic_names` are averaged over the replicas.
        The stem runs without gradients unless `is_stem_trainable`.
        """

    @abstractmethod
    def _get_weights(self) -> dict[str, Any]: ...

    @abstractmethod
    def _set_weights(self, weights: dict[str, Any]) -> None: ...

    @abstractmethod
    def _to_numpy(self, array: Any) -> np.ndarray: ...

    @abstractmethod
    def _from_numpy(self, array: np.ndarray) -> Any: ...
