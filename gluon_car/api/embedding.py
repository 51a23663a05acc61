"""Batch computation of shape descriptors, with optional output to a `.npz` file."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gluon_car.api.models import Model
from gluon_car.base.atomic_write import replace_atomically, validate_output_path
from gluon_car.base.errors import BadFileError, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import create_progress_bar
from gluon_car.data.samples import collect_samples
from gluon_car.data.view_cache import create_views
from gluon_car.runtime.constants import DEFAULT_MODEL
from gluon_car.runtime.engine import stream_outputs

_ARCHIVE_COMMENT = b"gluon-car descriptors"


@dataclass(frozen=True)
class Embeddings:
    paths: list[str]
    descriptors: np.ndarray  # float32 (N, C), one row for each of `paths`
    errors: list[BadFileError]  # one for each unreadable file


def embed(
    paths: str | Path | Sequence[str | Path],
    params: str | Path = DEFAULT_MODEL,
    out: str | Path | None = None,
    *,
    force: bool = False,
    engine: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    up: str | None = None,
) -> Embeddings:
    """Compute the descriptor of each shape in `paths`, as `Model.embed` and `retrieval` do.

    Args:
        paths: Files, or directories to search for shapes.
        params, engine, precision, device, up: As for `Model`.
        out: A `.npz` file in which to write the arrays `paths` and `descriptors`. It is not
            written if no shape can be read.
        force: Overwrite `out` even if this function did not write it.

    Returns:
        The `paths` of the readable shapes, their `descriptors` (N, C), and the others' `errors`.

    Raises:
        UserError: An argument or the model is invalid, or `out` cannot be written.
    """
    input_paths = [
        Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)
    ]
    output_path = Path(out).expanduser() if out else None
    if output_path:
        require(
            output_path.suffix.lower() == ".npz", t"{Option('out')} must end in .npz, got {out}"
        )
        validate_output_path(output_path, _is_generated_archive, input_paths, force)
    model = Model(params, engine=engine, precision=precision, device=device, up=up)
    samples = collect_samples(input_paths)
    outputs = stream_outputs(
        model.engine, samples, lambda sample: create_views(sample, model.view_settings)
    )
    names, rows, errors = [], [], []
    for sample, output in create_progress_bar(outputs, "Embedding", len(samples)):
        if isinstance(output, BadFileError):
            errors.append(output)
        else:
            names.append(str(sample))
            rows.append(output.descriptor)
    descriptors = np.array(rows, np.float32).reshape(len(rows), model.stored_model.descriptor_size)
    if output_path and names:
        with replace_atomically(output_path) as temporary_path:
            with temporary_path.open("wb") as file:
                np.savez(file, paths=np.array(names), descriptors=descriptors)
            with zipfile.ZipFile(temporary_path, "a") as archive:
                archive.comment = _ARCHIVE_COMMENT
    return Embeddings(names, descriptors, errors)


def _is_generated_archive(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _ARCHIVE_COMMENT
