"""Geometric comparison of two shapes, and duplicate detection in an index."""

from pathlib import Path
from typing import TYPE_CHECKING

from gluon_car.api.progress_bars import show_stage_progress
from gluon_car.base.atomic_write import validate_output_path
from gluon_car.base.concurrency import limit_blas_threads, map_in_threads
from gluon_car.geometry.comparison.compare import compare_surfaces
from gluon_car.geometry.comparison.large_meshes import compare_large_meshes
from gluon_car.geometry.comparison.results import Comparison
from gluon_car.geometry.surface import PreparedSurface
from gluon_car.reports.comparison import is_comparison_page, write_comparison_page
from gluon_car.shapes import Shape, read_shape
from gluon_car.shapes.file_access import get_disk_path, get_external_dependencies

if TYPE_CHECKING:
    from gluon_car.library.duplicates import DuplicateReport
    from gluon_car.library.index import Index


@limit_blas_threads()
def compare(
    first: str | Path | Shape,
    second: str | Path | Shape,
    *,
    html: str | Path | None = None,
    force: bool = False,
) -> Comparison:
    """Register `second` to `first`, and classify how their surfaces are related.

    Args:
        first: The reference: a file path, or a mesh or point cloud from `read_shape`.
        second: The shape to compare with it, in either form.
        html: The path of an HTML page to write, with the shapes overlaid and colored by distance.
        force: Overwrite `html` even if this function did not write it. Inputs are never
            overwritten.

    Returns:
        The `relation` (see docs/duplicates.md); the `scale` of `second` relative to `first`;
        `deviation`, the maximum distance between the registered surfaces in the units of `first`;
        `overlap`, the fraction of the two surfaces that coincides; and `matrix` (4, 4), the
        transform from `second` to `first`.

    Raises:
        UserError: A shape cannot be read, or `html` cannot be written.
    """
    sources = [
        Path(source).expanduser() if isinstance(source, str | Path) else source
        for source in (first, second)
    ]
    shapes = [read_shape(source) if isinstance(source, Path) else source for source in sources]
    html_path = Path(html).expanduser() if html else None
    if html_path:
        input_paths = [
            get_disk_path(path)
            for source in sources
            if isinstance(source, Path)
            for path in (source, *get_external_dependencies(source))
        ]
        validate_output_path(html_path, is_comparison_page, input_paths, force)
    elif isinstance(match := compare_large_meshes(*shapes), Comparison):
        return match
    first_surface, second_surface = map_in_threads(PreparedSurface, shapes, thread_count=2)
    comparison = compare_surfaces(first_surface, second_surface)
    if html_path:
        names = [str(source) if isinstance(source, Path) else "(in memory)" for source in sources]
        write_comparison_page(html_path, first_surface, second_surface, comparison, names)
    return comparison


def duplicates(
    index: Index,
    *,
    related: bool = False,
    similar: bool = False,
    within: float | None = None,
    size_within: float | None = None,
) -> DuplicateReport:
    """Find the groups of files in `index` whose geometry matches. No file is deleted.

    Args:
        index: An open `Index`. Its library must be readable, because candidates are verified by
            comparing their files.
        related: Also group scaled and mirrored shapes.
        similar: Also group a part's revisions, most of whose surfaces coincide.
        within: Omit members whose search distance from the group's first member exceeds this.
        size_within: Omit members whose relative size difference exceeds this: 0.2 is 20%.

    Returns:
        `groups`, largest first, each starting with the file to retain; `freeable`, the bytes of
        the redundant copies; `remeshed`, the bytes of remeshed copies, which are never freeable;
        and `unchecked`, an error for each candidate that was not compared.

    Raises:
        UserError: `within` or `size_within` is negative.
    """
    from gluon_car.library.duplicates import find_duplicates

    with show_stage_progress() as on_progress:
        return find_duplicates(
            index,
            related=related,
            similar=similar,
            within=within,
            size_within=size_within,
            progress=on_progress,
        )
