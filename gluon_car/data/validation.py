"""Dataset validation: render every sample into the view cache, and report all errors together."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import median_low

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.cache import acquire_cache_path
from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError, UserError, format_list
from gluon_car.base.hashing import compute_fingerprint
from gluon_car.base.messages import MessageSource, Option
from gluon_car.base.progress import create_progress_bar, print_notice
from gluon_car.data.dataset import Dataset
from gluon_car.data.near_duplicates import count_used_views
from gluon_car.data.samples import Sample
from gluon_car.data.view_cache import ViewCache, ViewDigests
from gluon_car.rendering.settings import ViewSettings
from gluon_car.shapes import PointCloud

_MAX_PRINTED_GROUPS = 10
_MAX_POINT_COUNT = 16384  # more points add no detail at typical image sizes


@dataclass(frozen=True)
class ValidationResult:
    dataset: Dataset  # only the valid samples
    skipped: list[str]  # error messages
    identical: list[list[str]]  # names of samples with equal views but different splits or classes
    fingerprint: str  # of the names, labels, splits and file contents


def find_most_common_view_count(dataset: Dataset) -> int | None:
    """Return the most common image count per sample in `dataset`, or None if that count is 0."""
    return Counter(map(count_used_views, dataset.samples)).most_common(1)[0][0] or None


def adapt_view_settings(settings: ViewSettings, dataset: Dataset) -> ViewSettings:
    """Return `settings` with the training data's `source` and `points`, for use at inference."""
    samples = dataset.get_split("train")
    if any(sample.images for sample in samples):
        return replace(settings, source="images")
    subset = samples[:: max(len(samples) // 16, 1)]
    shapes = list(map(capture_file_errors(Sample.read_shape), subset))
    point_counts = [len(shape.vertices) for shape in shapes if isinstance(shape, PointCloud)]
    point_count = settings.points
    if not point_count and 2 * len(point_counts) > len(shapes):
        point_count = min(median_low(point_counts), _MAX_POINT_COUNT)
    return replace(settings, source="points" if point_count else "meshes", points=point_count)


def validate_dataset(
    dataset: Dataset,
    view_cache: ViewCache,
    skip_bad: bool,
    known_classes: Collection[str] | None = None,
    unknown_class_message: MessageSource = "not among the model's classes",
) -> ValidationResult:
    """Render every sample of `dataset` into `view_cache`, and return the valid ones in a result.

    If `known_classes` is given, any other class is an error with `unknown_class_message`. Raises
    one UserError that lists all errors, unless `skip_bad` is true: then the errors are printed and
    the invalid samples are dropped.
    """
    results = map_in_threads(capture_file_errors(view_cache.compute_digests), dataset.samples)
    results = create_progress_bar(results, "Views", len(dataset.samples))
    errors = list(dataset.errors)
    digests: dict[Sample, ViewDigests] = {}
    for sample, result in zip(dataset.samples, results, strict=True):
        if isinstance(result, BadFileError):
            errors.append(result)
        else:
            digests[sample] = result
    if known_classes is not None:
        targets = map(dataset.get_target, digests)
        unknown_counts = Counter(name for name in targets if name not in known_classes)
        errors += [
            BadFileError(f"class {name}", t"{unknown_class_message} ({count} shapes)")
            for name, count in unknown_counts.items()
        ]
        digests = {
            sample: digest
            for sample, digest in digests.items()
            if dataset.get_target(sample) in known_classes
        }

    identical_groups = _find_identical_samples(dataset, digests)
    if identical_groups:
        _report_identical_samples([" = ".join(group) for group in identical_groups])
    if errors and not skip_bad:
        raise UserError(
            f"dataset {dataset.name} has {len(errors)} errors:{format_list(errors)}",
            t"fix them, or pass {Option('skip_bad', True)} to continue without these samples",
        )
    if errors:
        print_notice(f"Skipped:{format_list(errors)}")
    records = [
        [sample.name, dataset.get_target(sample), sample.split, digest.source]
        for sample, digest in digests.items()
    ]
    return ValidationResult(
        dataset=replace(dataset, samples=list(digests), errors=[]),
        skipped=list(map(str, errors)),
        identical=identical_groups,
        fingerprint=compute_fingerprint(records),
    )


def _find_identical_samples(
    dataset: Dataset, digests: dict[Sample, ViewDigests]
) -> list[list[str]]:
    """Return the names in each group of identical samples that spans splits or classes.

    Samples are identical if their pixel hashes in `digests` are equal. `dataset` determines each
    sample's class.
    """
    groups = defaultdict(list)
    for sample, digest in digests.items():
        groups[digest.pixels].append(sample)
    return [
        [sample.name for sample in group]
        for group in groups.values()
        if len({(sample.split, dataset.get_target(sample)) for sample in group}) > 1
    ]


def _report_identical_samples(groups: list[str]) -> None:
    lines = groups[:_MAX_PRINTED_GROUPS]
    if len(groups) > len(lines):
        path = acquire_cache_path("reports", f"identical-{compute_fingerprint(groups)[:8]}.txt")
        write_bytes(path, "\n".join([*groups, ""]).encode(errors="replace"), durable=False)
        lines.append(f"... all are listed in {path}")
    print_notice(
        f"{len(groups)} sets of identical shapes span splits or classes (all kept):"
        f"{format_list(lines)}"
    )
