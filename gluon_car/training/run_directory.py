"""The files of a training run: settings, split, checkpoint, log, model and result."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.base.atomic_write import validate_output_path, write_bytes, write_csv, write_json
from gluon_car.base.errors import format_list, require
from gluon_car.base.messages import Option
from gluon_car.base.paths import is_ignored_name
from gluon_car.data.dataset import Dataset
from gluon_car.store.model_file import MODEL_FILE_NAME
from gluon_car.store.safetensors_io import read_tensor_file, write_tensor_file
from gluon_car.training.migrations import migrate_settings
from gluon_car.training.tensorboard_log import EVENT_FILE_GLOB

RUN_FORMAT_VERSION = 2  # `migrations` describes version 1
SETTINGS_FILE_NAME = "settings.json"


@dataclass
class TrainingProgress:
    """The position and the metrics of a run. The field names are keys in the checkpoint."""

    step: int = 0  # the number of completed steps
    history: list[dict[str, float]] = field(default_factory=list)  # one entry per completed epoch
    # Totals of the current epoch
    loss: float = 0.0
    right: float = 0.0  # correct predictions
    seconds: float = 0.0
    waiting: float = 0.0  # seconds spent waiting for the data loader

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str | bytes) -> TrainingProgress:
        return TrainingProgress(**json.loads(text))


@dataclass(frozen=True)
class RunSettings:
    """The contents of `settings.json`. Both dictionaries are empty for a new run."""

    version: int = RUN_FORMAT_VERSION
    settings: dict[str, Any] = field(default_factory=dict)  # a resuming command must match these
    chosen: dict[str, Any] = field(default_factory=dict)  # machine-dependent automatic values


class RunDirectory:
    """Reads and writes the run at `path`, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / MODEL_FILE_NAME
        self.result_path = path / "result.json"
        self.curves_path = path / "curves.png"
        self._settings_path = path / SETTINGS_FILE_NAME
        self._checkpoint_path = path / "checkpoint.safetensors"
        self._log_path = path / "log.jsonl"
        self._split_path = path / "split.csv"

    def is_finished(self) -> bool:
        return self.result_path.exists() and self.model_path.exists()

    def load_settings(self) -> RunSettings:
        """Return the saved settings, or empty ones if there is no checkpoint or model to resume.

        Raises UserError if they are corrupt or of a newer format.
        """
        saved = self._read_settings_file()
        if not saved or not (self._checkpoint_path.exists() or self.model_path.exists()):
            return RunSettings()
        require(
            saved.version <= RUN_FORMAT_VERSION,
            f"{self.path} has run format version {saved.version}, from a newer gluon-car; expected "
            f"at most {RUN_FORMAT_VERSION}",
            "upgrade to resume it",
        )
        return saved

    def validate_path(self, input_paths: Sequence[Path], force: bool) -> None:
        """Raise UserError unless the directory is new, empty or a run, or `force` is true.

        Also raises if a file of the run would overwrite one of `input_paths`.
        """
        require(
            not self.path.is_file(),
            t"{Option('out')} must be a directory, but {self.path} is a file",
        )
        is_run = self._read_settings_file() is not None
        require(
            is_run or force or all(is_ignored_name(path.name) for path in self.path.glob("*")),
            f"{self.path} contains other files and is not a run directory, "
            "expected a new or empty directory, or a run to resume",
            t"pass a new {Option('out')}, or {Option('force', True)} to write the run there anyway",
        )
        for path in self._list_run_files():
            validate_output_path(path, lambda _: is_run, input_paths, force)

    def validate_settings(self, settings: dict[str, Any]) -> None:
        """Raise UserError, which lists the differences, if `settings` contradict the saved ones."""
        saved = self.load_settings().settings
        differences = [
            f"{name}: the run has {saved[name]}, got {value}"
            for name, value in json.loads(json.dumps(settings)).items()  # tuples become lists
            if name in saved and saved[name] != value
        ]
        require(
            not differences,
            f"{self.path} contains a run with different settings:{format_list(differences)}",
            t"Pass the run's settings to resume it, or a new {Option('out')}.",
        )

    def initialize_run(
        self, run_settings: RunSettings, inputs: dict[str, Any], dataset: Dataset
    ) -> None:
        """Write `run_settings` and `inputs` to `settings.json`, and `dataset` to `split.csv`.

        If there is no run to resume, stale run files are deleted first.
        """
        if not self.load_settings().settings:  # stale files would be mistaken for this run's
            for path in self._list_run_files():
                path.unlink(missing_ok=True)
        write_json(self._settings_path, asdict(run_settings) | {"inputs": inputs})
        rows = [
            [dataset.wrapper_prefix + sample.name, sample.split, dataset.get_target(sample)]
            for sample in dataset.samples
        ]
        write_csv(self._split_path, [["path", "split", "label"], *rows])

    def save_checkpoint(self, progress: TrainingProgress, state: dict[str, np.ndarray]) -> None:
        """Atomically write `progress` and the trainer's `state`, and then the log."""
        write_tensor_file(self._checkpoint_path, "checkpoint", progress.to_json(), state)
        self.write_log(progress)

    def load_checkpoint(self) -> tuple[TrainingProgress, dict[str, np.ndarray]]:
        """Return the progress and the trainer's state. Both are empty for a new run.

        Raises UserError if the checkpoint is corrupt, or is missing although a model exists.
        """
        if not self._checkpoint_path.exists():
            require(
                not self.model_path.exists(),
                f"{self.path} has a model but no {self._checkpoint_path.name} to resume from",
                t"pass a new {Option('out')}",
            )
            return TrainingProgress(), {}
        progress_json, state = read_tensor_file(self._checkpoint_path, "checkpoint")
        return TrainingProgress.from_json(progress_json), state

    def write_log(self, progress: TrainingProgress) -> None:
        """Rewrite `log.jsonl` with one line for each epoch in `progress.history`."""
        lines = "".join(json.dumps(log_entry) + "\n" for log_entry in progress.history)
        write_bytes(self._log_path, lines.encode())

    def _list_run_files(self) -> list[Path]:
        return [
            self.result_path,
            self.model_path,
            self.curves_path,
            self._log_path,
            self._split_path,
            *(self.path.glob(EVENT_FILE_GLOB) if self._read_settings_file() else ()),
            self._checkpoint_path,
            self._settings_path,
        ]

    def _read_settings_file(self) -> RunSettings | None:
        try:
            document = json.loads(self._settings_path.read_bytes())
            if "recipe" not in document["settings"]:
                return None  # another program's settings.json
            document = migrate_settings(document)
            return RunSettings(int(document["version"]), document["settings"], document["chosen"])
        except OSError, ValueError, LookupError, TypeError:
            require(
                not self._checkpoint_path.exists(),
                f"{self._settings_path} is missing or corrupt, but is required to resume from "
                f"{self._checkpoint_path.name}",
                t"restore it, or pass a new {Option('out')}",
            )
            return None
