"""Routes for search and classification."""

from typing import Annotated, Any, NotRequired, TypedDict

from fastapi import APIRouter, Depends, Query, Request
from pydantic import with_config

from gluon_car.library.search.filters import ShapeFilter
from gluon_car.library.types import MatchReason
from gluon_car.server.dependencies import (
    FILE_REQUEST_BODY,
    UploadedFile,
    UploadName,
    WorkspaceDependency,
    run_with_concurrency_limit,
)
from gluon_car.server.services.classification import Classification
from gluon_car.server.services.search import SearchResultWithSummaries
from gluon_car.server.services.shapes import ShapeSummary

router = APIRouter(tags=["Search"])

type MatchCount = Annotated[int, Query(ge=1, le=1000)]
type SizeTolerance = Annotated[
    float | None, Query(ge=0, description="Maximum relative size difference: 0.2 is 20%.")
]
type FilterDependency = Annotated[ShapeFilter, Depends(ShapeFilter)]
type IncludeSummaries = Annotated[
    bool, Query(description="Add `cards`, a summary of each match, and an upload's `picture`.")
]


@with_config(extra="allow")
class SearchMatch(TypedDict):
    path: str
    distance: float
    size: list[float]
    extents: list[float]
    unit: str | None
    matched: list[MatchReason]
    object: NotRequired[str]
    missing: bool


@with_config(extra="allow")
class SearchResponse(TypedDict):
    """The result of one query, in the JSON format of the `search` command."""

    query: str
    size: list[float] | None
    extents: list[float] | None
    unit: str | None
    precision: str
    close: bool
    close_count: int
    matches: list[SearchMatch]
    cards: NotRequired[list[ShapeSummary]]
    picture: NotRequired[str | None]


def _to_response(search: SearchResultWithSummaries, include_summaries: bool) -> Any:
    response = search.result.to_json()
    if include_summaries:
        response |= {"cards": search.summaries, "picture": search.query_image_url}
    return response


@router.get("/search")
def search_library(
    workspace: WorkspaceDependency,
    filters: FilterDependency,
    text: Annotated[str | None, Query(max_length=1000, description="A text query.")] = None,
    like: Annotated[str | None, Query(description="The key of an indexed shape.")] = None,
    top: MatchCount = 10,
    size_within: SizeTolerance = None,
    cards: IncludeSummaries = False,
) -> SearchResponse:
    """Find the shapes most similar to either `text` or the indexed shape `like`."""
    search = workspace.search.search_by_text_or_key(text, like, top, size_within, filters)
    return _to_response(search, cards)


@router.post("/search", openapi_extra=FILE_REQUEST_BODY)
async def search_by_upload(
    request: Request,
    workspace: WorkspaceDependency,
    name: UploadName,
    path: UploadedFile,
    filters: FilterDependency,
    top: MatchCount = 10,
    size_within: SizeTolerance = None,
    cards: IncludeSummaries = False,
) -> SearchResponse:
    """Find the shapes most similar to the mesh, point cloud or image in the request body."""
    search = await run_with_concurrency_limit(
        request, workspace.search.search_by_upload, path, name, top, size_within, filters
    )
    return _to_response(search, cards)


@router.get("/classify")
async def classify_indexed_shape(
    request: Request, workspace: WorkspaceDependency, key: str, model: str | None = None
) -> Classification:
    """Classify the indexed shape `key`. `/api/status` lists the values of `model`."""
    return await run_with_concurrency_limit(request, workspace.classify_indexed_shape, key, model)


@router.post("/classify", openapi_extra=FILE_REQUEST_BODY)
async def classify_upload(
    request: Request, workspace: WorkspaceDependency, path: UploadedFile, model: str | None = None
) -> Classification:
    """Classify the mesh or point cloud in the request body."""
    return await run_with_concurrency_limit(
        request, workspace.classification.classify_upload, path, model
    )
