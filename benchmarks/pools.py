"""KL(p‖π) on a fixed pool of samples from a. The policy's own samples would miss the modes that it has lost."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from disco_trl import Target
from disco_trl.ebm.boundaries import settle
from disco_trl.ebm.drawing import draw_many
from disco_trl.ebm.fitting import Fitter
from disco_trl.ebm.proposal import Sampler
from disco_trl.ebm.records import Completions, Drawn, total
from disco_trl.maths.importance import log_partition, normalised
from disco_trl.measuring.statistics import distinct


def base_pool(target, prompts, size, cache=Path("runs/pools")):
    """`size` scored samples from a for each prompt. Tasks that share a model and prompts share the stored ids."""
    lm = target.reference
    key = repr((lm.network.base.config._name_or_path, prompts, lm.max_new_tokens, lm.stop_ids, size))
    file = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt"
    prompts = [prompt for prompt in lm.encode(prompts) for _ in range(size)]
    if not file.exists():
        drawn = draw_many(Target(lm), prompts, Sampler(lm), "pool", measuring=True)
        cache.mkdir(parents=True, exist_ok=True)
        torch.save((drawn.ids, drawn.lengths, drawn.log_q), file)
    ids, lengths, log_a = torch.load(file)
    return Drawn(**target.with_scores(Completions(prompts, ids, lengths)).columns(), log_q=log_a, log_a=log_a)


def fitted_scores(target, pool):
    """log P − log a with λ fitted on the whole pool, whatever the target's own fit found; and each group's fit."""
    own, target.report = target.report, replace(target.report, groups={})
    fitter = Fitter(target)
    settle(target, pool.features, pool[:1], last_chance=True)
    judged = fitter.judge(pool)
    if problems := [judgement.problem for judgement in judged.values() if not judgement.fit]:
        raise ValueError(f"A pool of {len(pool):,} samples is too small for this target. {problems[0]}")
    fits = {group: judgement.fit for group, judgement in judged.items()}
    target.report = target.report.with_groups(fits)
    score, target.report = target.score(pool), own
    return score, fits


def resampled(weights, size):
    """`size` rows at equal steps of weight."""
    return torch.searchsorted((weights / weights.sum()).cumsum(0), (torch.arange(size) + 0.5) / size)


class TargetSamples:
    """About `size` draws from p, shared equally among the prompts for which any sample passes."""

    def __init__(self, target, pool, size=768):
        score, fits = fitted_scores(target, pool)
        self.ess = sum(fit.ess for fit in fits.values())
        rows, counts = resampled(normalised(score, pool.group), size).unique(return_counts=True)
        self.samples, self.weights = pool[rows], counts.double() / size
        log_ratio = (score - log_partition(score, pool.group)[pool.group])[rows]
        self.log_p, self.kl_p_a = total(self.samples.log_a) + log_ratio, float(self.weights @ log_ratio)

    def kl(self, policy):
        return float(self.weights @ (self.log_p - total(policy.score(*self.samples.sequences))))

    def distinct_2(self, other):
        """Distinct-2 of p's samples and of `other`, on equally many, since it falls with the sample size."""
        rows = torch.multinomial(self.weights, max(2, min(int(self.ess / 2), len(self.weights) // 2, len(other))))
        return tuple(distinct(batch.completion_ids, 2).value for batch in (self.samples[rows], other[: len(rows)]))
