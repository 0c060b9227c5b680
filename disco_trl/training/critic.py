"""A small critic of prefixes, for token credit and for the Z of new prompts."""

import torch
from torch import Tensor, nn

from ..lm.model import SKETCH
from ..target.rollout import Rollout
from .state import Stateful

_WIDTH, _STEPS, _BATCH, _MEMORY = 128, 8, 1024, 12_288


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

    def add(self, keep: int, log_importance: Tensor | None, most: int | None = None, **columns: Tensor) -> None:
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
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            first, last = nn.Linear(2 * SKETCH + 3 * scorers + moments + 3, _WIDTH), nn.Linear(_WIDTH, 1)
            self.net = nn.Sequential(first, nn.SiLU(), last)
        # It starts at the running level, and the pool that it first studies has no states.
        for unused in (last.weight, last.bias, first.weight[:, : 2 * SKETCH]):
            nn.init.zeros_(unused)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 3e-3, weight_decay=0.1, fused=True)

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
        inputs, weights = memory["inputs"], memory["weights"] / memory["weights"].mean()
        generator = torch.Generator().manual_seed(memory.additions)
        with torch.enable_grad():
            for _ in range(steps or _STEPS):
                rows = torch.randperm(len(inputs), generator=generator)[:_BATCH]
                outputs = self.net(inputs[rows])[:, 0]
                errors = targets[rows] - outputs.detach()
                pull = errors.clamp(-5, 5) if prior is None else errors.exp() + prior * (-outputs.detach()).exp() - 1
                (-((pull * weights[rows]).clamp(max=100) * outputs).mean()).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
