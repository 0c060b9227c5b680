"""Pick the cheapest way to sample a target."""

import math

from ..ebm.drawing import draw_many
from ..ebm.listing import listed_feature
from ..ebm.population import Population
from ..ebm.proposal import AnyProposal, PendingSampler, Sampler, as_sampler
from ..ebm.steered import demands, grammars, masked
from ..ebm.target import Target
from ..kinds import Prompts
from ..lm.prompts import as_rows
from .base import TargetSampler
from .guesses import Guesses
from .plan import calibration_size
from .qrs import QRS
from .smc import SMC
from .twisting import Twist

# A pilot doubles between these sizes, until this many of its samples have met the constraints.
_FIRST, _LAST, _HITS = 16, 512, 4
# Rejection is exact, so it is kept while it takes at most this many draws for each completion, or this many in all.
_COMMON, _AFFORDABLE = 32, 8192
# The draws that SMC takes for a completion, as a multiple of those for one effective sample.
_MARGIN = 3


def choose(
    target: Target,
    proposal: AnyProposal,
    n: int,
    prompts: Prompts,
    method: str = "auto",
    max_fit_samples: int | None = None,
    seed: int = 0,
) -> TargetSampler:
    """The sampler for `n` completions of each prompt. The target need not have been fitted.

    Rejection serves unless masks, `prefix` methods or a twist that is learnt on the spot make particles cheaper.
    """
    if method not in ("auto", "qrs", "smc"):
        raise ValueError(f"method={method!r} must be 'auto', 'qrs' or 'smc'.")
    sampler, rows, drawn = as_sampler(proposal, target.reference), as_rows(prompts), 0
    if method == "auto" and type(sampler) is Sampler and _base_is_cheaper(target, n):
        return QRS(target, None, max_fit_samples)
    listed = proposal is None and listed_feature(target) and not grammars(target)
    if method == "qrs" or (method == "auto" and (target.reference.served or listed)):
        return QRS(target, sampler, max_fit_samples)
    pending, masks = isinstance(sampler, PendingSampler), grammars(target)
    particles, from_base = method == "smc" or pending or bool(masks), sampler.draws_from(target.reference)
    # Rejection from the base takes at least e^KL draws for each completion.
    rate = math.exp(-target.report.kl) if from_base and target.steered and target.report.groups and not masks else 1.0
    unknown = len(demands(target)) > len(masks)
    if (unknown or rate < 1) and not pending and iter(rows) is not rows:  # A generator serves only once.
        asked = Population.of(target, rows, seed)
        if piloted := unknown and rate == 1:
            rate, drawn = _pass_rate(target, sampler, asked, seed)
        if rate * _COMMON < 1 and n * len(asked) > rate * _AFFORDABLE:
            particles |= Guesses.of(target) is not None
            if from_base:
                twist = Twist()
                twisted = twist.sampler(target, asked, seed)
                drawn += twist.drawn
                if piloted and not masks:  # The pilot met the constraints only a few times.
                    rate = twist.pass_rate or rate
                if twist.efficiency > _MARGIN * rate:
                    sampler, particles = twisted, True
    chosen = (SMC if particles else QRS)(target, sampler, max_fit_samples)
    chosen.overhead = drawn
    return chosen


def _base_is_cheaper(target: Target, n: int) -> bool:
    """Than a tuned policy, which needs a pool for each prompt to set its κ, and then keeps half of its draws at best.

    Under constraints, a few prompts that the base seldom solves could take far more than the fit's average.
    """
    fits = target.report.groups.values()
    if target.constrained or target.declaration.rewards or not (fits and all(fit.caps for fit in fits)):
        return False
    return max(fit.caps[0].draws for fit in fits) <= 2 + calibration_size(n) / n


def _pass_rate(target: Target, sampler: Sampler, prompts: Population, seed: int) -> tuple[float, int]:
    """Roughly, the share of draws that meet the constraints; and the draws that it took to tell."""
    hits, drawn, sampler = 0, 0, masked(sampler, target)
    while hits < _HITS and drawn < _LAST:
        size = max(drawn, _FIRST)
        pool = draw_many(target, prompts.cycle(size, drawn)[:size], sampler, seed, "pilot", first=drawn)
        hits += int(target.values(pool, target.declaration.constraints).all(1).sum())
        drawn += size
    return max(hits, 0.5) / drawn, drawn
