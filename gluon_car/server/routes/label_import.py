"""The route that imports a table of labels. Its body can exceed the other routes' limit."""

from fastapi import APIRouter

from gluon_car.server.dependencies import (
    FILE_REQUEST_BODY,
    UploadedFile,
    UploadName,
    WorkspaceDependency,
)
from gluon_car.server.services.labels import LabelImport

router = APIRouter(tags=["Annotations"])


@router.post("/labels.csv", openapi_extra=FILE_REQUEST_BODY)
def import_labels(
    workspace: WorkspaceDependency, path: UploadedFile, name: UploadName
) -> LabelImport:
    """Import labels from a `path,label` CSV file. Paths can be under a former library directory."""
    return workspace.labels.import_csv(path, name)
