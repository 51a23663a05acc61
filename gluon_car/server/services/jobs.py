"""Background jobs. Each runs in a child process, which isolates its crashes and memory use.

The child runs this module as `__main__`, and sends pickled events through its standard output.
Errors are sent as exception objects, so that the parent can format them for the page.
"""

import json
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import psutil

from gluon_car.base.errors import UserError
from gluon_car.base.messages import Interface, Option
from gluon_car.base.processes import exit_with_parent
from gluon_car.base.progress import Stage

type EventCallback = Callable[[object], None]


class JobCrashedError(UserError):
    """A job's process ended abnormally."""


@dataclass(frozen=True)
class JobStatus:
    """The state of a background job."""

    stage: Stage
    done: int = 0
    total: int = 0  # 0 if unknown
    problem: str | None = None  # the error message, if the stage is Failed
    can_prune: bool = False  # whether an update with `prune` would resolve the error or `missing`
    missing: int = 0  # entries whose directory is unavailable

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        if not isinstance(error, UserError):
            return cls(Stage.FAILED, problem=str(error))
        references = error.remediation.references if error.remediation else []
        return cls(
            Stage.FAILED,
            problem=error.format(Interface.PAGE),
            can_prune=Option("prune", True) in references,
        )


class BackgroundJob:
    """Runs the module-level `function(send_event, **arguments)` in a child process.

    `arguments` must be JSON-serializable. A listener thread calls `on_event` with each object
    passed to `send_event`, and with a JobCrashedError if the child crashes.
    """

    def __init__(
        self, function: Callable[..., None], arguments: dict[str, Any], on_event: EventCallback
    ) -> None:
        job_spec = json.dumps(
            [os.getpid(), f"{function.__module__}:{function.__name__}", arguments]
        )
        # With -P and this process's sys.path, the child imports the same modules, and none from
        # the working directory, which may be the library.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, job_spec],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self._is_stopped = False
        self.listener = threading.Thread(target=self._receive_events, args=[on_event], daemon=True)
        self.listener.start()

    def stop(self) -> None:
        """Kill the child process and join the listener. Transactions keep the index consistent."""
        self._is_stopped = True
        with self._process:  # closes the pipes and waits on exit
            self._process.kill()
            self.listener.join()

    def _receive_events(self, on_event: EventCallback) -> None:
        assert self._process.stdout
        while True:
            try:
                event = pickle.load(self._process.stdout)
            except EOFError, pickle.UnpicklingError:  # the child exited, possibly during a write
                break
            on_event(event)
        if (exit_code := self._process.wait()) and not self._is_stopped:
            on_event(
                JobCrashedError(
                    f"the background process crashed with exit code {exit_code}, possibly out of "
                    "memory; its completed work is saved"
                )
            )


def _run_job_in_child(parent_id: int, function_name: str, arguments: dict[str, Any]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the parent handles these signals
        signal.signal(signal_number, signal.SIG_IGN)
    with suppress(psutil.Error):  # request handling has priority
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10))
    exit_with_parent(parent_id)
    event_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # output printed by libraries must not corrupt the event stream

    def send_event(event: object) -> None:
        event_stream.write(pickle.dumps(event))
        event_stream.flush()

    pkgutil.resolve_name(function_name)(send_event, **arguments)


if __name__ == "__main__":
    _run_job_in_child(*json.loads(sys.argv[1]))
