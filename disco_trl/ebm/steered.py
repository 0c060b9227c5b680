"""Proposals that are shaped at every token: by the target's grammars, a twist or a mixture of prompts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from torch import Tensor

from ..kinds import ScorerFunction, Text
from ..lm.masks import Masks
from ..lm.model import LanguageModel
from ..lm.prompts import Ids, Prompt
from ..lm.steering import Mixture, Steered, Steering, steer
from ..scorers import And, Grammar
from .population import Population
from .proposal import PendingSampler, Sampler, rewritten

if TYPE_CHECKING:
    from .target import Target


@dataclass(frozen=True, kw_only=True)
class SteeredSampler(Sampler):
    steering: Steering

    @classmethod
    def of(cls, sampler: Sampler, target: Target) -> SteeredSampler:
        """The same proposal, kept to the target's grammars."""
        lm, steering = sampler.lm, sampler.steering if isinstance(sampler, SteeredSampler) else Steering()
        if sampler.rewrite is not None:
            steering = replace(steering, mixture=Mixture(contexts(lm, [sampler.rewrite]), (1.0,), 0, lm.max_new_tokens))
        if not steering.masks and (found := grammars(target)):
            steering = replace(steering, masks=Masks(target.reference, found))
        return cls(lm, steering=steering)

    def sample(self, prompts: list[Prompt], uniforms: Tensor, slopes: bool = False) -> Steered:
        found = steer(self.lm, self.steering, prompts, uniforms)
        return Steered(found.ids, found.lengths, found.log_q, None, found.log_model)

    def draws_from(self, lm: LanguageModel) -> bool:
        return False


def ready(sampler: Sampler, target: Target, prompts: Population, seed: int) -> Sampler:
    """Able to draw for this target: a recipe has learnt from it, and its grammars mask the draws."""
    if isinstance(sampler, PendingSampler):
        sampler = sampler.recipe.sampler(target, prompts, seed)
    return masked(sampler, target)


def masked(sampler: Sampler, target: Target) -> Sampler:
    return SteeredSampler.of(sampler, target) if grammars(target) else sampler


def contexts(lm: LanguageModel, rewrites: Sequence[Callable[[Text], Text]]) -> Callable[[Prompt], list[Ids]]:
    return lru_cache(1024)(lambda prompt: [rewritten(lm, prompt, rewrite) for rewrite in rewrites])


def demands(target: Target) -> list[ScorerFunction]:
    """The scorers that every sample must pass, with each `&` taken apart."""
    return list(_conjuncts(target.declaration.features[name] for name in target.declaration.constraints))


def grammars(target: Target) -> list[Grammar]:
    """Those that can mask its draws. A subclass may pass texts that its grammar does not, so it is left out."""
    return [] if target.reference.served else [scorer for scorer in demands(target) if type(scorer) is Grammar]


def _conjuncts(scorers: Iterable[ScorerFunction]) -> Iterator[ScorerFunction]:
    for scorer in scorers:
        yield from _conjuncts(scorer.scorers) if type(scorer) is And else [scorer]
