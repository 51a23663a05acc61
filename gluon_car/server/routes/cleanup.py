"""Routes that plan, apply and undo a cleanup. No other route modifies the library."""

from typing import Annotated

from fastapi import APIRouter, Body, Depends, HTTPException

from gluon_car.server.dependencies import WorkspaceDependency
from gluon_car.server.services.cleanup import CleanupOutcome, CleanupPlan

router = APIRouter(tags=["Cleanup"], max_body_size=1 << 16)


async def _require_permission(workspace: WorkspaceDependency) -> None:
    if not workspace.cleanup.is_allowed:
        raise HTTPException(
            403, "cannot apply or undo a cleanup: the server runs with cleanup disabled"
        )


@router.get("/cleanup")
def get_cleanup_plan(workspace: WorkspaceDependency) -> CleanupPlan:
    """Return the files that a cleanup would move. Poll until `activity.stage` is Done or Failed."""
    return workspace.cleanup.get_plan()


@router.post("/cleanup/apply", dependencies=[Depends(_require_permission)])
def apply_cleanup(
    workspace: WorkspaceDependency, plan_id: Annotated[str, Body(embed=True, alias="id")]
) -> CleanupOutcome:
    """Move the files of the plan that has this `id` to the library's trash directory."""
    return workspace.cleanup.apply_plan(plan_id)


@router.post("/cleanup/undo", dependencies=[Depends(_require_permission)])
def undo_cleanup(workspace: WorkspaceDependency) -> CleanupOutcome:
    """Restore the files and labels of the last cleanup."""
    return workspace.cleanup.undo_last_cleanup()
