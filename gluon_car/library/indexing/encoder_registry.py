"""Registration and loading of an index's encoders."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

from gluon_car.base.errors import require
from gluon_car.base.hashing import compute_sha256
from gluon_car.base.messages import Command, Option
from gluon_car.encoders.base import Encoder
from gluon_car.encoders.multiview import MultiViewEncoder, TrainedModelEncoder, load_imagenet_model
from gluon_car.encoders.point_pair_features import PointPairEncoder
from gluon_car.encoders.siglip import SiglipEncoder, load_siglip
from gluon_car.library.constants import IMAGENET, MODEL, PAIRS, SIGLIP
from gluon_car.library.storage.database import IndexDatabase
from gluon_car.library.storage.embedding_store import add_embedding_store, get_embedding_stores
from gluon_car.library.storage.migrations import matches_version_1_model
from gluon_car.library.storage.schema import VERIFIED_SETTING
from gluon_car.store.model_file import StoredModel, read_model, write_model

# An index contains a copy of the ImageNet ResNet or of the user's model, so that it is portable.
INDEX_MODEL_FILE_NAME = "descriptor.onnx"


@dataclass(frozen=True)
class _ModelFile:
    """An index's model file. It is compared by content, so equal files share a cached encoder."""

    sha256: str
    path: Path = field(compare=False)

    @classmethod
    def from_index(cls, database: IndexDatabase) -> Self:
        path = database.directory / INDEX_MODEL_FILE_NAME
        with database.open_transaction():
            expected_sha256 = database.get_setting("model_sha256")
        require(
            path.is_file() and compute_sha256(path) == expected_sha256,
            f"{path} is missing or modified: expected SHA-256 {expected_sha256}",
            "restore it, or create a new index",
        )
        return cls(expected_sha256, path)


def open_encoder(database: IndexDatabase, name: str, device: str = "cpu") -> Encoder:
    """Return the encoder `name` of the index in `database`.

    `device` applies to the networks; point pair features are computed on the CPU. Raises UserError
    if the encoder's weights have changed since the index was built.
    """
    if name == PAIRS:
        return PointPairEncoder()
    if name == SIGLIP:
        return open_siglip(database, device)
    with database.open_transaction():
        keep_pose = database.get_setting("pose") == "keep"
    return _load_model_encoder(name, _ModelFile.from_index(database), keep_pose, device)


def open_siglip(database: IndexDatabase, device: str = "cpu") -> SiglipEncoder:
    """Return the SigLIP encoder for the index in `database`, on `device`.

    Raises UserError if the index was built without SigLIP, or with different SigLIP weights.
    """
    with database.open_transaction():
        expected_identity = database.get_setting("siglip")
    require(
        expected_identity,
        f"the index {database.directory} has no SigLIP embeddings, which text and image queries "
        "require",
        t"add them with {Command('index', 'LIBRARY', '--out', database.directory, '--words')}",
    )
    encoder = load_siglip(device)
    require(
        encoder.identity == expected_identity,
        f"the index {database.directory} was built with other SigLIP weights: "
        f"expected {expected_identity}, got {encoder.identity}",
        "set GLUON_CAR_SIGLIP to the directory of the original weights",
    )
    return encoder


def register_encoders(
    database: IndexDatabase, model: StoredModel | None, pose: str | None, words: bool | None
) -> None:
    """Add to `database` the encoders that `model`, `pose` and `words` select (see `update_index`).

    Raises UserError if these arguments conflict with the encoders that the index already has.
    """
    with database.open_transaction():
        registered = get_embedding_stores(database).keys()
        stored_pose = database.get_setting("pose")
        is_siglip_disabled = database.get_setting("no_words")
    index_name, output_option = f"the index {database.directory}", Option("out")
    require(
        not (registered and model) or (MODEL in registered and _is_index_model(database, model)),
        t"{index_name} was built with another model, not the one in {Option('params')}; "
        t"its model is stored in {database.directory / INDEX_MODEL_FILE_NAME}",
        t"omit {Option('params')}, or pass a new {output_option}",
    )
    require(
        not registered or pose in (None, stored_pose),
        t"{index_name} was built with {Option('pose', stored_pose)}, got {pose!r}",
        t"pass a new {output_option}",
    )
    require(
        words is not False or SIGLIP not in registered,
        t"{index_name} already has SigLIP embeddings, which {Option('words', False)} cannot remove",
        t"omit {Option('words', False)}, or pass a new {output_option}",
    )
    # A user's model defines the similarity, so SigLIP is added to it only on request.
    default_uses_siglip = not (is_siglip_disabled or model or MODEL in registered)
    uses_siglip = default_uses_siglip if words is None else words
    # Download before writing, so that a failed download leaves the index unchanged.
    siglip = load_siglip() if uses_siglip and SIGLIP not in registered else None
    if not registered:
        _register_initial_encoders(database, model, pose or ("keep" if model else "standard"))
    with database.open_transaction(write=True):
        if siglip:
            add_embedding_store(database, SIGLIP, siglip.output_shape.vector_count)
            database.set_setting("siglip", siglip.identity)
        if words is not None:
            database.set_setting("no_words", not words)


@lru_cache(2)
def _load_model_encoder(name: str, model_file: _ModelFile, keep_pose: bool, device: str) -> Encoder:
    model = read_model(model_file.path)
    if name == IMAGENET:
        return MultiViewEncoder(model, device)
    return TrainedModelEncoder(model, keep_pose, device)


def _register_initial_encoders(
    database: IndexDatabase, user_model: StoredModel | None, pose: str
) -> None:
    require(
        user_model or pose != "keep",
        t"{Option('pose', 'keep')} requires a trained model in {Option('params')}, got none: "
        t"the default encoders accept any pose",
    )
    model = user_model or load_imagenet_model()
    encoders: dict[str, Encoder] = (
        {MODEL: TrainedModelEncoder(model, pose == "keep")}
        if user_model
        else {IMAGENET: MultiViewEncoder(model), PAIRS: PointPairEncoder()}
    )
    model_path = database.directory / INDEX_MODEL_FILE_NAME
    write_model(model_path, model)
    with database.open_transaction(write=True):
        database.set_setting("model_sha256", compute_sha256(model_path))
        database.set_setting("pose", pose)
        database.set_setting(VERIFIED_SETTING, True)
        for name, encoder in encoders.items():
            add_embedding_store(database, name, encoder.output_shape.vector_count)


def _is_index_model(database: IndexDatabase, model: StoredModel) -> bool:
    index_model = read_model(_ModelFile.from_index(database).path)
    return index_model.identity == model.identity or matches_version_1_model(index_model, model)
