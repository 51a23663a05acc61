"""Text and image queries: SigLIP similarity and, for text, names and labels."""

from pathlib import Path

import numpy as np

from gluon_car.base.distances import l2_normalize, softmax
from gluon_car.encoders.image_preprocessing import crop_to_object, read_query_image
from gluon_car.encoders.siglip import encode_text_query, get_vocabulary_embeddings
from gluon_car.library import thresholds
from gluon_car.library.constants import SIGLIP
from gluon_car.library.indexing.shape_features import encode_thumbnail
from gluon_car.library.search import name_matching
from gluon_car.library.search.matches import count_leading_true_values, create_match
from gluon_car.library.search.name_matching import NameScores
from gluon_car.library.search.ranking import select_top_rows
from gluon_car.library.search.reader import IndexReader
from gluon_car.library.search.snapshot import Snapshot
from gluon_car.library.types import Entry, Match, MatchReason, SearchOptions, SearchResult
from gluon_car.shapes.loader import wrap_file_errors

# Exact names get distances below 0.1, in one band of this width for each level of exactness.
_EXACT_NAME_DISTANCE_STEP = 0.02


def search_by_text(reader: IndexReader, text: str, options: SearchOptions) -> SearchResult:
    """Return the `options.top` shapes with the best name, label and SigLIP score for `text`."""
    with reader.open_snapshot() as snapshot:
        if not len(snapshot.entry_ids):
            return SearchResult(text, [], 0, precision="")
        uses_siglip = SIGLIP in snapshot.stores or not snapshot.names.is_current()
    query_embedding, vocabulary, precision = np.empty(0), np.empty((0, 0)), ""
    if uses_siglip:
        siglip = reader.open_siglip()
        query_embedding, precision = encode_text_query(siglip, text), siglip.precision
        vocabulary = get_vocabulary_embeddings(siglip)
    with reader.open_snapshot() as snapshot:
        names = _score_names(snapshot, text, options)
        rows = snapshot.filter_rows(options.among)
        has_embeddings = uses_siglip and snapshot.has_siglip_embeddings
        rows, embeddings = _select_candidates(
            snapshot, query_embedding if has_embeddings else None, names, rows, options.top
        )
        similarities, penalties = np.zeros((2, len(rows)))
        if has_embeddings:
            similarities = embeddings @ query_embedding
            penalties = thresholds.CLOSE_VOCABULARY_WEIGHT * (embeddings @ vocabulary.T).max(axis=1)
        entries = snapshot.repository.list_entries(snapshot.entry_ids[rows].tolist())
        coverage, exactness = names.coverage[rows], names.exactness[rows]
        precisions = [
            name_matching.compute_name_precision(text, entry.name) if in_stem else 0
            for entry, in_stem in zip(entries, names.sources["stem"][rows], strict=True)
        ]
        name_weights = thresholds.NAME_WEIGHT + thresholds.NAME_PRECISION_WEIGHT * np.array(
            precisions
        )
        scores = similarities + name_weights * coverage**2
        distances = _to_distances(scores)
        exact_distances = name_matching.MAX_EXACTNESS - exactness + distances / 2
        distances = np.where(exactness, _EXACT_NAME_DISTANCE_STEP * exact_distances, distances)
        order = np.argsort(distances, kind="stable")[: options.top]
        is_similar = similarities - penalties > thresholds.MIN_CLOSE_TEXT_SCORE
        is_close = (scores - penalties > thresholds.MIN_CLOSE_TEXT_SCORE) & embeddings.any(axis=1)
        # A match that outranks one with a close name is close too.
        has_close_name = coverage >= thresholds.MIN_CLOSE_NAME_COVERAGE
        is_close |= distances <= distances[has_close_name].max(initial=-1)
        matches = [
            _create_text_match(
                snapshot, text, names, rows[i], entries[i], distances[i], is_similar[i]
            )
            for i in order
        ]
    return SearchResult(text, matches, count_leading_true_values(is_close[order]), precision)


def search_by_image(
    reader: IndexReader, path: Path, options: SearchOptions, expected_count: int
) -> SearchResult:
    """Return the `options.top` shapes most similar in SigLIP space to the image at `path`.

    `expected_count` is as in `run_query`.
    """
    image = reader.read_file(read_query_image, path)
    with wrap_file_errors(path):
        cropped_image, thumbnail = crop_to_object(image), encode_thumbnail(image)
    if reader.is_empty():
        return SearchResult(str(path), [], 0, precision="", thumbnail=thumbnail)
    siglip = reader.open_siglip()
    image_embedding = siglip.encode_image(cropped_image, expected_count)
    # Query expansion: a photograph's embedding is far from that of every render, but the text
    # embedding of the object's name is not.
    vocabulary = get_vocabulary_embeddings(siglip)
    term_weights = softmax(thresholds.SIGLIP_LOGIT_SCALE * vocabulary @ image_embedding)
    text_embedding = term_weights @ vocabulary
    query_embedding = l2_normalize(
        image_embedding + thresholds.IMAGE_VOCABULARY_WEIGHT * text_embedding
    )
    with reader.open_snapshot() as snapshot:
        if not snapshot.has_siglip_embeddings:  # the update that adds SigLIP has committed none yet
            return SearchResult(str(path), [], 0, siglip.precision, thumbnail=thumbnail)
        matrix, rows = snapshot.siglip_embeddings, snapshot.filter_rows(options.among)
        rows = matrix.select_shortlist(query_embedding, rows, options.top)
        embeddings = matrix.read_rows(rows)
        order = np.argsort(-embeddings @ query_embedding, kind="stable")
        order = order[embeddings[order].any(axis=1)]
        rows, embeddings = rows[order], embeddings[order]
        entries = snapshot.repository.list_entries(snapshot.entry_ids[rows].tolist())
        matches = [
            create_match(snapshot.library, entry, distance, ["appearance"])
            for entry, distance in zip(
                entries, _to_distances(embeddings @ query_embedding), strict=True
            )
        ]
    penalties = thresholds.CLOSE_VOCABULARY_WEIGHT * (embeddings @ vocabulary.T).max(axis=1)
    is_close = embeddings @ text_embedding - penalties > thresholds.MIN_CLOSE_IMAGE_SCORE
    return SearchResult(
        str(path),
        matches,
        count_leading_true_values(is_close),
        siglip.precision,
        thumbnail=thumbnail,
    )


def _score_names(snapshot: Snapshot, text: str, options: SearchOptions) -> NameScores:
    """Return the name scores of `text`, or zeros if `snapshot` has no current name index."""
    if snapshot.names.is_current():
        return name_matching.score_names(snapshot, text, options.labels)
    zeros = np.zeros(len(snapshot.entry_ids))
    return NameScores(zeros, zeros, dict.fromkeys(("stem", "directory", "parts", "label"), zeros))


def _select_candidates(
    snapshot: Snapshot,
    query_embedding: np.ndarray | None,
    names: NameScores,
    rows: np.ndarray,
    top: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Shortlist `rows` by the scores in `names` and by similarity to `query_embedding`.

    Returns the candidates for the `top` matches, and their SigLIP embeddings (rows, dimension). If
    `query_embedding` is None, only `names` is used and the dimension is 0.
    """
    count, name_scores = max(top, thresholds.SHORTLIST_SIZE), names.coverage + names.exactness
    named_rows = rows[name_scores[rows] > 0]
    candidates = select_top_rows(name_scores, named_rows, count)
    if query_embedding is None:
        return candidates, np.empty((len(candidates), 0))
    matrix = snapshot.siglip_embeddings
    candidates = np.union1d(candidates, matrix.select_shortlist(query_embedding, rows, top))
    if len(named_rows) > count:  # appearance decides among the many names that match equally
        for subset in (named_rows, rows[name_scores[rows] == name_scores[rows].max()]):
            candidates = np.union1d(
                candidates, matrix.select_shortlist(query_embedding, subset, count)
            )
    embeddings = matrix.read_rows(candidates)
    is_scored = embeddings.any(axis=1) | (name_scores[candidates] > 0)
    return candidates[is_scored], embeddings[is_scored]


def _create_text_match(
    snapshot: Snapshot,
    text: str,
    names: NameScores,
    row: int,
    entry: Entry,
    distance: float,
    is_similar: bool,
) -> Match:
    sources = {source for source, mask in names.sources.items() if mask[row]}
    object_name = None
    if "parts" in sources and not names.exactness[row]:
        object_name = name_matching.select_object_name(
            text, snapshot.names.get_part_names(entry.id)
        )
    reasons: dict[MatchReason, object] = {
        "name": sources - {"label"},
        "label": "label" in sources,
        "appearance": is_similar or not sources,
        "part": object_name is not None,
    }
    matched = [reason for reason, applies in reasons.items() if applies]
    return create_match(snapshot.library, entry, distance, matched, object_name)


def _to_distances(similarities: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(2 - 2 * similarities, 0))
