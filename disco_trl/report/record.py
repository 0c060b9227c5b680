"""Everything that a report shows, as plain data."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..ebm.describing import declared_rows, titles
from ..kinds import Record
from ..maths.groups import members
from ..maths.qrs import WeightPool
from ..measuring.evaluation import Evaluation
from ..measuring.statistics import Quantity
from ..measuring.verdicts import overall
from ..scorers.calling import text_of
from ..training.trainer import DistributionalTrainer

FORMAT_VERSION = 2
_SHOWN, _RATES = 8, (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1.0)


def run_record(
    trainer: DistributionalTrainer, tolerance: float | None = None, max_samples: int | None = None
) -> Record:
    """The trainer's evaluation beside its base model's, its logs, QRS's trade-off and a few samples."""
    if trainer.evaluated_at != trainer.state.global_step:
        trainer.evaluate()
    assert trainer.evaluation is not None
    trainer.evaluation = after = trainer.evaluation.decided(tolerance, max_samples)
    assert after.base is not None
    results = after.comparison(tolerance)
    return {
        "format_version": FORMAT_VERSION,
        "name": Path(trainer.args.output_dir).absolute().name,
        "steps": trainer.state.global_step,
        "count": len(after.census),
        "trusted": bool(after.figures["trusted"]),
        "outcome": after.verdict(tolerance),
        "verdict": _verdict(results, tolerance, after.target.required) + _cut_off(after),
        "results": results,
        "goals": {name: list(map(_finite, goal)) for name, goal in after.goals.items()},
        "history": [entry for entry in trainer.state.log_history if "loss" in entry],
        "tradeoff": _tradeoff(after),
        "features": list(after.target.declaration.features),
        "declared": declared_rows(after.target.declaration, after.target.beta),
        "titles": titles(after.target.declaration),
        "shares": _shares(after.base, after),
        "samples": {"Before": _samples(after.base), "After": _samples(after)},
    }


def _shares(before: Evaluation, after: Evaluation) -> dict[str, list[Record]]:
    """By label feature, each label's `wanted` range, and its share `before` and `after` with their intervals."""
    found: dict[str, dict[str, Record]] = {}
    for when, evaluation in (("after", after), ("before", before)):
        for name, rows in evaluation.shares().items():
            for row in rows:
                wanted = row["wanted"] and np.clip(row["wanted"], 0, 1).tolist()
                unseen = {"label": row["label"], "wanted": wanted, "before": [0.0] * 3, "after": [0.0] * 3}
                own = found.setdefault(name, {}).setdefault(row["label"], unseen)
                own[when] = [row["value"], row["low"], row["high"]]
    return {name: list(rows.values()) for name, rows in found.items()}


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None


def migrated(record: Record) -> Record:
    """A stored record in today's format. One of format 1 keeps the verdicts that it was given."""
    if record["format_version"] > FORMAT_VERSION:
        raise NotImplementedError(f"The run's record has format {record['format_version']}. Upgrade disco_trl.")
    if record["format_version"] == 1:
        for row in record["results"]:
            row["verdict"] = {True: "met", False: "missed", None: None}[row["met"]]
        record["outcome"] = overall(row["verdict"] for row in record["results"])
    return {"declared": [], "titles": {}, "shares": {}, **record}


def _verdict(results: list[dict], tolerance: float | None, required: Collection[str]) -> str:
    judged = [row for row in results if row["verdict"]]
    if not judged:
        reward = next(row for row in results if row["quantity"] == "reward")
        return f"No moment was declared. The mean reward went from {reward['before']:.3g} to {reward['after']:.3g}."
    outcome = overall(row["verdict"] for row in judged)
    if outcome == "met":
        within = "a tenth of a deviation" if tolerance is None else f"{tolerance:g}"
        return f"The target was met: every moment's whole interval is within {within} of its goal."
    rows = [row for row in judged if row["verdict"] == outcome]
    row, count = rows[0], f"{len(rows)} of {len(judged)} goals"
    where = f" for {row['group']!r}" if row["group"] is not None else ""
    found = f"{row['feature']!r}{where} is {row['after']:.3g} ({row['after_low']:.3g} to {row['after_high']:.3g})"
    found += f", and its goal is {row['goal']}."
    if outcome == "inconclusive":
        return f"The result is inconclusive: {count} are undecided. {found} Allow more samples, or a wider tolerance."
    advice = "Train for more steps, or sample from the target."
    if row["feature"] in required:
        advice = "A policy never meets a constraint always: set constraint_rate, or sample from the target."
    return f"The target was not met: {count} were missed. {found} {advice}"


def _cut_off(evaluation: Evaluation) -> str:
    share = evaluation.measures[Quantity("truncated")].value
    return f" {share:.0%} of completions were cut off at the length cap, and are unmeasured beyond it." * (
        share >= 0.01
    )


def _tradeoff(evaluation: Evaluation) -> list[dict[str, float]]:
    """QRS with the policy as proposal, averaged over prompts, from the samples that evaluation drew."""
    log_weights, curves = evaluation.target.log_weights(evaluation.census.panel.samples), []
    for rows in members(evaluation.census.panel.slot)[:64]:
        if log_weights[rows].isfinite().sum() >= 8:
            pool = WeightPool(log_weights[rows].numpy())
            curve = pool.curve(np.array([pool.kappa_for_acceptance(rate) for rate in _RATES]), resamples=100)
            curves.append(np.concatenate([curve.estimates["acceptance_rate"][:1], curve.estimates["tvd"]]))
    points = np.mean(curves, axis=0).T.tolist() if curves else []
    return [dict(zip(("acceptance_rate", "tvd", "low", "high"), point, strict=True)) for point in points]


def _samples(evaluation: Evaluation) -> list[Record]:
    shown = evaluation.samples.spaced(_SHOWN)
    scores = evaluation.target.readable(shown)
    return [
        {"prompt": text_of(prompt.asked), "completion": text_of(completion), "features": list(values.values())}
        for prompt, completion, values in zip(shown.prompts, shown.completions, scores, strict=True)
    ]
