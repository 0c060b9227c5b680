"""Measure the shares of labels: exactly where answers can be listed, and as a distance from the wanted ones."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..ebm.goals import Shares
from ..ebm.labels import indicator
from ..ebm.listing import Lister, choices
from ..ebm.records import Scored, total
from ..ebm.scoring import scorer_columns
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..lm.prompts import Ids, Prompt
from ..maths.groups import index_of
from ..maths.importance import Z, mean
from ..maths.shares import distance
from ..scorers.calling import call_scorers
from .verdicts import Measure

_PROMPTS_AT_ONCE = 256


class AnswerBook:
    """One model's probabilities of the answers that can be listed, which are computed once for each prompt."""

    def __init__(self, target: Target, lm: LanguageModel) -> None:
        self.lm, listable = lm, {} if lm.served else choices(target)
        self._listers = {name: Lister(lm, choice) for name, choice in listable.items()}
        # By feature and prompt: the probability of each label, and the answers that it is the sum of.
        self._pages: dict[tuple[str, str], tuple[dict[str, float], set[Ids]]] = {}

    def __bool__(self) -> bool:
        return bool(self._listers)

    def read(self, prompts: Sequence[Prompt]) -> None:
        distinct = {prompt.key: prompt for prompt in prompts}
        for name, lister in self._listers.items():
            new = [prompt for key, prompt in distinct.items() if (name, key) not in self._pages]
            for start in range(0, len(new), _PROMPTS_AT_ONCE):
                answers = lister(new[start : start + _PROMPTS_AT_ONCE])[0]
                labels = call_scorers({name: lister.choice}, scorer_columns(self.lm, answers))[name]
                chances = total(self.lm.world.score(self.lm, *answers.sequences)).exp().tolist()
                for prompt, ids, label, chance in zip(
                    answers.prompts, answers.completion_ids, labels, chances, strict=True
                ):
                    shares, listed = self._pages.setdefault((name, prompt.key), ({}, set()))
                    shares[label] = shares.get(label, 0.0) + chance
                    listed.add(tuple(ids))

    def measures(self, batch: Scored, complete: bool) -> dict[str, Measure]:
        """Each option's share: its listed answers' probability, plus how often the samples spell it otherwise.

        The samples' prompts must have been `read`. If `complete`, there are no others.
        """
        found, (index, keys) = {}, index_of(prompt.key for prompt in batch.prompts)
        for name, lister in self._listers.items():
            pages, other = [self._pages[name, key] for key in keys], lister.choice.other
            rows = zip(index.tolist(), batch.completion_ids, batch.labels, strict=True)
            unlisted = np.array([other if tuple(ids) in pages[i][1] else own[name] for i, ids, own in rows], object)
            options = list(dict.fromkeys(label for shares, _ in pages for label in shares if label != other))
            table = torch.zeros(len(pages), len(options), dtype=torch.float64)
            places = {label: place for place, label in enumerate(options)}
            for row, (shares, _) in zip(table, pages, strict=True):
                own = [label for label in shares if label != other]
                row[[places[label] for label in own]] = row.new_tensor([shares[label] for label in own])
            left, cluster = max(1 - float(table.sum(1)[index].mean()), 0.0), None if complete else index
            for label, column in zip(options, table.T, strict=True):
                found[indicator(name, label)] = _share(column[index], unlisted == label, left, cluster)
            every = _share(table.sum(1)[index], unlisted != other, left, cluster)
            found[indicator(name, other)] = Measure(
                1 - every.value, every.stderr, 1 - every.high, 1 - every.low, every.samples
            )
        return found


def _share(listed: Tensor, unlisted: np.ndarray, left: float, cluster: Tensor | None) -> Measure:
    """The samples' part is at most what the listed answers have `left`, so few samples decide a tuned model."""
    rest, known = Measure.of_mean(torch.from_numpy(unlisted).double()), mean(listed, cluster)
    between = 0.0 if cluster is None else known.stderr
    value, low, high = (known.value + min(part, left) for part in (rest.value, rest.low, rest.high))
    low, high = max(low - Z * between, 0.0), min(high + Z * between, 1.0)
    return Measure(min(value, 1.0), math.hypot(between, min(rest.stderr, left)), low, high, len(listed))


def share_distance(wanted: Shares, measured: Mapping[str, Measure]) -> Measure:
    """The total variation distance from the wanted shares. Its interval allows for each label's own."""
    low, high = np.array(list(wanted.values())).T
    value, least, most = np.array([(m.value, m.low, m.high) for m in map(measured.__getitem__, wanted)]).T
    estimate = float(distance(value, low, high))
    nearest = float(distance(value.clip(low, high).clip(least, most), low, high))
    farthest = min(estimate + float(np.maximum(value - least, most - value).sum()) / 2, 1.0)
    return Measure(estimate, (farthest - nearest) / (2 * Z), nearest, farthest)


def averaged(measures: Sequence[Measure]) -> Measure:
    value, stderr, low, high = np.mean([(m.value, m.stderr, m.low, m.high) for m in measures], 0).tolist()
    return Measure(value, stderr, low, high)
