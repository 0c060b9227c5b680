"""What the decoder found for each response, so that `step` need not score it again."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..ebm.records import Completions
from ..lm.agreement import gap, tolerance
from ..lm.decoding import Decoded
from ..lm.model import LanguageModel, unpadded
from ..lm.prompts import Ids

# The responses that are scored all the same, since a script may have changed the model.
_CHECKED = 2


class Decodings:
    """Log-probabilities and slopes by query and response, for the latest `most` responses."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._kept: dict[tuple[Ids, Ids], tuple[Tensor, Tensor | None]] = {}

    def add(self, queries: list[Ids], responses: list[Ids], drawn: Decoded) -> None:
        """Each response is the start of what was drawn."""
        for row, key in enumerate(zip(queries, responses, strict=True)):
            own = row, slice(len(key[1]))
            self._kept[key] = drawn.log_probs[own], None if drawn.slopes is None else drawn.slopes[own]
        self._kept = dict(list(self._kept.items())[-self.most :])

    def take(self, policy: LanguageModel, batch: Completions) -> Decoded | None:
        """The batch as it was decoded, if all of it was and the policy still agrees. Nothing is kept afterwards."""
        kept, self._kept = self._kept, {}
        prompts, ids, lengths = batch.sequences
        keys = list(zip(prompts, unpadded(ids, lengths), strict=True))
        if policy.agreement is None or not all(key in kept for key in keys):
            return None
        log_probs = pad_sequence([kept[key][0] for key in keys], batch_first=True)
        rows = torch.linspace(0, len(batch) - 1, _CHECKED).long()
        found = gap(policy.score(*batch[rows].sequences), log_probs[rows], lengths[rows])
        if found > tolerance(policy.agreement.noise, int(lengths[rows].sum())):
            return None
        slopes = [own for key in keys if (own := kept[key][1]) is not None]
        return Decoded(ids, lengths, log_probs, pad_sequence(slopes, True) if len(slopes) == len(keys) else None)
