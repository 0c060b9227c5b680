"""Decode from a proposal that is shaped at every token, and optionally resample the completions on the way.

A token is drawn in proportion to m·f. m is the model, or its mixture over several prompts, and f is a grammar's mask
times a twist. A prefix's weight is m·ψ/q, where ψ is f times the scorers' guess. The part that the next token will add
to it, Σ m·f, is known before that token is drawn, so resampling comes first.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..devices import upload
from ..maths.groups import index_of
from ..maths.particles import resampled
from .decoding import Decoded, decode
from .draws import draw_one
from .heads import Head
from .model import LanguageModel
from .prompts import Ids, Prompt
from .steppers import Draw, Step, Stepper


@dataclass(frozen=True)
class Prefixes:
    """The distinct unfinished completions. `ids` is `(prefixes, tokens)`; `parents` indexes those of the last step."""

    prompts: list[Prompt]
    ids: Tensor
    parents: Tensor | None

    def __getitem__(self, rows: Tensor) -> Prefixes:
        parents = None if self.parents is None else self.parents[rows]
        return Prefixes([self.prompts[row] for row in rows.tolist()], self.ids[rows], parents)


class TokenWorths(Protocol):
    """A twist: the worth of each next token, which depends on its kind alone."""

    @property
    def kinds(self) -> Tensor:
        """`(vocabulary,)`."""

    def following(self, prompts: list[Prompt], ids: Tensor) -> Tensor:
        """The finite log worth of each prefix with one more token, `(prefixes, kinds)`."""


@dataclass(frozen=True)
class Mixture:
    """One of several other prompts writes the first `tokens`, each with a chance `mix` of coming from the plain one.

    Attributes:
        contexts: The other prompts' ids, for a plain one.
        shares: How often each is chosen.
    """

    contexts: Callable[[Prompt], list[Ids]]
    shares: tuple[float, ...]
    mix: float
    tokens: int


@dataclass(frozen=True)
class Steering:
    """What shapes a proposal.

    Attributes:
        masks: The tokens that may follow, as packed bits.
        guess: Each prefix's log worth. It decides which are resampled, and `-inf` stops one at once.
    """

    masks: Callable[[Prefixes], Tensor] | None = None
    twist: TokenWorths | None = None
    mixture: Mixture | None = None
    guess: Callable[[Prefixes], Tensor] | None = None


@dataclass(frozen=True)
class Steered(Decoded):
    """With each token's log-probability under the model alone, given the plain prompt."""

    log_model: Tensor


@dataclass(frozen=True)
class Particles:
    """Completions as in `Decoded`. One's importance weight is P/q times the exponential of its `log_offset`.

    Attributes:
        log_model: Each token's log-probability under the model alone, with the plain prompt.
        log_offset: What resampling has added, in float64. It is `-inf` for one that was stopped.
        family: The first particle that it descends from.
    """

    ids: Tensor
    lengths: Tensor
    log_q: Tensor
    log_model: Tensor
    log_offset: Tensor
    family: Tensor

    def columns(self) -> list[Tensor]:
        return [getattr(self, entry.name) for entry in fields(self)]


def capacity(lm: LanguageModel, steering: Steering, prompts: list[Prompt], each: int) -> tuple[Stepper, int]:
    """A stepper for these prompts, and the most particles that it holds."""
    mixture, distinct = steering.mixture, {prompt.key: prompt for prompt in prompts}.values()
    contexts = [ids for prompt in distinct for ids in (prompt.ids, *(mixture.contexts(prompt) if mixture else ()))]
    stepper, most = lm.plain_stepper(max(map(len, contexts)), each)
    return stepper, max(most * len(distinct) // len(contexts), 1)


def steer(
    lm: LanguageModel, steering: Steering, prompts: list[Prompt], uniforms: Tensor, run: Tensor | None = None
) -> Particles:
    """One completion per entry of `prompts`.

    Args:
        uniforms: `(samples, tokens, 2)`, or with a further column for resampling.
        run: Numbers the adjacent samples of one prompt that are resampled together. None means no resampling.
    """

    def work() -> Particles:
        stepper, most = capacity(lm, steering, prompts, round(len(prompts) / len({p.key for p in prompts})))
        parts = []
        with lm.decoding():
            for rows in batches(torch.arange(len(prompts)) if run is None else run, most):
                own = None if run is None else run[rows].unique_consecutive(return_inverse=True)[1]
                swarm = _Swarm(lm, steering, stepper, prompts[rows], uniforms[rows], own)
                decode(swarm, lm.head, [prompt.ids for prompt in prompts[rows]], uniforms[rows, :, :2], lm.stop_ids)
                swarm.particles.family.add_(rows.start)
                parts.append(swarm.particles.columns())
        return Particles(*map(torch.cat, zip(*parts, strict=True)))

    longest = max(len(prompt.ids) for prompt in prompts)
    return lm.memory.retrying(work, len(prompts) * lm.memory.sizes.row(longest, longest + lm.max_new_tokens, 1))


def batches(run: Tensor, most: int) -> Iterator[slice]:
    """Whole runs, with at most `most` particles unless one run has more."""
    start = end = 0
    for size in run.unique_consecutive(return_counts=True)[1].tolist():
        if end > start and end + size - start > most:
            yield slice(start, end)
            start = end
        end += size
    yield slice(start, end)


class _Swarm(Stepper):
    """Stands between the decoding loop and a stepper, which it runs once for each distinct prefix and context.

    It keeps the completions itself, since resampling rewrites their past.
    """

    def __init__(
        self,
        lm: LanguageModel,
        steering: Steering,
        inner: Stepper,
        prompts: list[Prompt],
        uniforms: Tensor,
        run: Tensor | None,
    ) -> None:
        super().__init__(inner.network, inner.skip_head)
        self.steering, self.inner, self.uniforms, self.run = steering, inner, uniforms, run
        count, cap = uniforms.shape[:2]
        self.stops = torch.tensor(lm.stop_ids, dtype=torch.long)
        ids, log_probs = torch.zeros(count, cap, dtype=torch.long), torch.zeros(count, cap)
        offsets = torch.zeros(count, dtype=torch.float64)
        self.particles = Particles(ids, ids[:, 0].clone(), log_probs, log_probs.clone(), offsets, torch.arange(count))
        # For each particle: log m − log q so far, its prefix, and whether it has yet to end.
        self.log_ratio, self.prefix = offsets.clone(), index_of(prompt.key for prompt in prompts)[0]
        self.open = torch.ones(count, dtype=torch.bool)
        distinct = list({prompt.key: prompt for prompt in prompts}.values())
        self.prefixes = Prefixes(distinct, ids[: len(distinct), :0], None)
        self.log_guess = offsets[: len(distinct)].clone()
        self._kinds: Tensor | None = None

    @property
    def live(self) -> Tensor:
        return (self.open & self.particles.log_offset.isfinite()).nonzero()[:, 0]

    def start(self, prompts: list[Ids], new_tokens: int) -> Step:
        mixture, distinct = self.steering.mixture, self.prefixes.prompts
        contexts = [[prompt.ids, *(mixture.contexts(prompt) if mixture else ())] for prompt in distinct]
        states, rows = self.inner.start([ids for own in contexts for ids in own], new_tokens)
        if mixture:  # The chance of each other context, given the prefix.
            self.shares = upload(torch.tensor(mixture.shares), states.device).expand(len(distinct), -1)
        return states, rows.view(len(distinct), -1)

    def sample(self, head: Head, states: Tensor, node: Tensor, uniforms: Tensor, slopes: bool) -> Draw:
        """`node` is each prefix's states, `(prefixes, contexts)`."""
        position, place, particles = self.prefixes.ids.shape[1], states.device, self.particles
        bits, contexts = head.shifted_bits(states[node.flatten().to(place)]), None
        if node.shape[1] > 1:
            contexts = self._contexts(bits, len(node))
            bits = (contexts[:, :, 1:] * self.shares[..., None]).sum(2).log2_()
        masses, log_scale, log_twist = self._shaped(bits)
        log_mass = (masses.sum(2).sum(0).log() + log_scale).cpu().double()
        if log_mass.isnan().any():
            raise FloatingPointError("The model's logits are not finite. Lower the learning rate, or avoid float16.")
        if self.run is not None:
            self._resample((log_mass + self.log_guess)[self.prefix], self.uniforms[:, position, 2])

        live = self.live
        own = upload(self.prefix[live], place)
        tokens, chosen, totals = draw_one(masses, own, uniforms.to(place)[upload(live, place)])
        tokens = tokens.clamp(max=self.network.vocabulary - 1)
        log_q = chosen.log() - totals.log()[own]
        log_m = chosen.log() + log_scale[own]
        if log_twist is not None and self._kinds is not None:
            log_m -= log_twist[own, self._kinds[tokens]]
        log_model = log_m
        if contexts is not None:
            self._chances = contexts[tokens // contexts.shape[3], own, :, tokens % contexts.shape[3]]
            log_model = self._chances[:, 0].clamp(min=1e-38).log()

        # At a dead end, one more token marks the completion as unfinished.
        stuck = log_mass[self.prefix[live]].isneginf()
        tokens = tokens.cpu()
        log_q, log_m, log_model = (values.cpu().masked_fill(stuck, 0) for values in (log_q, log_m, log_model))
        particles.ids[live, position], particles.lengths[live] = tokens, position + 1
        particles.log_q[live, position], particles.log_model[live, position] = log_q, log_model
        particles.log_offset[live[stuck]] = -math.inf
        self.log_ratio[live] += log_m - log_q
        self.open[live] = ~torch.isin(tokens, self.stops) | stuck
        self._drew = live
        return particles.ids[:, position], particles.log_q[:, position], None

    def advance(self, node: Tensor, tokens: Tensor, alive: Tensor) -> Step | None:
        live, last, size, mixture = self.live, self.prefixes, self.network.vocabulary, self.steering.mixture
        if not len(live):
            return None
        position = last.ids.shape[1]
        branches, prefix = (self.prefix[live] * size + self.particles.ids[live, position]).unique(return_inverse=True)
        parents = branches // size
        ids = torch.cat([last.ids[parents], branches[:, None] % size], 1)
        prefixes = Prefixes([last.prompts[parent] for parent in parents.tolist()], ids, parents)
        log_guess = self.steering.guess(prefixes) if self.steering.guess else self.log_guess[parents]
        hopeful = log_guess.isfinite()
        self.particles.log_offset[live[~hopeful[prefix]]] = -math.inf
        if not hopeful.any():
            return None
        kept = hopeful.nonzero()[:, 0]
        self.prefixes, self.log_guess = prefixes[kept], log_guess[kept]
        self.prefix = torch.zeros_like(self.prefix).index_put_((live,), (hopeful.cumsum(0) - 1).clamp(min=0)[prefix])

        rows = node[upload(parents[kept], node.device)]
        if mixture and position + 1 < mixture.tokens:
            witness = torch.zeros_like(branches).index_put_((prefix,), torch.searchsorted(self._drew, live))[kept]
            place = self.shares.device
            shares = self.shares[upload(parents[kept], place)] * self._chances[upload(witness, place), 1:]
            self.shares = shares / shares.sum(1, keepdim=True)
        else:
            rows = rows[:, :1]
        tokens = upload(ids[kept, -1].repeat_interleave(rows.shape[1]), node.device)
        step = self.inner.advance(rows.flatten(), tokens, torch.ones_like(tokens, dtype=torch.bool))
        return step and (step[0], step[1].view(len(kept), -1))

    def finish(self) -> None:
        self.inner.finish()

    def _contexts(self, bits: Tensor, prefixes: int) -> Tensor:
        """Probabilities, `(parts, prefixes, contexts, size)`. The plain context is first, and mixed into the others."""
        assert self.steering.mixture is not None
        masses = bits.exp2_()
        chances = masses.div_(masses.sum(2).sum(0)[:, None]).unflatten(1, (prefixes, -1))
        chances[:, :, 1:].lerp_(chances[:, :, :1], self.steering.mixture.mix)
        return chances

    def _shaped(self, bits: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Masses that are m·f once each prefix's is scaled, the log of that scale, and the twist's log worths."""
        (parts, prefixes, size), place, steering = bits.shape, bits.device, self.steering
        if steering.masks:
            log_scale = -bits.exp2().sum(2).sum(0).log()
            packed = upload(steering.masks(self.prefixes), place)
            barred = (packed[..., None] & upload(1 << torch.arange(8, dtype=torch.uint8), place)).flatten(1) == 0
            barred = pad(barred, (0, parts * size - barred.shape[1]), value=True)
            bits.masked_fill_(barred.view(prefixes, parts, size).transpose(0, 1), -math.inf)
            # Shifted again, so that allowed tokens keep their mass however unlikely they all are.
            top = bits.amax(2).amax(0).clamp(min=-1e30)
            masses, log_scale = bits.sub_(top[:, None]).exp2_(), log_scale + top * math.log(2)
        else:
            masses = bits.exp2_()
            log_scale = -masses.sum(2).sum(0).log()
        if not steering.twist:
            return masses, log_scale, None
        if self._kinds is None:
            self._kinds = upload(pad(steering.twist.kinds, (0, parts * size - len(steering.twist.kinds))), place)
        log_twist = upload(steering.twist.following(self.prefixes.prompts, self.prefixes.ids).float(), place)
        top = log_twist.amax(1, keepdim=True)
        log_twist = log_twist.maximum(top - 40)  # No token that the model can draw may round to nothing.
        factors = (log_twist - top).exp()
        for part, kinds in zip(masses, self._kinds.view(parts, size), strict=True):
            part.mul_(factors.gather(1, kinds.expand(prefixes, -1)))
        return masses, log_scale + top[:, 0], log_twist

    def _resample(self, log_ahead: Tensor, uniforms: Tensor) -> None:
        """Among each run's open particles, the stopped ones included."""
        assert self.run is not None
        slots, offsets = self.open.nonzero()[:, 0], self.particles.log_offset
        log_own = (self.log_ratio + log_ahead)[slots]
        moved, ancestors, log_means = resampled(log_own + offsets[slots], self.run[slots], uniforms[slots])
        for column in (*self.particles.columns(), self.log_ratio, self.prefix):
            column[slots[moved]] = column[slots[ancestors]]
        offsets[slots[moved]] = log_means - log_own[ancestors]
