"""What the user declared, checked and in one form: features, moments, constraints and rewards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from .._trl import get_callable_name
from ..kinds import Constraints, Moment, ScorerFunction, ScorerSpec
from ..lm.kinds import Rewards, TokenizerSource
from ..scorers import RewardModel, from_dict
from ..scorers.base import suggestion

MAX_FEATURES = 1000


@dataclass(frozen=True)
class Declaration:
    """Constraints given as callables are features too. A moment is a range, with infinities for open sides."""

    features: dict[str, ScorerFunction]
    moments: dict[str, tuple[float, float]]
    constraints: list[str]
    moments_by: str | None
    rewards: dict[str, ScorerFunction]
    reward_weights: list[float]

    def column(self, name: str) -> int:
        return list(self.features).index(name)


def declare(
    features: Mapping[str, ScorerSpec] | None = None,
    moments: Mapping[str, Moment] | None = None,
    constraints: Constraints = None,
    moments_by: str | None = None,
    reward_funcs: Rewards = None,
    reward_weights: Sequence[float] | None = None,
    reward_processing_classes: TokenizerSource | Sequence[TokenizerSource] = None,
    token: str | None = None,
) -> Declaration:
    for argument, value in (("features", features), ("moments", moments)):
        if not isinstance(value, Mapping | None):
            raise TypeError(f"{argument} must be a dict by feature name, not {value!r}.")
    if len(features or {}) > MAX_FEATURES:
        raise ValueError(f"There are {len(features or {})} features; the limit is {MAX_FEATURES}.")
    scorers = {name: _scorer(name, scorer) for name, scorer in (features or {}).items()}
    names = []
    for constraint in _listed(constraints):
        if not isinstance(constraint, str):
            constraint = _add(scorers, _scorer("constraint", constraint))
        names.append(constraint)
    for role, used in (("constraints", names), ("moments", moments or {})):
        for name in used:
            if name not in scorers:
                raise ValueError(f"{role} names {name!r}, which is not in features. {suggestion(name, scorers)}")
    ranges = {name: _range(name, moment) for name, moment in (moments or {}).items()}
    for name in names:
        if name in ranges and not ranges[name][0] <= 1 <= ranges[name][1]:
            raise ValueError(f"{name!r} is a constraint, so its mean is 1 and cannot be {describe(*ranges[name])}.")
    if moments_by is not None and not isinstance(moments_by, str):
        raise TypeError(f"moments_by is None, 'prompt' or a column name, not {moments_by!r}.")

    rewards = named_rewards(reward_funcs, reward_processing_classes, token)
    weights = [1.0] * len(rewards) if reward_weights is None else [float(weight) for weight in reward_weights]
    if len(weights) != len(rewards) or not all(map(math.isfinite, weights)):
        raise ValueError(f"reward_weights={reward_weights} needs one finite number for each of {len(rewards)} rewards.")
    return Declaration(scorers, ranges, list(dict.fromkeys(names)), moments_by, rewards, weights)


def describe(low: float, high: float) -> str:
    """A moment in words."""
    if low == high:
        return f"{low:.4g}"
    if math.isinf(low) or math.isinf(high):
        return f"at most {high:.4g}" if math.isinf(low) else f"at least {low:.4g}"
    return f"{low:.4g} to {high:.4g}"


def _listed(value: object) -> list:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _scorer(name: object, scorer: object) -> ScorerFunction:
    if not isinstance(name, str):
        raise TypeError(f"A feature's name must be a string, not {name!r}.")
    if isinstance(scorer, Mapping):
        return from_dict(scorer)
    if isinstance(scorer, type):
        raise TypeError(f"{name!r} is the class {scorer.__name__}. Pass an instance: {scorer.__name__}(...).")
    if not callable(scorer):
        raise TypeError(f"{name!r} must be a scorer, such as scorers.Keywords([...]), not {scorer!r}.")
    return scorer


def _add(scorers: dict[str, ScorerFunction], scorer: ScorerFunction, stem: str | None = None) -> str:
    name = stem = stem or get_callable_name(scorer).strip("<>")
    while name in scorers:
        name = f"{stem}_{len(scorers) + 1}" if name == stem else f"{name}_"
    scorers[name] = scorer
    return name


def named_rewards(
    reward_funcs: Rewards, processing_classes: TokenizerSource | Sequence[TokenizerSource], token: str | None = None
) -> dict[str, ScorerFunction]:
    if isinstance(reward_funcs, Mapping) and not isinstance(reward_funcs.get("type"), str):
        return {name: _scorer(name, scorer) for name, scorer in reward_funcs.items()}
    functions = _listed(reward_funcs)
    tokenizers = _listed(processing_classes) or [None] * len(functions)
    if len(tokenizers) != len(functions):
        raise ValueError(f"There are {len(functions)} reward_funcs but {len(tokenizers)} reward_processing_classes.")
    rewards: dict[str, ScorerFunction] = {}
    for function, tokenizer in zip(functions, tokenizers, strict=True):
        function = str(function) if isinstance(function, Path) else function
        if isinstance(function, str) or hasattr(function, "config") and hasattr(function, "forward"):
            path = function if isinstance(function, str) else function.config._name_or_path
            _add(rewards, RewardModel(function, tokenizer, token=token), path.rstrip("/").split("/")[-1])
        else:
            _add(rewards, _scorer("reward", function))
    return rewards


def _range(name: str, moment: object) -> tuple[float, float]:
    sides: list = list(moment) if isinstance(moment, list | tuple) else [moment, moment]
    given = [side for side in sides if side is not None]
    if len(sides) != 2 or not given or not all(isinstance(side, Real) and side == side for side in given):
        raise ValueError(f"The moment of {name!r} is a number or (low, high), with None for an open side: {moment!r}.")
    low, high = -math.inf if sides[0] is None else float(sides[0]), math.inf if sides[1] is None else float(sides[1])
    if low > high or low == math.inf or high == -math.inf:
        raise ValueError(f"No mean of {name!r} is at least {low} and at most {high}.")
    return low, high
