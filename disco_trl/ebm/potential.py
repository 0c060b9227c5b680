"""P(x|c) = a(x|c) · b(x,c) · exp(λ·φ(x,c) + r(x,c)/β), as arithmetic on samples that are already scored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from ..lm.prompts import Prompt
from ..maths.groups import index_of, members
from ..maths.rewards import are_best, summed
from ..scorers.base import suggestion
from ..scorers.calling import text_of
from .declaration import Declaration
from .fit import FitReport
from .labels import codes, indicator, positions
from .records import Drawn, Features, Marks, Scored, Scores, total


class Potential(ABC):
    """What a declaration and its fit multiply a by. It runs no model and no scorer."""

    declaration: Declaration
    report: FitReport
    beta: float
    skip_none_rewards: bool

    @abstractmethod
    def within(self, prompt: Prompt, number: int | None = None) -> Self:
        """As it applies to this prompt, with its row's goals."""

    @property
    def steered(self) -> list[str]:
        """The features and indicators that have a λ. With `moment_columns` there are none, but `within` a row."""
        if self.declaration.moment_columns:
            return []
        declared, required = self.declaration, self.required
        banned = {name for name in declared.indicators if not declared.moments[name][1]}
        return [name for name in declared.moments if name not in required and name not in banned]

    @property
    def required(self) -> dict[str, float]:
        """The value that b demands of each constrained feature."""
        return {**dict.fromkeys(self.declaration.constraints, 1.0), **self.report.pinned}

    @property
    def grouped(self) -> bool:
        """Whether goals hold in each group of prompts, and not just on average."""
        return self.declaration.moments_by is not None

    @property
    def by_row(self) -> bool:
        """Whether each row brings goals for itself alone, so that it need not be fitted until it is met."""
        return bool(self.declaration.moment_columns) and self.declaration.moments_by == "prompt"

    @property
    def bounds(self) -> np.ndarray:
        """The lows and highs of the steered features, `(2, steered)`."""
        moments = dict(self.declaration.moments)
        for family in self.report.exhaustive:
            whole = sum(moments[name][0] for name in family)
            moments.update({name: (moments[name][0] / whole,) * 2 for name in family})
        return np.array([moments[name] for name in self.steered]).reshape(-1, 2).T

    def require_fit(self) -> None:
        if self.declaration.has_goals and not self.report.groups:
            raise RuntimeError("This target has moments, but no λ yet. Call fit() first.")

    def group_of(self, prompt: Prompt) -> str:
        """The name of the group whose λ applies."""
        column = self.declaration.moments_by
        if column is None:
            return ""
        if column == "prompt":
            return text_of(prompt.content)
        if prompt.columns.get(column) is None:
            hint = "Its value is missing." if column in prompt.columns else suggestion(column, prompt.columns)
            raise ValueError(f"moments_by={column!r} is not a column of prompt {text_of(prompt.content)!r}. {hint}")
        return str(prompt.columns[column])

    def by_group(self, batch: Scored) -> Iterator[tuple[str, Self, Tensor]]:
        """Each group of the batch, the target within it, and its samples' indices."""
        index, groups = index_of(map(self.group_of, batch.prompts))
        for group, rows in zip(groups, members(index), strict=True):
            yield group, self.within(batch.prompts[int(rows[0])]), rows

    def is_fitted(self, prompt: Prompt) -> bool:
        """Whether this prompt's group has a λ, for the goals that it has now."""
        fit = self.report.groups.get(self.group_of(prompt))
        return fit is not None and fit.row_goals == self.within(prompt).declaration.row_goals

    def values(self, batch: Features, names: Sequence[str]) -> Tensor:
        """`(samples, names)`, for features that return numbers and for declared indicators."""
        declared = self.declaration
        values = batch.features[:, [declared.column(name) for name in names]]
        if places := [place for place, name in enumerate(names) if name in declared.indicators]:
            wanted = codes(declared.indicators[names[place]][1] for place in places)
            values[:, places] = (values[:, places] == wanted).double()
        return values

    def conditions(self, batch: Features) -> dict[str, Tensor]:
        """A mask for each factor of b."""
        declared, found = self.declaration, {}
        for name, values in zip(self.required, self.values(batch, list(self.required)).T, strict=True):
            low, high = (1.0, 1.0) if name in declared.constraints else declared.moments[name]
            found[name] = (low <= values) & (values <= high)
        for family in self.report.exhaustive:
            found[" or ".join(family)] = self.values(batch, family).sum(1) == 1
        for name, shares in declared.shares.items():
            allowed = torch.tensor([*(high > 0 for _, high in shares.values()), name not in declared.closed])
            if not allowed.all():
                found[name] = allowed[positions(batch.features[:, declared.column(name)], list(shares))]
        return found

    def passes(self, batch: Features) -> Tensor:
        """b, as a mask."""
        if self.declaration.moment_columns:
            passes = torch.ones(len(batch.features), dtype=torch.bool)
            for _, own, rows in self.by_group(cast(Scored, batch)) if len(passes) else ():
                passes[rows] = own.passes(Marks.of(cast(Scored, batch), rows))
            return passes
        return torch.stack([torch.ones(len(batch.features), dtype=torch.bool), *self.conditions(batch).values()]).all(0)

    def reward(self, batch: Scores) -> Tensor:
        weights = torch.tensor(self.declaration.reward_weights, dtype=torch.float64)
        return summed(batch.rewards, weights, batch.group) if self.skip_none_rewards else batch.rewards @ weights

    def scaled_reward(self, batch: Scores) -> Tensor:
        """r/β. At β = 0 it is 0, since the reward then acts as a constraint."""
        return self.reward(batch) / (self.beta or math.inf)

    @property
    def keeps_best(self) -> bool:
        """Whether this is the limit as β falls to 0, in which only a prompt's highest reward is allowed."""
        return not self.beta and bool(self.declaration.rewards)

    def require_score(self) -> None:
        """For what needs each completion's own P(x), whatever the other samples are."""
        if self.keeps_best:
            raise ValueError(
                "With beta=0, whether the target allows a completion depends on its prompt's highest possible reward, "
                "which is unknown. For right answers only, make a Target with the verifier in constraints. For a "
                "graded reward, set beta above 0."
            )
        self.require_fit()

    def coefficients(self, batch: Scored) -> Tensor:
        """Each sample's λ, `(samples, steered)`."""
        index, groups = index_of(map(self.group_of, batch.prompts))
        return self.lambdas_of(groups)[index]

    def lambdas_of(self, groups: list[str]) -> Tensor:
        """`(groups, steered)`."""
        if not (steered := self.steered):
            return torch.zeros(len(groups), 0, dtype=torch.float64)
        for group in groups:
            if group not in self.report.groups:
                raise ValueError(f"There is no λ for group {group!r}. Fit the target on prompts that include it.")
        fits = [self.report.groups[group] for group in groups]
        return torch.tensor([[fit.lambdas[name] for name in steered] for fit in fits], dtype=torch.float64)

    def untilted(self, batch: Scores) -> Tensor:
        """log b + r/β."""
        allowed = self.passes(batch)
        if self.keeps_best:
            allowed = are_best(self.reward(batch).masked_fill(~allowed, -math.inf), batch.group)
        return self.scaled_reward(batch).masked_fill(~allowed, -math.inf)

    def tilts(self, batch: Scored) -> Tensor:
        """λ·φ."""
        if not self.declaration.moment_columns:
            return (self.coefficients(batch) * self.values(batch, self.steered)).sum(1)
        tilts = torch.zeros(len(batch), dtype=torch.float64)
        for group, own, rows in self.by_group(batch) if len(batch) else ():
            if not self.is_fitted(batch.prompts[int(rows[0])]):
                raise ValueError(f"There is no λ for the goals of {group[:80]!r}. Call target.cover(rows) first.")
            tilts[rows] = own.tilt(Marks.of(batch, rows), self.report.groups[group].lambdas)
        return tilts

    def tilt(self, batch: Features, lambdas: Mapping[str, float]) -> Tensor:
        """λ·φ for one group's λ. It makes no indicator, so many labels cost no more than few."""
        declared, tilts = self.declaration, torch.zeros(len(batch.features), dtype=torch.float64)
        for name, goal in declared.goals.items():
            column = batch.features[:, declared.column(name)]
            if isinstance(goal, dict):
                table = tilts.new_tensor([*(lambdas.get(indicator(name, label), 0.0) for label in goal), 0.0])
                tilts += table[positions(column, list(goal))]
            else:
                tilts += lambdas.get(name, 0.0) * column
        return tilts

    def score(self, batch: Scored, tilted: bool = True) -> Tensor:
        """log b + λ·φ + r/β; without λ·φ if not `tilted`, unless it is each row's own."""
        tilted = tilted or bool(self.declaration.moment_columns)
        return self.untilted(batch) + self.tilts(batch) if tilted else self.untilted(batch)

    def log_weights(self, batch: Drawn, tilted: bool = True) -> Tensor:
        """log P − log q."""
        return total(batch.log_a) - total(batch.log_q) + self.score(batch, tilted)
