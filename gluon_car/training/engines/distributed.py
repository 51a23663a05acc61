"""Collective operations among machines, over MXNet's `dist_sync` key-value store.

The store only sums arrays; each worker applies the same update itself. Rank 0 starts the store's
scheduler and server processes, which exit when it does.
"""

import ipaddress
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.errors import UserError
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.training.options import ClusterOptions

# Importing MXNet runs the service that DMLC_ROLE names. The thread exits the process when standard
# input closes, which happens when rank 0 ends.
_SERVICE_SCRIPT = (
    "import os, signal, sys, threading\n"
    "signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    "threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()\n"
    "import gluon_car.models.mxnet_compat"
)


class LoopbackRendezvous(NamedTuple):
    """The counterpart of `ClusterOptions` for the processes of a single machine."""

    cluster: str
    workers: int = 1
    rank: int = 0
    cluster_timeout: float = ClusterOptions.cluster_timeout

    @classmethod
    def create_on_free_port(cls) -> LoopbackRendezvous:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return cls(f"127.0.0.1:{listener.getsockname()[1]}")


type Rendezvous = ClusterOptions | LoopbackRendezvous


class ProcessGroup:
    """The workers of a run. This base class is a single worker, so its operations are no-ops."""

    world_size, rank = 1, 0

    def sum_across_workers(self, arrays: list[Any]) -> None:
        """All-reduce: replace each of the engine's `arrays` with its sum over the workers."""

    def sum_values(self, values: list[float]) -> list[float]:
        """Return the sum of each of `values` over the workers."""
        return values

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Return the `data` of rank 0, on every worker."""
        return data

    def close(self) -> None:
        """Release the group's resources. No collective operation may be called afterwards."""


class GluonProcessGroup(ProcessGroup):
    """A group of `cluster.workers` processes. The constructor blocks until all have joined."""

    def __init__(self, cluster: ClusterOptions) -> None:
        from gluon_car.models.mxnet_compat import mx

        self._mx, self._timeout_seconds = mx, cluster.cluster_timeout
        self.world_size, self.rank = cluster.workers, cluster.rank
        os.environ.update(_build_dmlc_environment(cluster))
        self._services = [
            subprocess.Popen(
                [sys.executable, "-c", _SERVICE_SCRIPT],
                env=os.environ | {"DMLC_ROLE": role, "OMP_NUM_THREADS": "1"},
                cwd=Path(__file__).parents[3],  # makes gluon_car importable if it is not installed
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
            )
            for role in (("scheduler", "server") if self.rank == 0 else ())
        ]
        self._keys_by_size: dict[int, int] = {}  # one store key for each buffer size
        os.environ["DMLC_ROLE"] = "worker"
        with self._enforce_timeout():
            self._store = mx.kv.create("dist_sync")

    def sum_across_workers(self, arrays: list[Any]) -> None:
        nd = self._mx.nd
        buffer = nd.concat(*(array.reshape((-1,)) for array in arrays), dim=0)
        nd.waitall()
        with self._enforce_timeout():
            if buffer.size not in self._keys_by_size:
                key = self._keys_by_size[buffer.size] = len(self._keys_by_size)
                self._store.broadcast(key, buffer, out=nd.zeros_like(buffer))
                nd.waitall()
            total = nd.zeros_like(buffer)
            self._store.pushpull(self._keys_by_size[buffer.size], buffer, out=total)
            nd.waitall()
        offset = 0
        for array in arrays:
            total[offset : offset + array.size].reshape(array.shape).copyto(array)
            offset += array.size

    def sum_values(self, values: list[float]) -> list[float]:
        totals = self._mx.nd.array(values)
        self.sum_across_workers([totals])
        return totals.asnumpy().tolist()

    def broadcast_bytes(self, data: bytes) -> bytes:
        # A sum to which the other ranks add zeros. float32 represents uint16 values exactly.
        def broadcast_uint16(values: np.ndarray) -> np.ndarray:
            array = self._mx.nd.array(values if self.rank == 0 else np.zeros_like(values))
            self.sum_across_workers([array])
            return array.asnumpy().astype(np.uint16)

        header = np.array([len(data)], np.uint64).view(np.uint16)
        byte_count = int(broadcast_uint16(header).view(np.uint64)[0])
        padded = data[:byte_count].ljust(byte_count + 2 - byte_count % 2, b"\0")
        return broadcast_uint16(np.frombuffer(padded, np.uint16)).tobytes()[:byte_count]

    def close(self) -> None:
        with self._enforce_timeout():
            del self._store
        for service in self._services:
            service.communicate()

    @contextmanager
    def _enforce_timeout(self) -> Iterator[None]:
        """Exit the process if the block exceeds the timeout.

        MXNet waits for a dead worker indefinitely, in native code that cannot be interrupted.
        """

        def exit_on_timeout() -> None:
            print_notice(
                t"Error: another worker has not responded for {self._timeout_seconds:g} s, so rank "
                t"{self.rank} exits. Restart all workers to resume; if a worker is slow, increase "
                t"{Option('cluster_timeout')}."
            )
            os._exit(1)

        timer = threading.Timer(self._timeout_seconds, exit_on_timeout)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


def resolve_addresses(cluster: Rendezvous, is_root: bool) -> tuple[str, str, int]:
    """Return this machine's IP address on the route to rank 0, and rank 0's address and port.

    Raises UserError if there is no such route, or if `is_root` and the port cannot be bound.
    """
    host, _, port = cluster.cluster.rpartition(":")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route_probe:
            # Connecting a UDP socket sends nothing; it selects the local address for that route.
            route_probe.connect((host, int(port)))
            local_address, root_address = route_probe.getsockname()[0], route_probe.getpeername()[0]
        if is_root:
            socket.create_server((root_address, int(port))).close()
    except OSError as error:
        raise UserError(
            t"cannot use {Option('cluster', cluster.cluster)}: {error.strerror}"
        ) from error
    # On rank 0's own host, the route may have selected another of the host's addresses.
    with suppress(OSError), socket.socket() as bind_probe:
        bind_probe.bind((root_address, 0))
        local_address = root_address
    if ipaddress.ip_address(root_address).is_loopback and host not in (root_address, "localhost"):
        print_notice(
            f"{host} resolves to the loopback address {root_address}, which other machines cannot "
            "reach; pass its network IP address instead."
        )
    return local_address, root_address, int(port)


def _build_dmlc_environment(cluster: ClusterOptions) -> dict[str, str]:
    """Return the environment variables that connect MXNet's key-value store to `cluster`."""
    local_address, root_address, port = resolve_addresses(cluster, is_root=cluster.rank == 0)
    return {
        "DMLC_PS_ROOT_URI": root_address,
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": local_address,
        "DMLC_USE_KUBERNETES": "0",  # 1 would listen on every address
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": str(cluster.workers),
    }
