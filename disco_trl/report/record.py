"""Everything that a report shows, as plain data."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ..maths.groups import members
from ..maths.qrs import WeightPool
from ..measuring.evaluation import Evaluation
from ..scorers.calling import text_of

FORMAT_VERSION = 1
_SHOWN, _RATES = 8, (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1.0)


def run_record(trainer: Any, tolerance: float = 0.02) -> dict[str, Any]:
    """The trainer's evaluation beside its base model's, its logs, QRS's trade-off and a few samples."""
    if trainer.evaluated_at != trainer.state.global_step:
        trainer.evaluate()
    after: Evaluation = trainer.evaluation
    assert after.base is not None
    results = after.comparison(tolerance)
    return {
        "format_version": FORMAT_VERSION,
        "name": Path(trainer.args.output_dir).absolute().name,
        "steps": trainer.state.global_step,
        "count": len(after.samples),
        "trusted": bool(after.figures["trusted"]),
        "verdict": _verdict(results, tolerance, after.target.required),
        "results": results,
        "goals": {name: list(map(_finite, goal)) for name, goal in after.goals.items()},
        "history": [entry for entry in trainer.state.log_history if "loss" in entry],
        "tradeoff": _tradeoff(after),
        "features": list(after.target.declaration.features),
        "samples": {"Before": _samples(after.base), "After": _samples(after)},
    }


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None


def _verdict(results: list[dict], tolerance: float, required: Collection[str]) -> str:
    judged = [row for row in results if row["met"] is not None]
    missed = [row for row in judged if not row["met"]]
    if not judged:
        reward = next(row for row in results if row["quantity"] == "reward")
        return f"No moment was declared. The mean reward went from {reward['before']:.3g} to {reward['after']:.3g}."
    if not missed:
        return f"The target was met: every goal is within {tolerance:g} of its measured interval."
    row = missed[0]
    where = f" for {row['group']!r}" if row["group"] is not None else ""
    advice = "Train for more steps, or sample from the target."
    if row["feature"] in required:
        advice = "A policy never meets a constraint always: set constraint_rate, or sample from the target."
    return (
        f"The target was not met: {len(missed)} of {len(judged)} goals were missed. "
        f"{row['feature']!r}{where} is {row['after']:.3g}, and its goal is {row['goal']}. {advice}"
    )


def _tradeoff(evaluation: Evaluation) -> list[dict[str, float]]:
    """QRS with the policy as proposal, averaged over prompts, from the samples that evaluation drew."""
    log_weights, curves = evaluation.target.log_weights(evaluation.samples), []
    for rows in members(evaluation.samples.group)[:64]:
        if log_weights[rows].isfinite().sum() >= 8:
            pool = WeightPool(log_weights[rows].numpy())
            curve = pool.curve(np.array([pool.kappa_for_acceptance(rate) for rate in _RATES]), resamples=100)
            curves.append(np.concatenate([curve.estimates["acceptance_rate"][:1], curve.estimates["tvd"]]))
    points = np.mean(curves, axis=0).T.tolist() if curves else []
    return [dict(zip(("acceptance_rate", "tvd", "low", "high"), point, strict=True)) for point in points]


def _samples(evaluation: Evaluation) -> list[dict[str, Any]]:
    shown = evaluation.samples.spaced(_SHOWN)
    return [
        {"prompt": text_of(prompt.asked), "completion": text_of(completion), "features": values}
        for prompt, completion, values in zip(shown.prompts, shown.completions, shown.features.tolist(), strict=True)
    ]
