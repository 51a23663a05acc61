"""The training loop: steps, checkpoints and the log."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import safetensors.numpy

from gluon_car.base.concurrency import map_in_threads
from gluon_car.base.errors import UserError
from gluon_car.base.messages import Option
from gluon_car.base.progress import create_progress_bar, print_notice
from gluon_car.data.sampling import shard_batch
from gluon_car.reports.metric_plots import plot_training_curves
from gluon_car.training.data_loader import DataLoader, MicroBatch
from gluon_car.training.engines.trainer import Trainer
from gluon_car.training.precise_bn import EvaluationModel
from gluon_car.training.run_directory import RunDirectory, TrainingProgress
from gluon_car.training.tensorboard_log import TensorBoardLog

_SECONDS_PER_DAY = 86400
_MAX_SAVING_FRACTION = 0.05  # of the wall time, for saving intermediate models
# The throughput estimate skips the first micro-batches, which build the graph.
_WARMUP_MICRO_BATCHES, _TIMED_MICRO_BATCHES = 3, 4


@dataclass
class TrainingLoop:
    """Runs `trainer` over the batches of `loader`, and writes the results to `run_directory`."""

    trainer: Trainer
    loader: DataLoader
    evaluation_model: EvaluationModel
    run_directory: RunDirectory | None  # None on every worker but rank 0
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        self._recipe, self._process_group = self.trainer.recipe, self.trainer.process_group
        self._steps_per_epoch = self.loader.steps_per_epoch
        self._micro_batch_count = 0
        self._tensorboard_log: TensorBoardLog | None = None

    def run(self) -> TrainingProgress:
        """Train from the checkpoint, if any, to the last epoch, and save the model.

        Returns the final progress. Raises UserError if the loss or a weight is not finite.
        """
        progress = self._restore_checkpoint()
        remaining_epochs = range(len(progress.history), self._recipe.epochs)
        self._progress_bar = create_progress_bar(
            None,
            "Training",
            self._recipe.epochs * len(self.loader.samples),
            initial=self.loader.count_processed_samples(progress.step),
            delay=0,
            disable=not (self.run_directory and remaining_epochs),
        )
        self._last_checkpoint_time = time.monotonic()
        self._next_model_time = self._last_checkpoint_time + self.checkpoint_seconds
        # One queue spans all epochs, so that none begins by waiting for its first batch.
        prefetched = map_in_threads(
            lambda request: self._load_micro_batch(*request),
            self._generate_load_requests(remaining_epochs, progress.step),
            self.trainer.loader_thread_count,
        )
        with self._progress_bar, self.trainer.apply_engine_settings(), ExitStack() as stack:
            stack.callback(prefetched.close)  # type: ignore[attr-defined]
            if self.run_directory and remaining_epochs:
                self._tensorboard_log = TensorBoardLog(self.run_directory.path, progress.step)
                stack.callback(self._tensorboard_log.close)
            for epoch in remaining_epochs:
                self._train_epoch(epoch, progress, prefetched)
                progress = self._finish_epoch(progress)
                if epoch == remaining_epochs[-1] or time.monotonic() >= self._next_model_time:
                    self._save_model(progress)
                elif self.run_directory:  # a short epoch does not justify a checkpoint
                    self.run_directory.write_log(progress)
        if self.run_directory and not remaining_epochs and not self.run_directory.is_finished():
            self._save_model(progress)
        return progress

    def _restore_checkpoint(self) -> TrainingProgress:
        """Load rank 0's checkpoint into every worker's trainer, and return its progress."""
        progress, state = (
            self.run_directory.load_checkpoint() if self.run_directory else (TrainingProgress(), {})
        )
        if self._process_group.world_size > 1:
            broadcast = self._process_group.broadcast_bytes
            progress = TrainingProgress.from_json(broadcast(progress.to_json().encode()))
            serialized_state = safetensors.numpy.save(state or self.trainer.get_state())
            state = safetensors.numpy.load(broadcast(serialized_state))
        self.trainer.load_state(state)
        if progress.step:
            step_count = self._steps_per_epoch * self._recipe.epochs
            print_notice(f"Resuming after step {progress.step} of {step_count}.")
        return progress

    def _list_remaining_batches(self, epoch: int, step: int) -> list[tuple[int, np.ndarray]]:
        """Return (step, sample indices) for the batches of `epoch`, from `step` on."""
        batches = enumerate(self.loader.create_batches(epoch), epoch * self._steps_per_epoch)
        return [(batch_step, batch) for batch_step, batch in batches if batch_step >= step]

    def _generate_load_requests(
        self, epochs: range, first_step: int
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield (step, device index, sample indices) for this worker's micro-batches in `epochs`.

        Steps before `first_step` are skipped.
        """
        for epoch in epochs:
            for step, batch in self._list_remaining_batches(epoch, first_step):
                for device_index, sample_indices in self._schedule_micro_batches(batch):
                    yield step, device_index, sample_indices

    def _load_micro_batch(self, step: int, device_index: int, indices: np.ndarray) -> MicroBatch:
        micro_batch = self.loader.load_micro_batch(step, device_index, indices)
        return replace(micro_batch, views=self.trainer.convert_views(micro_batch.views))

    def _train_epoch(
        self, epoch: int, progress: TrainingProgress, prefetched: Iterator[MicroBatch]
    ) -> None:
        """Run the remaining steps of `epoch`, and update `progress` in place."""
        for step, batch in self._list_remaining_batches(epoch, progress.step):
            start_time = time.monotonic()
            self.trainer.select_views(self.loader.sample_view_indices(step))
            schedule = self._schedule_micro_batches(batch)
            micro_batches = self._track_progress(islice(prefetched, len(schedule)), progress)
            elapsed_epochs = progress.step / self._steps_per_epoch
            loss, correct_count = self.trainer.run_step(micro_batches, len(batch), elapsed_epochs)
            if not np.isfinite(loss):
                raise self._create_divergence_error(f"the loss became {loss}", progress)
            progress.step += 1
            progress.loss += loss
            progress.right += correct_count
            step_seconds = time.monotonic() - start_time
            progress.seconds += step_seconds
            self._log_scalars(
                progress,
                {
                    "train/loss": loss / len(batch),
                    "train/accuracy": correct_count / len(batch),
                    "train/learning_rate": self._recipe.compute_learning_rate(
                        "classifier", elapsed_epochs
                    ),
                    "train/shapes_per_second": len(batch) / step_seconds,
                },
            )
            mean_loss = f"{loss / len(batch):.3f}"
            self._progress_bar.set_postfix(epoch=epoch + 1, loss=mean_loss, refresh=False)
            if time.monotonic() - self._last_checkpoint_time >= self.checkpoint_seconds:
                self._save_checkpoint(progress)

    def _log_scalars(self, progress: TrainingProgress, scalars: dict[str, float]) -> None:
        if self._tensorboard_log:
            self._tensorboard_log.write_scalars(progress.step, scalars)

    def _schedule_micro_batches(self, batch: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Return this worker's part of `batch` as (device index, sample indices), round-robin."""
        device_count, group = self.trainer.device_count, self._process_group
        shards = shard_batch(batch, device_count * group.world_size, self.loader.micro_batch_size)
        local_shards = shards[device_count * group.rank :][:device_count]
        return [
            (device_index, shard[position])
            for position in range(len(local_shards[0]))
            for device_index, shard in enumerate(local_shards)
            if position < len(shard)
        ]

    def _track_progress(
        self, micro_batches: Iterator[MicroBatch], progress: TrainingProgress
    ) -> Iterator[MicroBatch]:
        """Yield `micro_batches`, recording the time spent waiting for each and updating the bar."""
        request_time = time.monotonic()
        for micro_batch in micro_batches:
            progress.waiting += time.monotonic() - request_time
            self._warn_if_slow(len(micro_batch.labels))
            yield micro_batch
            self._progress_bar.update(len(micro_batch.labels) * self._process_group.world_size)
            request_time = time.monotonic()

    def _warn_if_slow(self, micro_batch_size: int) -> None:
        """Count one micro-batch of `micro_batch_size` shapes toward the throughput estimate.

        After the first few, prints a notice if recipe `paper` will take 12 hours or more.
        """
        self._micro_batch_count += 1
        if self._micro_batch_count == _WARMUP_MICRO_BATCHES:
            self._timing_start = time.monotonic()
        elif (
            self._micro_batch_count == _WARMUP_MICRO_BATCHES + _TIMED_MICRO_BATCHES
            and self.run_directory
            and self._recipe.name == "paper"
        ):
            sample_count = _TIMED_MICRO_BATCHES * micro_batch_size * self._process_group.world_size
            samples_per_second = sample_count / (time.monotonic() - self._timing_start)
            remaining_count = self._progress_bar.total - self._progress_bar.n
            if (days := remaining_count / samples_per_second / _SECONDS_PER_DAY) >= 0.5:
                print_notice(
                    t"Recipe paper will take about {days:.1f} days on this machine. "
                    t"{Option('recipe', 'auto')} is designed for CPUs, and needs about 1% of the "
                    t"computation."
                )

    def _finish_epoch(self, progress: TrainingProgress) -> TrainingProgress:
        """Run validation, and return `progress` with the epoch's log entry and zeroed totals."""
        epoch, sample_count = len(progress.history), len(self.loader.samples)
        validation_metrics = self.evaluation_model.compute_validation_metrics(epoch + 1)
        self._log_scalars(
            progress, {name.replace("_", "/"): x for name, x in validation_metrics.items()}
        )
        log_entry = {
            "epoch": epoch + 1,
            "rate": self._recipe.compute_learning_rate("classifier", epoch),
            "loss": progress.loss / sample_count,
            "accuracy": progress.right / sample_count,
            **validation_metrics,
            "seconds": round(progress.seconds, 2),
            "waiting_seconds": round(progress.waiting, 3),
        }
        if self.run_directory:
            metrics = ", ".join(
                f"{name} {value:.3f}"
                for name, value in log_entry.items()
                if name.endswith(("loss", "accuracy"))
            )
            print_notice(f"Epoch {epoch + 1}: {metrics}")
        return TrainingProgress(progress.step, [*progress.history, log_entry])

    def _save_checkpoint(self, progress: TrainingProgress) -> None:
        if self.run_directory:
            state = self.trainer.get_state()
            if not all(np.isfinite(array).all() for array in state.values()):
                raise self._create_divergence_error("a weight became NaN or infinite", progress)
            self.run_directory.save_checkpoint(progress, state)
        self._last_checkpoint_time = time.monotonic()

    def _save_model(self, progress: TrainingProgress) -> None:
        """Save a checkpoint at `progress`, the model file and the training curves, on rank 0."""
        if not self.run_directory:
            return
        self._save_checkpoint(progress)
        start_time = time.monotonic()
        self.evaluation_model.write_model_file(len(progress.history), self.run_directory.model_path)
        if progress.history:
            plot_training_curves(progress.history, self.run_directory.curves_path)
        end_time = time.monotonic()
        min_interval = (end_time - start_time) / _MAX_SAVING_FRACTION
        self._next_model_time = end_time + max(self.checkpoint_seconds, min_interval)

    def _create_divergence_error(self, cause: str, progress: TrainingProgress) -> UserError:
        elapsed_epochs = min(progress.step / self._steps_per_epoch, self._recipe.epochs)
        learning_rate = self._recipe.compute_learning_rate("classifier", elapsed_epochs)
        return UserError(
            f"training diverged: {cause} by step {progress.step + 1}, at a learning rate of "
            f"{learning_rate:.3g}",
            t"restart with a new {Option('out')} and a lower {Option('rate')}",
        )
