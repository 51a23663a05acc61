"""The weights that are validated and saved, with recomputed BatchNorm statistics.

The running statistics of training lag behind the weights. After a short run they are so stale that
the model's accuracy is at chance level, so they are recomputed for the current weights (Precise
BN), on all views of the rig.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gluon_car.base.concurrency import map_in_threads
from gluon_car.data.samples import Sample
from gluon_car.data.sampling import shard_batch
from gluon_car.models.serialization import save_model
from gluon_car.store.model_file import ModelInfo
from gluon_car.training.data_loader import DataLoader
from gluon_car.training.engines.trainer import Arrays, Trainer

# Training samples for the statistics: after the last epoch, and after any earlier one.
_FINAL_SAMPLE_COUNT, _INTERMEDIATE_SAMPLE_COUNT = 320, 32


def recompute_statistics(
    trainer: Trainer, batches: Iterable[np.ndarray], is_stem_trainable: bool
) -> Arrays:
    """Return the weights of `trainer`, with each BatchNorm's mean and variance over `batches`.

    Frozen statistics are unchanged. Those include the stem's unless `is_stem_trainable`.
    """
    weights = trainer.get_model_weights()
    moment_sums = trainer.measure_batchnorm_inputs(weights, batches, is_stem_trainable)
    for layer_name, (counts, sums, square_sums) in moment_sums.items():
        mean = sums / counts
        variance = np.maximum(square_sums / counts - mean**2, 0)
        weights[f"{layer_name}.running_mean"] = mean.astype(np.float32)
        weights[f"{layer_name}.running_var"] = variance.astype(np.float32)
    return weights


@dataclass
class EvaluationModel:
    """Validates and saves the weights of `trainer`, with BatchNorm statistics recomputed.

    The statistics are computed at most once per epoch.
    """

    trainer: Trainer
    loader: DataLoader
    info: ModelInfo
    extras: dict[str, np.ndarray]  # auxiliary arrays for the model file
    _weights: Arrays = field(default_factory=dict, init=False)
    _weights_epoch_count: int | None = field(default=None, init=False)

    def write_model_file(self, epoch_count: int, path: Path) -> None:
        """Write the model after `epoch_count` completed epochs to `path`."""
        info = replace(self.info, about=self.info.about | {"epochs_done": epoch_count})
        save_model(path, info, self._get_weights(epoch_count), self.extras)

    def compute_validation_metrics(self, epoch_count: int) -> dict[str, float]:
        """Return `val_loss` and `val_accuracy` after `epoch_count` completed epochs.

        Returns {} if there is no validation split. Every worker must call this method, since each
        evaluates one shard of the split.
        """
        samples, group = self.loader.dataset.get_split("val"), self.trainer.process_group
        if not samples:
            return {}
        index_batches = shard_batch(
            np.arange(len(samples)), group.world_size, self.loader.micro_batch_size
        )[group.rank]
        predictions = self.trainer.predict_logits(
            self._get_weights(epoch_count), self._load_batches(samples, index_batches)
        )
        labels, loss, correct_count = self.loader.get_labels(samples), 0.0, 0.0
        for indices, logits in zip(index_batches, predictions, strict=True):
            true_class_logits = logits[np.arange(len(indices)), labels[indices]]
            loss += float((np.logaddexp.reduce(logits, axis=1) - true_class_logits).sum())
            correct_count += int((logits.argmax(axis=1) == labels[indices]).sum())
        loss, correct_count = group.sum_values([loss, correct_count])
        return {"val_loss": loss / len(samples), "val_accuracy": correct_count / len(samples)}

    def _get_weights(self, epoch_count: int) -> Arrays:
        if self._weights_epoch_count != epoch_count:
            self._weights, self._weights_epoch_count = (
                self._compute_weights(epoch_count),
                epoch_count,
            )
        return self._weights

    def _compute_weights(self, epoch_count: int) -> Arrays:
        recipe, loader = self.trainer.recipe, self.loader
        if not epoch_count or recipe.fixed_batchnorm:
            return self.trainer.get_model_weights()
        is_final = epoch_count == recipe.epochs
        sample_count = _FINAL_SAMPLE_COUNT if is_final else _INTERMEDIATE_SAMPLE_COUNT
        sample_indices = np.concatenate(loader.create_batches(epoch_count))[:sample_count]
        # Without gradients, twice as many samples fit in memory.
        batch_size = 2 * min(loader.micro_batch_size, recipe.batch_size)
        (index_batches,) = shard_batch(sample_indices, 1, batch_size)
        batches = self._load_batches(loader.samples, index_batches)
        return recompute_statistics(
            self.trainer, batches, recipe.is_stem_trainable(epoch_count - 1)
        )

    def _load_batches(
        self, samples: list[Sample], index_batches: list[np.ndarray]
    ) -> Iterator[np.ndarray]:
        return map_in_threads(
            lambda indices: self.loader.load_all_views([samples[index] for index in indices]),
            index_batches,
            self.trainer.loader_thread_count,
        )
