"""pass@k, the number of distinct right answers, and the prompts that no sample solves."""

import math
from collections import Counter
from collections.abc import Iterable

import torch
from scipy.special import betaincinv
from torch import Tensor

from ..ebm.records import Scored
from ..ebm.target import Target
from ..maths.importance import mean
from ..scorers.calling import text_of
from .census import Census
from .statistics import Quantity
from .verdicts import Measure


def is_pass_or_fail(values: Iterable[float]) -> bool:
    """Whether a reward's distinct values are one above 0, for a right answer, and one that is not, or fewer."""
    signs = [value > 0 for value in values]
    return len(signs) == len(set(signs))


def checks(target: Target, batch: Scored) -> dict[str, Tensor]:
    """The values of all that may be a verifier, NaN where it gave none.

    The constraints together are named `""`, and so is a reward that is alone. Other rewards keep their names.
    """
    declared = target.declaration
    rewards = zip(declared.rewards, batch.rewards.T, declared.reward_weights, strict=True)
    found = {name: values for name, values, weight in rewards if weight > 0}
    if target.constrained:
        return {"": target.passes(batch).double(), **found}
    return {"": found.popitem()[1]} if found and len(declared.rewards) == 1 else found


def verifiers(target: Target, batch: Scored) -> dict[str, Tensor]:
    """Those `checks` that pass or fail each of these samples."""
    given = {name: (values, values[~values.isnan()].unique()) for name, values in checks(target, batch).items()}
    return {name: values for name, (values, seen) in given.items() if len(seen) and is_pass_or_fail(seen.tolist())}


def chance_of_any(hits: int, samples: int, k: int) -> float:
    """The chance that k of the samples, taken without replacement, hold one of the `hits`.

    For independent samples, its mean is exactly the chance that k fresh ones hold a hit (Chen et al., 2021).
    """
    return 1 - math.comb(samples - hits, k) / math.comb(samples, k)


def pass_measures(target: Target, census: Census) -> dict[Quantity, Measure]:
    """For each verifier: `pass@k` and `distinct_right@k` as k doubles, and the share of prompts left `unsolved`.

    Each is a mean over the census's trials, so its interval covers the choice of prompts too.
    """
    if not (target.required or target.declaration.rewards) or not (names := verifiers(target, census.first)):
        return {}
    batch, size, found = census.trials, census.attempts, {}
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    texts = [text_of(completion).strip() for completion in batch.completions]
    for name, values in verifiers(target, batch).items():
        scored = [index for index, row in enumerate(values.view(-1, size)) if not row.isnan().all()]
        if name not in names:
            continue
        right = (values > 0).tolist()
        answers = [Counter(texts[i] for i in range(at * size, (at + 1) * size) if right[i]) for at in scored]
        for k in ks:
            found[Quantity(f"pass@{k}", name)] = _share([chance_of_any(own.total(), size, k) for own in answers])
        for k in ks[1:]:
            counts = [sum(chance_of_any(copies, size, k) for copies in own.values()) for own in answers]
            found[Quantity(f"distinct_right@{k}", name)] = _share([count / k for count in counts], k)
        found[Quantity("unsolved", name)] = _share([float(not own) for own in answers])
    return found


def _share(values: list[float], scale: float = 1.0) -> Measure:
    """The mean of values from 0 to 1, times `scale`.

    The interval is Clopper and Pearson's, for as many coin flips as would give the same error. One more value at
    each end keeps it open when all are alike, which is usual for a large k.
    """
    value, stderr = mean(torch.tensor(values, dtype=torch.float64))
    padded = torch.tensor([*values, 0.0, 1.0], dtype=torch.float64)
    flips = len(values) * float(padded.mean() * (1 - padded.mean()) / padded.var(correction=0))
    hits, misses = flips * value, flips * (1 - value)
    low = float(betaincinv(hits, misses + 1, 0.025)) if hits > 0 else 0.0
    high = float(betaincinv(hits + 1, misses, 0.975)) if misses > 0 else 1.0
    stderr = stderr if len(values) > 1 else 0.5
    return Measure(value * scale, stderr * scale, low * scale, high * scale, len(values))
