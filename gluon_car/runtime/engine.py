"""The interface of inference engines, and a pipeline that overlaps rendering with inference."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError


class ModelOutput(NamedTuple):
    """A network's output for one shape."""

    logits: np.ndarray  # (classes,)
    descriptor: np.ndarray  # (C,), the input of the last layer

    @classmethod
    def from_batch(cls, graph_outputs: Sequence[np.ndarray]) -> ModelOutput:
        """Return the logits and descriptor in `graph_outputs`, which have a batch size of 1."""
        *logits, descriptors = graph_outputs  # the ImageNet feature graph has no logits
        return cls(np.ravel(logits), descriptors[0])


class Engine(Protocol):
    """Runs a model on each shape's uint8 views (M, 1 or 3, S, S): M images of S x S pixels.

    `expected_count` is the approximate number of shapes in the job. An engine may use it to
    optimize for latency or for throughput.
    """

    name: str

    @property
    def precision(self) -> str: ...

    def start_warm_up(self, expected_count: int) -> None:
        """Start any background warm-up for a job of `expected_count` shapes, without blocking."""
        return

    def infer(self, views: np.ndarray, expected_count: int = 1) -> ModelOutput:
        """Return the output for one shape's `views`. Thread-safe."""

    def run(self, view_sets: Iterable[np.ndarray], expected_count: int) -> Iterator[ModelOutput]:
        """Yield the output for each shape's views in `view_sets`, in order."""


def stream_outputs[T](
    engine: Engine, samples: Sequence[T], load_views: Callable[[T], np.ndarray]
) -> Iterator[tuple[T, ModelOutput | BadFileError]]:
    """Yield each of `samples` with its output from `engine` or its error, in order.

    `load_views` runs in threads, concurrently with `engine`.
    """
    pending: deque[tuple[T, BadFileError | None]] = deque()

    def generate_valid_views() -> Iterator[np.ndarray]:
        results = map_in_threads(capture_file_errors(load_views), samples)
        for sample, result in zip(samples, results, strict=True):
            pending.append((sample, result if isinstance(result, BadFileError) else None))
            if not isinstance(result, BadFileError):
                yield result

    for output in engine.run(generate_valid_views(), len(samples)):
        sample, error = pending.popleft()
        while error:
            yield sample, error
            sample, error = pending.popleft()
        yield sample, output
    yield from ((sample, error) for sample, error in pending if error)
