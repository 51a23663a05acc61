"""Tuned parameters of search and label prediction, with their units.

`benchmarks.library.search` and `real_libraries` measure their effect. None is stored in an index,
so a change needs no migration. An embedding distance is Euclidean, between unit vectors (0 to 2).
"""

# Shape queries

# Shapes with the nearest pooled embeddings, whose per-view embeddings are then compared.
SHORTLIST_SIZE = 400
# Nearest shapes that are re-ranked by diffusion.
RERANK_SIZE = 64
# Upper bound of SigLIP's (1 - cosine), as a multiple of the other encoders' (1 - similarity).
MAX_SIGLIP_DISSIMILARITY_RATIO = 3
# Mean mutual rank at which the affinity of two shapes decays to 1/e.
DIFFUSION_RANK_SCALE = 4.0
# Fraction of the similarity that each diffusion step propagates.
DIFFUSION_ALPHA = 0.8
# Largest fraction by which re-ranking reduces a distance.
MAX_RERANK_REDUCTION = 0.6
# Embedding distance, before re-ranking, below which a match is close.
MAX_CLOSE_DISTANCE = 1.07
# Result of `compute_registration_residuals` below which a scan matches a shape's surface.
MAX_SCAN_RESIDUAL = 0.03
# Residuals of `register_partial_scan` below which a match is close, and below which it is ranked
# by its residual. The second applies to a scan with a floor, whose embedding says little.
MAX_PARTIAL_SCAN_RESIDUAL = 0.14
MAX_RANKED_SCAN_RESIDUAL = 0.45
# A registered shape whose size is within this fraction of the scan's has its residual multiplied
# by the factor, which separates parts that differ only in scale.
SCAN_SIZE_TOLERANCE = 0.08
SCAN_SIZE_RESIDUAL_FACTOR = 0.5

# Text and image queries

# Logits per unit of cosine similarity between SigLIP embeddings.
SIGLIP_LOGIT_SCALE = 100
# Cosine similarity that a shape gains if its path or label has every word of the query, and the
# further gain if its file name has nothing else.
NAME_WEIGHT = 0.1
NAME_PRECISION_WEIGHT = 0.04
# The value of a word that is in a directory or an object name, and of one that is only a fragment
# of a token, relative to a whole token of the file name. "car" in "carrot" is a known word.
DIRECTORY_WORD_QUALITY = 0.75
FRAGMENT_QUALITY = 0.9
KNOWN_WORD_FRAGMENT_QUALITY = 0.45
# Fraction of the query's words in a path or label above which the match is close by that alone.
MIN_CLOSE_NAME_COVERAGE = 0.7
# Score above which a match is close, after a fraction of the shape's best vocabulary similarity is
# subtracted: a shape that clearly is something else needs a higher similarity.
MIN_CLOSE_TEXT_SCORE = 0.03
MIN_CLOSE_IMAGE_SCORE = -0.005
CLOSE_VOCABULARY_WEIGHT = 0.5
# Weight of an image's most probable vocabulary terms, relative to its own embedding.
IMAGE_VOCABULARY_WEIGHT = 2.0

# Label prediction

# Logits per unit of cosine similarity between pooled embeddings.
POOLED_LOGIT_SCALE = 15
# Adjusted cosine similarity above which a category accepts a shape (see `_compute_logits` in
# `label_prediction`). Each value accepts about 95% of a class's own shapes.
MIN_TEXT_SIMILARITY = 0.015
MIN_EXAMPLE_SIMILARITY = 0.28
# SigLIP cosine similarity to a category's mean example above which a shape is also accepted.
MIN_EXAMPLE_IMAGE_SIMILARITY = 0.85
# Upper bound of the mean pairwise cosine similarity that is subtracted from example similarities.
MAX_BASELINE_SIMILARITY = 0.9
# Fraction of a shape's best vocabulary similarity that is subtracted from its text similarities.
VOCABULARY_PENALTY_WEIGHT = 0.5
# Factor on the logits of the self-training round, which adds no independent evidence.
SELF_TRAINING_LOGIT_FACTOR = 0.7
