"""The probability of a behaviour that plain samples would never show."""

import math

import torch

from ..ebm.population import Population
from ..ebm.proposal import AnyProposal, as_sampler
from ..ebm.steered import grammars, ready
from ..ebm.target import Target
from ..kinds import Record
from ..maths.importance import TRUSTED_ESS, interval, mean
from ..sampling.runs import Runner
from ..sampling.twisting import Twist
from .census import Census

# The particles in a run. Runs are independent, so many small ones give a sound interval over many prompts too.
_RUN = 16
# It draws until the standard error is this share of the estimate.
_PRECISION = 0.1


def probability(census: Census, name: str, proposal: AnyProposal, most: int, seed: int) -> Record:
    """An unbiased estimate that a binary feature is 1, on average over prompts: Z of the target that demands it.

    It is `trusted` once it rests on ten effective runs. With no hit at all there is no upper end, because a proposal
    says nothing of what it fails to reach.
    """
    prompts, samples = census.population, census.size
    target = Target(census.sampler.lm, features={name: prompts.target.declaration.features[name]}, constraints=name)
    prompts = Population(target, prompts.source, prompts.order, prompts.endless)
    if proposal is None and not grammars(target):
        proposal = Twist()
    runner = Runner(target, ready(as_sampler(proposal, target.reference), target, prompts, seed))
    log_zs = torch.zeros(0, dtype=torch.float64)
    while True:
        listed = prompts.cycle(max(len(log_zs), math.ceil(samples / _RUN), 2), len(log_zs))
        found = log_zs.new_zeros(len(listed))
        for part in runner(listed, [_RUN] * len(listed), seed, "rare", len(log_zs)):
            for run in part.runs.tolist():
                found[run] = part.log_weights[part.run == run].logsumexp(0) - math.log(_RUN)
        log_zs = torch.cat([log_zs, found])
        top = float(log_zs.max().clamp(min=-700))
        values = (log_zs - top).exp()
        value, stderr = estimate = mean(values)
        effective = float(values.sum() ** 2 / values.square().sum()) if value else 0.0
        if (effective >= TRUSTED_ESS and stderr <= _PRECISION * value) or 2 * _RUN * len(log_zs) > most:
            break
    low, high = (end * math.exp(top) for end in interval(estimate, values))
    ends = {"low": max(low, 0.0), "high": min(high, 1.0) if value else None, "stderr": stderr * math.exp(top)}
    row = {"quantity": "probability", "feature": name, "value": value * math.exp(top), **ends}
    return {**row, "trusted": effective >= TRUSTED_ESS}
