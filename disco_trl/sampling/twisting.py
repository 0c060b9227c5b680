"""Learn, in rounds, what each next token is worth to the target, and draw with that on the frozen base model."""

import copy
from dataclasses import replace
from statistics import fmean

from ..critics.guide import Guide
from ..ebm.drawing import draw_many
from ..ebm.fitting import Fitter, provisional
from ..ebm.population import Population
from ..ebm.proposal import Recipe, Sampler
from ..ebm.records import Drawn, total
from ..ebm.steered import SteeredSampler, masked
from ..ebm.target import Target
from ..kinds import ScorerFunction
from ..lm.steering import Steering, TokenWorths
from ..maths.importance import TRUSTED_ESS, effective_size
from ..scorers import And, Grammar, Keywords, Length, Majority, Not, Or, Regex
from .boosts import TokenBoost, WordBoost
from .samples import require_counts

# The log factors by which favourable tokens are boosted, one after another, until this many samples are of use.
_BOOSTS, _ENOUGH = (3.0, 6.0, 9.0, 12.0, 16.0), 32


class Twist(Recipe):
    """A proposal that learns which tokens lead to the target, with no training of the model.

    It asks the scorers about single tokens, draws with what they say, and learns from the outcomes in rounds. It suits
    behaviours that show in the words used, such as a word list or a classifier's label. Where it predicts nothing, it
    is the base model.

    Args:
        rounds: How many times it draws and learns, once it has found the behaviour.
        samples: The draws in each round.
        token_calls: The most single tokens that each scorer is asked about.

    Attributes:
        efficiency: Its effective samples for each draw, in the mean of its rounds.
        pass_rate: The base model's, as estimated from those rounds and its plain draws.
    """

    def __init__(self, rounds: int = 3, samples: int = 512, token_calls: int = 2048) -> None:
        require_counts(rounds=rounds, samples=samples, token_calls=token_calls)
        self.rounds, self.samples, self.token_calls = rounds, samples, token_calls
        self.efficiency = self.pass_rate = 0.0

    def learn(self, target: Target, prompts: Population, seed: int) -> Sampler:
        def sampler(twist: TokenWorths | None) -> Sampler:
            lm = target.reference
            return masked(Sampler(lm) if twist is None else SteeredSampler(lm, steering=Steering(twist=twist)), target)

        def draw(twist: TokenWorths | None) -> Drawn:
            pool = draw_many(target, prompts.cycle(self.samples)[: self.samples], sampler(twist), seed, self.drawn)
            self.drawn += len(pool)
            return pool

        pools = [draw(None)]
        # A copy, whose rough λ follows the pools. Rows' own goals are left to the weights.
        studied = copy.copy(provisional(target, pools[0])[0])
        if target.declaration.moment_columns or (
            target.steered and prompts.groups.keys() - studied.report.groups.keys()
        ):
            studied.declaration = replace(target.declaration, goals={}, moment_columns={})
        lists = all(map(_is_word_list, target.declaration.features.values()))
        guide = Guide.study(studied, pools[0], target.reference.network.vocabulary if lists else self.token_calls)

        def learn(pool: Drawn) -> Guide:
            pools.append(pool)
            if studied.steered and not target.report.groups:
                studied.report = provisional(target, Drawn.join(pools))[0].report
            return guide.refined(pool)

        by_token = TokenBoost.of(guide, pools[0])
        boost = by_token if by_token.scores.any() else WordBoost.of(target)
        for strength in _BOOSTS:
            if boost is None or _is_found(studied, Drawn.join(pools)):
                break
            guide = learn(draw(replace(boost, strength=strength)))
        if guide.level is None:
            return sampler(None)
        for _ in range(self.rounds):
            guide = learn(draw(guide))
        before = _efficiency(studied, pools[0])
        self.efficiency = fmean(_efficiency(studied, pool) for pool in pools[-self.rounds :])
        self.pass_rate = fmean(_pass_rate(target, pool) for pool in (pools[0], *pools[-self.rounds :]))
        return sampler(guide if guide.trust or self.efficiency > before else None)


def _is_word_list(scorer: ScorerFunction) -> bool:
    """Then every token can be asked about, which takes a second or two."""
    if isinstance(scorer, And | Or | Not):
        return all(map(_is_word_list, scorer.scorers))
    return isinstance(scorer, Keywords | Majority | Regex | Grammar | Length)


def _is_found(target: Target, pool: Drawn) -> bool:
    """Whether enough samples pass, and they vary enough to reach the goals."""
    if target.passes(pool).sum() < _ENOUGH:
        return False
    judged = Fitter(target).judge(pool).values() if target.steered else ()
    return not any(found.problem or found.depths.sum() < TRUSTED_ESS for found in judged)


def _efficiency(target: Target, pool: Drawn) -> float:
    return float(effective_size(target.log_weights(pool), pool.group).sum()) / len(pool)


def _pass_rate(target: Target, pool: Drawn) -> float:
    passes = target.values(pool, target.declaration.constraints).all(1)
    return float((total(pool.log_a) - total(pool.log_q))[passes].exp().sum()) / len(pool)
