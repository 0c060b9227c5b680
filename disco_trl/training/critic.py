"""A small critic of prefixes, for token credit and for the Z of new prompts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..lm.scoring import SKETCH
from ..state import Stateful
from .rollout import Rollout

_WIDTH, _STEPS, _BATCH, _MEMORY = 128, 8, 1024, 12_288
# No value is taken to lie further below the running level than this.
RANGE = 8.0
RATE = 3e-3


class TokenEvidence(Stateful):
    """An online ridge regression of each scorer's value on the tokens that a completion holds.

    It finds out that "she" predicts `female` in a few samples, for any scorer and without calling it again.
    """

    saved = ("table", "counts", "centre", "scale", "intercept")

    def __init__(self, vocabulary: int, scorers: int) -> None:
        self.table, self.counts = torch.zeros(vocabulary, scorers), torch.zeros(vocabulary)
        self.centre, self.scale, self.intercept = torch.zeros(scorers), torch.zeros(scorers), torch.zeros(scorers)

    def learn(self, batch: Rollout, values: Tensor) -> None:
        if not self.scale.any():
            binary = ((values == 0) | (values == 1)).all(0)
            self.centre = self.intercept.add(values.mean(0))
            self.scale = torch.where(binary, 1.0, (4 * values.std(0, correction=0)).clamp(min=1e-6))
        sample, position = batch.mask.nonzero().T
        sample, token = torch.unravel_index(
            (sample * len(self.table) + batch.ids[sample, position]).unique(), (len(batch), len(self.table))
        )
        seen = token.bincount(minlength=len(self.table))
        self.counts = self.counts.clamp(max=64) + seen
        gain = 1 / (self.counts[token] + 3)
        # The tokens of one sample share its error, so that together they never overshoot.
        crowding = torch.zeros(len(batch)).index_add_(0, sample, gain * seen[token] * (seen[token] > 1)).clamp(min=1)
        for _ in range(3):
            errors = ((values - self.centre) / self.scale).index_add(0, sample, self.table[token], alpha=-1)
            self.intercept = errors.mean(0)
            self.table.index_add_(0, token, ((errors - self.intercept) / crowding[:, None])[sample] * gain[:, None])

    def before_each_token(self, ids: Tensor) -> Tensor:
        """The largest, smallest and summed evidence in each prefix, `(samples, tokens, 3 * scorers)`."""
        evidence = nn.functional.pad(self.table[ids], (0, 0, 1, -1))
        return torch.cat([evidence.cummax(1).values, evidence.cummin(1).values, evidence.cumsum(1).tanh()], 2) * 4


class Memory(Stateful):
    """A weighted sample of recent tokens, by column.

    One batch rarely holds a success for each kind of prefix, and Adam on batch after batch would undervalue the kinds
    that succeed least. The memory holds enough of them.
    """

    saved = ("columns", "additions")

    def __init__(self) -> None:
        self.columns: dict[str, Tensor] = {}
        self.additions = 0

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def add(self, keep: int, log_importance: Tensor | None, columns: dict[str, Tensor], most: int = 0) -> None:
        """Keep about `keep` of these tokens. Important ones are likelier to be kept, and then weigh less."""
        tokens = len(columns["inputs"])
        chance = torch.full((tokens,), 1 / tokens, dtype=torch.float64)
        if log_importance is not None and log_importance.isfinite().any():
            chance = (chance + (log_importance / 2).softmax(0)) / 2
        chance = (chance * keep).clamp(max=1)
        kept = torch.rand(tokens, generator=torch.Generator().manual_seed(self.additions)) < chance
        for name, values in {**columns, "weights": (1 / chance).float()}.items():
            self.columns[name] = torch.cat([self.columns.get(name, values[:0]), values[kept]])[-(most or _MEMORY) :]
        self.additions += 1


class Critic(Stateful):
    """An MLP of the reference's state, the evidence so far, the position and λ."""

    saved = ("evidence", "net", "optimizer")

    def __init__(self, vocabulary: int, scorers: int, moments: int, seed: int) -> None:
        self.evidence = TokenEvidence(vocabulary, scorers)
        self.width = 2 * SKETCH + 3 * scorers + moments + 3
        self.net = two_layers(2 * SKETCH, self.width - 2 * SKETCH, seed)
        self.optimizer = adam(self.net)

    def inputs(self, batch: Rollout, lambdas: Tensor, cap: int, trust: float) -> Tensor:
        """`lambdas` is each sample's λ, padded to the number of declared moments. `trust` scales the states."""
        samples, tokens = batch.ids.shape
        position = torch.arange(tokens)
        clock = torch.stack([2 * position / cap - 1, 2 / (cap - position).clamp(min=1), position == 0], 1)
        states = torch.zeros(samples, tokens, SKETCH) if batch.states is None else batch.states * trust / 2
        fixed = torch.cat([states[:, 0], (lambdas / 4).tanh().float()], 1)[:, None].expand(-1, tokens, -1)
        evidence = self.evidence.before_each_token(batch.ids)
        return torch.cat([states, fixed, evidence, clock.expand(samples, -1, -1)], 2)

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)[..., 0].double()

    def learn(self, memory: Memory, targets: Tensor, prior: float | None, steps: int | None = None) -> None:
        """Fit the mean of `targets` or, given a `prior`, the log of that prior plus their mean exponential."""

        def pull(rows: Tensor, outputs: Tensor) -> Tensor:
            if prior is None:
                return (targets[rows] - outputs).clamp(-5, 5)
            return exponential_pull(targets[rows], outputs, prior)

        regress(lambda rows: self.net(memory["inputs"][rows])[:, 0], pull, self.optimizer, memory, steps)


def after_token(inputs: Tensor, evidence: Tensor, stops: Tensor) -> Tensor:
    """A critic's inputs with one more token's evidence in them, and a last column for whether that token is the end."""
    scorers = evidence.shape[-1]
    context, largest, smallest, summed, clock = inputs.split(
        [inputs.shape[-1] - 3 * scorers - 3, *[scorers] * 3, 3], -1
    )
    own, squashed = 4 * evidence, evidence.tanh()
    summed = (summed + 4 * squashed) / (1 + summed * squashed / 4).clamp(min=1e-3)  # The addition formula of tanh.
    ends = 2 * stops.maximum((clock[..., 1:2] > 1.5).float())
    return torch.cat([context, largest.maximum(own), smallest.minimum(own), summed, clock, ends], -1)


def two_layers(states: int, others: int, seed: int) -> nn.Sequential:
    """It starts at 0, the running level, and blind to states, since the pool that it first studies has none."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        first, last = nn.Linear(states + others, _WIDTH), nn.Linear(_WIDTH, 1)
    for unused in (last.weight, last.bias, first.weight[:, :states]):
        nn.init.zeros_(unused)
    return nn.Sequential(first, nn.SiLU(), last)


def adam(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(net.parameters(), RATE, weight_decay=0.1, fused=True)


def exponential_pull(targets: Tensor, outputs: Tensor, prior: float) -> Tensor:
    return (targets - outputs).exp() + prior * (-outputs).exp() - 1


def regress(
    predict: Callable[[Tensor], Tensor],
    pull: Callable[[Tensor, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    memory: Memory,
    steps: int | None,
) -> None:
    """Move the predictions for rows of the memory in the direction that `pull` gives for those rows."""
    weights = memory["weights"] / memory["weights"].mean()
    generator = torch.Generator().manual_seed(memory.additions)
    with torch.enable_grad():
        for _ in range(steps or _STEPS):
            rows = torch.randperm(len(weights), generator=generator)[:_BATCH]
            outputs = predict(rows)
            (-((pull(rows, outputs.detach()) * weights[rows]).clamp(-100, 100) * outputs).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
