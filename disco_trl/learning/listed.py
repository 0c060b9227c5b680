"""The step for a target whose answers can be listed: the exact gradient of KL(p‖π), with no draws from the policy.

A few answers of each prompt are drawn from p. At every place along them, the policy learns p's whole distribution of
the next token. So the draw decides only where it learns, and the gradient has no noise left once the policy is p.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..ebm.judging import Tally, label_tilts
from ..ebm.labels import indicator
from ..ebm.listing import ListedPool, Lister, listed_feature
from ..ebm.records import Drawn, Marks, total
from ..lm.prompts import Prompt
from ..maths.groups import group_sum, index_of, members
from ..maths.importance import normalised
from ..maths.shares import distance
from ..state import keys
from .records import Clock, Update
from .step import Learner, Log

# The base model also draws in each step if the fit found more of p than this outside the list.
_UNLISTED = 0.05
# The policy is measured once in so many steps. As many updates are measured at first, and then two in so many.
_EVERY = 8
# On a survey, these were nearer to the shares in equal time: a draw for each four completions of the batch, against one
# each; steps of twice the distance that is left, against any fixed length; a small weight on later tokens, against a
# full one; and this much centring, against none.
_PER_PATH, _STRIDE, _LEAST_LATER, _CENTRING = 4, 2.0, 0.05, 0.85
# The prompts on which an update's length is measured, and the listed answers that are remembered.
_PROBED, _REMEMBERED = 2, 1 << 19


@dataclass(frozen=True)
class Answers:
    """A step's prompts, each with answers that stand for p.

    Attributes:
        pool: All of their listed answers, and any samples of the rest.
        p: Each one's probability under the target, among its prompt's.
        draws: How often each came up among the step's draws from p.
    """

    pool: ListedPool
    p: Tensor
    draws: Tensor

    @property
    def batch(self) -> Drawn:
        return self.pool.batch[self.draws > 0]


class ListedLearner(Learner):
    """Of a `Learner`'s parts it needs only the rate and its probe, since shares have no noise to control."""

    def __post_init__(self) -> None:
        self.saved = keys("probe", "rate", "stopping", "samples_rest", "figures")
        self.policy, self.lister = self.collector.policy, Lister.of(self.target)
        self.feature = listed_feature(self.target) or ""
        # Whether the base model draws in each step, and the last measurement of the policy.
        self.samples_rest: bool | None = None
        self.figures: dict[str, float] = {}
        self._known: dict[str, tuple[ListedPool, Tensor]] = {}

    @property
    def centring(self) -> float:
        """A model learns what all rows ask of it far faster than how they differ, and that would limit the rate.

        So once replies are answers, the common part of the gradient is damped. It still vanishes at π = p.
        """
        compared = self.target.by_row and not self.lister.choice.column
        return _CENTRING * (1 - self.figures["unlisted"]) if compared else 0.0

    def draw(self, prompts: list[Prompt], *seed: object) -> Answers:  # type: ignore[override]
        target, index = self.target, index_of(prompt.key for prompt in prompts)[0]
        distinct, counts = [prompts[int(rows[0])] for rows in members(index)], index.bincount()
        if self.samples_rest is None:
            fits = target.report.groups.values()
            self.samples_rest = sum(fit.unlisted or 0.0 for fit in fits) > _UNLISTED * len(fits)
        pool = self._listed(distinct)
        if self.samples_rest:
            pool = pool.with_samples(target, distinct, counts.tolist(), *seed)
        p = normalised(self._log_scores(pool), pool.slot) / pool.slot.bincount()[pool.slot]
        offsets, draws = self.policy.uniforms(len(distinct), *seed, "answers")[:, 0, 0], torch.zeros_like(pool.slot)
        for rows, count, offset in zip(members(pool.slot), counts.tolist(), offsets.tolist(), strict=True):
            draws[rows] = _PER_PATH * systematic(p[rows], math.ceil(count / _PER_PATH), offset)
        return Answers(pool, p, draws)

    @contextmanager
    def step(  # type: ignore[override]
        self, samples: Answers, clock: Clock, optimizer: Optimizer, log: Log
    ) -> Iterator[Update | None]:
        batch = samples.batch
        if not len(batch):
            raise ValueError("No answer to any of a step's prompts meets the constraints. Check them and the options.")
        if not self.figures or clock.step % _EVERY == 0 or clock.step == clock.steps - 1:
            self.figures = self._measure(samples)
            self._watch()
        self.rate.goal = self.rate.step_kl or _STRIDE * max(self.figures["loss"], 1e-3)
        pace = self.rate.pace(optimizer, clock.step, {}, 0.0)
        log({**self.figures, "learning_rate": pace.rate})

        mark, early = None, self.rate.measurements < _EVERY
        if pace.share > 0 if early else pace.share > 0.25 and 2 * clock.step % _EVERY == 0:
            mark = self.probe.mark(batch[batch.group < _PROBED])
        with self.rate.applied(optimizer, pace):
            yield self._update(samples)
        if mark and self.rate.update(move := self.probe.limit(mark, pace)):
            log({"step_kl": move.kept})

    def _update(self, answers: Answers) -> Update:
        """This process's share. A draw that came up twice is two rows, which share their forward pass."""
        rows = torch.repeat_interleave(answers.draws)
        rows = rows.repeat(self.world.size)[: math.ceil(len(rows) / self.world.size) * self.world.size]
        rows = rows[self.world.share(len(rows))]
        own, (options, chances) = answers.pool.batch[rows], next_tokens(answers.pool, answers.p, rows)
        # Any positive weights have p as their optimum. Once replies are answers, the first token decides the shares.
        chances[:, 1:] *= min(max(2 * self.figures["unlisted"], _LEAST_LATER), 1.0)
        nothing = torch.zeros(own.ids.shape)
        return replace(Update.of(own, nothing, nothing), options=options, soft_targets=chances)

    def _watch(self) -> None:
        """Stop once two measurements in a row are within the tolerance."""
        if (tolerance := self.stopping.tolerance) is not None:
            self.stopping.losses = [*self.stopping.losses[-1:], self.figures[f"share_distance/{self.feature}"]]
            self.stopping.stop = len(self.stopping.losses) > 1 and max(self.stopping.losses) <= tolerance

    def _listed(self, prompts: list[Prompt]) -> ListedPool:
        """The base model reads a prompt's answers once, however many epochs there are."""
        if new := [prompt for prompt in prompts if prompt.key not in self._known]:
            pool = ListedPool.of_answers(self.target, self.lister, new)
            self._known |= {prompt.key: (pool, rows) for prompt, rows in zip(new, members(pool.slot), strict=True)}
        parts = [pool.batch[rows] for pool, rows in (self._known[prompt.key] for prompt in prompts)]
        for key in list(self._known)[_REMEMBERED // max(map(len, parts)) :]:
            del self._known[key]
        return ListedPool.of(Drawn.join(parts), torch.repeat_interleave(torch.tensor(list(map(len, parts)))))

    def _log_scores(self, pool: ListedPool) -> Tensor:
        """log P of each entry's mass. Where the step's own pool is a whole group or is noisy, it settles λ itself."""
        target, batch = self.target, pool.batch
        scores = torch.zeros(len(batch), dtype=torch.float64)
        for group, own, rows in target.by_group(batch):
            slot = pool.slot[rows].unique(return_inverse=True)[1]
            tally = Tally(slot, batch.features[rows], batch.rewards[rows], pool.log_masses[rows])
            scores[rows] = untilted = tally.untilted(own)
            if target.declaration.moments_by != "prompt" and not self.samples_rest:
                scores[rows] += own.tilt(tally, target.report.groups[group].lambdas)
            elif untilted.isfinite().any():
                scores[rows] += label_tilts(own, self.feature, tally, untilted)[2]
        return scores

    def _measure(self, answers: Answers) -> dict[str, float]:
        """Exact for the answers that p gives any weight to speak of, which is all that a policy near p gives."""
        target, pool = self.target, answers.pool
        kept = (answers.p > 1e-3) | (answers.draws > 0)
        batch, p, slot, listed = pool.batch[kept], answers.p[kept], pool.slot[kept], pool.listed[kept]
        log_pi, prompts = total(self.world.score(self.policy, *batch.sequences)), len(slot.unique())
        if not log_pi.isfinite().all():
            raise FloatingPointError("The policy's logits are not finite. Lower the learning rate, or avoid float16.")
        # A sample stands for a mass, of which the policy has as much more as it has of the sample.
        log_masses = log_pi + pool.log_masses[kept] - total(batch.log_a)
        p, pi = p / group_sum(p, slot)[slot], log_masses.exp() * listed
        loss = float((p.xlogy(p) - p * log_masses).sum()) / prompts
        figures = {"loss": loss, "kl_p_pi": loss, "unlisted": max(1 - float(pi.sum()) / prompts, 0.0)}
        distances, other = [], self.lister.choice.other
        for _, own, rows in target.by_group(batch):
            wanted, size = own.declaration.shares[self.feature], len(slot[rows].unique())
            names = [indicator(self.feature, label) for label in wanted]
            shares = pi[rows] @ own.values(Marks.of(batch, rows), names) / size
            if other in wanted:
                shares[list(wanted).index(other)] += 1 - float(pi[rows].sum()) / size
            distances.append(float(distance(shares.numpy(), *shares.new_tensor(list(wanted.values())).numpy().T)))
        return {**figures, f"share_distance/{self.feature}": sum(distances) / len(distances)}


def systematic(p: Tensor, count: int, offset: float) -> Tensor:
    """How many of `count` evenly spaced draws that each entry gets. It is unbiased if `offset` is uniform."""
    return (count * p.cumsum(0) + offset).floor().clamp(max=count).diff(prepend=p.new_zeros(1)).long()


def next_tokens(pool: ListedPool, p: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """For each place in these entries, the tokens that p may put there and their chances: `(rows, tokens, options)`."""
    batch, node, found = pool.batch, pool.slot, []
    for place in range(int(batch.lengths[rows].max())):
        edges, edge = torch.stack([node, batch.ids[:, place]], 1).unique(dim=0, return_inverse=True)
        masses = group_sum(p * (place < batch.lengths), edge)
        starts, sizes = torch.searchsorted(edges[:, 0].contiguous(), node[rows]), edges[:, 0].bincount()[node[rows]]
        found.append((edges[:, 1], masses, starts, sizes * (place < batch.lengths[rows])))
        node = edge
    reach = torch.arange(max(int(sizes.max()) for *_, sizes in found))
    options = torch.zeros(len(rows), batch.ids.shape[1], len(reach), dtype=torch.int32)
    chances = torch.zeros(options.shape, dtype=torch.float64)
    for place, (tokens, masses, starts, sizes) in enumerate(found):
        index = (starts[:, None] + reach).clamp(max=len(tokens) - 1)
        options[:, place], chances[:, place] = tokens[index], masses[index] * (reach < sizes[:, None])
    return options, (chances / chances.sum(2, keepdim=True)).nan_to_num().float()
