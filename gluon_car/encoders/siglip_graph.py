"""SigLIP's image and text towers as ONNX graphs, built directly from the published weights.

Zhai et al., Sigmoid Loss for Language Image Pre-Training, ICCV 2023.
Shapes: B inputs, T tokens, C channels, images of S pixels a side in patches of P.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gluon_car.runtime.graph_definition import GraphDefinition, Tensor

GRAPH_VERSION = 3  # part of the cache key: increment it when the graph construction changes
type WeightReader = Callable[[str], np.ndarray]  # takes a name relative to the tower


@dataclass(frozen=True)
class TowerConfig:
    """The keys and defaults of one tower's section of config.json."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-6
    image_size: int = 224
    max_position_embeddings: int = 64


def define_image_tower(read_weight: WeightReader, config: TowerConfig) -> GraphDefinition:
    """Return the graph of the image tower for `config`, with the weights from `read_weight`.

    It maps RGB pixels (B, S, S, 3), from 0 to 255, to embeddings (B, 1, C).
    """
    graph = GraphDefinition((config.image_size, config.image_size, 3))
    layers = _TowerLayers(graph, read_weight, config)
    tokens = layers.apply_transformer(layers.embed_patches(graph.input_name))
    layers.apply_attention_pooling(layers.apply_layer_norm(tokens, "post_layernorm"))
    return graph


def define_text_tower(read_weight: WeightReader, config: TowerConfig) -> GraphDefinition:
    """Return the graph of the text tower for `config`, with the weights from `read_weight`.

    It maps token embeddings (B, T, C) to the last token's output (B, 1, C).
    """
    graph = GraphDefinition((config.max_position_embeddings, config.hidden_size))
    layers = _TowerLayers(graph, read_weight, config)
    last_index = np.array([config.max_position_embeddings - 1])
    tokens = layers.apply_transformer(graph.input_name)
    last_token = graph.add_node("Gather", tokens, last_index, axis=1)
    layers.apply_linear(layers.apply_layer_norm(last_token, "final_layer_norm"), "head")
    return graph


class _TowerLayers:
    """Adds a tower's layers to `graph`. Each method returns the output tensor of its layers."""

    def __init__(
        self, graph: GraphDefinition, read_weight: WeightReader, config: TowerConfig
    ) -> None:
        self._graph, self._read_weight, self._config = graph, read_weight, config
        self._add_node = graph.add_node

    def embed_patches(self, pixels: Tensor) -> Tensor:
        kernel = self._read_weight("embeddings.patch_embedding.weight")  # (C, 3, P, P)
        patch_size = kernel.shape[-1]
        grid_size = self._config.image_size // patch_size
        image = self._add_node("Div", pixels, np.array(127.5, np.float32))
        image = self._add_node("Sub", image, np.array(1, np.float32))
        patches = self._reshape_tensor(image, -1, patch_size, grid_size, patch_size, 3)
        patches = self._add_node("Transpose", patches, perm=[0, 2, 4, 1, 3])
        patches = self._reshape_tensor(patches, -1, grid_size**2, 3 * patch_size**2)
        return self.apply_linear(patches, "embeddings.patch_embedding")

    def apply_transformer(self, tokens: Tensor) -> Tensor:
        positions = self._read_weight("embeddings.position_embedding.weight")
        tokens = self._add_node("Add", tokens, positions)
        for layer_index in range(self._config.num_hidden_layers):
            layer = f"encoder.layers.{layer_index}"
            projections = [f"{layer}.self_attn.{role}_proj" for role in "qkv"]
            normalized = self.apply_layer_norm(tokens, f"{layer}.layer_norm1")
            qkv = self.apply_linear(normalized, *projections)
            attended = self._apply_attention(*self._graph.add_split(qkv, 3))
            attended = self.apply_linear(attended, f"{layer}.self_attn.out_proj")
            tokens = self._add_node("Add", tokens, attended)
            tokens = self._apply_mlp(tokens, f"{layer}.layer_norm2", f"{layer}.mlp")
        return tokens

    def apply_attention_pooling(self, tokens: Tensor) -> Tensor:
        """Pool `tokens` (B, T, C) to (B, 1, C) by multi-head attention with a learned query."""
        split_at = [self._config.hidden_size]  # the query's rows, then the key's and the value's
        query_weight, weight = np.split(
            self._read_weight("head.attention.in_proj_weight"), split_at
        )
        query_bias, bias = np.split(self._read_weight("head.attention.in_proj_bias"), split_at)
        query = self._read_weight("head.probe") @ query_weight.T + query_bias
        key_value = self._add_node("Add", self._graph.add_matmul(tokens, lambda: weight), bias)
        pooled = self._apply_attention(query, *self._graph.add_split(key_value, 2))
        pooled = self.apply_linear(pooled, "head.attention.out_proj")
        return self._apply_mlp(pooled, "head.layernorm", "head.mlp")

    def apply_linear(self, inputs: Tensor, *names: str) -> Tensor:
        """Apply the linear layers `names` to `inputs` in one MatMul, with concatenated outputs."""

        def read_concatenated(kind: str) -> np.ndarray:
            arrays = [self._read_weight(f"{name}.{kind}") for name in names]
            array = np.concatenate(arrays)
            return array.reshape(len(array), -1) if kind == "weight" else array

        load_weight = partial(read_concatenated, "weight")
        product = self._graph.add_matmul(inputs, load_weight, names[0].startswith("encoder."))
        return self._add_node("Add", product, read_concatenated("bias"))

    def apply_layer_norm(self, inputs: Tensor, name: str) -> Tensor:
        scale, bias = self._read_weight(f"{name}.weight"), self._read_weight(f"{name}.bias")
        epsilon = self._config.layer_norm_eps
        return self._add_node("LayerNormalization", inputs, scale, bias, epsilon=epsilon)

    def _apply_attention(self, query: Tensor | np.ndarray, key: Tensor, value: Tensor) -> Tensor:
        head_count, hidden_size = self._config.num_attention_heads, self._config.hidden_size
        head_size = hidden_size // head_count

        def split_heads(projection: Tensor | np.ndarray, axes: list[int]) -> Tensor:
            by_head = self._reshape_tensor(projection, 0, 0, head_count, head_size)
            return self._add_node("Transpose", by_head, perm=axes)

        scores = self._add_node(
            "MatMul", split_heads(query, [0, 2, 1, 3]), split_heads(key, [0, 2, 3, 1])
        )
        scores = self._add_node("Mul", scores, np.array(head_size**-0.5, np.float32))
        weights = self._add_node("Softmax", scores, axis=-1)
        attended = self._add_node("MatMul", weights, split_heads(value, [0, 2, 1, 3]))
        attended = self._add_node("Transpose", attended, perm=[0, 2, 1, 3])
        return self._reshape_tensor(attended, 0, 0, hidden_size)

    def _apply_mlp(self, tokens: Tensor, norm_name: str, name: str) -> Tensor:
        """Add the output of the MLP `name`, after the normalization `norm_name`, to `tokens`."""
        hidden = self.apply_linear(self.apply_layer_norm(tokens, norm_name), f"{name}.fc1")
        hidden = self._add_node("Gelu", hidden, approximate="tanh")
        return self._add_node("Add", tokens, self.apply_linear(hidden, f"{name}.fc2"))

    def _reshape_tensor(self, tensor: Tensor | np.ndarray, *shape: int) -> Tensor:
        return self._add_node("Reshape", tensor, np.array(shape, np.int64))
