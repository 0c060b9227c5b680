"""Decide, before any sample is kept, with what chance each draw will be.

With the base model as proposal and no reward, a weight is just the tilt exp(λ·φ), and the fit has already found one κ
for all prompts. Otherwise each prompt has its own κ. Capping the weights there moves the moments, so by default a
second rejection, with a tilt that is fitted on the capped samples, brings them back.
"""

import copy
import math
import warnings

import torch
from torch import Tensor

from ..ebm.fit import GroupFit, Precision
from ..ebm.fitting import FIT_SAMPLES, BudgetError, Fitter, UnreachableError
from ..ebm.judging import Tally, judge
from ..ebm.population import Population
from ..ebm.proposal import Sampler
from ..ebm.records import Drawn, Marks
from ..ebm.search import Search, Weigh
from ..ebm.steered import SteeredSampler
from ..ebm.target import Target
from ..lm.prompts import Prompt
from ..maths.caps import Cap
from ..maths.groups import index_of
from .calibration import POOL, Calibrator, Threshold
from .samples import Request

# The default budget: draws for each completion.
MOST_DRAWS = 2000
# Up to this many prompts each get a full calibration pool. Beyond that, the least is `_PILOT` draws.
FEW_PROMPTS, _PILOT = 16, 8
# A cap's TVD is estimated from the few heaviest samples, so its interval reaches this many times as far.
CAP_MARGIN = 1.5


class Plan:
    """Building it refines the target's λ, if that is too rough for the request.

    Attributes:
        shared: Whether the prompts of a group share one κ, which needs no calibration.
        corrections: By group, the second rejection's tilt, as a fit, and its κ.
    """

    def __init__(self, target: Target, sampler: Sampler, request: Request, asked: Population) -> None:
        self.target, self.sampler, self.request, self.asked = target, sampler, request, asked
        self.precision = Precision.for_rows(self._rows(asked))
        self.corrections: dict[str, tuple[GroupFit, Cap]] = {}
        first = min(max(8 * request.n * len(asked), POOL), FIT_SAMPLES)
        self._fitter = Fitter(target, first, request.max_fit_samples, request.seed + 1)
        rate, tvd = request.acceptance_rate, request.max_tvd
        plain = rate is None and sampler.draws_from(target.reference) and not target.declaration.rewards
        if target.declaration.moment_columns:
            target.cover(asked, None, request.max_fit_samples, request.seed)
        groups = list(asked.groups) if self._tilted else []
        target.lambdas_of(groups)
        if groups and (plain or tvd):
            self.refine(Precision(tvd=tvd if plain else tvd / 2) if tvd else None)
        fits = {group: target.report.groups[group] for group in groups}
        self.shared = plain and all(fit.caps for fit in fits.values())
        if self.shared:
            for fit in fits.values():
                self._cap(fit, tvd)  # Refuses a cost that is too high now, before any group is sampled.
        elif tvd:
            tvd = max(tvd - max((2 * fit.tvd_error for fit in fits.values()), default=0.0), tvd / 2)
        elif plain:
            tvd = self.precision.moments / 2
        few = len(asked) <= FEW_PROMPTS or request.max_tvd
        size = POOL if few else calibration_size(request.n, rate)
        # Its λ stays that which set the thresholds, whatever the correction's pool then shows.
        self._frozen = copy.copy(target)
        self.calibrator = Calibrator(
            self._frozen, sampler, request.calibration_samples or size, rate, tvd, bool(request.max_tvd), request.seed
        )
        groups = [group for group in groups if fits[group].lambdas]
        if groups and not (plain or rate or tvd):
            found = self._search(groups, sampler, None, self._capped)
            fitted = {group: search.judgement.fit for group, search in found.items()}
            self.corrections = {group: (fit, self._cap(fit, None)) for group, fit in fitted.items() if fit}

    @property
    def _tilted(self) -> bool:
        return bool(self.target.steered or self.target.declaration.moment_columns)

    @property
    def drawn(self) -> int:
        return self._fitter.drawn + self.calibrator.drawn

    def cover(self, prompts: list[Prompt]) -> None:
        if self.target.declaration.moment_columns and not all(map(self.target.is_fitted, prompts)):
            self.target.cover(prompts)  # A stream has gone on past the rows that were planned for.
            self._frozen.report = self.target.report

    def thresholds(self, prompts: list[Prompt]) -> list[Threshold]:
        self.cover(prompts)
        if not self.shared:
            return self.calibrator.thresholds(prompts)
        if not self._tilted:
            return [Threshold(0.0, 1.0, 0.0)] * len(prompts)
        index, groups = index_of(map(self.target.group_of, prompts))
        self.target.lambdas_of(groups)
        fits = [self.target.report.groups[group] for group in groups]
        found = [(self._cap(fit, self.request.max_tvd), fit.unseen) for fit in fits]
        return [
            Threshold(cap.log_kappa, cap.draws, unseen, cap.tvd) for cap, unseen in (found[i] for i in index.tolist())
        ]

    def log_chances(self, batch: Drawn, log_kappas: Tensor | float) -> Tensor:
        """Of keeping each draw."""
        chances = _under(self._frozen.log_weights(batch), log_kappas)
        if not self.corrections:
            return chances
        for group, own, rows in self.target.by_group(batch):
            if group in self.corrections:
                fit, cap = self.corrections[group]
                chances[rows] += _under(own.tilt(Marks.of(batch, rows), fit.lambdas), cap.log_kappa)
        return chances

    def refine(self, precision: Precision | None) -> None:
        """Make λ this precise. None means enough for the moments of the completions asked for."""
        target, fits, groups = self.target, self.target.report.groups, self.asked.groups if self._tilted else ()
        rough = [g for g in groups if not fits[g].caps or self._needs(g, precision).shortfall(fits[g]) > 1]
        # The base model's weights are as even as they get, unless it seldom reaches the goals.
        common = not target.declaration.rewards and all(fits[g].caps and fits[g].caps[-1].draws < 100 for g in rough)
        common = common and not isinstance(self.sampler, SteeredSampler)  # Its fits say nothing of the base's draws.
        self._search(rough, Sampler(target.reference) if common else self.sampler, precision)

    def _needs(self, group: str, precision: Precision | None) -> Precision:
        return precision or Precision.for_rows(self._rows(self.asked.groups[group]))

    def _rows(self, prompts: Population) -> float:
        """As many as λ must be precise for. Quotas remove the first order of its error."""
        return self.request.n * len(prompts) / (8 if self.request.rough else 1)

    def _search(
        self, groups: list[str], sampler: Sampler, precision: Precision | None, weigh: Weigh | None = None
    ) -> dict[str, Search]:
        """Pools on the prompts that the moments are an average over, whose λ the target takes if it is better.

        A loaded target does not know those prompts. The ones asked for stand in if they give the same λ.
        """
        target, found = self.target, {}
        unsure = {*groups} - target.populations.keys() if target.declaration.moments_by != "prompt" else set()
        populations = {group: target.populations.get(group, self.asked.groups[group]) for group in groups}
        try:
            searches = self._fitter.search(populations, sampler, {g: self._needs(g, precision) for g in groups}, weigh)
        except UnreachableError:
            if not unsure:
                raise
            searches = {}
        better = {}
        for group, search in searches.items():
            tally, old = search.tally, target.report.groups[group]
            own = search.target
            judged = judge(own, tally, tally.untilted(own), search.share) if weigh else search.judgement
            if judged.fit and (group not in unsure or _agree(old, judged.fit)):
                found[group] = search
                if not weigh or judged.fit.moment_error < old.moment_error:
                    better[group] = judged.fit
        target.report = target.report.with_groups(better)
        if len(found) < len(groups):
            warnings.warn(
                "These prompts differ from those that the target was fitted on, so its λ stays as it was saved and "
                "their moments may not be the declared ones. Call target.cover(fitted_prompts) to have λ refined, or "
                "target.fit(these_prompts) to have the moments hold on these.",
                stacklevel=6,
            )
        return found

    def _capped(self, tally: Tally, prompts: list[Prompt]) -> Tensor:
        target = self._frozen.within(prompts[0])
        tilts = target.tilt(tally, target.report.groups[target.group_of(prompts[0])].lambdas)
        rough = None
        if len(self.asked) <= FEW_PROMPTS:  # The moments may be over many more prompts than are asked for.
            self.calibrator.thresholds(self.asked.take(len(self.asked)))
            rough = max(4 * _PILOT, math.ceil(2 * self._rows(self.asked)))
        log_kappas = torch.tensor([found.log_kappa for found in self.calibrator.thresholds(prompts, rough)])
        return _under(tally.untilted(target) + tilts, log_kappas[tally.slot])

    def _cap(self, fit: GroupFit, tvd: float | None) -> Cap:
        """The cheapest κ that keeps the TVD, or else the moments."""
        room = tvd and tvd - 2 * fit.tvd_error - fit.unseen
        # Whatever the number of completions, the default gives up no more than it would for many.
        shift = Precision.for_rows(math.inf).moments / 4
        good = [cap for cap in fit.caps if (cap.shift <= shift if room is None else CAP_MARGIN * cap.tvd <= room)]
        cap = (good or fit.caps[:1])[-1]
        if cap.draws > MOST_DRAWS and self.request.max_samples is None:
            raise BudgetError(
                f"Each completion would take about {cap.draws:,.0f} draws, and {MOST_DRAWS:,} are allowed. Set "
                f"max_samples to {3 * cap.draws * (self.request.n + 3):.0f}, or train a policy and sample with that as "
                "the proposal. An acceptance_rate is quicker, but misses the moments."
            )
        return cap


def calibration_size(n: int, rate: float | None = None) -> int:
    """The first pool of one prompt among many, for `n` completions of it."""
    return min(max(math.ceil(_PILOT / 4 / (rate or 0.25)), 4 * n), POOL)


def _under(log_weights: Tensor, log_kappas: Tensor | float) -> Tensor:
    """log min(1, w/κ), where a κ of 0 keeps whatever has weight."""
    return torch.where(log_weights.isneginf(), -math.inf, (log_weights - log_kappas).clamp(max=0))


def _agree(old: GroupFit, new: GroupFit) -> bool:
    gaps = ((old.lambdas[name] - value, old.stderr[name], new.stderr[name]) for name, value in new.lambdas.items())
    return all(abs(gap) <= 4 * math.hypot(*errors) for gap, *errors in gaps)
