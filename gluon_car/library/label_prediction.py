"""Zero-shot (text) and few-shot (example) label prediction for every shape of an index."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.concurrency import capture_file_errors, map_in_threads
from gluon_car.base.distances import l2_normalize, softmax
from gluon_car.base.errors import BadFileError, format_list, require
from gluon_car.base.messages import Option
from gluon_car.base.progress import create_progress_bar
from gluon_car.encoders.siglip import encode_class_names, get_vocabulary_embeddings
from gluon_car.encoders.upright_orientation import find_nearest_up_axis
from gluon_car.library.constants import SIGLIP
from gluon_car.library.search.reader import IndexReader
from gluon_car.library.search.snapshot import Snapshot
from gluon_car.library.thresholds import (
    MAX_BASELINE_SIMILARITY,
    MIN_EXAMPLE_IMAGE_SIMILARITY,
    MIN_EXAMPLE_SIMILARITY,
    MIN_TEXT_SIMILARITY,
    POOLED_LOGIT_SCALE,
    SELF_TRAINING_LOGIT_FACTOR,
    SIGLIP_LOGIT_SCALE,
    VOCABULARY_PENALTY_WEIGHT,
)
from gluon_car.library.types import Entry
from gluon_car.runtime.prediction import LabelProbability
from gluon_car.shapes import list_shapes
from gluon_car.shapes.file_access import compute_content_hash
from gluon_car.shapes.loader import wrap_file_errors
from gluon_car.shapes.memory_budget import reserve_file_memory

_SATURATING_LOGIT = 100  # gives a probability of 1, or of 0 when negated
_CANDIDATE_COUNT = 3

# The embeddings (V, D), by encoder name, of an example file that is not in the index.
type _ExternalExample = dict[str, np.ndarray]


@dataclass(frozen=True)
class Category:
    """A class that is defined by a text description, by indexed examples, or by both."""

    name: str
    words: str | None = None  # English description, often equal to `name`
    examples: Sequence[int] = ()  # entry IDs


class CategoryEmbeddings(NamedTuple):
    """The embeddings that define one category."""

    text: np.ndarray | None  # (C,), SigLIP embedding of its description
    pooled_examples: np.ndarray  # (E, D)
    example_rows: np.ndarray  # rows of the examples that are in the index
    mean_image: np.ndarray | None = None  # (C,), normalized mean SigLIP embedding of its examples


class SiglipFeatures(NamedTuple):
    """SigLIP features of every indexed shape."""

    embeddings: np.ndarray  # (N, C)
    # (N,), cosine similarity to the nearest vocabulary term; None if no category has text
    vocabulary_similarities: np.ndarray | None


class LabelPredictions(NamedTuple):
    """Predictions with one row per entry. K is the smaller of 3 and the category count."""

    entries: Sequence[Entry]
    category_indices: np.ndarray  # (N, K), most probable first
    probabilities: np.ndarray  # (N, K)
    is_accepted: np.ndarray  # (N,), False if no category passes its similarity threshold


@dataclass(frozen=True)
class LabeledShape:
    """The predicted label of one shape. The field names are JSON keys."""

    path: Path
    label: str | None  # None if no class accepts the shape
    probability: float  # of the first candidate
    up: str  # the file's axis that is nearest to the estimated up direction
    candidates: list[LabelProbability]

    def to_json(self) -> dict[str, Any]:
        candidates = [asdict(candidate) for candidate in self.candidates]
        return vars(self) | {"path": str(self.path), "candidates": candidates}


def label_shapes(
    reader: IndexReader, classes: Sequence[str], examples_directory: Path | None
) -> list[LabeledShape]:
    """Label every indexed shape, from the names in `classes` or the files in `examples_directory`.

    Raises UserError unless exactly one of the two is given.
    """
    require(
        bool(classes) != bool(examples_directory),
        t"expected exactly one of {Option('classes')} and {Option('examples')}, "
        t"got {'both' if classes else 'neither'}",
    )
    require(
        not isinstance(classes, str),
        t'{Option("classes")} must be a list such as ["chair", "table"], got {classes!r}',
    )
    external_examples = None
    if examples_directory:
        paths_by_class = list_example_files(examples_directory)
        categories, external_examples = _load_examples(reader, paths_by_class)
    else:
        categories = _create_text_categories(classes)
    predictions = predict_labels(reader, categories, external_examples)
    with reader.open_snapshot() as snapshot:
        library, entry_ids = snapshot.library, [entry.id for entry in predictions.entries]
        upright_rotations = snapshot.repository.get_upright_rotations(entry_ids)
    shapes = []
    for row, entry in enumerate(predictions.entries):
        names = [categories[index].name for index in predictions.category_indices[row]]
        probabilities = predictions.probabilities[row].tolist()
        shapes.append(
            LabeledShape(
                path=library / entry.name,
                label=names[0] if predictions.is_accepted[row] else None,
                probability=probabilities[0],
                up=find_nearest_up_axis(upright_rotations[row]),
                candidates=list(map(LabelProbability, names, probabilities, strict=True)),
            )
        )
    return shapes


def predict_labels(
    reader: IndexReader,
    categories: Sequence[Category],
    external_examples: Sequence[list[_ExternalExample]] | None = None,
) -> LabelPredictions:
    """Classify every encoded shape into `categories`.

    `external_examples` lists, for each category, further examples that are not in the index.
    Raises UserError if `categories` is empty, or if one has text and the index lacks SigLIP.
    """
    require(categories, "expected at least one category, got none")
    with reader.open_snapshot() as snapshot:
        has_embeddings = len(snapshot.entry_ids) and snapshot.encoder_weights
    if not has_embeddings:
        return LabelPredictions((), np.empty((0, 0), int), np.empty((0, 0)), np.empty(0, bool))
    text_embeddings, vocabulary = {}, None
    if texts := [category.words for category in categories if category.words]:
        siglip = reader.open_siglip()
        text_embeddings = dict(zip(texts, encode_class_names(siglip, texts), strict=True))
        vocabulary = get_vocabulary_embeddings(siglip)
    external_examples = external_examples or [[] for _ in categories]
    with reader.open_snapshot() as snapshot:
        category_embeddings = [
            _embed_category(snapshot, category, text_embeddings.get(category.words or ""), examples)
            for category, examples in zip(categories, external_examples, strict=True)
        ]
        entries, pooled_embeddings = snapshot.entries, snapshot.pooled_embeddings.array
        siglip_features = None
        if snapshot.has_siglip_embeddings:
            siglip_features = SiglipFeatures(
                snapshot.siglip_embeddings.array,
                None if vocabulary is None else snapshot.get_vocabulary_similarities(vocabulary),
            )
    predictions = classify_embeddings(
        entries, pooled_embeddings, siglip_features, category_embeddings
    )
    # A shape that has only its preview so far has a zero vector, and gets no prediction.
    if (is_encoded := pooled_embeddings.any(axis=1)).all():
        return predictions
    encoded_entries = [entries[row] for row in np.flatnonzero(is_encoded)]
    return LabelPredictions(encoded_entries, *(array[is_encoded] for array in predictions[1:]))


def classify_embeddings(
    entries: Sequence[Entry],
    pooled_embeddings: np.ndarray,
    siglip_features: SiglipFeatures | None,
    categories: Sequence[CategoryEmbeddings],
) -> LabelPredictions:
    """Classify `entries` into `categories` by nearest prototype, with one round of self-training.

    `pooled_embeddings` has one row per entry. `siglip_features` is None for an index without
    SigLIP. An indexed example keeps its category.
    """
    # In a small library, or with a user's model, all pooled embeddings have a common component.
    baseline = min(float((pooled_embeddings.mean(axis=0) ** 2).sum()), MAX_BASELINE_SIMILARITY)
    logit_columns = [
        _compute_logits(category, pooled_embeddings, baseline, siglip_features)
        for category in categories
    ]
    logits = np.stack(logit_columns, axis=1)
    for category_index, category in enumerate(categories):
        logits[category.example_rows, category_index] = _SATURATING_LOGIT
    is_accepted = logits.max(axis=1) > 0

    # Pooled embeddings are centered on the library, so in a library of only chairs they would
    # reject most chairs. SigLIP's embeddings are not centered.
    mean_images = [
        category.mean_image for category in categories if category.mean_image is not None
    ]
    if siglip_features and mean_images:
        image_similarities = siglip_features.embeddings @ np.transpose(mean_images)
        is_accepted |= image_similarities.max(axis=1) > MIN_EXAMPLE_IMAGE_SIMILARITY

    # Self-training: the accepted shapes of each category form a second prototype.
    prototypes = (softmax(logits) * is_accepted[:, None]).T @ pooled_embeddings
    # Adding 1 to the norm shrinks the prototype of a category with few shapes.
    prototypes /= np.linalg.norm(prototypes, axis=1, keepdims=True) + 1
    refined_logits = logits + POOLED_LOGIT_SCALE * pooled_embeddings @ prototypes.T
    probabilities = softmax(SELF_TRAINING_LOGIT_FACTOR * refined_logits)
    top_indices = np.argsort(-probabilities, axis=1, kind="stable")[:, :_CANDIDATE_COUNT]
    top_probabilities = np.take_along_axis(probabilities, top_indices, axis=1)
    return LabelPredictions(entries, top_indices, top_probabilities, is_accepted)


def list_example_files(directory: Path) -> dict[str, list[Path]]:
    """Return the shape files under `directory` by class, which is the first subdirectory's name.

    Raises UserError if there are none, or if a file is outside every class subdirectory.
    """
    option = Option("examples")
    require(directory.is_dir(), t"{option} must be an existing directory, got {directory}")
    paths_by_class = defaultdict(list)
    for path in list_shapes(directory).shapes:
        class_name, *remaining_parts = path.relative_to(directory).parts
        require(
            remaining_parts,
            t"example file {path} has no class: expected it in a subdirectory of {directory}",
            "move it into a subdirectory named after its class",
        )
        paths_by_class[class_name].append(path)
    require(
        paths_by_class,
        t"{option} {directory} contains no shapes: expected one subdirectory of shapes per class",
    )
    return paths_by_class


def _compute_logits(
    category: CategoryEmbeddings,
    pooled_embeddings: np.ndarray,
    baseline_similarity: float,
    siglip_features: SiglipFeatures | None,
) -> np.ndarray:
    """Return a logit of `category` for each of N shapes. A positive logit accepts the shape.

    It is the mean of an example logit and a text logit, or whichever is available. The example
    logit uses the cosine similarities of `pooled_embeddings` (N, D), rescaled so that
    `baseline_similarity` is 0. The text logit uses `siglip_features`.
    """
    logits = []
    if len(category.pooled_examples):
        cosines = pooled_embeddings @ l2_normalize(category.pooled_examples.mean(axis=0))
        similarities = (cosines - baseline_similarity) / (1 - baseline_similarity)
        logits.append(POOLED_LOGIT_SCALE * (similarities - MIN_EXAMPLE_SIMILARITY))
    if (
        category.text is not None
        and siglip_features
        and siglip_features.vocabulary_similarities is not None
    ):
        # A shape that matches a vocabulary term well needs a higher similarity to the text.
        penalties = VOCABULARY_PENALTY_WEIGHT * siglip_features.vocabulary_similarities
        similarities = siglip_features.embeddings @ category.text - penalties
        logits.append(SIGLIP_LOGIT_SCALE * (similarities - MIN_TEXT_SIMILARITY))
    if not logits:
        return np.full(len(pooled_embeddings), -_SATURATING_LOGIT, np.float32)
    return np.mean(logits, axis=0)


def _create_text_categories(classes: Sequence[str]) -> list[Category]:
    names = dict.fromkeys(name.strip() for name in classes)
    for name in names:
        require(
            any(map(str.isalnum, name)),
            t"each name in {Option('classes')} must contain a letter or a digit, got {name!r}",
        )
    return [Category(name, words=name) for name in names]


def _load_examples(
    reader: IndexReader, paths_by_class: dict[str, list[Path]]
) -> tuple[list[Category], list[list[_ExternalExample]]]:
    """Return a `Category` and a list of external examples for each class in `paths_by_class`.

    A file whose content hash is in `reader`'s index becomes an example of the `Category`. Any other
    file is encoded as an external example. Raises UserError if a file is unreadable.
    """
    with reader.open_snapshot() as snapshot:
        entry_ids_by_hash = defaultdict(list)
        for entry in snapshot.entries:
            entry_ids_by_hash[entry.sha256].append(entry.id)
    paths = [path for class_paths in paths_by_class.values() for path in class_paths]

    @capture_file_errors
    def load_example(path: Path) -> list[int] | _ExternalExample:
        with reserve_file_memory(path), wrap_file_errors(path):
            if entry_ids := entry_ids_by_hash.get(compute_content_hash(path)):
                return entry_ids
            encoder_input = reader.read_encoder_input(path)
            return {
                name: encoder.encode(encoder_input, len(paths))
                for name, encoder in reader.open_encoders().items()
            }

    results = create_progress_bar(
        map_in_threads(load_example, paths), "Reading examples", len(paths)
    )
    results_by_path = dict(zip(paths, results, strict=True))
    errors = [result for result in results_by_path.values() if isinstance(result, BadFileError)]
    require(
        not errors,
        f"{len(errors)} of {len(paths)} example files cannot be read:{format_list(errors)}",
        "Repair or remove these files",
    )
    categories, external_examples = [], []
    for class_name, class_paths in paths_by_class.items():
        examples = [results_by_path[path] for path in class_paths]
        id_lists = [example for example in examples if isinstance(example, list)]
        entry_ids = [entry_id for id_list in id_lists for entry_id in id_list]
        categories.append(Category(class_name, examples=entry_ids))
        external_examples.append([example for example in examples if isinstance(example, dict)])
    return categories, external_examples


def _embed_category(
    snapshot: Snapshot,
    category: Category,
    text_embedding: np.ndarray | None,
    external_examples: list[_ExternalExample],
) -> CategoryEmbeddings:
    # Examples that were removed from the index are ignored.
    rows = np.flatnonzero(np.isin(snapshot.entry_ids, category.examples))
    pooled_examples = [
        snapshot.pooled_embeddings.array[rows],
        *(
            snapshot.pool_codes(snapshot.compress_embeddings(example))
            for example in external_examples
        ),
    ]
    image_embeddings = [example[SIGLIP][0] for example in external_examples if SIGLIP in example]
    if snapshot.has_siglip_embeddings:
        image_embeddings += list(snapshot.siglip_embeddings.array[rows])
    mean_image = l2_normalize(np.mean(image_embeddings, axis=0)) if image_embeddings else None
    return CategoryEmbeddings(text_embedding, np.concatenate(pooled_examples), rows, mean_image)
