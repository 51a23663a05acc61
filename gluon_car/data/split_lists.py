"""Splits from lists of shape names, such as `modelnet40_train.txt` and `modelnet40_test.txt`."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from gluon_car.base.errors import UserError, require
from gluon_car.base.progress import print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.samples import Sample
from gluon_car.data.shrec17_labels import SPLIT_NAMES
from gluon_car.shapes.file_access import read_bytes
from gluon_car.shapes.formats.tokenizer import strip_bom
from gluon_car.shapes.loader import wrap_file_errors

type SplitLists = dict[Path, str]  # the split of each list in one set

_SPLIT_WORD_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?=list|set|[^a-z])")


def find_split_lists(directories: Iterable[Path]) -> list[SplitLists]:
    """Return the sets of `.txt` files in `directories` whose names differ only in a split name."""
    list_sets = defaultdict[Path, SplitLists](dict)
    for directory in directories:
        for path in sorted(directory.glob("[!.]*.txt", case_sensitive=False)):
            name = path.name.lower()
            if len(words := _SPLIT_WORD_PATTERN.findall(name)) == 1 and path.is_file():
                set_name = directory / _SPLIT_WORD_PATTERN.sub("*", name)
                list_sets[set_name][path] = SPLIT_NAMES[words[0]]
    return list(list_sets.values())


def apply_split_lists(dataset: Dataset, list_sets: list[SplitLists]) -> None:
    """Assign the splits of `dataset` from the element of `list_sets` that matches most samples.

    Does nothing if a sample already has a split, or if no list matches. Unlisted samples are
    assigned to train if there is no train list, to test if there is no test list, and are skipped
    otherwise. Raises UserError if lists conflict.
    """
    if not list_sets or any(sample.split for sample in dataset.samples):
        return
    indices_by_name = defaultdict[str, list[int]](list)
    for index, sample in enumerate(dataset.samples):
        for name in _list_aliases(sample, dataset.wrapper_prefix):
            indices_by_name[name].append(index)
    assignments = [_match_lists(lists, dataset.samples, indices_by_name) for lists in list_sets]
    splits = max(assignments, key=len)
    if not splits:
        return
    lists = list_sets[assignments.index(splits)]
    file_names = " and ".join(path.name for path in lists)
    for other_lists, other_splits in zip(list_sets, assignments, strict=True):
        require(
            len(other_splits) < len(splits) or other_splits == splits,
            f"{file_names} and {next(iter(other_lists))} define different splits of "
            f"{dataset.root}, expected 1 split definition",
            "move the lists that should not apply out of the dataset",
        )
    default_split = next((name for name in ("train", "test") if name not in lists.values()), "")
    samples = [
        replace(sample, split=split)
        for index, sample in enumerate(dataset.samples)
        if (split := splits.get(index, default_split))
    ]
    print_notice(f"Using the split in {file_names}.")
    if skipped_count := len(dataset.samples) - len(samples):
        print_notice(f"Skipped {skipped_count:,} shapes that are not listed in {file_names}.")
    dataset.samples = samples


def _list_aliases(sample: Sample, wrapper_prefix: str) -> set[str]:
    """Return each path suffix of `wrapper_prefix + sample.name`, with and without extension."""
    path = PurePosixPath(_normalize_name(wrapper_prefix + sample.name))
    stem = PurePosixPath(path.name.removesuffix(".gz")).stem
    return {
        "/".join([*path.parts[start:-1], name])
        for start in range(len(path.parts))
        for name in (path.name, stem)
    }


def _match_lists(
    lists: SplitLists, samples: list[Sample], indices_by_name: dict[str, list[int]]
) -> dict[int, str]:
    """Return the split of each sample that `lists` name, by its index in `samples`."""
    sources: dict[int, Path] = {}
    for path, split in lists.items():
        for line in _read_lines(path):
            name = next(
                (name for name in _generate_candidate_names(line) if name in indices_by_name), ""
            )
            for index in indices_by_name.get(name, ()):
                if lists[source := sources.setdefault(index, path)] != split:
                    raise UserError(
                        f"{samples[index]} is listed in both {source.name} and {path.name}",
                        "list each shape once, as class/name if names repeat across classes",
                    )
    return {index: lists[path] for index, path in sources.items()}


def _read_lines(path: Path) -> list[str]:
    with wrap_file_errors(path):
        text = strip_bom(read_bytes(path))[:].decode(errors="surrogateescape")
    return [_normalize_name(line) for line in map(str.strip, text.splitlines()) if line]


def _generate_candidate_names(line: str) -> Iterator[str]:
    """Yield the candidate sample names for `line` of a split list, the most specific first.

    A line may end with a label, start with other directories, or have another format's extension.
    """
    for text in (line, re.split(r"[\s,;]", line)[0]):
        parts = text.strip('"').split("/")
        for start in range(max(len(parts) - 1, 1)):  # a stated class directory must match
            name = "/".join(parts[start:])
            yield from (name, re.sub(r"\.[a-z]\w*$", "", name))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()
