"""Background jobs: errors cross the process boundary as data."""

import os
import queue
import shutil
from contextlib import closing

import pytest

from gluon_car import build_index
from gluon_car.base.errors import UserError
from gluon_car.base.messages import Interface, Option
from gluon_car.base.progress import ProgressEvent, Stage
from gluon_car.server.services.jobs import BackgroundJob, JobStatus
from gluon_car.server.services.workspace import Workspace
from tests.support.serving import SHAPE_COUNT, wait_until


def _send_error_and_crash(send_event):
    print("output that must not reach the event stream", flush=True)
    send_event(ProgressEvent(Stage.INDEXING, 1, 2))
    send_event(UserError(t"{Option('size_within')} is invalid", t"pass {Option('force', True)}"))
    os._exit(3)


def test_job_delivers_events_and_reports_its_crash():
    events = queue.SimpleQueue()
    job = BackgroundJob(_send_error_and_crash, {}, events.put)
    try:
        progress, error, crash = (events.get(timeout=120) for _ in range(3))
    finally:
        job.stop()
    assert progress == ProgressEvent(Stage.INDEXING, 1, 2)
    assert error.format(Interface.CLI) == "--size-within is invalid; pass --force"
    assert JobStatus.from_error(error) == JobStatus(Stage.FAILED, problem="size within is invalid")
    assert "crashed with exit code 3" in JobStatus.from_error(crash).problem


@pytest.mark.parametrize("error", [OSError("disk failure"), UserError("add --prune", "prune=True")])
def test_can_prune_does_not_depend_on_message_text(error):
    assert not JobStatus.from_error(error).can_prune


@pytest.mark.slow
def test_watcher_offers_pruning_and_restarts_after_a_crash(served_directories_copy):
    library, index = served_directories_copy
    copy_count = 120
    (library / "copies").mkdir()
    for copy_index in range(copy_count):
        shutil.copy(library / "parts/brick.off", library / f"copies/{copy_index}.off")
    build_index(library, index)
    shutil.rmtree(library / "copies")
    with closing(Workspace(library, index)) as workspace:
        watcher = workspace.watcher
        watcher.start()
        wait_until(lambda: not watcher.is_indexing())
        assert watcher.status == JobStatus(Stage.WATCHING, can_prune=True, missing=copy_count)
        assert len(workspace.index) == SHAPE_COUNT + copy_count

        watcher.start(prune=True)
        wait_until(lambda: not watcher.is_indexing())
        assert watcher.status == JobStatus(Stage.WATCHING)
        assert len(workspace.index) == SHAPE_COUNT

        watcher._job._process.kill()
        shutil.copy(library / "parts/brick.off", library / "copy.off")
        wait_until(lambda: len(workspace.index) == SHAPE_COUNT + 1)
