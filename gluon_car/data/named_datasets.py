"""Known datasets: the built-in synthetic set, ModelNet downloads and ScanObjectNN's conventions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.cache import acquire_cache_path
from gluon_car.base.concurrency import lock_path
from gluon_car.base.downloads import download_archive
from gluon_car.base.errors import UserError, format_list, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.shapes import synthetic
from gluon_car.shapes.formats.off import write_off

BUILT_IN_NAME = "built-in"
# Name -> (URL, SHA-256). Princeton publishes no checksums; other projects record these.
ARCHIVES = {
    "modelnet10": (
        "https://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip",
        "9d8679435fc07d1d26f13009878db164a7aa8ea5e7ea3c8880e42794b7307d51",
    ),
    "modelnet40": (
        "https://modelnet.cs.princeton.edu/ModelNet40.zip",
        "42dc3e656932e387f554e25a4eb2cc0e1a1bd3ab54606e2a9eae444c60e536ac",
    ),
}
_BUILT_IN_SEEDS = {"train": range(15), "test": range(1000, 1008)}  # for each subcategory

# ScanObjectNN (Uy et al., ICCV 2019) stores class indices but no class names.
_SCANOBJECTNN_CLASSES = (
    "bag", "bin", "box", "cabinet", "chair", "desk", "display", "door", "shelf", "table", "bed",
    "pillow", "sink", "sofa", "toilet",
)  # fmt: skip
_SCANOBJECTNN_PATTERN = re.compile(r"(?:training|test)_(objectdataset\w*\.h5)")
_DEFAULT_VARIANT = "*_objectdataset_augmentedrot_scale75.h5"  # PB_T50_RS, which most papers report


def resolve_dataset_directory(data: str | Path | None) -> Path:
    """Return the directory for `data`: a path, a name in `ARCHIVES`, or None for the built-in set.

    An existing directory takes precedence over a download of the same name.
    """
    if data is None:
        return generate_built_in_dataset()
    directory = Path(data).expanduser()
    if str(data).lower() in ARCHIVES and not directory.is_dir():
        directory = _download_dataset(str(data).lower())
    require(
        directory.is_dir(),
        t"{Option('data')} must be a directory, modelnet10 or modelnet40, got {str(data)!r}",
    )
    return directory


def _download_dataset(name: str) -> Path:
    url, sha256 = ARCHIVES[name]
    try:
        return download_archive(url, acquire_cache_path("data", name), sha256)
    except UserError as error:
        prefix = t"{error.remediation}, or " if error.remediation else t""
        raise UserError(
            error.message,
            t"{prefix}extract a copy that you trust, and pass its directory as {Option('data')}",
        ) from error


def generate_built_in_dataset() -> Path:
    """Write any missing shapes of the built-in dataset to the cache, and return its directory."""
    root = acquire_cache_path("data", "built-in-1")
    with lock_path(root):
        for category, subcategory in synthetic.SUBCATEGORIES:
            for split, seeds in _BUILT_IN_SEEDS.items():
                for seed in seeds:
                    name = f"{category}_{subcategory}_{seed:04}.off"
                    path = root / category / split / subcategory / name
                    if not path.exists():
                        mesh = synthetic.generate_shape(category, subcategory, seed)
                        write_bytes(path, write_off(mesh), durable=False)
    return root


def get_scanobjectnn_classes(path: Path) -> list[str]:
    """Return the class names by index, or an empty list if `path` is not a ScanObjectNN file."""
    return list(_SCANOBJECTNN_CLASSES) if _SCANOBJECTNN_PATTERN.fullmatch(path.name) else []


def select_scanobjectnn_variant(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield `paths`, keeping only one ScanObjectNN variant, since all contain the same objects.

    Raises UserError if there are several variants and no unique default among them.
    """
    variants = defaultdict(list)
    for path in paths:
        if match := _SCANOBJECTNN_PATTERN.fullmatch(path.name):
            variants[path.with_name(f"*_{match[1]}")].append(path)
        else:
            yield path
    selected = list(variants)
    if len(selected) > 1 and any(len(files) > 1 for files in variants.values()):
        defaults = [variant for variant in variants if variant.name == _DEFAULT_VARIANT]
        main_defaults = [variant for variant in defaults if variant.parent.name == "main_split"]
        selected = main_defaults or defaults
        remediation = "move its two files to a separate directory"
        require(
            len(selected) == 1,
            f"expected 1 variant of ScanObjectNN, got {len(variants)}, which contain the same "
            f"objects:{format_list(variants)}",
            f"to use one, {remediation}",
        )
        print_notice(
            f"Using {selected[0]}, of {len(variants)} variants of ScanObjectNN. "
            f"To use another, {remediation}."
        )
    for variant in selected:
        yield from variants[variant]
