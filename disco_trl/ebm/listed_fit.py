"""Fit the shares of a `Choice` from its answers' exact probabilities, and draw its target however rare it is."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..lm.decoding import Decoded
from ..lm.prompts import Ids, Prompt
from ..maths.groups import index_of, members
from .fit import Precision
from .judging import Judgement, Tally, judge
from .listing import ListedPool, Lister, listed_feature, scored_answers
from .population import Population
from .proposal import Sampler
from .records import Completions, total

if TYPE_CHECKING:
    from .target import Target

# A group's first prompts, the most that it gets, and the prompts that are scored together.
_FIRST_PROMPTS, _MOST_PROMPTS, _AT_ONCE = 64, 4096, 256
# The least share of a proposal's draws that the base model makes, and that the list does.
_LEAST_SHARE = 0.05
# Up to this many draws for each completion, plain rejection is as quick, and needs no calibration.
_FEW_DRAWS = 16


def fit_listed(
    target: Target,
    groups: Mapping[str, Population],
    samples: int,
    most: int,
    precision: Precision,
    seed: int,
) -> tuple[dict[str, Judgement], int]:
    """Each group's fit, and the number of draws. It starts with `samples` for the unlisted, and goes on to `most`."""
    lister, found, drawn = Lister.of(target), {}, 0
    prompts, todo = _FIRST_PROMPTS, dict(groups)
    while todo:
        chosen = {group: own.take(prompts) for group, own in todo.items()}
        each = math.ceil(samples / sum(map(len, chosen.values())))
        for block in _blocks(chosen):
            asked = [prompt for own in block.values() for prompt in own]
            pool = ListedPool.of_answers(target, lister, asked)
            pool = pool.with_samples(target, asked, [each] * len(asked), seed, "unlisted", drawn)
            sizes = torch.tensor(list(map(len, block.values())))
            owned, log_ratio = members(torch.repeat_interleave(sizes)[pool.slot]), pool.log_ratio
            for (group, own), rows, first in zip(block.items(), owned, sizes.cumsum(0) - sizes, strict=True):
                scores, within = (pool.batch.features[rows], pool.batch.rewards[rows]), target.within(own[0])
                tally, share = Tally(pool.slot[rows] - first, *scores, log_ratio[rows]), groups[group].share(len(own))
                found[group] = judge(within, tally, tally.untilted(within), share, 0, True, pool.listed[rows])
            drawn += each * len(asked)
        short = [group for group in todo if _falls_short(found[group], precision)]
        wider = [group for group in short if prompts < min(len(groups[group]), _MOST_PROMPTS)]
        deeper = 4 * samples <= most
        todo = {group: groups[group] for group in (short if deeper else wider)}
        prompts, samples = 4 * prompts, 4 * samples if deeper else samples
    return found, drawn


def _falls_short(judgement: Judgement, precision: Precision) -> bool:
    return bool(judgement.problem or not judgement.fit or precision.shortfall(judgement.fit) > 1)


def _blocks(groups: Mapping[str, list[Prompt]]) -> Iterator[dict[str, list[Prompt]]]:
    block, size = {}, 0
    for group, prompts in groups.items():
        block[group], size = prompts, size + len(prompts)
        if size >= _AT_ONCE:
            yield block
            block, size = {}, 0
    if block:
        yield block


def from_list(sampler: Sampler, target: Target, prompts: Population, seed: int) -> Sampler:
    """In place of the base model, where that would seldom give the wanted answers, a proposal that lists them."""
    if not (listed_feature(target) and sampler.draws_from(target.reference)):
        return sampler
    if target.declaration.moment_columns:
        target.cover(prompts, seed=seed)
    for group, own in prompts.groups.items():
        fit = target.report.groups.get(group)
        # Answers that are often spelled in unlisted ways would be the heaviest samples, which a cap then cuts.
        covered = fit and ((fit.unlisted or 0.0) <= _LEAST_SHARE or not target.within(own.first).declaration.closed)
        if fit and covered and fit.caps and fit.caps[0].draws > _FEW_DRAWS:
            return ListedSampler(target.reference, target=target, lister=Lister.of(target))
    return sampler


@dataclass(frozen=True, kw_only=True)
class ListedSampler(Sampler):
    """Picks a listed answer by its probability under p, or lets the base model draw, which covers all the rest.

    A completion's whole log q is on its first token.
    """

    target: Target
    lister: Lister
    # By prompt: the chance that the base model draws, and each answer's chance otherwise.
    _menus: dict[str, tuple[float, dict[Ids, float]]] = field(default_factory=dict)

    def draws_from(self, lm: object) -> bool:
        return False

    def sample(self, prompts: list[Prompt], uniforms: Tensor, slopes: bool = False) -> Decoded:
        index, keys = index_of(prompt.key for prompt in prompts)
        self._prepare([prompts[int(rows[0])] for rows in members(index)])
        free = torch.tensor([self._menus[key][0] for key in keys], dtype=torch.float64)[index]
        coin, uniforms = uniforms[:, 0, 0], uniforms.clone()
        ids, lengths = torch.zeros(uniforms.shape[:2], dtype=torch.long), torch.zeros(len(prompts), dtype=torch.long)
        # Given the side that it fell on, the coin is uniform again.
        uniforms[:, 0, 0] = torch.where(coin < free, coin / free, (coin - free) / (1 - free))
        if len(drawn := (coin < free).nonzero()[:, 0]):
            decoded = self.lm.sample([prompts[row].ids for row in drawn.tolist()], uniforms[drawn])
            ids[drawn], lengths[drawn] = decoded.ids, decoded.lengths
        for key, rows in zip(keys, members(index), strict=True):
            menu, rows = self._menus[key][1], rows[coin[rows] >= free[rows]]
            answers, edges = list(menu), torch.tensor(list(menu.values()), dtype=torch.float64).cumsum(0)
            picks = torch.searchsorted(edges, uniforms[rows, 0, 0]).clamp(max=len(answers) - 1)
            for row, pick in zip(rows.tolist(), picks.tolist(), strict=True):
                lengths[row] = len(answers[pick])
                ids[row, : len(answers[pick])] = torch.tensor(answers[pick])
        batch = Completions(prompts, ids, lengths)
        pairs = zip(prompts, batch.completion_ids, strict=True)
        listed = free.new_tensor([self._menus[prompt.key][1].get(tuple(own), 0.0) for prompt, own in pairs])
        log_q = torch.logaddexp(free.log() + total(self.lm.score(*batch.sequences)), ((1 - free) * listed).log())
        return Decoded(ids, lengths, pad(log_q.float()[:, None], (0, ids.shape[1] - 1)), None)

    def _prepare(self, prompts: list[Prompt]) -> None:
        target, new = self.target, [prompt for prompt in prompts if prompt.key not in self._menus]
        if not new:
            return
        answers, slot = self.lister(new)
        batch = scored_answers(target, answers)
        log_scores, ids = total(batch.log_a) + target.score(batch), batch.completion_ids
        for prompt, rows in zip(new, members(slot), strict=True):
            chances = zip(rows.tolist(), log_scores[rows].softmax(0).tolist(), strict=True)
            menu = {tuple(ids[row]): chance for row, chance in chances if chance > 0}
            unlisted = target.report.groups[target.group_of(prompt)].unlisted or 0.0
            self._menus[prompt.key] = min(unlisted + _LEAST_SHARE, 1 - _LEAST_SHARE) if menu else 1.0, menu
