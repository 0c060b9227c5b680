"""Measure any model, or several side by side."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..ebm.drawing import draw_many
from ..ebm.proposal import Sampler, sibling
from ..ebm.tables import Table
from ..ebm.target import Target
from .evaluation import PER_PROMPT, Evaluation, describe_samples, evaluate, spread_over


def audit(
    models: Any,
    features: Mapping[str, Any] | None = None,
    prompts: Any = None,
    *,
    target: Target | None = None,
    group_by: str | None = None,
    num_samples: int = 1024,
    tolerance: float = 0.0,
    seed: int = 0,
    **settings: Any,
) -> Table:
    """Each feature's moment with its 95% interval. Given a target, also KL(p‖π), KL(π‖a), TVD and ESS.

    Args:
        models: A model or its name, a list of them, or a dict of them by label.
        features: Scorers by name. A target brings its own.
        prompts: Strings, chats, rows or a dataset. None means unconditional generation.
        target: A fitted target. The models must share its vocabulary.
        group_by: `"prompt"` or a column, to also measure each group. A target uses its `moments_by`.
        num_samples: Completions per model.
        tolerance: How far an interval may miss its goal and still count as `met`.
        seed: Fixes the samples.
        **settings: Without a target, any other arguments of `Target`: `moments` to check, `max_completion_length`,
            `temperature`, `processing_class` and so on.

    Returns:
        Rows of `model`, `quantity`, `feature`, `group`, `value`, `low`, `high`, `stderr`, `goal` and `met`.
    """
    if target is not None and (features or group_by or settings):
        raise ValueError("A target fixes the features, the groups and the sampling settings. Pass it or them.")
    if target is None and not (features or settings.get("reward_funcs") or settings.get("constraints")):
        raise ValueError("There is nothing to measure. Pass features or a target.")
    if num_samples < 2:
        raise ValueError(f"num_samples={num_samples} is too few for an interval.")
    declared = {"features": features, "moments_by": group_by, **settings}
    found = _evaluations(_labelled(models), target, declared, prompts, num_samples, seed)
    return Table({"model": label, **row} for label, evaluation in found for row in evaluation.table(tolerance))


def _evaluations(
    models: Mapping[str, Any], target: Target | None, declared: dict, dataset: Any, samples: int, seed: int
) -> Iterator[tuple[str, Evaluation]]:
    """One model is loaded at a time."""
    if target is None:
        for label, model in models.items():
            own = Target(model, **declared)
            prompts, sampled = spread_over(own, dataset, samples, samples, seed)
            yield (
                label,
                describe_samples(own, draw_many(own, prompts, Sampler(own.reference), seed, measuring=True), sampled),
            )
        return
    target.require_fit()
    prompts, sampled = spread_over(target, dataset, samples, samples // PER_PROMPT, seed)
    base = draw_many(target, prompts, Sampler(target.reference), seed, "base", measuring=True)
    for label, model in models.items():
        yield label, evaluate(target, sibling(model, target.reference), base, sampled, seed)


def _labelled(models: Any) -> Mapping[str, Any]:
    if isinstance(models, Mapping):
        return models
    labelled: dict[str, Any] = {}
    for model in models if isinstance(models, list | tuple) else [models]:
        name = model.config._name_or_path or "model" if hasattr(model, "config") else str(model)
        labelled[f"{name} ({len(labelled) + 1})" if name in labelled else name] = model
    return labelled
