"""The result of `train`, which is also stored in the run's `result.json`."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from gluon_car.base.atomic_write import write_json
from gluon_car.evaluation.results import Record, SplitScores
from gluon_car.training.run_directory import RunDirectory

EMPTY_SPLIT_SCORES = SplitScores(0, None, None, None, None)


@dataclass(frozen=True)
class TrainingResult(Record):
    """A finished run's settings and metrics. In a cluster, only rank 0 gets a non-empty one."""

    data: str = ""  # the dataset's name
    settings: dict[str, Any] = field(default_factory=dict)  # by option name
    calibration: dict[str, Any] | None = None
    val: SplitScores | None = None
    test: SplitScores = EMPTY_SPLIT_SCORES
    skipped: list[str] = field(default_factory=list)  # one error for each skipped file
    # Groups of shapes with identical views that span splits or classes
    identical: list[list[str]] = field(default_factory=list)
    # Groups of near-duplicates that span splits; None if the run did not search for them
    twins: list[list[str]] | None = None
    run: str = ""  # the run directory
    example: str = ""  # the path of a sample, for the suggested `classify` command

    def write_result_file(self, run_directory: RunDirectory) -> None:
        """Write `result.json` in `run_directory`, without the path fields `run` and `example`."""
        document = {
            name: value for name, value in self.to_json().items() if name not in ("run", "example")
        }
        write_json(run_directory.result_path, document)

    @classmethod
    def from_run_directory(cls, run_directory: RunDirectory, example: str) -> Self:
        """Read `result.json` from `run_directory`, and fill in `run` and `example`."""
        document = json.loads(run_directory.result_path.read_bytes())
        for split in document.keys() & {"val", "test"}:
            if interval := document[split].get("accuracy_interval"):
                document[split]["accuracy_interval"] = tuple(interval)
            document[split] = SplitScores(**document[split])
        return cls(**document | {"run": str(run_directory.path), "example": example})
