"""Progress events, progress bars and notices. Standard output is reserved for results."""

import enum
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tqdm import tqdm

from gluon_car.base.messages import Message, MessageSource


class Stage(enum.StrEnum):
    """The state of an indexing or duplicate detection job. The values are part of the HTTP API."""

    STARTING = "Starting"
    LISTING = "Listing"
    PREPARING = "Preparing"  # includes model downloads
    CHECKING = "Checking"
    PREVIEWING = "Previewing"  # thumbnails and sizes, before any embedding
    INDEXING = "Indexing"
    MEASURING = "Measuring"
    COMPARING = "Comparing"
    # The remaining stages are idle states of the server's background jobs.
    WATCHING = "Watching"
    DONE = "Done"
    FAILED = "Failed"
    OFF = "Off"


class ProgressEvent(NamedTuple):
    """`done` of `total` units of work in `stage` are complete. A `total` of 0 means unknown."""

    stage: Stage
    done: int = 0
    total: int = 0


type ProgressCallback = Callable[[ProgressEvent], object]


def create_progress_bar(
    iterable: Iterable[Any] | None, label: str, total: int | None = None, **tqdm_options: Any
) -> Any:
    """Return a tqdm bar for `iterable`, titled `label`, on standard error.

    The bar appears after 1 s, and updates every 30 s if standard error is not a terminal.
    """
    interval_seconds = 0.2 if sys.stderr.isatty() else 30
    defaults = {"unit": " shapes", "delay": 1, "mininterval": interval_seconds, "maxinterval": 60}
    options = defaults | tqdm_options
    return tqdm(iterable, label, total, file=sys.stderr, dynamic_ncols=True, **options)


def print_notice(message: MessageSource) -> None:
    """Print `message` to standard error without corrupting an active progress bar."""
    tqdm.write(str(Message(message)), file=sys.stderr)
