"""What a batch adds to the logs."""

import torch

from ..critics.base import Rollout
from ..ebm.records import total
from ..ebm.target import Target
from ..measuring.statistics import goals, sample_values
from .statistics import Statistics

_MOST_GROUPS = 16


def describe(batch: Rollout, stats: Statistics, target: Target) -> dict[str, float]:
    """Estimates for the policy. Under another proposal, its samples are first resampled by π/q."""
    log_pi, log_q, under_p = total(batch.log_pi), total(batch.log_q), stats.under_p
    own = batch
    if not torch.equal(log_pi, log_q):
        edges = (log_pi - log_q).softmax(0).cumsum(0)
        own = batch[torch.searchsorted(edges, (torch.arange(len(batch)) + 0.5) / len(batch))]
    means = sample_values(target, own, len(target.report.groups) <= _MOST_GROUPS)
    eos = target.reference.tokenizer.eos_token_id
    figures = {str(quantity): float(values.mean()) for quantity, values in means.items()} | {
        "entropy": -float(total(own.log_pi).mean()),
        "eos_tokens": 0.0 if eos is None else float((own.ids == eos)[own.mask].sum()),
        "kl_pi_a": float((total(own.log_pi) - total(own.log_a)).mean()),
        "ess": float(under_p.ess.sum()),
        "trusted": float(under_p.trusted),
    }
    if under_p.ess.any() and len(batch) > len(under_p.ess):  # A lone sample is its own Z, and so always at p.
        figures["kl_p_pi"] = under_p.kl(total(batch.log_a) + target.score(batch) - log_pi).value
        figures["tvd"] = under_p.tvd((log_pi - log_q).exp()).value
        figures["log_z"] = under_p.log_z().value
    return figures | goals(target)
