"""Collective operations over `torch.distributed`, with one process for each device."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from gluon_car.base.concurrency import get_cpu_count
from gluon_car.base.errors import UserError
from gluon_car.base.messages import Option
from gluon_car.torch_engine.devices import to_torch_device
from gluon_car.training.backend import Backend
from gluon_car.training.engines.distributed import ProcessGroup, Rendezvous, resolve_addresses


class TorchProcessGroup(ProcessGroup):
    """A process group, joined as `backend.devices[device_index]` of machine `rendezvous.rank`.

    All machines must have the same device count. The constructor blocks until all replicas have
    joined. CPU tensors use Gloo, and GPU tensors NCCL. PyTorch's default group is not affected.
    """

    def __init__(self, rendezvous: Rendezvous, backend: Backend, device_index: int) -> None:
        device_count = len(backend.devices)
        self.world_size = rendezvous.workers * device_count
        self.rank = rendezvous.rank * device_count + device_index
        self._timeout_seconds = rendezvous.cluster_timeout
        timeout = timedelta(seconds=rendezvous.cluster_timeout)
        local_address, root_address, port = resolve_addresses(rendezvous, is_root=self.rank == 0)
        device = to_torch_device(backend.devices[device_index])
        self._previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(
            max(min(self._previous_thread_count, get_cpu_count() // device_count), 1)
        )
        # By default, the store would listen on every address.
        listener = socket.create_server((root_address, port)).detach() if self.rank == 0 else None
        api: Any = distributed
        with self._convert_errors():
            store = api.TCPStore(
                root_address,
                port,
                self.world_size,
                self.rank == 0,
                timeout,
                master_listen_fd=listener,
            )
            options = api.ProcessGroupGloo._Options()
            options._devices = [api.ProcessGroupGloo.create_device(hostname=local_address)]
            options._timeout = timeout
            self._groups = {"cpu": api.ProcessGroupGloo(store, self.rank, self.world_size, options)}
            if device.type == "cuda":
                if local_address.startswith("127."):
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
                torch.cuda.set_device(device)
                self._groups["cuda"] = api.ProcessGroupNCCL(
                    api.PrefixStore("nccl", store), self.rank, self.world_size, timeout
                )

    def sum_across_workers(self, arrays: list[Tensor]) -> None:
        buffer = torch.cat([array.flatten() for array in arrays])
        with self._convert_errors():
            self._groups[buffer.device.type].allreduce([buffer]).wait()
        for array, total in zip(arrays, buffer.split([x.numel() for x in arrays]), strict=True):
            array.copy_(total.view(array.shape))

    def sum_values(self, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        self.sum_across_workers([totals])
        return totals.tolist()

    def broadcast_bytes(self, data: bytes) -> bytes:
        (byte_count,) = self.sum_values([len(data) if self.rank == 0 else 0])
        buffer = np.zeros(int(byte_count), np.uint8)
        if self.rank == 0:
            buffer[:] = np.frombuffer(data, np.uint8)
        with self._convert_errors():
            self._groups["cpu"].broadcast(torch.from_numpy(buffer), 0).wait()
        return buffer.tobytes()

    def close(self) -> None:
        for group in self._groups.values():
            group.shutdown()
        self._groups.clear()
        torch.set_num_threads(self._previous_thread_count)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise UserError(
                f"another worker has exited, or has not responded to rank {self.rank} for "
                f"{self._timeout_seconds:g} s",
                t"restart all workers to resume; if a worker is slow, increase "
                t"{Option('cluster_timeout')}",
            ) from error
