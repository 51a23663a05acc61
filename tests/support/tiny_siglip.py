"""A small SigLIP checkpoint with the published architecture and file layout, and random weights."""

import json
import string

import numpy as np
import safetensors.numpy

HIDDEN_SIZE, HEAD_COUNT, LAYER_COUNT = 16, 2, 2
IMAGE_SIZE, PATCH_SIZE, TOKEN_COUNT = 32, 8, 24
_VOCABULARY = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]


def write_tiny_siglip(directory, seed=0):
    """Write the configuration, tokenizer and weights to `directory`, and return it."""
    directory.mkdir(parents=True, exist_ok=True)
    tower_config = {
        "hidden_size": HIDDEN_SIZE,
        "num_attention_heads": HEAD_COUNT,
        "num_hidden_layers": LAYER_COUNT,
    }
    config = {
        "text_config": tower_config | {"max_position_embeddings": TOKEN_COUNT},
        "vision_config": tower_config | {"image_size": IMAGE_SIZE},
    }
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text(json.dumps(_create_tokenizer_config()))
    weights = _create_random_weights(np.random.default_rng(seed))
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    return directory


def _create_random_weights(rng):
    size, patch_count = HIDDEN_SIZE, (IMAGE_SIZE // PATCH_SIZE) ** 2
    linear_shapes = {
        "text_model.head": (size, size),
        "vision_model.head.attention.out_proj": (size, size),
        "vision_model.embeddings.patch_embedding": (size, 3, PATCH_SIZE, PATCH_SIZE),
    }
    layer_norms = [
        "text_model.final_layer_norm",
        "vision_model.post_layernorm",
        "vision_model.head.layernorm",
    ]
    layers = [
        f"{tower}_model.encoder.layers.{index}"
        for tower in ("text", "vision")
        for index in range(LAYER_COUNT)
    ]
    for layer in layers:
        for role in ("q", "k", "v", "out"):
            linear_shapes[f"{layer}.self_attn.{role}_proj"] = (size, size)
        layer_norms += [f"{layer}.layer_norm1", f"{layer}.layer_norm2"]
    for block in (*layers, "vision_model.head"):
        linear_shapes[f"{block}.mlp.fc1"] = (2 * size, size)
        linear_shapes[f"{block}.mlp.fc2"] = (size, 2 * size)
    shapes = {f"{name}.weight": shape for name, shape in linear_shapes.items()} | {
        "text_model.embeddings.token_embedding.weight": (len(_VOCABULARY), size),
        "text_model.embeddings.position_embedding.weight": (TOKEN_COUNT, size),
        "vision_model.embeddings.position_embedding.weight": (patch_count, size),
        "vision_model.head.probe": (1, 1, size),
        "vision_model.head.attention.in_proj_weight": (3 * size, size),
    }
    weights = {
        name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in shapes.items()
    }
    for name, shape in linear_shapes.items():
        weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    weights["vision_model.head.attention.in_proj_bias"] = rng.normal(0, 0.1, 3 * size)
    for name in layer_norms:
        weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, size)
        weights[f"{name}.bias"] = rng.normal(0, 0.1, size)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def _create_tokenizer_config():
    text = {"Sequence": {"id": "A", "type_id": 0}}
    end_token = {"SpecialToken": {"id": "</s>", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, end_token],
            "pair": [text, end_token, {"Sequence": {"id": "B", "type_id": 0}}, end_token],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
        "model": {
            "type": "Unigram",
            "unk_id": 2,
            "vocab": [[token, -1.0] for token in _VOCABULARY],
        },
    }
