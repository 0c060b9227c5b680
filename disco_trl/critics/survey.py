"""What critics take from the reference's pass over a batch, and the next-token distribution that a twist gives."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..devices import upload, workplace
from ..ebm.records import Completions, Rows
from ..lm.model import LanguageModel
from ..lm.scoring import Chunk
from .base import SKETCH, Critic

# The draws that stand for all the tokens that a twist does not watch.
DRAWS = 96


@dataclass(frozen=True, eq=False)
class Survey(Rows):
    """The reference's reading of each token. It is on the GPU, if there is one with room.

    Attributes:
        log_a: `(samples, tokens)`.
        states: A sketch of the state before the token, `(samples, tokens, SKETCH)`.
        options: Tokens that could have come in its place, `(samples, tokens, options)`. There may be none.
        chances: The share of a's next-token distribution that each option stands for.
    """

    log_a: Tensor
    states: Tensor
    options: Tensor
    chances: Tensor


@dataclass(frozen=True, eq=False)
class TwistValues(Rows):
    """In float64, `(samples, tokens)`.

    Attributes:
        before: V = log Σ a·e^Q over all tokens, before each token.
        drawn: Q of the token that was drawn.
    """

    before: Tensor
    drawn: Tensor


def survey(reference: LanguageModel, batch: Completions, watch: tuple[Tensor, Tensor] | None = None) -> Survey:
    """`watch` is some tokens, and a uniform number for each position. The options are those and `DRAWS` others."""
    shape, count = batch.ids.shape, 0 if watch is None else len(watch[0]) + DRAWS
    place = workplace() if 8 * shape.numel() * (SKETCH + count) <= reference.memory.spare else torch.device("cpu")
    log_a, sketches = torch.zeros(shape, device=place), torch.zeros(*shape, SKETCH, device=place)
    chances = torch.zeros(*shape, count, device=place)
    options = torch.zeros_like(chances, dtype=torch.int32)

    def read(chunk: Chunk, states: Tensor, node: Tensor) -> None:
        head, tokens = reference.head, batch.ids[chunk.at]
        at = tuple(upload(index, place) for index in chunk.at)
        sketches[at] = _sketched(states).to(place)[upload(node, place)]
        if watch is None:
            log_a[at] = head.log_probs(states, node, tokens).to(log_a)
        else:
            found = head.options(states, node, tokens, watch[0], watch[1][chunk.at].float(), DRAWS)
            for whole, part in zip((log_a, options, chances), found, strict=True):
                whole[at] = part.to(whole)

    reference.visit(*batch.sequences, read)
    return Survey(log_a, sketches, options, chances)


def twisted(critic: Critic, batch: Completions, seen: Survey) -> tuple[Tensor, TwistValues]:
    """Each option's probability under p̂ ∝ a·e^Q, and the twist's values. Without options, the values are 0."""
    if not seen.options.shape[2]:
        zeros = torch.zeros(batch.ids.shape, dtype=torch.float64)
        return seen.chances, TwistValues(zeros, zeros)
    drawn = upload(batch.ids[..., None].int(), seen.options.device)
    q = critic.twist(batch, seen.states, torch.cat([seen.options, drawn], 2))
    masses = seen.chances.log() + q[..., :-1]
    before = masses.logsumexp(2).masked_fill(upload(~batch.mask, q.device), 0)
    values = torch.stack([before, q[..., -1]]).cpu().double() + (critic.level or 0.0)
    return masses.sub_(before[..., None]).exp_(), TwistValues(*values)


def _sketched(states: Tensor) -> Tensor:
    """A fixed random projection. A few coordinates of a transformer's state are huge, and would drown the rest."""
    squashed = (states.float() / states.float().abs().mean(1, keepdim=True).clamp(min=1e-12)).tanh()
    return (squashed @ _projection(states.shape[1], states.device)).float()


@cache
def _projection(width: int, device: torch.device) -> Tensor:
    return (torch.randn(width, SKETCH, generator=torch.Generator().manual_seed(0)) / math.sqrt(width)).to(device)
