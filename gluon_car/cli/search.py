"""The `search` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from gluon_car.base.errors import BadFileError, require
from gluon_car.cli import options
from gluon_car.cli.index_access import open_nonempty_index, validate_report_path
from gluon_car.cli.output import print_json, print_table, raise_file_errors

if TYPE_CHECKING:
    from gluon_car.library.search.filters import FilterKeywords
    from gluon_car.library.types import SearchResult


@click.command()
@click.argument("files", nargs=-1, type=options.PATH)
@click.option(
    "--text", "texts", multiple=True, metavar="TEXT", help="A name, a label or a description."
)
@click.option("--top", type=int, default=10, show_default=True, help="Matches per query.")
@click.option("--folder", default="", metavar="DIR", help="Only this directory of the library.")
@click.option("--format", default="", metavar="EXTENSION", help="Only this file format.")
@click.option("--label", help="Only the shapes that you gave this label.")
@click.option("--smallest", type=float, help="Minimum of the longest extent, in mm or file units.")
@click.option("--largest", type=float, help="Maximum of the longest extent.")
@options.index_query_options
@options.force_option
def search(
    files: tuple[Path, ...],
    texts: tuple[str, ...],
    top: int,
    index_directory: Path,
    size_within: float | None,
    html: Path | None,
    as_json: bool,
    force: bool,
    **filters: Unpack[FilterKeywords],
) -> None:
    """Find the indexed shapes most similar to each mesh, point cloud, image or text."""
    from gluon_car.base.progress import create_progress_bar
    from gluon_car.library.types import Query, Words
    from gluon_car.reports.search import is_search_page, write_search_page

    require(
        files or texts,
        "expected at least one query file or --text, got none",
        'pass a mesh, a point cloud, an image, or --text "office chair"',
    )
    index = open_nonempty_index(index_directory)
    query_paths = list(_expand_query_paths(files))
    if html:
        validate_report_path(html, is_search_page, index, query_paths, force)
    queries: list[Query] = [*query_paths, *map(Words, texts)]
    outcomes = index.search_batch(queries, top, size_within, **filters)
    results, errors = [], []
    for outcome in create_progress_bar(outcomes, "Searching", len(queries)):
        if isinstance(outcome, BadFileError):
            errors.append(outcome)
        else:
            results.append(outcome)
    if html and results:
        write_search_page(html, results, index.get_thumbnail)
    if as_json:
        print_json([result.to_json() for result in results])
    else:
        for result in results:
            _print_search_result(result)
    raise_file_errors(errors)


def _expand_query_paths(paths: tuple[Path, ...]) -> Iterator[Path]:
    """Yield `paths`, with each directory or archive replaced by the shape files that it contains.

    A directory without shape files yields its image files. Raises UserError if a path yields none.
    """
    from gluon_car.base.paths import walk_files
    from gluon_car.encoders.image_preprocessing import is_image_file
    from gluon_car.shapes import list_shapes
    from gluon_car.shapes.discovery import expand_archive
    from gluon_car.shapes.loader import is_shape_file
    from gluon_car.shapes.zip_archives import is_archive

    for path in paths:
        if path.is_dir():
            listing = list_shapes(path)
            if listing.shapes and listing.unsupported_files:
                click.echo(listing.unsupported_files.format_summary(), err=True)
            query_paths = listing.shapes or list(filter(is_image_file, walk_files(path)))
        elif is_archive(path):
            query_paths = list(filter(is_shape_file, expand_archive(path)))
        else:
            query_paths = [path]
        require(query_paths, f"expected a mesh, point cloud or image in {path}, found none")
        yield from query_paths


def _print_search_result(result: SearchResult) -> None:
    from gluon_car.reports.search import format_extents, format_match_note

    query_row = ["query", format_extents(result.extents, result.unit), "", result.query]
    match_rows = [
        [
            f"{match.distance:.3f}",
            format_extents(match.extents, match.unit),
            ", ".join(match.matched),
            f"{match.path} {format_match_note(match)}".rstrip(),
        ]
        for match in result.matches
    ]
    header = ["distance", "extents", "matched", "path"]
    print_table([header, query_row, *match_rows], left_column_count=4)
    if not result.close:
        click.echo("Nothing in the library is close." if match_rows else "No matches.")
    elif result.close_count < len(match_rows):
        click.echo(f"Close matches: the first {result.close_count}.")
    click.echo()


COMMANDS = (search,)
