"""Describe a corpus by its moments, and a model by how far it is from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..ebm.corpus import corpus_marks, corpus_rows
from ..ebm.drawing import draw_many
from ..ebm.population import STREAM_ROWS, Population
from ..ebm.proposal import Sampler
from ..ebm.records import Marks
from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Corpus, ScorerSpec
from ..lm.kinds import ModelSource
from ..maths.dual import Pool, solve
from ..maths.feasibility import find_conflict
from ..maths.importance import Estimate, Weighted, interval, mean


def measure_moments(corpus: Corpus, features: Mapping[str, ScorerSpec], model: ModelSource, **settings: Any) -> Table:
    """Each feature's mean over a corpus, or each label's share, with its 95% interval.

    Args:
        corpus: Texts, or a dataset with `text`, or with `prompt` and `completion`.
        features: Scorers by name.
        model: The model whose tokenizer cuts the texts.
        **settings: Other arguments of `Target`, above all `max_completion_length`.

    Returns:
        Rows of `feature`, `value`, `low`, `high` and `stderr`.
    """
    target, rows = Target(model, features=features, **settings), Table()
    for name, values in target.numbers(corpus_marks(target, corpus)).items():
        estimate = mean(values)
        low, high = interval(estimate, values)
        rows.append({"feature": name, "value": estimate.value, "low": low, "high": high, "stderr": estimate.stderr})
    return rows


@dataclass(frozen=True)
class Gap:
    """The descriptive gap: by how many nats per text p, with the corpus's moments, fits the corpus better than a.

    Attributes:
        features: Rows in greedy order, with `corpus`, `model`, `mismatch` and its `stderr`, the gap that the feature
            closes `alone`, and what it has `added` to those above it. Both are None if no sample reaches its moment.
    """

    gap: float
    stderr: float
    features: Table


def descriptive_gap(
    corpus: Corpus,
    features: Mapping[str, ScorerSpec],
    model: ModelSource,
    num_samples: int = 4096,
    seed: int = 0,
    **settings: Any,
) -> Gap:
    """Compare a model with a corpus, and rank candidate features by how much of the gap each closes.

    The arguments are those of `measure_moments`; `num_samples` is the size of the model's pool.
    """
    target = Target(model, features=features, **settings)
    marks = corpus_marks(target, corpus)
    rows = [prompt for prompt, _ in islice(corpus_rows(corpus), STREAM_ROWS)]
    prompted = any(row["prompt"] for row in rows)
    population, distinct = Population.of(target, rows if prompted else None, seed), max(1, num_samples // 128)
    prompts, sampled = population.take(distinct), population.share(distinct) < 1
    prompts = prompts * math.ceil(num_samples / len(prompts))
    pool = draw_many(target, prompts, Sampler(target.reference), seed, measuring=True)
    numbers = target.numbers(Marks.join([marks, Marks.of(pool)]))
    measured, drawn = torch.stack(list(numbers.values()), 1).split([len(marks), len(pool)])

    def closed(columns: list[int]) -> Estimate | None:
        values, goal = drawn[:, columns], measured[:, columns].mean(0).numpy()
        samples = Pool.of(values.numpy(), np.zeros(len(pool)), pool.group.numpy())
        solution = solve(samples, goal, goal)
        if not solution.interior and find_conflict(samples, goal, goal):
            return None
        lambdas = torch.from_numpy(solution.lambdas)
        # The gap is λ·μ − log Z. It is stationary in λ, so only the errors of μ and log Z reach it.
        gain, log_z = mean(measured[:, columns] @ lambdas), Weighted(values @ lambdas, pool.group, sampled).log_z()
        return Estimate(gain.value - log_z.value, float(np.hypot(gain.stderr, log_z.stderr)))

    names, table = list(numbers), Table()
    alone = {column: closed([column]) for column in range(len(names))}
    chosen: list[int] = []
    added: dict[int, float] = {}
    total, candidates = Estimate(0.0, 0.0), alone
    while reachable := {column: estimate for column, estimate in candidates.items() if estimate}:
        best = max(reachable, key=lambda column: reachable[column].value)
        added[best], total = max(reachable[best].value - total.value, 0.0), reachable[best]
        chosen.append(best)
        candidates = {column: closed([*chosen, column]) for column in reachable if column != best}
    for column in [*chosen, *(column for column in alone if column not in chosen)]:
        data, own = mean(measured[:, column]), mean(drawn[:, column], pool.group if sampled else None)
        single = alone[column]
        table.append(
            {
                "feature": names[column],
                "corpus": data.value,
                "model": own.value,
                "mismatch": own.value - data.value,
                "stderr": float(np.hypot(data.stderr, own.stderr)),
                "alone": single and single.value,
                "added": added.get(column),
            }
        )
    return Gap(total.value, total.stderr, table)
