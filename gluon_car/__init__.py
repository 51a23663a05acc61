"""CAR-Net in MXNet/Gluon: multi-view 3D shape classification, retrieval and search."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # static imports for editors and type checkers; they must match _API
    from gluon_car.api.cache import cache
    from gluon_car.api.cleanup import cleanup
    from gluon_car.api.comparison import compare, duplicates
    from gluon_car.api.embedding import embed
    from gluon_car.api.evaluation import evaluate, retrieval
    from gluon_car.api.library import build_index
    from gluon_car.api.models import Model, export
    from gluon_car.api.torch_module import load_torch_module
    from gluon_car.api.visualization import visualize
    from gluon_car.base.errors import UserError
    from gluon_car.data.view_export import render_files
    from gluon_car.experiments.runner import reproduce
    from gluon_car.library.index import Index
    from gluon_car.library.label_prediction import Category
    from gluon_car.library.types import Words
    from gluon_car.models.car import CAR
    from gluon_car.models.mxnet_compat import mx
    from gluon_car.models.registry import register_backbone, register_block, register_view_pooling
    from gluon_car.models.serialization import load_network
    from gluon_car.rendering.renderer import render
    from gluon_car.rendering.settings import ViewSettings
    from gluon_car.server.runner import serve
    from gluon_car.shapes import read_shape
    from gluon_car.store.architecture import CAROptions
    from gluon_car.training.train import train

__version__ = "0.3.0"

# OpenBLAS's idle threads busy-wait for 0.1 s by default, which takes CPU time from the network that
# runs next. OpenBLAS reads this variable when NumPy is first imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")

# Public name -> module. Imports are lazy, because most commands do not need MXNet's slow import.
_API = {
    "CAR": "models.car",
    "CAROptions": "store.architecture",
    "Category": "library.label_prediction",
    "Index": "library.index",
    "Model": "api.models",
    "UserError": "base.errors",
    "ViewSettings": "rendering.settings",
    "Words": "library.types",
    "build_index": "api.library",
    "cache": "api.cache",
    "cleanup": "api.cleanup",
    "compare": "api.comparison",
    "duplicates": "api.comparison",
    "embed": "api.embedding",
    "evaluate": "api.evaluation",
    "export": "api.models",
    "load_network": "models.serialization",
    "load_torch_module": "api.torch_module",
    "mx": "models.mxnet_compat",
    "read_shape": "shapes",
    "register_backbone": "models.registry",
    "register_block": "models.registry",
    "register_view_pooling": "models.registry",
    "render": "rendering.renderer",
    "render_files": "data.view_export",
    "reproduce": "experiments.runner",
    "retrieval": "api.evaluation",
    "serve": "server.runner",
    "train": "training.train",
    "visualize": "api.visualization",
}
__all__ = [
    "CAR",
    "CAROptions",
    "Category",
    "Index",
    "Model",
    "UserError",
    "ViewSettings",
    "Words",
    "build_index",
    "cache",
    "cleanup",
    "compare",
    "duplicates",
    "embed",
    "evaluate",
    "export",
    "load_network",
    "load_torch_module",
    "mx",
    "read_shape",
    "register_backbone",
    "register_block",
    "register_view_pooling",
    "render",
    "render_files",
    "reproduce",
    "retrieval",
    "serve",
    "train",
    "visualize",
]


def __getattr__(name: str) -> Any:
    if name not in _API:
        raise AttributeError(f"module 'gluon_car' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gluon_car.{_API[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
