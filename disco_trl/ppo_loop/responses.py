"""Recover what was really sampled from the queries and responses that a script hands back."""

import logging
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NoReturn

import torch
from torch import Tensor

from ..lm.model import LanguageModel
from ..lm.prompts import Ids
from .generation import Settings

logger = logging.getLogger(__name__)

_REMEMBERED = 8192

type Match = tuple[Ids, int, int, Settings | None]


def refuse(message: str) -> NoReturn:
    """Many scripts wrap `step` in a bare `except`, so the reason is logged as well."""
    logger.error(message)
    raise ValueError(message)


def as_ids(sequence: Tensor | Sequence, what: str) -> Ids:
    tensor = torch.as_tensor(sequence)
    if tensor.numel() and (tensor.is_floating_point() or tensor.numel() != max(tensor.shape, default=1)):
        refuse(f"{what} must be one sequence of token ids, not {tensor.dtype} of shape {tuple(tensor.shape)}.")
    return tuple(tensor.reshape(-1).tolist())


@dataclass(frozen=True)
class Generated:
    """One call's output: `context` is the query without padding, and `lead` is what preceded the response."""

    query: Ids
    context: Ids
    lead: Ids
    response: Ids
    settings: Settings


class Ledger:
    """Remembers recent generations, so that `step` can match a response however the script sliced it."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm, self.pad = lm, lm.tokenizer.pad_token_id
        self.generated: deque[Generated] = deque(maxlen=_REMEMBERED)
        self._reported: set[str] = set()

    def report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            warnings.warn(message, stacklevel=4)

    def contexts(self, queries: list[Ids]) -> list[Ids]:
        """The queries without padding.

        Where the pad token is also BOS or EOS, a lone one at either end may be meant. It counts as padding only if
        the batch has equal lengths and a longer run at that end.
        """
        special = self.pad in (self.lm.tokenizer.bos_token_id, *self.lm.stop_ids)
        runs = [(self._run(query), self._run(query[::-1])) for query in queries]
        batched = len(set(map(len, queries))) == 1
        least = [1 if not special or (batched and max(side) > 1) else 2 for side in zip(*runs, strict=True)]
        contexts = []
        for query, (left, right) in zip(queries, runs, strict=True):
            context = query[left * (left >= least[0]) : len(query) - right * (right >= least[1])]
            if context != query:
                self.report("Some queries are padded. The padding is ignored.")
            contexts.append(self.lm.encode([{"input_ids": context, "prompt": ""}])[0].ids)
        return contexts

    def match(self, queries: list[Ids], responses: list[Ids]) -> list[Match]:
        """For each pair: the context, where the sampled tokens start and stop in the response, and their settings."""
        by_query: dict[Ids, list[Generated]] = {}
        newest = list(reversed(self.generated))
        # Scripts nearly always return the latest outputs in order, which settles any that could match two ways.
        for entry in [*reversed(newest[: len(queries)]), *newest[len(queries) :]]:
            by_query.setdefault(entry.context, []).append(entry)
            if entry.query != entry.context:
                by_query.setdefault(entry.query, []).append(entry)
        network = self.lm.network
        echoed = all(len(r) > len(q) > 1 and r[: len(q)] == q for q, r in zip(queries, responses, strict=True))
        found = []
        for index, (query, context, response) in enumerate(
            zip(queries, self.contexts(queries), responses, strict=True)
        ):
            known = self._known(by_query.get(query) or by_query.get(context, []), response, index)
            if known is None:
                self.report(
                    "Some responses did not come from generate(). They are assumed to be samples of the policy."
                )
                start = int(response[:1] == (network.decoder_start,)) if network.is_encoder_decoder else 0
                if echoed and not network.is_encoder_decoder:
                    self.report("Every response starts with its query, which is left out of it.")
                    start = len(query)
                known = context, start, self._end(response, start), None
            if known[2] <= known[1]:
                refuse(f"Response {index} has no tokens of its own.")
            found.append(known)
        return found

    def _known(self, entries: list[Generated], response: Ids, index: int) -> Match | None:
        for position, entry in enumerate(entries):
            # `output[-n:]` reaches back into the query when generation stopped before n tokens.
            for start in range(min(len(entry.lead), len(response) - 1) + 1):
                own = response[start : start + len(entry.response)]
                lead = entry.lead[len(entry.lead) - start :]
                padding = set(response[start + len(own) :]) <= {self.pad, *entry.settings.stop_ids}
                if response[:start] == lead and own == entry.response and padding:
                    entries.append(entries.pop(position))
                    return entry.context, start, start + len(own), entry.settings
        for entry in entries:
            if response and response == entry.response[: len(response)]:
                return entry.context, 0, len(response), entry.settings
        for entry in entries:
            if len(response) >= 4 and response == entry.response[-len(response) :]:
                refuse(
                    f"Response {index} lacks the first {len(entry.response) - len(response)} tokens generated "
                    "for its query, so it is not a sample. Slice with output[len(query):], or pass return_prompt=False."
                )
        return None

    def _end(self, response: Ids, start: int) -> int:
        """Trailing padding is dropped. If it is EOS, the first was sampled, unless another stop token precedes it."""
        end = max(start, len(response) - self._run(response[::-1]))
        stops = self.lm.stop_ids
        return end + (end < len(response) and self.pad in stops and (end == start or response[end - 1] not in stops))

    def _run(self, ids: Ids) -> int:
        return sum(1 for _ in takewhile(lambda token: token == self.pad, ids))
