"""TensorBoard event files in a run's directory."""

from collections.abc import Mapping
from pathlib import Path

EVENT_FILE_GLOB = "events.out.tfevents.*"
_FLUSH_SECONDS = 10


class TensorBoardLog:
    """Writes scalars to a new event file in `directory`, purging events after `step_count`."""

    def __init__(self, directory: Path, step_count: int) -> None:
        from tensorboardX import SummaryWriter

        # An absolute path, because the library treats a prefix such as `s3:` as remote storage.
        self._writer = SummaryWriter(
            str(directory.absolute()), purge_step=step_count + 1, flush_secs=_FLUSH_SECONDS
        )

    def write_scalars(self, step_count: int, scalars: Mapping[str, float]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step_count)

    def close(self) -> None:
        self._writer.close()
