"""The critic for reverse KL."""

from torch import Tensor

from ..devices import take, upload
from ..ebm.records import Completions
from ..ebm.target import Target
from ..state import blend, keys
from .base import SKETCH, Critic, Rollout, Tilted, Trust
from .features import PrefixFeatures
from .regressor import Regressor, Replay, to_go
from .token_critic import READY_BATCHES, STEPS


class ReturnBaseline(Critic):
    """V ≈ E_π[score + log a − log π of the tokens to come | prefix]. It is only a baseline, so errors add no bias.

    Attributes:
        spread: The returns' running deviation, which is the network's unit.
    """

    name = "baseline"
    saved = keys("features", "level", "spread", values="v")

    def __init__(self, target: Target, seed: int = 0) -> None:
        self.features = PrefixFeatures(target)
        # Its returns follow the policy, so old ones would mislead.
        self.v = Regressor(self.features.width, 2 * SKETCH, seed, Replay(keep=768, capacity=1536))
        self.spread: float | None = None

    @property
    def trust(self) -> Trust:
        return Trust(self.v.replay.additions >= READY_BATCHES, values=1.0, twist=0.0)

    def values(self, batch: Completions, states: Tensor) -> Tensor:
        return (self.level or 0.0) + (self.spread or 1.0) * self.v(self.features(batch, states)).cpu().double()

    def update(self, batch: Rollout, tilted: Tilted, remaining: float) -> None:
        inputs = take(self.features(batch, batch.states), batch.mask)
        returns = to_go(batch.log_a - batch.log_pi, tilted.score(batch))[batch.mask]
        self.features.successes += len(batch)
        weight = max(min(0.25, len(batch) / 128), len(batch) / self.features.successes)
        self.level = blend(self.level, float(returns.mean()), weight)
        self.spread = max(blend(self.spread, float((returns - self.level).square().mean().sqrt()), weight), 1e-3)
        self.v.replay.add({"inputs": inputs, "returns": returns.float()})
        targets = upload((self.v.replay["returns"] - self.level) / self.spread, self.v.device)
        self.v.fit(lambda rows, outputs: (targets[rows] - outputs).clamp(-5, 5), STEPS)
        self.features.update(batch)
