"""A small network, and the replay memory that it is fitted on."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..devices import take, upload, workplace
from ..state import Stateful, keys

RATE = 3e-3
# No value is taken to lie further below the running level than this.
RANGE = 8.0
_WIDTH, _BATCH = 128, 1024
# The steps whose inputs are gathered at once.
_BLOCK = 8


class Replay(Stateful):
    """A weighted sample of recent tokens, by column. Each column stays on the device that it comes from.

    One batch rarely holds a success for each kind of prefix, and Adam on batch after batch would undervalue the kinds
    that succeed least. The memory holds enough of them.

    Args:
        keep: About how many tokens of each batch to keep.
        capacity: The oldest beyond this many are dropped.
    """

    saved = keys("columns", "additions")

    def __init__(self, keep: int = 384, capacity: int = 12_288) -> None:
        self.keep = keep
        self.capacity = capacity
        self.columns: dict[str, Tensor] = {}
        self.additions = 0

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def add(self, columns: dict[str, Tensor], log_importance: Tensor | None = None) -> None:
        """Important tokens are likelier to be kept, and then weigh less."""
        tokens = len(columns["inputs"])
        chance = torch.full((tokens,), 1 / tokens, dtype=torch.float64)
        if log_importance is not None and log_importance.isfinite().any():
            chance = (chance + (log_importance / 2).softmax(0)) / 2
        chance = (chance * self.keep).clamp(max=1)
        kept = (torch.rand(tokens, generator=torch.Generator().manual_seed(self.additions)) < chance).nonzero()[:, 0]
        for name, values in {**columns, "weights": (1 / chance).float()}.items():
            earlier = upload(self.columns.get(name, values[:0]), values.device)
            self.columns[name] = torch.cat([earlier, take(values, kept)])[-self.capacity :]
        self.additions += 1


class Regressor(Stateful):
    """Two layers. They start at 0, and blind to their first `states` inputs, since a studied pool has none."""

    saved = keys("net", "optimizer", "replay")

    def __init__(self, width: int, states: int, seed: int, replay: Replay) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            first, last = nn.Linear(width, _WIDTH), nn.Linear(_WIDTH, 1)
        self.device = workplace()
        self.net = nn.Sequential(first, nn.SiLU(), last).to(self.device)
        for unused in (last.weight, last.bias, first.weight[:, :states]):
            nn.init.zeros_(unused)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), RATE, weight_decay=0.1, fused=True)
        self.replay = replay

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)[..., 0]

    def fit(
        self,
        residual: Callable[[Tensor, Tensor], Tensor],
        steps: int,
        inputs: Callable[[Tensor], Tensor] | None = None,
        rate: float = RATE,
    ) -> None:
        """Move the outputs for rows of the replay in the direction of `residual(rows, outputs)`.

        `inputs(rows)` serves where the network does not read the replay's own `"inputs"`. Both get their arguments on
        the network's device, and `inputs` gets the rows of several steps at once.
        """
        weights = upload(self.replay["weights"] / self.replay["weights"].mean(), self.device)
        generator = torch.Generator().manual_seed(self.replay.additions)
        self.optimizer.param_groups[0]["lr"] = rate
        batches = torch.stack([torch.randperm(len(weights), generator=generator)[:_BATCH] for _ in range(steps)])
        for block in batches.split(_BLOCK):
            block = upload(block, self.device)
            read = inputs(block) if inputs else self.replay["inputs"][block]
            for rows, features, weight in zip(block, read, weights[block], strict=True):
                with torch.enable_grad():
                    outputs = self.net(features)[:, 0]
                outputs.backward((residual(rows, outputs.detach()) * weight).clamp_(-100, 100).div_(-len(rows)))
                self.optimizer.step()
                self.optimizer.zero_grad()
            del read, features  # The next block's would otherwise be held beside them.


def log_mean_residual(targets: Tensor, outputs: Tensor, prior: float) -> Tensor:
    """It averages 0 where the output is the log of `prior` plus the targets' mean exponential."""
    return (targets - outputs).exp() + prior * (-outputs).exp() - 1


def to_go(log_ratios: Tensor, score: Tensor) -> Tensor:
    """The score plus the log-ratios from each token on."""
    return score[:, None] + log_ratios.double().flip(1).cumsum(1).flip(1)
