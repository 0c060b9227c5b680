"""Lay sequences out for scoring, in chunks of bounded size, with each shared prefix once.

Sorted sequences walk their prefix tree depth first. A row holds part of that tree, so that node j is an ancestor
of node i exactly when j ≤ i < end[j]:

    sequences  A B C | A B D | A E        tokens  A B C D E
                                          depth   0 1 2 2 1
                                          end     5 4 3 4 5
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rows:
    """All rows, end to end.

    Attributes:
        nodes: Each node's token, its depth, and its end within its row, `(3, nodes)`.
        starts: Each row's first node, and lastly the number of nodes.
        sources: Each row's.
        row: Each sequence's.
        paths: The node of each token of each sequence within its row, shaped like the sequences.
    """

    nodes: np.ndarray
    starts: np.ndarray
    sources: np.ndarray
    row: np.ndarray
    paths: np.ndarray

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """These rows of `nodes`, with zeros on their right, `(3, rows, width)`."""
        first, sizes = self.starts[rows, None], np.diff(self.starts)[rows, None]
        places = np.arange(sizes.max())
        return np.where(places < sizes, self.nodes.take(first + places, axis=1, mode="clip"), 0)


def pack(sources: np.ndarray, sequences: np.ndarray, width: int) -> Rows:
    """Rows of at most `width` nodes, or of one sequence. With `width` 0, only identical sequences share a row.

    Args:
        sources: A number for what the encoder reads. Only sequences with the same one share a row.
        sequences: What the decoder reads, `(sequences, tokens)`, with -1 for padding on the right.
        width: See above.
    """
    keys = (np.column_stack([sources, sequences]) + 1).astype(">u4")  # Big-endian bytes sort as their numbers do.
    order = keys.view(f"V{keys.shape[1] * 4}")[:, 0].argsort(kind="stable")
    sources, sequences = sources[order], sequences[order]
    depth, present = np.arange(sequences.shape[1], dtype=np.int32), sequences >= 0
    lengths = present.sum(1)
    differs = np.pad((sequences[1:] != sequences[:-1]) | ~present[1:], ((1, 0), (0, 1)), constant_values=True)
    shared = differs.argmax(1)
    opens = _openings(lengths, shared, np.diff(sources, prepend=-1) != 0, width)
    shared[opens] = 0

    first = np.pad((lengths - shared).cumsum(), (1, 0)).astype(np.int32)
    row, starts = opens.cumsum() - 1, np.append(first[:-1][opens], first[-1])
    branched = depth >= shared[:, None]
    new = branched & present
    # A shared node is the latest new one at its depth. It ends where a later sequence first branches at or above it.
    paths = np.maximum.accumulate(np.where(new, (first[:-1] - shared).astype(np.int32)[:, None] + depth, 0))
    closing = np.pad(np.where(branched, first[:-1, None], first[-1])[1:], ((0, 1), (0, 0)), constant_values=first[-1])
    ends, offsets = np.minimum.accumulate(closing[::-1])[::-1], starts[row, None]
    nodes = np.stack([sequences[new], np.broadcast_to(depth, new.shape)[new], (ends - offsets)[new]])
    back = order.argsort()
    return Rows(nodes, starts, sources[opens], row[back], (paths - offsets)[back])


def _openings(lengths: np.ndarray, shared: np.ndarray, new_source: np.ndarray, width: int) -> np.ndarray:
    """Which of the sorted sequences start a row."""
    opens, size = [], 0
    for length, common, forced in zip(lengths.tolist(), shared.tolist(), new_source.tolist(), strict=True):
        opens.append(forced or (common < length and size + length - common > width))
        size = length if opens[-1] else size + length - common
    return np.array(opens)


def chunked(sizes: list[int], max_tokens: int) -> list[list[int]]:
    """Rows of these sizes, in chunks of at most `max_tokens` padded tokens or of one row, with little padding."""
    chunks: list[list[int]] = []
    waste = 0
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        width = sizes[chunks[-1][0]] if chunks else 0
        waste += width - sizes[row]
        if chunks and (len(chunks[-1]) + 1) * width <= max_tokens and waste <= max_tokens // 16:
            chunks[-1].append(row)
        else:
            chunks.append([row])
            waste = 0
    return chunks
