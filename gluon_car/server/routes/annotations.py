"""Routes for labeling. They change the annotations, never the library."""

from typing import Annotated

from fastapi import APIRouter, Body, Query
from fastapi.responses import Response

from gluon_car.library.annotations.store import UndoEntry
from gluon_car.server.dependencies import (
    WorkspaceDependency,
    create_csv_response,
    create_file_route_options,
    set_undo_header,
)
from gluon_car.server.services.suggestions import SuggestionQueue

# Request bodies are read into memory. 4 MiB is enough for the keys of 100,000 shapes.
router = APIRouter(tags=["Annotations"], max_body_size=4 << 20)

type StringField = Annotated[str, Body(embed=True)]
type PageLimit = Annotated[int, Query(ge=1, le=1000)]


@router.get("/proposals")
def get_suggestion_queue(
    workspace: WorkspaceDependency,
    category: str | None = None,
    limit: PageLimit = 24,
    first: str = "",
) -> SuggestionQueue:
    """Suggest labels for unlabeled shapes, least confident first.

    `category` filters by suggested label. `first` is the key of a shape to list first.
    """
    return workspace.suggestions.get_queue(category, limit, first)


@router.post("/proposals/accept", status_code=204)
def accept_suggestions(
    workspace: WorkspaceDependency,
    category: StringField,
    skipped: Annotated[list[str] | None, Body()] = None,
) -> None:
    """Assign `category` to the shapes for which it is suggested, except the keys `skipped`."""
    workspace.suggestions.accept_suggestions(category, skipped or ())


@router.post("/categories", status_code=204)
def add_categories(
    workspace: WorkspaceDependency, names: Annotated[list[str], Body(embed=True, max_length=1000)]
) -> None:
    """Create a category for each new name in `names`, with that name as its text prompt."""
    workspace.labels.add_categories(names)


@router.put("/categories", status_code=204)
def update_category(
    workspace: WorkspaceDependency,
    name: StringField,
    new_name: StringField,
    words: StringField,
    merge: Annotated[bool, Body()] = False,
) -> None:
    """Rename the category `name`, and set its text prompt to `words`, which can be empty.

    With `merge`, `new_name` can be an existing category, to which the labels are reassigned.
    """
    workspace.labels.update_category(name, new_name, words, merge)


@router.delete("/categories", status_code=204)
def remove_category(workspace: WorkspaceDependency, name: str) -> None:
    """Remove the category `name` and its labels."""
    workspace.labels.remove_category(name)


@router.put("/labels", status_code=204)
def set_labels(
    workspace: WorkspaceDependency,
    response: Response,
    keys: Annotated[list[str], Body()],
    label: Annotated[str | None, Body()] = None,
    create: Annotated[bool, Body()] = True,
) -> None:
    """Assign `label` to the shapes `keys`. "" means no category, and null removes their labels.

    With `create`, an unknown `label` creates a category. Otherwise a former category name resolves
    to the current one, and an unknown name returns 404. The `Undo-Id` header identifies any change.
    """
    set_undo_header(response, workspace.labels.label_shapes(keys, label, create))


@router.post("/undo")
def undo_change(
    workspace: WorkspaceDependency,
    step_id: Annotated[int | None, Body(embed=True, alias="id", ge=1, lt=1 << 63)] = None,
) -> UndoEntry:
    """Revert the change to the annotations that has this `id`, or by default the last one."""
    return workspace.labels.undo_change(step_id)


@router.get("/labels.csv", **create_file_route_options("text/csv"))
def export_labels(workspace: WorkspaceDependency, with_proposals: bool = False) -> Response:
    """Export a `path,label` table for training. `with_proposals` adds the suggested labels."""
    return create_csv_response("labels.csv", workspace.suggestions.export_csv(with_proposals))
