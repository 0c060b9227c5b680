"""The interface of a critic, and the record that it learns from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ebm.records import Completions, Drawn
from ..ebm.target import Target
from ..maths.groups import index_of
from ..state import Stateful

# The width of a reference's state, as critics see it.
SKETCH = 32


@dataclass(frozen=True, eq=False)
class Rollout(Drawn):
    """Samples that both the policy and the reference have read.

    Attributes:
        log_pi: Per token, under the policy.
        states: A sketch of the reference's state before each token, `(samples, tokens, SKETCH)`, on any device.
    """

    log_pi: Tensor
    states: Tensor

    @classmethod
    def of_pool(cls, pool: Drawn) -> Rollout:
        """Samples that were drawn for something else. Their proposal stands for the policy, and their states are 0."""
        return cls(**pool.columns(), log_pi=pool.log_q, states=torch.zeros(()).expand(*pool.ids.shape, SKETCH))


@dataclass(frozen=True)
class Tilted:
    """The target as it is being trained toward, with ν·(φ − μ) added to its score.

    Centring on the goals μ keeps Z nearly still as ν moves, so earlier estimates of it stay valid.

    Attributes:
        correction: ν for some groups, `(groups, steered)`. None means 0.
    """

    target: Target
    correction: Callable[[list[str]], Tensor] | None = None

    def tilt(self, groups: list[str], index: Tensor, values: Tensor) -> Tensor:
        """λ·φ + ν·(φ − μ), the part of the score that moves during a run. `index` picks each row's group."""
        lambdas, (low, high) = self.target.lambdas_of(groups), torch.from_numpy(self.target.bounds)
        nu = torch.zeros_like(lambdas) if self.correction is None else self.correction(groups)
        goal = torch.where(nu > 0, low, high).nan_to_num(posinf=0, neginf=0)
        return ((lambdas + nu)[index] * values - (nu * goal)[index]).sum(1)

    def score(self, batch: Drawn) -> Tensor:
        """log b + r/β + the tilt."""
        target = self.target
        index, groups = index_of(map(target.group_of, batch.prompts))
        return target.score(batch, tilted=False) + self.tilt(groups, index, target.values(batch, target.steered))


@dataclass(frozen=True)
class Trust:
    """How much say a critic has earned.

    Attributes:
        ready: Whether it has seen enough for its values to be used at all.
        values: The share of the advantages that `values` should decide, from 0 to 1.
        twist: Likewise for `twist`.
    """

    ready: bool
    values: float
    twist: float


class Critic(Stateful, ABC):
    """Predicts a prefix's worth, V, and perhaps that of each token that could follow it, Q.

    A prediction at a position reads only the tokens before it, so a batch may hold unfinished completions. `states`
    are those of `survey`. Predicting changes nothing. Its networks belong on `devices.workplace`.

    Attributes:
        name: Its key in a checkpoint.
        level: The worth of a typical prefix, which predictions are relative to. None until there is one.
        calls: The completions that it has given to a scorer, beyond the samples.
    """

    name: str
    level: float | None = None
    calls = 0

    @property
    @abstractmethod
    def trust(self) -> Trust: ...

    @abstractmethod
    def values(self, batch: Completions, states: Tensor) -> Tensor:
        """V before each token, in float64 on the host, `(samples, tokens)`."""

    @abstractmethod
    def update(self, batch: Rollout, tilted: Tilted, remaining: float) -> None:
        """Learn from a batch. `remaining` is the share of the run that is still to come."""

    def study(self, pool: Rollout, tilted: Tilted) -> None:
        """Learn thoroughly from samples that already exist, if they are of use."""

    def watched(self) -> Tensor:
        """The tokens that `twist` tells apart. It gives all the others one value."""
        return torch.zeros(0, dtype=torch.long)

    def twist(self, batch: Completions, states: Tensor, tokens: Tensor) -> Tensor:
        """Q less `level`, for candidate `tokens` at each position, `(samples, tokens, candidates)`, beside them."""
        return torch.zeros(tokens.shape, device=tokens.device)
