"""Completions that the user already has, with their weights under the target."""

import math
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..ebm.drawing import BLOCK
from ..ebm.records import Completions
from ..ebm.scoring import given_completions
from ..ebm.target import Target
from ..kinds import Fields
from ..maths.groups import group_logsumexp, index_of
from ..sampling.samples import Samples

_COMPLETION = ("completion_ids", "completion")
# A prompt's Z is estimated as if it had this many more samples, of average weight. Alone, one sample would weigh 1.
_BORROWED = 8


class Existing:
    """Reads them at once, so that a bad row is refused before any long work.

    Args:
        target: What they are to teach.
        samples: A sampler's result, which follows p; or rows of a prompt and a completion, which follow a.

    Attributes:
        calls: The completions that have been scored.
    """

    def __init__(self, target: Target, samples: Samples | Iterable[Fields]) -> None:
        self.target, self.from_target, self.calls = target, isinstance(samples, Samples), 0
        if isinstance(samples, Samples):
            rows: list = [
                {"prompt": prompt, "completion_ids": ids}
                for prompt, ids in zip(samples.prompts, samples.completion_ids, strict=True)
            ]
        elif isinstance(samples, Mapping | str):
            raise TypeError(f"samples takes one dataset, a list of rows or a sampler's result, not {samples!r:.60}.")
        else:
            rows = list(samples)
        if not rows:
            raise ValueError("samples is empty. Leave it out to train on fresh samples alone.")
        completions = [_completion(row, index) for index, row in enumerate(rows)]
        prompts = [{name: value for name, value in row.items() if name not in _COMPLETION} for row in rows]
        prompts = [row if "input_ids" in row else {"prompt": "", **row} for row in prompts]
        self.batch = given_completions(target.reference, prompts, completions, truncate=True)

    def weighted(self) -> tuple[Completions, Tensor]:
        """Those that the fitted target can weigh, and p/q for each, up to a factor for each prompt."""
        target, batch = self.target, self.batch
        if self.from_target:
            return batch, torch.ones(len(batch), dtype=torch.float64)
        if target.grouped and not (fitted := torch.tensor(list(map(target.is_fitted, batch.prompts)))).all():
            message = f"{int((~fitted).sum()):,} of the given samples are in no group of train_dataset."
            warnings.warn(f"{message} They are left out.", stacklevel=2)
            batch = batch[fitted]
        score = self._scores(batch)
        if not score.isfinite().any():
            warnings.warn("None of the given samples meets the constraints, so they teach nothing.", stacklevel=2)
            return batch, torch.zeros_like(score)
        group = index_of(prompt.ids for prompt in batch.prompts)[0]
        borrowed = score.logsumexp(0) + math.log(_BORROWED / len(batch))
        log_z = group_logsumexp(score, group).logaddexp(borrowed) - (group.bincount() + _BORROWED).log()
        return batch, (score - log_z[group]).exp()

    def _scores(self, batch: Completions) -> Tensor:
        target, world = self.target, self.target.reference.world
        own, none = batch[world.share(len(batch))], torch.zeros(0, dtype=torch.float64)

        def work() -> Tensor:
            blocks = (own[start : start + BLOCK] for start in range(0, len(own), BLOCK))
            return torch.cat([none, *(target.score(target.with_scores(block)) for block in blocks)])

        self.calls += len(batch)
        return torch.cat(world.gather(work))


def _completion(row: object, index: int) -> str | list:
    """Ids are exact, so they come before text."""
    for name in _COMPLETION if isinstance(row, Mapping) else ():
        if (given := row.get(name)) is not None:  # type: ignore[attr-defined]
            return given
    raise ValueError(f"Row {index} of samples needs a 'completion' or 'completion_ids', but it is {row!r:.80}.")
