"""Validation of queries, and their dispatch by kind."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.errors import BadFileError, require
from gluon_car.base.messages import Option
from gluon_car.encoders.base import EncoderInput
from gluon_car.encoders.image_preprocessing import is_image_file
from gluon_car.library.constants import SIGLIP
from gluon_car.library.indexing.shape_features import extract_features, get_reader_key
from gluon_car.library.search.reader import IndexReader
from gluon_car.library.search.shape_query import search_by_entry, search_by_shape
from gluon_car.library.search.text_query import search_by_image, search_by_text
from gluon_car.library.types import Entry, Query, SearchOptions, SearchResult, Words
from gluon_car.shapes import PointCloud, synthetic
from gluon_car.shapes.file_access import compute_content_hash
from gluon_car.shapes.loader import validate_shape_file, wrap_file_errors
from gluon_car.shapes.memory_budget import reserve_file_memory


def validate_query(query: Query, options: SearchOptions) -> None:
    """Raise UserError if `query` is text without a word, or if `options` cannot apply to it."""
    if isinstance(query, Words):
        require(
            any(map(str.isalnum, query.text)),
            t"{Option('words', flag='--text')} must contain a letter or a digit, "
            t"got {query.text!r}",
        )
    if isinstance(query, Words) or (isinstance(query, Path) and is_image_file(query)):
        require(
            options.size_within is None,
            t"{Option('size_within')} requires a mesh or point cloud query, got "
            t"{'text' if isinstance(query, Words) else 'an image'}, which has no size",
            t"filter by size with {Option('smallest')} and {Option('largest')}",
        )


def run_query(
    reader: IndexReader, query: Query, options: SearchOptions, expected_count: int = 1
) -> SearchResult:
    """Return the result of `query`. Raises BadFileError if its file cannot be read.

    `expected_count`, the number of queries in the batch, is passed on to the encoders.
    """
    if isinstance(query, Words):
        return search_by_text(reader, query.text, options)
    if isinstance(query, Entry):
        with reader.open_snapshot() as snapshot:
            is_encoded, path = snapshot.is_encoded(query.id), snapshot.library / query.name
        if is_encoded:
            return search_by_entry(reader, query, options, include_self=False)
        result = search_by_shape(reader, path, reader.read_encoder_input(path), options, 1)
        return replace(result, matches=[match for match in result.matches if match.id != query.id])
    if is_image_file(query):
        return search_by_image(reader, query, options, expected_count)
    if entry := _find_indexed_mesh(reader, query):
        return replace(search_by_entry(reader, entry, options, include_self=True), query=str(query))
    encoder_input = reader.read_encoder_input(query)
    if isinstance(encoder_input.shape, PointCloud):
        # Imported lazily, because only a scan needs SciPy's spatial structures.
        from gluon_car.library.search.scan_query import search_by_scan

        return search_by_scan(reader, query, encoder_input, options, expected_count)
    return search_by_shape(reader, query, encoder_input, options, expected_count)


def run_queries(
    reader: IndexReader, queries: Sequence[Query], options: SearchOptions
) -> Iterator[SearchResult | BadFileError]:
    """Run `queries` with `options` in threads, and yield the results in order.

    A BadFileError is yielded for each query file that cannot be read.
    """

    @capture_file_errors
    def run_batch_query(query: Query) -> SearchResult:
        with reserve_file_memory(query) if isinstance(query, Path) else nullcontext():
            return run_query(reader, query, options, len(queries))

    return map_in_threads(run_batch_query, queries)


def warm_up(reader: IndexReader) -> None:
    """Run sample queries on `reader`, to load its embeddings and compile its encoders."""
    if reader.is_empty():
        return
    with reader.open_snapshot() as snapshot:
        (entry,) = snapshot.repository.list_entries([int(snapshot.entry_ids[0])])
        has_siglip = SIGLIP in snapshot.stores
    run_query(reader, entry, SearchOptions())
    if has_siglip:
        run_query(reader, Words("shape"), SearchOptions())
    shape = synthetic.generate_shape(*synthetic.SUBCATEGORIES[0], 0)
    extract_features(Path(), EncoderInput(shape), reader.open_encoders())


def _find_indexed_mesh(reader: IndexReader, path: Path) -> Entry | None:
    """Return an encoded mesh entry with the same content as the file at `path`, or None."""
    with wrap_file_errors(path):
        validate_shape_file(path)
        sha256 = compute_content_hash(path)
    with reader.open_snapshot() as snapshot:
        entry = snapshot.repository.find_entry_by_content(sha256, get_reader_key(path))
        return entry if entry and entry.face_count and snapshot.is_encoded(entry.id) else None
