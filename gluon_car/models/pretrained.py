"""Load pretrained backbone weights, including the formats that only MXNet can read."""

import contextlib
import sys
from pathlib import Path

import numpy as np

from gluon_car.base import cache
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.store import pretrained_backbones
from gluon_car.store.architecture import BACKBONES


def load_backbone_weights(backbone: str, source: str = "huggingface") -> dict[str, np.ndarray]:
    """Return the ImageNet weights of `backbone`, by parameter name.

    `source` is "huggingface", "gluoncv", or the path of a `.params` or `.safetensors` file. Raises
    UserError if it cannot be read or contains another backbone. A backbone that is not built in
    supplies its own weights.
    """
    if backbone not in BACKBONES:
        require(
            source in ("huggingface", "gluoncv"),
            t"{Option('imagenet')} must be huggingface, gluoncv or none for backbone {backbone}, "
            t"got {source!r}",
            "register a backbone whose function loads the file",
        )
        from gluon_car.models.backbones import load_pretrained_weights

        return load_pretrained_weights(backbone)
    path = resolve_weights_path(backbone, source)
    weights = read_weights_file(path)
    actual_backbone = pretrained_backbones.detect_backbone(path, weights)
    require(
        actual_backbone == backbone,
        f"{path} contains {actual_backbone} weights, expected {backbone}",
        t"pass {Option('backbone', actual_backbone)}",
    )
    return weights


def import_backbone_weights(path: Path) -> tuple[str, Path]:
    """Save the weights at `path` as the default for their backbone.

    Returns the backbone's name and the path of the saved copy.
    """
    weights = read_weights_file(path)
    backbone = pretrained_backbones.detect_backbone(path, weights)
    return backbone, pretrained_backbones.save_imported_backbone(backbone, weights)


def resolve_weights_path(backbone: str, source: str) -> Path:
    """Return the path of the weights of `backbone` from `source`, downloading them if necessary."""
    if source == "gluoncv":
        return _download_from_gluoncv(backbone)
    if source == "huggingface":
        return pretrained_backbones.resolve_backbone_path(backbone)
    return Path(source).expanduser()


def read_weights_file(path: Path) -> dict[str, np.ndarray]:
    """Return the weights in the `.params` or `.safetensors` file `path`, or raise UserError."""
    require(
        path.is_file(),
        f"ImageNet weights file {path} does not exist",
        t"set {Option('imagenet')} to huggingface, gluoncv or an existing file",
    )
    if path.suffix.lower() == ".safetensors":
        return pretrained_backbones.read_backbone_weights(path)
    require(
        path.suffix.lower() == ".params",
        f"{path}: ImageNet weights must be a .params or .safetensors file, got {path.suffix!r}",
    )
    from gluon_car.models.mxnet_compat import mx

    try:
        weights = {name: array.asnumpy() for name, array in mx.nd.load(str(path)).items()}
        return pretrained_backbones.convert_resnet_weights(weights)
    except (mx.MXNetError, AttributeError) as error:
        raise UserError(f"{path} is corrupt or is not a Gluon parameter file") from error


def _download_from_gluoncv(backbone: str) -> Path:
    from gluon_car.models.mxnet_compat import import_gluoncv

    model_store, name = import_gluoncv().model_store, f"{backbone}_v1b"
    path = cache.acquire_cache_path("gluoncv", f"{name}-{model_store.short_hash(name)}.params")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return Path(model_store.get_model_file(name, root=str(path.parent)))
    except Exception as error:  # from requests, zipfile or GluonCV itself
        raise UserError(
            f"cannot download {name} from GluonCV's model zoo ({error})",
            t"use {Option('imagenet', 'huggingface')}",
        ) from error
