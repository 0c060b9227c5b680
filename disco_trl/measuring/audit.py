"""Measure any model, or several side by side."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..ebm.population import Population
from ..ebm.proposal import AnyProposal, sibling
from ..ebm.tables import Table
from ..ebm.target import Target
from ..kinds import Fields, Prompts, ScorerSpec
from ..lm.kinds import ModelSource
from ..lm.served import ServedModel
from ..scorers.base import suggestion
from ..served import Served
from .census import PER_PROMPT, Census
from .evaluation import Evaluation
from .rare import probability


def audit(
    models: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource],
    features: Mapping[str, ScorerSpec] | None = None,
    prompts: Prompts = None,
    *,
    target: Target | None = None,
    group_by: str | None = None,
    rare: str | Sequence[str] | Mapping[str, AnyProposal] = (),
    num_samples: int = 1024,
    max_samples: int | None = None,
    max_pass_k: int = PER_PROMPT,
    tolerance: float | None = None,
    seed: int = 0,
    model_init_kwargs: Fields | None = None,
    **settings: Any,
) -> Table:
    """Each feature's moment with its 95% interval. Given a target, also KL(p‖π), KL(π‖a), TVD and ESS.

    Args:
        models: A model, its name or a `Served`, a list of them, or a dict of them by label.
        features: Scorers by name. A target brings its own.
        prompts: Strings, chats, rows or a dataset. None means unconditional generation.
        target: A fitted target. The models must share its vocabulary. A `Served` gets no divergences.
        group_by: `"prompt"` or a column, to also measure each group. A target uses its `moments_by`.
        rare: Binary features that may be too rare for plain samples. Each gets a `probability` row, from particles
            that are steered toward it. A dict gives each its proposal, such as a `Prompted`.
        num_samples: Completions per model. More are drawn while a goal's verdict is open.
        max_samples: Where that stops. None means 16 times `num_samples`, or 4 times for each group.
        max_pass_k: With constraints or a pass-or-fail reward: the samples of a prompt behind pass@k, and its largest k.
        tolerance: How far from a goal its whole interval may be. None means a tenth of the feature's deviation.
        seed: Fixes the samples.
        model_init_kwargs: For `from_pretrained`, for each model that is a name. They add to a target's own.
        **settings: Without a target, any other arguments of `Target`: `moments` to check, `max_completion_length`,
            `temperature`, `processing_class` and so on.

    Returns:
        Rows of `model`, `quantity`, `feature`, `group`, `value`, `low`, `high`, `stderr`, `goal`, `verdict` and `met`.
        A verdict is `"met"`, `"missed"` or `"inconclusive"`, and `met` says whether it is the first.
    """
    if target is not None and (features or group_by or settings):
        raise ValueError("A target fixes the features, the groups and the sampling settings. Pass it or them.")
    scorers = features, settings.get("reward_funcs"), settings.get("constraints")
    if target is None and not any(callable(given) or given for given in scorers):  # A scorer has no truth value.
        raise ValueError("There is nothing to measure. Pass features or a target.")
    if num_samples < 2:
        raise ValueError(f"num_samples={num_samples} is too few for an interval.")
    if max_pass_k < 1:
        raise ValueError(f"max_pass_k={max_pass_k} must be at least 1.")
    proposals = rare if isinstance(rare, Mapping) else dict.fromkeys([rare] if isinstance(rare, str) else rare)
    known = target.declaration.features if target else features or {}
    for name in proposals.keys() - known.keys():
        raise ValueError(f"rare names {name!r}, which is not in features. {suggestion(name, known)}")
    if proposals and any(isinstance(model, Served) for model in _labelled(models).values()):
        raise ValueError("rare steers the model token by token, which a Served model does not allow.")
    declared = {"features": features, "moments_by": group_by, **settings}
    found = _evaluations(_labelled(models), target, declared, prompts, num_samples, max_pass_k, seed, model_init_kwargs)
    table, most = Table(), max_samples or 16 * num_samples
    for label, evaluation in found:
        rows = evaluation.decided(tolerance, max_samples).table(tolerance)
        rows += [probability(evaluation.census, name, proposal, most, seed) for name, proposal in proposals.items()]
        table += [{"model": label, **row} for row in rows]
    return table


def _evaluations(
    models: Mapping[str, ModelSource],
    target: Target | None,
    declared: dict,
    prompts: Prompts,
    samples: int,
    attempts: int,
    seed: int,
    init_kwargs: Fields | None,
) -> Iterator[tuple[str, Evaluation]]:
    """One model is loaded at a time."""
    take = partial(Census.take, attempts=attempts)

    def alone(own: Target) -> Evaluation:
        return Evaluation.of(own, take(Population.of(own, prompts, seed), own.reference, samples, seed))

    if target is None:
        for label, model in models.items():
            own = Target(model, model_init_kwargs=init_kwargs if isinstance(model, str | Path) else None, **declared)
            yield label, alone(own)
        return
    if not target.declaration.moment_columns:  # Rows that bring their goals are fitted as they are met.
        target.require_fit()
    population, base, lm = Population.of(target, prompts, seed), None, target.reference
    for label, model in models.items():
        if isinstance(model, Served):
            own = copy.copy(target)
            own.reference = ServedModel(model, lm.max_new_tokens, lm.temperature, None, None, lm.chat_template_kwargs)
            yield label, alone(own)
            continue
        census = take(population, sibling(model, target.reference, init_kwargs), samples, seed, "policy")
        base = base or take(population, lm, samples, seed, "base")
        yield label, Evaluation.against(target, census, base)


def _labelled(models: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]) -> Mapping[str, ModelSource]:
    if isinstance(models, Mapping):
        return models
    labelled: dict[str, ModelSource] = {}
    for model in models if isinstance(models, list | tuple) else [models]:
        name = model.config._name_or_path or "model" if hasattr(model, "config") else str(model)
        labelled[f"{name} ({len(labelled) + 1})" if name in labelled else name] = model
    return labelled
