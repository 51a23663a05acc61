"""Terminal progress bars for jobs that report `ProgressEvent`s."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gluon_car.base.progress import ProgressCallback, ProgressEvent, Stage, create_progress_bar


@contextmanager
def show_stage_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback that shows one bar for each stage whose total is known."""
    bars: dict[Stage, Any] = {}

    def close_bars() -> None:
        for bar in bars.values():
            bar.close()

    def on_progress(event: ProgressEvent) -> None:
        if event.total and event.stage not in bars:
            close_bars()
            bars[event.stage] = create_progress_bar(None, event.stage, event.total, unit=" files")
        if bar := bars.get(event.stage):
            bar.update(event.done - bar.n)

    try:
        yield on_progress
    finally:
        close_bars()
