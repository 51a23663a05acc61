"""SigLIP embeddings of shapes, images and text in a joint space, and the text prompt templates."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from PIL import Image

from gluon_car.base.cache import acquire_cache_path
from gluon_car.base.cuda import parse_device
from gluon_car.base.distances import l2_normalize
from gluon_car.base.downloads import download_from_hub
from gluon_car.base.errors import UserError, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import print_notice
from gluon_car.encoders.base import EncoderInput, OutputShape
from gluon_car.encoders.siglip_graph import (
    GRAPH_VERSION,
    TowerConfig,
    WeightReader,
    define_image_tower,
    define_text_tower,
)
from gluon_car.rendering.settings import ViewSettings
from gluon_car.runtime.compiled_graph import CompiledGraph, read_definition
from gluon_car.runtime.graph_definition import GraphDefinition
from gluon_car.runtime.onnxruntime_engine import BatchingSession
from gluon_car.runtime.openvino_core import has_bfloat16
from gluon_car.runtime.precision_check import render_probe_views
from gluon_car.store.registry import PARAMS_DIRECTORY

REPOSITORY = "google/siglip-base-patch16-224"
REVISION = "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
# The embeddings of the nouns in things.txt, precomputed because they are slow to encode.
VOCABULARY_EMBEDDINGS_PATH = PARAMS_DIRECTORY / "things.safetensors"
_CONFIG_FILE, _TOKENIZER_FILE, _WEIGHTS_FILE = "config.json", "tokenizer.json", "model.safetensors"
_FILE_NAMES = _CONFIG_FILE, _TOKENIZER_FILE, _WEIGHTS_FILE
_DIRECTORY_VARIABLE = "GLUON_CAR_SIGLIP"
# Training changes every weight, so hashing these small tensors identifies a checkpoint.
_IDENTITY_TENSORS = "vision_model.head.mlp.fc2.bias", "text_model.head.bias"

type Tower = CompiledGraph | BatchingSession


class SiglipEncoder:
    """Encodes shapes, images and text with the SigLIP checkpoint in `directory`.

    On a GPU `device` it runs in float32 on ONNX Runtime, and otherwise on OpenVINO, in `precision`
    if that matches float32 on this machine. Each tower is loaded on first use, so a text search
    does not load the image tower. Raises UserError if a checkpoint file is missing or corrupt.
    """

    def __init__(self, directory: Path, precision: str = "int8", device: str = "cpu") -> None:
        for name in _FILE_NAMES:
            require(
                (directory / name).is_file(),
                f"the SigLIP checkpoint in {directory} is missing {name}",
                f"copy {name} from {REPOSITORY} into that directory",
            )
        try:
            self._weights = safetensors.safe_open(directory / _WEIGHTS_FILE, "numpy")
            config = json.loads((directory / _CONFIG_FILE).read_bytes())
            self._image_config = _parse_tower_config(config["vision_config"])
            self._text_config = _parse_tower_config(config["text_config"])
            identity_data = [self._weights.get_tensor(name).tobytes() for name in _IDENTITY_TENSORS]
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            raise UserError(
                f"the SigLIP checkpoint in {directory} is corrupt ({error})", "download it again"
            ) from error
        self.identity = hashlib.sha256(b"".join(identity_data)).hexdigest()[:32]
        self.output_shape = OutputShape(1, self._image_config.hidden_size)
        self.directory, self._requested_precision, self._device = directory, precision, device
        self._towers: dict[str, Tower] = {}
        self._lock = threading.Lock()
        self._encode_text_cached = lru_cache(4096)(self._encode_text)

    @property
    def precision(self) -> str:
        """The precision in which the image tower runs."""
        return self._get_image_tower().precision

    def encode(self, encoder_input: EncoderInput, expected_count: int = 1) -> np.ndarray:
        """Return the embedding (1, hidden_size) of the canonical view of `encoder_input`."""
        image = Image.fromarray(encoder_input.canonical_view)
        return self.encode_image(image, expected_count)[None]

    def encode_image(self, image: Image.Image, expected_count: int = 1) -> np.ndarray:
        """Return the L2-normalized embedding (hidden_size,) of `image`, resized to a square."""
        (embedding,) = self._get_image_tower().infer(self._resize_image(image), expected_count)
        return l2_normalize(embedding.ravel())

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return L2-normalized embeddings (N, C) of `texts`, each cut to the token limit."""
        return np.stack([self._encode_text_cached(text) for text in texts])

    def _get_image_tower(self) -> Tower:
        def create_probe(_input_shape: tuple[int, ...]) -> np.ndarray:
            return self._resize_image(Image.fromarray(render_probe_views(ViewSettings(1))[0, 0]))

        define = partial(define_image_tower, config=self._image_config)
        return self._get_tower("vision", define, self._requested_precision, create_probe)

    def _get_text_tower(self) -> Tower:
        is_reduced = self._requested_precision != "float32" and has_bfloat16()
        return self._get_tower(
            "text",
            partial(define_text_tower, config=self._text_config),
            "bfloat16" if is_reduced else "float32",
            lambda _input_shape: self._embed_tokens("a 3d model of a chair"),
        )

    def _get_tower(
        self,
        name: str,
        define: Callable[[WeightReader], GraphDefinition],
        precision: str,
        create_probe: Callable[[tuple[int, ...]], np.ndarray],
    ) -> Tower:
        define_graph = partial(define, partial(self._read_weight, name))
        with self._lock:
            if name in self._towers:
                return self._towers[name]
            if parse_device(self._device).kind == "gpu":
                self._towers[name] = BatchingSession(define_graph().to_onnx(), self._device)
            else:
                self._towers[name] = CompiledGraph(
                    ["siglip", GRAPH_VERSION, self.identity, name],
                    lambda precision: read_definition(define_graph(), precision),
                    precision,
                    create_probe,
                )
            return self._towers[name]

    def _resize_image(self, image: Image.Image) -> np.ndarray:
        """Return `image` as the image tower's float32 input (1, image_size, image_size, 3)."""
        size = self._image_config.image_size
        resized = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
        return np.array(resized, np.float32)[None]

    def _encode_text(self, text: str) -> np.ndarray:
        return l2_normalize(self._get_text_tower().infer(self._embed_tokens(text))[0].ravel())

    def _embed_tokens(self, text: str) -> np.ndarray:
        """Return the text tower's input for `text`: token embeddings (1, tokens, hidden_size)."""
        # The token embedding table is a third of the tower, so only the needed rows are read.
        table = self._weights.get_slice("text_model.embeddings.token_embedding.weight")
        rows = [table[token : token + 1] for token in self._tokenizer.encode(text).ids]
        return np.concatenate(rows, dtype=np.float32)[None]

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Padding, Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(self.directory / _TOKENIZER_FILE)
        length = self._text_config.max_position_embeddings
        tokenizer.truncation = Truncation(length)
        tokenizer.padding = Padding(pad_id=1, pad_token="</s>", length=length)  # as in training
        return tokenizer.compile()

    def _read_weight(self, tower: str, name: str) -> np.ndarray:
        return self._weights.get_tensor(f"{tower}_model.{name}").astype(np.float32, copy=False)


def _parse_tower_config(config: dict[str, Any]) -> TowerConfig:
    names = [field.name for field in fields(TowerConfig)]
    return TowerConfig(**{name: config[name] for name in names if name in config})


def load_siglip(device: str = "cpu") -> SiglipEncoder:
    """Return the shared encoder for `device`, from GLUON_CAR_SIGLIP or else from Hugging Face.

    Raises UserError if the download fails or the checkpoint is invalid.
    """
    directory = os.environ.get(_DIRECTORY_VARIABLE)
    path = Path(directory).expanduser() if directory else _download_checkpoint()
    return _get_encoder(path, device if parse_device(device).kind == "gpu" else "cpu")


@cache
def _get_encoder(directory: Path, device: str) -> SiglipEncoder:
    return SiglipEncoder(directory, device=device)


def _download_checkpoint() -> Path:
    """Download the uncached SigLIP checkpoint files, and return their directory."""
    cache_path = acquire_cache_path("huggingface", f"models--{REPOSITORY.replace('/', '--')}")
    if not (cache_path / "snapshots" / REVISION / _WEIGHTS_FILE).is_file():
        print_notice(
            t"Downloading SigLIP (815 MB) for text and image search. This happens once; an index "
            t"built with {Option('words', False)} does not need it."
        )
    try:
        return [download_from_hub(REPOSITORY, name, REVISION) for name in _FILE_NAMES][-1].parent
    except UserError as error:
        raise UserError(
            t"{error.message}\nWithout a network, copy {', '.join(_FILE_NAMES)} into a directory "
            t"and set {_DIRECTORY_VARIABLE} to it.",
            t"To disable SigLIP, build the index with {Option('words', False)}.",
        ) from error


def encode_class_names(encoder: SiglipEncoder, names: Sequence[str]) -> np.ndarray:
    """Embed the prompt "a 3d model of a NAME" with `encoder`, with one row for each of `names`."""
    nouns = (re.sub(r"^(an?|the) (?=.)", "", _normalize_text(name)) for name in names)
    return encoder.encode_texts([f"a 3d model of a {noun}" for noun in nouns])


def encode_text_query(encoder: SiglipEncoder, text: str) -> np.ndarray:
    """Return the normalized mean of `encoder`'s embeddings of `text` and of its class prompt."""
    with_prompt = encode_class_names(encoder, [text])[0]
    return l2_normalize(with_prompt + encoder.encode_texts([_normalize_text(text)])[0])


def read_vocabulary() -> list[str]:
    """Return the bundled names of a few hundred common objects."""
    text = VOCABULARY_EMBEDDINGS_PATH.with_suffix(".txt").read_text("utf-8")
    return re.split(r",\s*|\n", text.strip())


@cache
def get_vocabulary_embeddings(encoder: SiglipEncoder) -> np.ndarray:
    """Return `encoder`'s L2-normalized embeddings (names, dimension) of `read_vocabulary()`.

    The bundled embeddings are used if they were computed with the same checkpoint.
    """
    with safetensors.safe_open(VOCABULARY_EMBEDDINGS_PATH, "numpy") as file:
        if file.metadata()["siglip"] == encoder.identity:
            return l2_normalize(file.get_tensor("vectors").astype(np.float32))
    return encode_class_names(encoder, read_vocabulary())


def _normalize_text(text: str) -> str:
    """Lowercase `text` and replace underscores: `Night_Stand` becomes `night stand`."""
    return " ".join(text.lower().replace("_", " ").split())
