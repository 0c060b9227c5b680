"""A proposal that asks the model for the behaviour, and still covers the ways in which it would come unasked."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..kinds import Text
from ..lm.steering import Mixture, Steering
from ..maths.groups import members
from ..maths.particles import inclusion
from .drawing import draw_many
from .fitting import provisional
from .population import Population
from .proposal import Proposal, Recipe, Sampler
from .records import Drawn
from .steered import SteeredSampler, contexts

if TYPE_CHECKING:
    from .target import Target

type Instruction = str | Callable[[Text], Text]

MAX_INSTRUCTIONS = 32
_MIXES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_ROUNDS, _PROMPTS = 2, 8


class Prompted(Recipe):
    """Draw with instructions that ask for a rare behaviour. The target and the scorers never see them.

    An instruction reaches the behaviour, but in a narrow style. So each completion follows one of several, each of its
    tokens may come from the plain prompt instead, and the plain prompt alone writes the end.

    Args:
        instructions: Each is as a `Proposal`'s prompt: a string that holds `{prompt}` or goes in front, or a function.
        mix: The chance that a token comes from the plain prompt. None chooses it on a pilot pool.
        tokens: How many tokens the instruction helps to write. None chooses it likewise.
        pilot_samples: The size of that pool, which also sets how often each instruction is used.

    Attributes:
        chosen: The `mix`, `tokens` and `shares` that were last chosen.
    """

    def __init__(
        self,
        instructions: Instruction | Sequence[Instruction],
        mix: float | None = None,
        tokens: int | None = None,
        pilot_samples: int = 512,
    ) -> None:
        listed = [instructions] if isinstance(instructions, str) or callable(instructions) else list(instructions)
        if not 1 <= len(listed) <= MAX_INSTRUCTIONS or not all(isinstance(i, str) or callable(i) for i in listed):
            raise ValueError(f"Prompted takes 1 to {MAX_INSTRUCTIONS} strings or functions, not {listed!r:.200}.")
        if mix is not None and not 0 <= mix <= 1:
            raise ValueError(f"mix={mix} is a chance, so it must lie between 0 and 1.")
        if not all(isinstance(count, int) and count >= 1 for count in (1 if tokens is None else tokens, pilot_samples)):
            raise ValueError(f"tokens={tokens} and pilot_samples={pilot_samples} must be whole numbers, at least 1.")
        self.instructions, self.mix, self.tokens, self.pilot_samples = listed, mix, tokens, pilot_samples
        self.chosen: dict[str, object] = {}

    def learn(self, target: Target, prompts: Population, seed: int) -> Sampler:
        lm, count = target.reference, len(self.instructions)
        rewritten = contexts(lm, [Proposal(prompt=instruction).rewrite for instruction in self.instructions])
        mixes = _MIXES if self.mix is None else (self.mix,)
        cap = lm.max_new_tokens
        spans = sorted({math.ceil(cap / 1.5**step) for step in range(24)}) if self.tokens is None else [self.tokens]
        mixture = Mixture(rewritten, (1 / count,) * count, mixes[len(mixes) // 3], spans[-1])
        pools: list[Drawn] = []
        asked = prompts.take(_PROMPTS)
        for stage in range(_ROUNDS * (len(mixes) * len(spans) * count > 1)):
            sampler = SteeredSampler.of(SteeredSampler(lm, steering=Steering(mixture=mixture)), target)
            each = math.ceil(self.pilot_samples / _ROUNDS / len(asked))
            pools.append(draw_many(target, asked * each, sampler, seed, "pilot", stage))
            pool = Drawn.join(pools)
            self.drawn += len(pools[-1])
            log_weights = provisional(target, pool)[1]
            if (hits := log_weights.isfinite()).any():
                mixture = _best(target, pool[hits], log_weights[hits], mixture, mixes, spans)
        self.chosen = {"mix": mixture.mix, "tokens": mixture.tokens, "shares": list(mixture.shares)}
        return SteeredSampler(lm, steering=Steering(mixture=mixture))


def _best(
    target: Target, pool: Drawn, log_weights: Tensor, start: Mixture, mixes: Sequence[float], spans: Sequence[int]
) -> Mixture:
    """The settings under which p's samples are likeliest. One pass per instruction gives log q for all of them."""
    lm, count = target.reference, len(start.shares)
    weights = torch.zeros(len(pool), dtype=torch.float64)
    for rows in members(pool.group):  # Capped, or a single sample would decide.
        weights[rows] = inclusion(log_weights[rows], math.isqrt(len(rows)))
    contexts_of = [start.contexts(prompt) for prompt in pool.prompts]
    instructed = [lm.world.score(lm, [own[k] for own in contexts_of], pool.ids, pool.lengths) for k in range(count)]
    ratios, found = (torch.stack(instructed) - pool.log_a).double().clamp(max=80).exp(), []
    for mix, span in product(mixes, spans):
        log_ratios = (mix + (1 - mix) * ratios[..., :span]).log().sum(2).T
        shares = torch.full((count,), 1 / count, dtype=torch.float64)
        for _ in range(20):  # Expectation-maximisation, with a tenth kept even for what the pilot has missed.
            shares = 0.9 * weights @ (log_ratios + shares.log()).softmax(1) / weights.sum() + 0.1 / count
        found.append((float(weights @ (log_ratios + shares.log()).logsumexp(1)), mix, span, tuple(shares.tolist())))
    _, mix, span, best = max(found)
    return Mixture(start.contexts, best, mix, span)
