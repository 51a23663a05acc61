"""Samples, which refer to one stored shape each, and their discovery in files and directories."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from gluon_car.base.errors import BadFileError, require
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.paths import get_natural_sort_key, walk_files
from gluon_car.base.progress import print_notice
from gluon_car.data.named_datasets import select_scanobjectnn_variant
from gluon_car.shapes import Shape, UnsupportedFiles, get_reader_version, is_shape_file, read_shape
from gluon_car.shapes.discovery import expand_archive
from gluon_car.shapes.file_access import get_disk_path, get_stat_signature, is_archive_member
from gluon_car.shapes.formats import hdf5
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.memory_budget import reserve_file_memory
from gluon_car.shapes.structures import attach_metadata
from gluon_car.shapes.zip_archives import find_parent_archive, is_archive

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
# Captures the shape's name and the view number, as in `bed_0516_001` or `bed_v3`.
_VIEW_STEM_PATTERN = re.compile(r"(.*?)[-_. ]*(?:(?<![a-z])v(?:iew)?[-_ ]*)?([0-9]+)", re.I)
_HDF5_ROW_PATTERN = re.compile(r"(.+)\[([0-9]+)\]")


@dataclass(frozen=True)
class Sample:
    """A reference to a shape file, a row of an HDF5 file, or a set of numbered view images."""

    path: Path  # for an image set, its directory joined with the images' common name
    name: str  # relative to the directory that was searched
    row: int | None = None  # in an HDF5 file
    images: tuple[tuple[int, str], ...] = ()  # (view number, path) for each image
    up: str | None = None  # the up axis, if the dataset defines one
    label: str = ""
    sublabel: str = ""
    split: str = ""

    def __str__(self) -> str:
        return str(self.path) if self.row is None else f"{self.path}[{self.row}]"

    def list_files(self) -> list[Path]:
        return [Path(path) for _, path in self.images] or [self.path]

    def compute_cache_key(self) -> str:
        """Return a key that changes with the sample's files, its up axis or its reader version."""
        with wrap_file_errors(self):
            stat_signatures = [
                (str(path.resolve()), *get_stat_signature(path)) for path in self.list_files()
            ]
        reader_version = get_reader_version(self.path)
        return compute_fingerprint([stat_signatures, self.row, self.up, reader_version])

    def reserve_memory(self) -> AbstractContextManager[None]:
        """Return a context manager that reserves the memory to read and process the geometry."""
        is_whole_file = self.row is None and not self.images
        return reserve_file_memory(self.path) if is_whole_file else nullcontext()

    def read_shape(self) -> Shape:
        """Return the geometry. Raises BadFileError for an unreadable file or an image set."""
        if self.images:
            raise BadFileError(self, "expected a mesh or a point cloud, got a set of images")
        shape = read_shape(self.path) if self.row is None else hdf5.read_cloud(self.path, self.row)
        return attach_metadata(shape, self.up) if self.up else shape


def find_samples(
    root: Path, ignored_name: str = "", ignored_paths: Container[Path] = ()
) -> list[Sample]:
    """Return the samples of the dataset in `root`, and print a summary of unsupported files.

    Files that are named `ignored_name` or listed in `ignored_paths` are skipped.
    """
    unsupported = UnsupportedFiles()
    paths = (
        path for path in walk_files(root) if path.name != ignored_name and path not in ignored_paths
    )
    samples = _create_samples(select_scanobjectnn_variant(paths), root, unsupported)
    samples = _exclude_redundant_archives(samples, root, unsupported)
    _report_unsupported_files(unsupported)
    return samples


def collect_samples(paths: Iterable[str | Path]) -> list[Sample]:
    """Return the samples in `paths`: files, directories, archives, `file.h5[row]` or image sets.

    Raises UserError if a directory or archive has no shapes. A missing file fails when it is read.
    """
    samples, image_paths, unsupported = [], [], UnsupportedFiles()
    for path in map(Path, paths):
        if path.is_dir() or is_archive(path):
            files, root = (walk_files(path), path) if path.is_dir() else ([path], path.parent)
            contained_samples = _create_samples(files, root, unsupported)
            if not contained_samples:
                _report_unsupported_files(unsupported)
            require(
                contained_samples,
                f"{path} contains no meshes, point clouds or numbered views, "
                "expected at least 1 shape",
            )
            samples += contained_samples
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            image_paths.append(path)
        elif (match := _HDF5_ROW_PATTERN.fullmatch(path.name)) and _is_hdf5(
            file_path := path.with_name(match[1])
        ):
            samples.append(Sample(file_path, path.name, int(match[2])))
        elif not get_disk_path(path).exists() and (image_sets := _find_image_sets(path)):
            samples += image_sets
        else:
            samples += _create_file_samples(path, get_disk_path(path).parent)
    _report_unsupported_files(unsupported)
    return samples + _group_images(image_paths, None)


def collect_single_sample(path: str | Path) -> Sample:
    """Return the sample at `path`. Raises UserError unless there is exactly one."""
    samples = collect_samples([path])
    require(len(samples) == 1, f"{path} contains {len(samples)} shapes, expected 1")
    return samples[0]


def _report_unsupported_files(unsupported: UnsupportedFiles) -> None:
    if unsupported:
        print_notice(unsupported.format_summary())


def _create_samples(
    files: Iterable[Path], root: Path, unsupported: UnsupportedFiles
) -> list[Sample]:
    """Return samples for the shapes in `files`, or for the image sets if those predominate.

    Sample names are relative to `root`. Unused files are added to `unsupported`.
    """
    shape_paths: list[Path] = []
    image_counts = Counter[str]()

    def filter_images() -> Iterator[Path]:
        """Lazily yield the images in `files`, and record the others as shapes or unsupported."""
        for file in files:
            if file.suffix.lower() in IMAGE_SUFFIXES:
                image_counts[file.suffix.lower()] += 1
                yield file
                continue
            try:
                paths = list(expand_archive(file))
            except BadFileError:
                shape_paths.append(file)  # the error is raised again, in order, when it is read
                continue
            for path in paths:
                if _is_hdf5(path) or is_shape_file(path):
                    shape_paths.append(path)
                else:
                    unsupported.add(path)

    image_sets = _group_images(filter_images(), root)
    # Meshes often come with textures and previews, and a view dataset may include a few meshes.
    multiview_count = sum(len(image_set.images) >= 3 for image_set in image_sets)
    if shape_paths and multiview_count <= 2 * len(shape_paths):
        unsupported.counts += image_counts
        return [sample for path in shape_paths for sample in _create_file_samples(path, root)]
    used_suffix_counts = Counter(
        "." + file.rpartition(".")[2].lower() for sample in image_sets for _, file in sample.images
    )
    unsupported.counts += image_counts - used_suffix_counts
    for path in shape_paths:
        unsupported.add(path)
    return image_sets


def _exclude_redundant_archives(
    samples: list[Sample], root: Path, unsupported: UnsupportedFiles
) -> list[Sample]:
    """Return `samples` without those of redundant ZIP archives, which are added to `unsupported`.

    An archive is redundant if it is next to the class directories in `root`, where it would add a
    class, or next to its extracted copy, where it would leak training shapes into the test split.
    """
    archives = [
        sample.path if is_archive(sample.path) else find_parent_archive(sample.path)
        for sample in samples
    ]
    has_unarchived_samples = None in archives
    redundant = {
        archive
        for archive in filter(None, set(archives))
        if (has_unarchived_samples and archive.parent == root) or archive.with_suffix("").is_dir()
    }
    for archive in redundant:
        unsupported.add(archive)
    pairs = zip(samples, archives, strict=True)
    return [sample for sample, archive in pairs if archive not in redundant]


def _find_image_sets(path: Path) -> list[Sample]:
    """Return the image set named `path`: `chair_0001` matches `chair_0001_001.png` and so on."""
    candidates = path.parent.glob(f"{glob.escape(path.name)}*")
    image_paths = [file for file in candidates if file.suffix.lower() in IMAGE_SUFFIXES]
    return [sample for sample in _group_images(image_paths, None) if sample.path == path]


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in hdf5.HDF5_SUFFIXES and not is_archive_member(path)


def _create_file_samples(path: Path, root: Path) -> list[Sample]:
    """Return one sample per row if `path` is an HDF5 file, and otherwise a single sample.

    Sample names are relative to `root`.
    """
    name = path.relative_to(root).as_posix()
    if not _is_hdf5(path):
        return [Sample(path, name)]
    try:
        labels = hdf5.read_labels(path)
    except BadFileError:
        labels = [None]  # the error is raised again, in order, when this row is read
    return [
        Sample(path, f"{name}[{row}]", row, label="" if label is None else str(label))
        for row, label in enumerate(labels)
    ]


def _group_images(image_paths: Iterable[Path], root: Path | None) -> list[Sample]:
    """Return one sample for each set of `image_paths` whose names differ only in the view number.

    Sample names are relative to `root`. If it is None, an unnumbered image is a set of one.
    """
    image_sets: dict[tuple[Path, str], list[tuple[int, str]]] = defaultdict(list)
    for path in image_paths:
        if match := _VIEW_STEM_PATTERN.fullmatch(path.stem):
            image_sets[path.parent, match[1]].append((int(match[2]), str(path)))
        elif root is None:
            image_sets[path.parent, path.stem].append((1, str(path)))
    samples = []
    for (directory, stem), images in image_sets.items():
        path = directory / stem
        name = path.relative_to(root).as_posix() if root and path != root else path.absolute().name
        samples.append(Sample(path, name, images=tuple(sorted(images))))
    return sorted(samples, key=lambda sample: get_natural_sort_key(sample.path))
