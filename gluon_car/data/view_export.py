"""Rendering shape files to PNG views."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from gluon_car.base.atomic_write import create_signature_predicate, validate_output_path
from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import create_progress_bar
from gluon_car.data.samples import Sample, collect_samples
from gluon_car.data.view_cache import create_views
from gluon_car.data.view_images import GENERATOR_SIGNATURE, get_view_path, write_views
from gluon_car.rendering.settings import ViewSettings
from gluon_car.shapes.file_access import get_disk_path
from gluon_car.shapes.formats.registry import is_gzipped
from gluon_car.shapes.zip_archives import find_parent_archive

_VIEW_NAME_PATTERN = re.compile(r"(.*)_([0-9]{3})\.png", re.DOTALL)


@dataclass(frozen=True)
class RenderResult:
    shapes: int  # the number of shapes rendered
    problems: list[BadFileError]  # one error for each shape that failed


def render_files(
    paths: str | Path | Iterable[str | Path],
    out: str | Path,
    settings: ViewSettings | None = None,
    force: bool = False,
) -> RenderResult:
    """Render each shape in `paths` to `<name>_001.png`, `<name>_002.png`, ... in directory `out`.

    A shape's previously rendered views are replaced. Any other file with such a name raises
    UserError unless `force` is true. Unreadable shapes are reported in the result.
    """
    samples = collect_samples([paths] if isinstance(paths, str | Path) else paths)
    out, settings = Path(out), settings or ViewSettings()
    for sample in samples:
        require(not sample.images, f"{sample} is a set of images, expected a mesh or a point cloud")
    require(
        out.is_dir() or not out.exists(),
        t"{Option('out')} must be a directory, but {out} is a file",
    )
    samples_by_stem = {
        out / stem: sample for stem, sample in zip(_choose_stems(samples), samples, strict=True)
    }
    existing_views = _find_existing_views(samples_by_stem)
    is_generated_output = create_signature_predicate(GENERATOR_SIGNATURE)
    for stem, sample in samples_by_stem.items():
        for path in existing_views[stem]:
            validate_output_path(path, is_generated_output, [get_disk_path(sample.path)], force)

    def render_sample(stem: Path) -> None:
        views = create_views(samples_by_stem[stem], settings)
        # Delete first, so that an interrupted run cannot leave a mix of old and new views.
        for path in existing_views[stem]:
            path.unlink(missing_ok=True)
        write_views(views, stem)

    results = map_in_threads(capture_file_errors(render_sample), samples_by_stem)
    results = create_progress_bar(results, "Rendering", len(samples_by_stem))
    errors = [error for error in results if error]
    return RenderResult(len(samples_by_stem) - len(errors), errors)


def _find_existing_views(stems: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the existing files named `<stem>_NNN.png`, for each of `stems`."""

    @cache
    def scan_view_numbers(directory: Path) -> dict[str, set[int]]:
        numbers_by_name = defaultdict(set)
        for entry in os.scandir(directory) if directory.is_dir() else ():
            # Lowercase, because the file system may be case-insensitive.
            if match := _VIEW_NAME_PATTERN.fullmatch(entry.name.lower()):
                numbers_by_name[match[1]].add(int(match[2]))
        return numbers_by_name

    def list_views(stem: Path) -> list[Path]:
        numbers = sorted(scan_view_numbers(stem.parent)[stem.name.lower()])
        return [path for number in numbers if (path := get_view_path(stem, number)).exists()]

    return {stem: list_views(stem) for stem in stems}


def _choose_stems(samples: list[Sample]) -> list[str]:
    """Return the output file stem for each of `samples`: its name without the extension.

    Names that would collide keep their extensions. Raises UserError if two stems are still equal.
    """
    full_names = list(map(_flatten_archive_path, samples))
    short_names = [
        _strip_extension(name) + ("" if sample.row is None else f"_{sample.row:04}")
        for name, sample in zip(full_names, samples, strict=True)
    ]
    name_counts = Counter(map(str.lower, short_names))
    stems = [
        short_name if name_counts[short_name.lower()] == 1 else full_name
        for short_name, full_name in zip(short_names, full_names, strict=True)
    ]
    samples_by_stem: dict[str, Sample] = {}
    for stem, sample in zip(stems, samples, strict=True):
        first = samples_by_stem.setdefault(stem, sample)
        require(
            first == sample,
            f"{first} and {sample} would both be written to {stem}_001.png, "
            "expected distinct output names",
            "render them to separate directories",
        )
    return stems


def _flatten_archive_path(sample: Sample) -> str:
    """Return `sample.name` with an archive and its member path joined by underscores.

    `kit.zip/part.stl` becomes `kit.zip_part.stl`, so that no output directory is named like an
    archive.
    """
    if archive := find_parent_archive(sample.path):
        member = "/" + sample.path.relative_to(archive).as_posix()
        return sample.name.removesuffix(member) + member.replace("/", "_")
    return sample.name


def _strip_extension(name: str) -> str:
    stem = PurePosixPath(name).with_suffix("")
    return str(stem.with_suffix("") if is_gzipped(Path(name)) else stem)
