"""The multi-view and SigLIP encoders, against reference implementations."""

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from gluon_car import UserError
from gluon_car.base.distances import l2_normalize
from gluon_car.encoders.base import EncoderInput
from gluon_car.encoders.multiview import IMAGENET_GRAPH_PATH, load_imagenet_model, render_all_views
from gluon_car.encoders.siglip import SiglipEncoder
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.network import create_imagenet_feature_extractor
from gluon_car.runtime.openvino_engine import OpenVinoEngine
from gluon_car.shapes import synthetic
from tests.support import tiny_siglip


def test_bundled_imagenet_graph_matches_gluon_network():
    model, views = (
        load_imagenet_model(),
        render_all_views(
            EncoderInput(synthetic.generate_shape("chair", "arm", 9)).canonical_surface
        ),
    )
    assert IMAGENET_GRAPH_PATH.stat().st_size < 50_000
    selected_views = views[::13]
    network = create_imagenet_feature_extractor(model.info.architecture, len(selected_views))
    expected = network(mx.nd.array(selected_views[None]))[0].asnumpy()[0]
    for precision, tolerance in {"float32": 1e-4, "int8": 0.15}.items():
        actual = OpenVinoEngine(model, precision).infer(views).descriptor[::13]
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


class ReferenceTower:
    """A reference implementation of a SigLIP tower in NumPy."""

    def __init__(self, directory, tower):
        weights = safetensors.numpy.load_file(directory / "model.safetensors")
        self.weights = {
            name.removeprefix(f"{tower}_model."): weight for name, weight in weights.items()
        }

    def apply_linear(self, tokens, name):
        return (
            tokens @ self.weights[f"{name}.weight"].reshape(-1, tokens.shape[-1]).T
            + self.weights[f"{name}.bias"]
        )

    def apply_layer_norm(self, tokens, name):
        tokens = (tokens - tokens.mean(-1, keepdims=True)) / np.sqrt(
            tokens.var(-1, keepdims=True) + 1e-6
        )
        return tokens * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def apply_mlp(self, tokens, name):
        tokens = self.apply_linear(tokens, f"{name}.fc1")
        tokens = tokens / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (tokens + 0.044715 * tokens**3)))
        return self.apply_linear(tokens, f"{name}.fc2")

    def apply_attention(self, *qkv):
        heads = []
        for query, key, value in zip(
            *(np.split(part, tiny_siglip.HEAD_COUNT, axis=1) for part in qkv), strict=True
        ):
            attention = np.exp(query @ key.T / np.sqrt(query.shape[1]))
            heads.append(attention / attention.sum(axis=1, keepdims=True) @ value)
        return np.hstack(heads)

    def apply_transformer(self, tokens):
        tokens = tokens + self.weights["embeddings.position_embedding.weight"]
        for layer in (f"encoder.layers.{index}" for index in range(tiny_siglip.LAYER_COUNT)):
            hidden = self.apply_layer_norm(tokens, f"{layer}.layer_norm1")
            hidden = self.apply_attention(
                *(self.apply_linear(hidden, f"{layer}.self_attn.{role}_proj") for role in "qkv")
            )
            tokens = tokens + self.apply_linear(hidden, f"{layer}.self_attn.out_proj")
            tokens = tokens + self.apply_mlp(
                self.apply_layer_norm(tokens, f"{layer}.layer_norm2"), f"{layer}.mlp"
            )
        return tokens

    def encode_tokens(self, ids):
        tokens = self.apply_transformer(self.weights["embeddings.token_embedding.weight"][ids])
        return l2_normalize(
            self.apply_linear(self.apply_layer_norm(tokens, "final_layer_norm")[-1], "head")
        )

    def encode_pixels(self, pixels):
        rows = np.split(
            pixels.transpose(2, 0, 1) / 127.5 - 1,
            tiny_siglip.IMAGE_SIZE // tiny_siglip.PATCH_SIZE,
            axis=1,
        )
        patches = [patch.ravel() for row in rows for patch in np.split(row, len(rows), axis=2)]
        tokens = self.apply_transformer(
            self.apply_linear(np.array(patches), "embeddings.patch_embedding")
        )
        tokens = self.apply_layer_norm(tokens, "post_layernorm")
        weights = np.split(self.weights["head.attention.in_proj_weight"], 3)
        biases = np.split(self.weights["head.attention.in_proj_bias"], 3)
        inputs = zip([self.weights["head.probe"][0], tokens, tokens], weights, biases, strict=True)
        tokens = self.apply_linear(
            self.apply_attention(*(source @ weight.T + bias for source, weight, bias in inputs)),
            "head.attention.out_proj",
        )
        return l2_normalize(
            tokens + self.apply_mlp(self.apply_layer_norm(tokens, "head.layernorm"), "head.mlp")
        )[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int8", 0.05)])
def test_siglip_towers_match_reference_implementation(tmp_path, precision, tolerance):
    siglip = SiglipEncoder(tiny_siglip.write_tiny_siglip(tmp_path), precision)
    pixels = np.random.default_rng(0).integers(
        0, 256, (tiny_siglip.IMAGE_SIZE, tiny_siglip.IMAGE_SIZE, 3), np.uint8
    )
    image_embedding = siglip.encode_image(Image.fromarray(pixels))
    assert (
        np.linalg.norm(image_embedding - ReferenceTower(tmp_path, "vision").encode_pixels(pixels))
        < tolerance
    )
    padded_ids, truncated_ids = (
        [3, 6, 4, 5] + [1] * (tiny_siglip.TOKEN_COUNT - 4),
        [3] + [4] * (tiny_siglip.TOKEN_COUNT - 2) + [1],
    )
    for text_embedding, ids in zip(
        siglip.encode_texts(["Cab", "a" * 99]), [padded_ids, truncated_ids], strict=True
    ):
        assert (
            np.linalg.norm(text_embedding - ReferenceTower(tmp_path, "text").encode_tokens(ids))
            < tolerance
        )


def test_corrupt_or_missing_siglip_file_raises_user_error(tmp_path):
    weights = tiny_siglip.write_tiny_siglip(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="is corrupt"):
        SiglipEncoder(tmp_path)
    weights.unlink()
    with pytest.raises(UserError, match=r"is missing model\.safetensors"):
        SiglipEncoder(tmp_path)
