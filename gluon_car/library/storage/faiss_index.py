"""A FAISS 8-bit scalar quantizer index, which shortlists shapes in a large library."""

from collections.abc import Sequence

import numpy as np


def quantize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Serialize float32 `vectors` (count, dimension) as one uint8 block of a `QuantizedIndex`.

    The block has one byte per vector, 1 if the vector is nonzero, and then a FAISS index.
    """
    import faiss

    index = faiss.IndexScalarQuantizer(
        vectors.shape[1], faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    )
    index.train(vectors)
    index.add(vectors)
    return np.concatenate([vectors.any(axis=1), faiss.serialize_index(index)], dtype=np.uint8)


class QuantizedIndex:
    """An inner product index of consecutive blocks of rows. A zero vector is never a result.

    Each of `blocks` is a row count and the result of `quantize_vectors`, which is not copied.
    """

    def __init__(self, blocks: Sequence[tuple[int, np.ndarray]]) -> None:
        import faiss

        self._blocks = blocks  # owns the memory that the FAISS indexes point to
        self._is_encoded = np.concatenate([data[:row_count] for row_count, data in blocks]) > 0
        self._indexes = [
            faiss.read_index(
                faiss.ZeroCopyIOReader(faiss.swig_ptr(data[count:]), len(data) - count)  # type: ignore[attr-defined]
            )
            for count, data in blocks
        ]

    def find_nearest_rows(self, query: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        """Return up to `count` of `rows` with the largest inner products with `query`, sorted."""
        import faiss

        is_allowed = np.zeros_like(self._is_encoded)
        is_allowed[rows] = True
        is_allowed &= self._is_encoded
        block_rows, block_similarities, first_row = [], [], 0
        for index in self._indexes:
            bitmap = np.packbits(
                is_allowed[first_row : first_row + index.ntotal], bitorder="little"
            )
            selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            parameters = faiss.SearchParameters()
            parameters.sel = selector
            (similarities,), (indices,) = index.search(query[None], count, params=parameters)
            block_rows.append(first_row + indices[indices >= 0])
            block_similarities.append(similarities[indices >= 0])
            first_row += index.ntotal
        order = np.argsort(-np.concatenate(block_similarities), kind="stable")
        return np.sort(np.concatenate(block_rows)[order[:count]])
