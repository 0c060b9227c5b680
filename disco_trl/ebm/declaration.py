"""What the user declared, checked and in one form: features, moments, constraints and rewards."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path

from .._trl import get_callable_name
from ..kinds import Constraints, Fields, GoalColumns, Moment, ScorerFunction, ScorerSpec
from ..lm.kinds import Rewards, TokenizerSource
from ..scorers import RewardModel, from_dict
from ..scorers.base import suggestion
from .goals import Range, Shares, is_whole, plain, read_goal
from .labels import indicator

MAX_FEATURES = 1000


@dataclass(frozen=True)
class Declaration:
    """Constraints given as callables are features too.

    Attributes:
        goals: By feature, a range for its mean, with infinities for open sides, or such a range for each label's share.
        moment_columns: The features whose goals each row brings. `for_row` moves them into `goals`.
        row_goals: A digest of the goals that a row brought, by which a fit is known to be for them.
    """

    features: dict[str, ScorerFunction]
    goals: dict[str, Range | Shares]
    constraints: list[str]
    moments_by: str | None
    rewards: dict[str, ScorerFunction]
    reward_weights: list[float]
    moment_columns: dict[str, str | dict[str, str]] = field(default_factory=dict)
    row_goals: str = ""

    @cached_property
    def shares(self) -> dict[str, Shares]:
        return {name: goal for name, goal in self.goals.items() if isinstance(goal, dict)}

    @cached_property
    def closed(self) -> list[str]:
        """The label features whose shares sum to 1, so that any other label is forbidden."""
        return [name for name, shares in self.shares.items() if is_whole(shares)]

    @cached_property
    def indicators(self) -> dict[str, tuple[str, str]]:
        """The feature and the label behind each share's name."""
        return {indicator(name, label): (name, label) for name, shares in self.shares.items() for label in shares}

    @cached_property
    def moments(self) -> dict[str, Range]:
        """Every goal as the range of a mean: a feature's, or an indicator's such as `face=3`."""
        found: dict[str, Range] = {}
        for name, goal in self.goals.items():
            if isinstance(goal, dict):
                found |= {indicator(name, label): share for label, share in goal.items()}
            else:
                found[name] = goal
        return found

    @property
    def has_goals(self) -> bool:
        return bool(self.goals or self.moment_columns)

    @cached_property
    def goal_columns(self) -> list[str]:
        """The dataset columns that rows' goals are read from."""
        return goal_columns(self.moment_columns)

    def column(self, name: str) -> int:
        """Of a feature, or of an indicator's feature."""
        return list(self.features).index(self.indicators.get(name, (name,))[0])

    def for_row(self, row: Fields, where: str) -> Declaration:
        """With this row's goals in place of `moment_columns`. `where` names the row in errors."""
        for column in self.goal_columns:
            if column not in row:
                raise ValueError(f"moment_columns names {column!r}, which {where} lacks. {suggestion(column, row)}")
            if row[column] is None or str(row[column]).strip() in ("", "nan"):
                raise ValueError(f"Column {column!r} of {where} is empty. Fill it in, with 0 for no share.")
        own = {}
        for name, source in self.moment_columns.items():
            if isinstance(source, str):
                own[name] = read_goal(f"Column {source!r} of {where}", row[source], self.features[name], row)
            else:
                cells = {label: row[column] for label, column in source.items()}
                own[name] = read_goal(f"The goal of {name!r} in {where}", cells, self.features[name], row)
        exact = json.dumps({name: plain(goal) for name, goal in own.items()}, sort_keys=True)
        digest = blake2b(exact.encode(), digest_size=8).hexdigest()
        return replace(self, goals={**self.goals, **own}, moment_columns={}, row_goals=digest)


def declare(
    features: Mapping[str, ScorerSpec] | None = None,
    moments: Mapping[str, Moment] | None = None,
    constraints: Constraints = None,
    moments_by: str | None = None,
    reward_funcs: Rewards = None,
    reward_weights: Sequence[float] | None = None,
    reward_processing_classes: TokenizerSource | Sequence[TokenizerSource] = None,
    token: str | None = None,
    moment_columns: Mapping[str, GoalColumns] | None = None,
) -> Declaration:
    for argument, value in (("features", features), ("moments", moments), ("moment_columns", moment_columns)):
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
    for role, used in (("constraints", names), ("moments", moments or {}), ("moment_columns", moment_columns or {})):
        for name in used:
            if name not in scorers:
                raise ValueError(f"{role} names {name!r}, which is not in features. {suggestion(name, scorers)}")
    goals = {name: read_goal(f"The moment of {name!r}", goal, scorers[name]) for name, goal in (moments or {}).items()}
    for name in names:
        if isinstance(goal := goals.get(name, (1, 1)), dict) or name in (moment_columns or {}):
            raise ValueError(f"{name!r} is a constraint, so it is always 1 and can have no shares or goals by row.")
        if not goal[0] <= 1 <= goal[1]:
            raise ValueError(f"{name!r} is a constraint, so its mean is 1 and cannot be {describe(*goal)}.")
    if moments_by is not None and not isinstance(moments_by, str):
        raise TypeError(f"moments_by is None, 'prompt' or a column name, not {moments_by!r}.")
    columns = {name: _goal_source(name, source) for name, source in (moment_columns or {}).items()}
    for name in goals.keys() & columns.keys():
        raise ValueError(f"{name!r} has a goal in both moments and moment_columns. Keep one.")
    if columns and goals and moments_by is None:
        raise ValueError(
            f"The goals in moment_columns hold for each row, so {list(goals)} cannot hold on average over all rows. "
            "Set moments_by to 'prompt' or a column, and every goal holds in each of those groups."
        )
    moments_by = moments_by or ("prompt" if columns else None)

    rewards = named_rewards(reward_funcs, reward_processing_classes, token)
    weights = [1.0] * len(rewards) if reward_weights is None else [float(weight) for weight in reward_weights]
    if len(weights) != len(rewards) or not all(map(math.isfinite, weights)):
        raise ValueError(f"reward_weights={reward_weights} needs one finite number for each of {len(rewards)} rewards.")
    declaration = Declaration(scorers, goals, list(dict.fromkeys(names)), moments_by, rewards, weights, columns)
    for name in declaration.indicators.keys() & scorers.keys():
        raise ValueError(f"{name!r} names both a feature and a label's share. Rename that feature.")
    return declaration


def goal_columns(moment_columns: object) -> list[str]:
    """All the columns that `moment_columns` names."""
    if not isinstance(moment_columns, Mapping | None):
        raise TypeError(f"moment_columns must be a dict by feature name, not {moment_columns!r}.")
    sources = [_goal_source(name, source) for name, source in (moment_columns or {}).items()]
    return [column for source in sources for column in ([source] if isinstance(source, str) else source.values())]


def _goal_source(name: str, source: object) -> str | dict[str, str]:
    """One column, or a column by label."""
    if isinstance(source, str):
        return source
    if not source or not isinstance(source, Mapping | list | tuple):
        raise TypeError(f"moment_columns gives {name!r} a column's name, or one for each label, not {source!r}.")
    pairs = source.items() if isinstance(source, Mapping) else zip(source, source, strict=True)
    return {str(label): str(column) for label, column in pairs}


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
