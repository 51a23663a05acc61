"""Termination of a child process when its parent exits."""

import os
import threading
import time
from contextlib import suppress

_POLL_INTERVAL_SECONDS = 0.25


def exit_with_parent(parent_id: int) -> None:
    """Start a thread that terminates this process when the process `parent_id` exits.

    `parent_id` must come from the parent's `os.getpid()`: on Windows, `os.getppid()` does not
    change when the parent exits, and in a virtual environment it is the ID of a launcher.
    """
    import psutil

    def wait_and_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_id)
            # `is_running` detects a reused ID, but is true for a zombie.
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
