"""Building a search index, on this machine or on a Dask cluster."""

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from gluon_car.api.models import load_model_with_graph
from gluon_car.api.progress_bars import show_stage_progress
from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.library.indexing.update import (
    IndexUpdateResult,
    create_local_extractor_factory,
    update_index,
)


def build_index(
    library: str | Path,
    out: str | Path,
    params: str | Path | None = None,
    pose: str | None = None,
    prune: bool = False,
    *,
    words: bool | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
) -> IndexUpdateResult:
    """Create or incrementally update the search index of a directory of shapes.

    An interrupted call leaves a valid index, and the next call resumes it. Open it with `Index`.

    Args:
        library: The directory of shapes, searched recursively. It is never modified.
        out: The index directory, which must be outside `library`.
        params: A trained model, as for `Model`, to use instead of ImageNet features.
        pose: "standard" rotates each shape to its canonical pose, and "keep" uses the file's
            orientation. "keep" requires `params`, and is then the default.
        prune: Remove any number of missing and unreadable files from the index. Otherwise the
            files of an empty or unavailable directory remain in it, marked as missing.
        words: Whether to add SigLIP embeddings, which text and image search need. By default
            they are added, unless the index uses `params` or was built with `words=False`.
        device: "cpu", or a GPU such as "gpu0". With `scheduler`, it is each worker's device.
        scheduler: The address of a Dask scheduler, whose workers then extract the features.

    Returns:
        The numbers of `shapes` in the index, of shapes `described` (encoded) and `removed` by this
        call, and of `missing` files; `skipped`, an error for each unreadable file; and
        `passed_over`, with the `paths` and `counts` of the files in unsupported formats.

    Raises:
        UserError: An argument is invalid, `library` has no shapes, another process is updating
            the index, or most files are unreadable and `prune` is false.
    """
    model = load_model_with_graph(params) if params else None
    with ExitStack() as stack:
        extractor_factory = create_local_extractor_factory(device)
        if scheduler:
            require(
                find_spec("distributed"),
                t"{Option('scheduler')} needs Dask, which is not installed",
                "in the checkout, run pip install '.[cluster]'",
            )
            from gluon_car.library.indexing.dask_executor import DaskExtractor

            extractor = stack.enter_context(DaskExtractor(scheduler, device))
            extractor_factory = extractor.register_plugin
        on_progress = stack.enter_context(show_stage_progress())
        return update_index(
            library,
            out,
            model,
            pose,
            prune,
            words=words,
            progress=on_progress,
            extractor_factory=extractor_factory,
        )
