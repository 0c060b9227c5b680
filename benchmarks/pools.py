"""KL(p‖π) on a fixed pool of samples from a. The policy's own samples would miss the modes that it has lost."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from disco_trl import Target
from disco_trl.ebm.drawing import draw_many
from disco_trl.ebm.fitting import Fitter
from disco_trl.ebm.proposal import Sampler
from disco_trl.ebm.records import Completions, Drawn, total
from disco_trl.maths.importance import log_partition
from disco_trl.measuring.statistics import distinct


def base_pool(target, prompt, size, cache=Path("runs/pools")):
    """Scored samples from a. Tasks that share a model and a prompt share the stored ids."""
    lm = target.reference
    key = repr((lm.network.base.config._name_or_path, prompt, lm.max_new_tokens, lm.stop_ids, size))
    file = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt"
    prompts = lm.encode([prompt]) * size
    if not file.exists():
        drawn = draw_many(Target(lm), prompts, Sampler(lm), "pool", measuring=True)
        cache.mkdir(parents=True, exist_ok=True)
        torch.save((drawn.ids, drawn.lengths, drawn.log_q), file)
    ids, lengths, log_a = torch.load(file)
    return Drawn(**target.with_scores(Completions(prompts, ids, lengths)).columns(), log_q=log_a, log_a=log_a)


class TargetSamples:
    """About `size` draws from p, with λ fitted on the whole pool, whatever the trainer's own fit found."""

    def __init__(self, target, pool, size=768):
        own, target.report = target.report, replace(target.report, groups={})
        fitter = Fitter(target)
        fitter._pin(pool)
        fit = fitter.judge(pool)[""].fit
        target.report = target.report.with_groups({"": fit})
        score, target.report = target.score(pool), own
        self.kl_p_a, self.ess = fit.kl[0], fit.ess
        edges = score.softmax(0).cumsum(0)
        rows, counts = torch.searchsorted(edges, (torch.arange(size) + 0.5) / size).unique(return_counts=True)
        self.samples, self.weights = pool[rows], counts.double() / size
        self.log_p = total(self.samples.log_a) + score[rows] - log_partition(score, pool.group)

    def kl(self, policy):
        return float(self.weights @ (self.log_p - total(policy.score(*self.samples.sequences))))

    def distinct_2(self, other):
        """Distinct-2 of p's samples and of `other`, on equally many, since it falls with the sample size."""
        rows = torch.multinomial(self.weights, max(2, min(int(self.ess / 2), len(self.weights) // 2, len(other))))
        return tuple(distinct(batch.completion_ids, 2).value for batch in (self.samples[rows], other[: len(rows)]))
