"""Lay sequences out for scoring, in chunks of bounded size, with each shared prefix once.

Sorted sequences walk their prefix tree depth first. A row holds part of that tree, so that node j is an ancestor
of node i exactly when j ≤ i < end[j]:

    sequences  A B C | A B D | A E        tokens  A B C D E
                                          depth   0 1 2 2 1
                                          end     5 4 3 4 5
"""

from dataclasses import dataclass, field
from os.path import commonprefix

from .prompts import Ids


@dataclass
class Row:
    """`paths` maps each sample in this row to the nodes at which its completion's tokens are predicted."""

    source: Ids
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.source)


def pack(sources: list[Ids], inputs: list[Ids], lengths: list[int], width: int) -> list[Row]:
    """Rows of at most `width` nodes, or of one sequence. With `width` 0, only identical sequences share a row.

    Args:
        sources: What the encoder reads; empty for a causal model.
        inputs: What the decoder reads.
        lengths: How many of each input's last positions predict a completion token.
        width: See above.
    """
    rows: list[Row] = []
    path: list[int] = []
    previous: Ids = ()
    for sample in sorted(range(len(inputs)), key=lambda i: (sources[i], inputs[i])):
        sequence = inputs[sample]
        shared = len(commonprefix([previous, sequence]))  # type: ignore[type-var,list-item]
        fits = rows and (sequence == previous or len(rows[-1].tokens) + len(sequence) - shared <= width)
        if not fits or rows[-1].source != sources[sample]:
            _close(rows, path)
            rows.append(Row(sources[sample]))
            path, shared = [], 0
        _close(rows, path[shared:])
        row = rows[-1]
        path[shared:] = range(len(row.tokens), len(row.tokens) + len(sequence) - shared)
        row.tokens += sequence[shared:]
        row.depths += range(shared, len(sequence))
        row.ends += [0] * (len(sequence) - shared)
        row.paths[sample] = path[-lengths[sample] :]
        previous = sequence
    _close(rows, path)
    return rows


def _close(rows: list[Row], nodes: list[int]) -> None:
    for node in nodes:
        rows[-1].ends[node] = len(rows[-1].tokens)


def chunked(rows: list[Row], max_tokens: int) -> list[list[Row]]:
    """Chunks of at most `max_tokens` padded tokens, or of one row, that waste little on padding."""
    chunks: list[list[Row]] = []
    waste = 0
    for row in sorted(rows, key=lambda row: (-row.size, row.source)):
        width = chunks[-1][0].size if chunks else 0
        waste += width - row.size
        if chunks and (len(chunks[-1]) + 1) * width <= max_tokens and waste <= max_tokens // 16:
            chunks[-1].append(row)
        else:
            chunks.append([row])
            waste = 0
    return chunks
