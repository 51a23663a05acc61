"""Child processes that run the same training function on this machine's other devices."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gluon_car.base.errors import UserError
from gluon_car.base.progress import print_notice


@contextmanager
def start_replicas(run_replica: Callable[[int], object], device_count: int) -> Iterator[None]:
    """Call the picklable `run_replica` in a new process for indices 1 to `device_count` - 1.

    They terminate when the `with` block or this process exits. `multiprocessing` is not used,
    because it would run the caller's main script again.
    """
    search_path = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    processes = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": search_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        for _ in range(1, device_count)
    ]
    try:
        for device_index, process in enumerate(processes, 1):
            assert process.stdin
            pickle.dump((run_replica, device_index), process.stdin)
            process.stdin.flush()
        yield
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def _run_replica() -> None:
    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run_replica, device_index = pickle.load(sys.stdin.buffer)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        run_replica(device_index)
    except UserError as error:
        print_notice(f"Error on device {device_index}: {error}")


if __name__ == "__main__":
    _run_replica()
