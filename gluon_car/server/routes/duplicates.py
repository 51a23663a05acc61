"""Routes for duplicate review and comparison. They change the annotations, never the library."""

from typing import Annotated

from fastapi import APIRouter, Body, Query, Request
from fastapi.responses import Response

from gluon_car.server.dependencies import (
    BINARY_MEDIA_TYPE,
    WorkspaceDependency,
    create_csv_response,
    create_file_route_options,
    run_with_concurrency_limit,
    set_undo_header,
)
from gluon_car.server.services.duplicates import DuplicateGroupPage, ShapeDuplicates
from gluon_car.server.services.shape_comparison import ShapeComparison, ShapeRevisions

router = APIRouter(tags=["Duplicates"], max_body_size=1 << 16)

type KeyField = Annotated[str, Body(embed=True)]
type RelatedField = Annotated[bool, Body()]


@router.get("/duplicates")
def list_duplicate_groups(
    workspace: WorkspaceDependency,
    related: bool = False,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    unreviewed: bool = False,
) -> DuplicateGroupPage:
    """List groups of verified duplicates. Poll until `activity.stage` is Done or Failed."""
    return workspace.duplicates.list_groups(related, offset, limit, unreviewed)


@router.put("/duplicates/keeper", status_code=204)
async def set_retained_file(
    request: Request,
    response: Response,
    workspace: WorkspaceDependency,
    key: KeyField,
    related: RelatedField = False,
) -> None:
    """Select the shape `key` as the file to retain, instead of its copies."""
    step_id = await run_with_concurrency_limit(
        request, workspace.duplicates.set_retained_file, key, related
    )
    set_undo_header(response, step_id)


@router.delete("/duplicates/keeper", status_code=204)
def clear_retained_files(
    response: Response, workspace: WorkspaceDependency, key: str, related: bool = False
) -> None:
    """Clear the selection of retained files in the duplicate group of the shape `key`."""
    set_undo_header(response, workspace.duplicates.clear_retained_files(key, related))


@router.put("/duplicates/keep-all", status_code=204)
def retain_all_files(
    response: Response, workspace: WorkspaceDependency, key: KeyField, related: RelatedField = False
) -> None:
    """Retain every file in the group of the shape `key`."""
    set_undo_header(response, workspace.duplicates.retain_all_files(key, related))


@router.get("/duplicates.csv", **create_file_route_options("text/csv"))
def export_duplicates(workspace: WorkspaceDependency, related: bool = False) -> Response:
    """Export the duplicate groups as CSV, with the retained files and a `reviewed` column."""
    return create_csv_response("duplicates.csv", workspace.duplicates.export_csv(related))


@router.get("/shapes/{key}/copies")
def list_shape_duplicates(workspace: WorkspaceDependency, key: str) -> ShapeDuplicates:
    """List the duplicates of the shape `key`. Poll while `working` is true."""
    return workspace.duplicates.list_shape_duplicates(key)


@router.get("/shapes/{key}/revisions")
async def list_revisions(
    request: Request, workspace: WorkspaceDependency, key: str
) -> ShapeRevisions:
    """List the other versions of the shape `key`, whose surfaces mostly coincide with its own."""
    return await run_with_concurrency_limit(request, workspace.comparison.list_revisions, key)


@router.get("/compare")
async def compare_shapes(
    request: Request, workspace: WorkspaceDependency, first: str, second: str
) -> ShapeComparison:
    """Register the shape with the key `second` to the shape with the key `first`."""
    compare = workspace.comparison.compare_shapes
    return await run_with_concurrency_limit(request, compare, first, second)


@router.get("/compare/geometry", **create_file_route_options(BINARY_MEDIA_TYPE))
async def get_compared_geometry(
    request: Request,
    workspace: WorkspaceDependency,
    first: str,
    second: str,
    side: Annotated[int, Query(ge=0, le=1)] = 0,
) -> Response:
    """Return the first (`side` 0) or second shape, colored by its distance to the other."""
    read_geometry = workspace.comparison.read_geometry
    content = await run_with_concurrency_limit(request, read_geometry, first, second, side)
    return Response(content, media_type=BINARY_MEDIA_TYPE)
