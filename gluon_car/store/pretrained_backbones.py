"""Download, import and conversion of the backbones' ImageNet weights."""

import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from gluon_car.base.atomic_write import write_bytes
from gluon_car.base.downloads import download_from_hub
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Command, Option
from gluon_car.base.paths import get_cache_directory

# Each backbone's repository on Hugging Face, and the commit that the results were measured with.
BACKBONE_REPOSITORIES = {
    "resnet18": ("timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807"),
    "resnet34": ("timm/resnet34.tv_in1k", "1b7b21cca82ff974d341713f777bf740c2db38c4"),
    "resnet50": ("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
}
_BACKBONES_BY_TENSOR_COUNT = {100: "resnet18", 180: "resnet34", 265: "resnet50"}


def load_imagenet_weights(backbone: str) -> dict[str, np.ndarray]:
    """Return the float32 ImageNet weights of `backbone`, keyed by Gluon parameter name."""
    return read_backbone_weights(resolve_backbone_path(backbone))


def resolve_backbone_path(backbone: str) -> Path:
    """Return the path of the imported weights of `backbone`, or of a Hugging Face download."""
    imported_path = get_imported_backbone_path(backbone)
    if imported_path.exists():
        return imported_path
    repository, revision = BACKBONE_REPOSITORIES[backbone]
    try:
        return download_from_hub(repository, "model.safetensors", revision)
    except UserError as error:
        raise UserError(
            error.message,
            t"without network access, copy that file to this machine and run "
            t"{Command('pretrained', 'import', 'FILE')}, or try {Option('imagenet', 'gluoncv')}",
        ) from error


def get_imported_backbone_path(backbone: str) -> Path:
    """Return the path for the imported weights of `backbone`, which cache eviction skips."""
    return get_cache_directory() / "imagenet" / f"{backbone}.safetensors"


def save_imported_backbone(backbone: str, weights: dict[str, np.ndarray]) -> Path:
    """Store `weights` as the default for `backbone`, and return the file's path."""
    path = get_imported_backbone_path(backbone)
    write_bytes(path, safetensors.numpy.save(weights))
    return path


def read_backbone_weights(path: Path) -> dict[str, np.ndarray]:
    """Return the ResNet weights at `path` by Gluon name. Raises UserError for an invalid file."""
    try:
        return convert_resnet_weights(safetensors.numpy.load_file(path))
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(
            f"{path} is not a safetensors file of float32 or float16 tensors: {error}"
        ) from error


def convert_resnet_weights(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a ResNet's tensors as float32, by Gluon parameter name, without its classifier."""
    return {
        _to_parameter_name(name): tensor.astype(np.float32)
        for name, tensor in tensors.items()
        if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
    }


def _to_parameter_name(name: str) -> str:
    """Return the model-file name of the torchvision or GluonCV ResNet tensor `name`.

    Both `layer3.0.bn1.weight` and `layer3.0.bn1.gamma` become `res4_0.bn1.gamma`.
    """
    name = re.sub(r"^layer(\d)\.(\d+)", lambda match: f"res{int(match[1]) + 1}_{match[2]}", name)
    name = re.sub(r"(bn\d|downsample\.1)\.weight$", r"\1.gamma", name)
    return re.sub(r"(bn\d|downsample\.1)\.bias$", r"\1.beta", name)


def detect_backbone(path: Path, weights: dict[str, np.ndarray]) -> str:
    """Return the backbone that converted `weights` belong to. Raises UserError naming `path`."""
    require(
        len(weights) in _BACKBONES_BY_TENSOR_COUNT and "res5_1.bn2.gamma" in weights,
        f"{path} is not a complete ResNet-18, 34 or 50 in torchvision's or GluonCV's layout: "
        f"expected 100, 180 or 265 tensors with their names, got {len(weights)}",
    )
    return _BACKBONES_BY_TENSOR_COUNT[len(weights)]
