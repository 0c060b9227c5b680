"""What the scorers' `prefix` methods say that an unfinished completion is worth."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ebm.labels import indicator
from ..ebm.records import Completions
from ..ebm.scoring import scorer_columns
from ..ebm.steered import demands
from ..ebm.target import Target
from ..kinds import ScorerFunction
from ..lm.prompts import Prompt
from ..lm.steering import Prefixes
from ..scorers import Grammar
from ..scorers.prefix import call_prefix, guesses, has_prefix

# The least chance of passing that a guess stands for. Only `False` may rule a prefix out.
_LEAST = 1e-3


@dataclass(frozen=True)
class Guesses:
    """Each scorer is listed under the name that its errors show. A reward's comes with its weight over β."""

    target: Target
    constraints: list[tuple[str, ScorerFunction]]
    features: dict[str, ScorerFunction]
    rewards: list[tuple[str, ScorerFunction, float]]

    @classmethod
    def of(cls, target: Target) -> Guesses | None:
        """None if no scorer can tell anything early. Grammars are left to their masks."""
        declared = target.declaration
        early = [scorer for scorer in demands(target) if has_prefix(scorer) and type(scorer) is not Grammar]
        constraints = [(getattr(scorer, "__name__", type(scorer).__name__), scorer) for scorer in early]
        steered = [name for name in (*declared.goals, *declared.moment_columns) if name not in declared.constraints]
        features = {name: declared.features[name] for name in steered if guesses(declared.features[name])}
        weighted = zip(declared.rewards.items(), declared.reward_weights, strict=True)
        rewards = [(name, scorer, weight / target.beta) for (name, scorer), weight in weighted if guesses(scorer)]
        return cls(target, constraints, features, rewards) if constraints or features or rewards else None

    def __call__(self, prefixes: Prefixes) -> Tensor:
        target, (count, length) = self.target, prefixes.ids.shape
        batch = Completions(prefixes.prompts, prefixes.ids, torch.full((count,), length))
        columns, extras = scorer_columns(target.reference, batch), target.scorer_extras
        terms = [list(map(_log_chance, call_prefix(*pair, columns, extras))) for pair in self.constraints]
        for name, scorer in self.features.items():
            found = call_prefix(name, scorer, columns, extras, labels=True)
            terms.append([self._tilt(name, value, prompt) for value, prompt in zip(found, batch.prompts, strict=True)])
        for name, scorer, weight in self.rewards:
            terms.append([weight * (value or 0.0) for value in call_prefix(name, scorer, columns, extras)])
        return torch.tensor(terms, dtype=torch.float64).sum(0)

    def _tilt(self, name: str, value: float | str | None, prompt: Prompt) -> float:
        fit = self.target.report.groups.get(self.target.group_of(prompt))
        lambdas = fit.lambdas if fit else {}
        if isinstance(value, str):
            return lambdas.get(indicator(name, value), 0.0)
        return lambdas.get(name, 0.0) * (value or 0.0)


def _log_chance(value: float | None) -> float:
    if value is False:
        return -math.inf
    return 0.0 if value is None else math.log(min(max(value, _LEAST), 1))
