"""Draw scored samples for a target, sharing the work among the processes that hold the proposal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from tqdm.auto import tqdm

from ..lm.prompts import Prompt
from ..lm.steering import Steered
from ..maths.groups import index_of, members
from .proposal import Sampler
from .records import Completions, Drawn

if TYPE_CHECKING:
    from .target import Target

BLOCK = 2048


def draw(target: Target, prompts: list[Prompt], sampler: Sampler, *seed: object, measuring: bool = False) -> Drawn:
    """One sample per entry of `prompts`, from all processes. A sample that fails a constraint has a log a of 0.

    For `measuring`, those too have their log a, and each prompt's uniforms are a Latin hypercube. Every sample is still
    exact, and means are less noisy than their standard errors say, but the samples are no longer independent.
    """
    reference, world = target.reference, sampler.lm.world
    sampler = sampler.for_batch(len(prompts), *seed)
    rows, uniforms = world.share(len(prompts)), reference.uniforms(len(prompts), *seed)
    if measuring:
        ranks = reference.uniforms(len(prompts), *seed, "strata")
        for own in members(index_of(prompt.key for prompt in prompts)[0]):
            uniforms[own] = (ranks[own].argsort(0) + uniforms[own]) / len(own)

    def work() -> Drawn | None:
        if not prompts[rows]:
            return None
        decoded = sampler.sample(prompts[rows], uniforms[rows])
        batch = target.with_scores(Completions(prompts[rows], decoded.ids, decoded.lengths))
        log_a = decoded.log_probs
        if isinstance(decoded, Steered) and sampler.lm is reference:
            log_a = decoded.log_model
        elif not sampler.draws_from(reference):
            weighed, log_a = target.passes(batch) | measuring, torch.zeros(batch.ids.shape)
            log_a[weighed] = reference.score(*batch[weighed].sequences)
        return Drawn(**batch.columns(), log_q=decoded.log_probs, log_a=log_a)

    return Drawn.join(world.run_models(work))


def blocks(
    target: Target, prompts: list[Prompt], sampler: Sampler, *seed: object, first: int = 0, measuring: bool = False
) -> Iterator[Drawn]:
    """`draw`, a block at a time. Each block's seed ends with its first sample's number, counted from `first`."""
    for start in range(0, len(prompts), BLOCK):
        yield draw(target, prompts[start : start + BLOCK], sampler, *seed, first + start, measuring=measuring)


def draw_many(
    target: Target, prompts: list[Prompt], sampler: Sampler, *seed: object, first: int = 0, measuring: bool = False
) -> Drawn:
    """All of `blocks`, with progress."""
    parts = []
    with tqdm(desc="Sampling", total=len(prompts), delay=5, leave=False, disable=sampler.lm.world.rank > 0) as bar:
        for part in blocks(target, prompts, sampler, *seed, first=first, measuring=measuring):
            parts.append(part)
            bar.update(len(part))
    return Drawn.join(parts)
