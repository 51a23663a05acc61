"""Search by text, by an indexed shape or by an uploaded file."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gluon_car.base.errors import require
from gluon_car.base.messages import Option
from gluon_car.encoders.image_preprocessing import is_image_file
from gluon_car.library.constants import SIGLIP
from gluon_car.library.search.filters import ShapeFilter
from gluon_car.library.types import Query, SearchResult, Words
from gluon_car.server.services.previews import remove_png_background, to_data_url
from gluon_car.server.services.shapes import ShapeRepository, ShapeSummary
from gluon_car.server.services.uploads import validate_upload


@dataclass(frozen=True)
class SearchResultWithSummaries:
    result: SearchResult
    summaries: list[ShapeSummary]  # one for each match
    query_image_url: str | None = None  # an upload's thumbnail, as a data URL


class SearchService:
    """Queries the index. `top` and `size_within` are as in `Index.search`."""

    def __init__(self, repository: ShapeRepository) -> None:
        self._repository, self._index = repository, repository.index

    def search_by_text_or_key(
        self,
        text: str | None,
        key: str | None,
        top: int,
        size_within: float | None,
        filters: ShapeFilter,
    ) -> SearchResultWithSummaries:
        require(
            (text is None) != (key is None),
            f"expected either text=TEXT or like=KEY, got {'neither' if key is None else 'both'}",
        )
        query = Words(text) if text is not None else self._repository.get_entry(key or "")
        result = self._run_query(query, top, size_within, filters)
        return SearchResultWithSummaries(result, self._summarize_matches(result))

    def search_by_upload(
        self,
        path: Path,
        upload_name: str,
        top: int,
        size_within: float | None,
        filters: ShapeFilter,
    ) -> SearchResultWithSummaries:
        """Return the `top` matches of the uploaded shape or image at `path`.

        `size_within` and `filters` restrict the matches. The result's `query` is `upload_name`.
        """
        validate_upload(path)
        if is_image := is_image_file(path):
            self._require_siglip()
        result = replace(self._run_query(path, top, size_within, filters), query=upload_name)
        image_url = None
        if png := result.thumbnail:
            image_url = to_data_url(png if is_image else remove_png_background(png))
        return SearchResultWithSummaries(result, self._summarize_matches(result), image_url)

    def _run_query(
        self, query: Query, top: int, size_within: float | None, filters: ShapeFilter
    ) -> SearchResult:
        labels = self._repository.get_labels()
        return self._index.ask(query, top, size_within, labels=labels, **asdict(filters))

    def _summarize_matches(self, result: SearchResult) -> list[ShapeSummary]:
        entries = [
            self._index.get_entry(match.id)._replace(is_missing=match.missing)
            for match in result.matches
        ]
        return self._repository.summarize_entries(entries)

    def _require_siglip(self) -> None:
        # The fix is in the message, because `Interface.PAGE` omits remediations with an `Option`.
        require(
            SIGLIP in self._index.encoders() or not len(self._index),
            t"an image search needs SigLIP embeddings, and this index has none; "
            t"restart the server with the {Option('words', True)} option to add them",
        )
