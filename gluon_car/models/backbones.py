"""Split an image classifier into named blocks, so that blocks can be added to its stages."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.errors import UserError, require, summarize_error
from gluon_car.base.messages import Option
from gluon_car.models import registry
from gluon_car.models.mxnet_compat import get_named_parameters, import_gluoncv, mx, nn
from gluon_car.store.architecture import BACKBONES

_PROBE_SIZE = 256  # pixels; a power of two, so that a feature map's size gives its stage


class BackboneBlock(NamedTuple):
    """A backbone block with the weight name prefix `name` and an output stride of 2 ** `stage`."""

    name: str
    block: Any
    stage: int
    channels: int


def create_backbone(name: str, *, pretrained: bool = False) -> list[BackboneBlock]:
    """Return the blocks of the backbone `name` in order, without its pooling and its classifier.

    Raises UserError if `name` is unknown, or if the network's structure is not supported.
    """
    model_zoo = import_gluoncv()
    zoo_name = f"{name}_v1b" if name in BACKBONES else name
    if not registry.is_registered("backbone", name) and zoo_name in model_zoo.get_model_list():
        network = model_zoo.get_model(zoo_name, pretrained=pretrained)
    else:
        network = registry.get_factory("backbone", name)(pretrained=pretrained)
    if hasattr(network, "layer4"):
        blocks = {key: getattr(network, key) for key in ("conv1", "bn1", "relu", "maxpool")}
        for stage in range(2, 6):
            for index, block in enumerate(getattr(network, f"layer{stage - 1}")):
                blocks[f"res{stage}_{index}"] = block
        shapes = _infer_output_shapes(list(blocks.values()))
        return [
            BackboneBlock(key, block, int(key[3]) if key.startswith("res") else 1, shape[1])
            for (key, block), shape in zip(blocks.items(), shapes, strict=True)
        ]
    require(
        isinstance(getattr(network, "features", None), nn.HybridSequential),
        f"backbone {name} must have a HybridSequential `features`, or the attributes of ResNetV1b, "
        f"got a {type(network).__name__} with neither",
    )
    return list(_split_features(network.features))


def load_pretrained_weights(name: str) -> dict[str, np.ndarray]:
    """Return the pretrained weights of the backbone `name`, keyed by their names in model files."""
    try:
        blocks = create_backbone(name, pretrained=True)
        return {
            f"{block.name}.{key}": parameter.data().asnumpy()
            for block in blocks
            for key, parameter in get_named_parameters(block.block).items()
        }
    except (OSError, RuntimeError) as error:  # a failed download, or uninitialized parameters
        raise UserError(
            f"backbone {name} has no pretrained weights available: {summarize_error(error)}",
            t"pass {Option('imagenet', 'none')} to start from random weights",
        ) from error


def _split_features(features: Any) -> Iterator[BackboneBlock]:
    """Split `features` into blocks, starting a new one at each layer that has a convolution."""
    layers, units = list(_flatten_sequence(features)), list[list[Any]]()
    for layer in layers:
        if isinstance(layer, nn.GlobalAvgPool2D | nn.AvgPool2D) and _is_last_pooling(layer, layers):
            break
        if isinstance(layer, nn.Flatten | nn.Dense):
            break
        if not units or isinstance(layer, nn.Conv2D) or _has_convolution(layer):
            units.append([])
        units[-1].append(layer)
    blocks = [nn.HybridSequential(prefix="") for _ in units]
    for block, unit in zip(blocks, units, strict=True):
        block.add(*unit)
    counts = Counter[int]()
    for block, shape in zip(blocks, _infer_output_shapes(blocks), strict=True):
        stage = min(round(np.log2(_PROBE_SIZE / shape[2])), 5)
        yield BackboneBlock(f"res{stage}_{counts[stage]}", block, stage, shape[1])
        counts[stage] += 1


def _flatten_sequence(sequence: Any) -> Iterator[Any]:
    for block in sequence:
        yield from _flatten_sequence(block) if type(block) is nn.HybridSequential else [block]


def _has_convolution(block: Any) -> bool:
    return any(len(parameter.shape or ()) == 4 for parameter in block.collect_params().values())


def _is_last_pooling(pooling: Any, layers: list[Any]) -> bool:
    """Return whether `pooling` is global, or is followed by no convolution in `layers`."""
    later_layers = layers[layers.index(pooling) + 1 :]
    return isinstance(pooling, nn.GlobalAvgPool2D) or not any(map(_has_convolution, later_layers))


def _infer_output_shapes(blocks: list[Any]) -> list[tuple[int, ...]]:
    """Return the output shape of each of `blocks`, run in order on an image of `_PROBE_SIZE`.

    Also sets the blocks' deferred parameter shapes.
    """
    outputs = [mx.sym.var("images")]
    for block in blocks:
        outputs.append(block(outputs[-1]))
    symbol = mx.sym.Group(outputs[1:])
    argument_shapes, output_shapes, state_shapes = symbol.infer_shape(
        images=(1, 3, _PROBE_SIZE, _PROBE_SIZE)
    )
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    shapes = dict(zip(names, argument_shapes + state_shapes, strict=True))
    for block in blocks:
        for parameter in block.collect_params().values():
            parameter.shape = shapes[parameter.name]
    return output_shapes
