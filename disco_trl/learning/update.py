"""The one loss, and the gradient steps that every front takes with it."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from ..devices import upload
from ..lm.model import LanguageModel
from ..lm.modules import parameters_of
from .records import Update


@dataclass(frozen=True)
class Progress:
    """This process's surrogate loss, and per token: how far the policy had moved since the samples were scored."""

    loss: float
    kl: float = 0.0
    approx_kl: float = 0.0
    clipped: float = 0.0
    ratio: float = 1.0


@dataclass
class Updater:
    """Accumulates gradients chunk by chunk, so the batch size is a statistical choice and not a memory one.

    Attributes:
        model: The policy inside its distributed wrapper.
        chunk_samples: No chunk holds more tokens than this many samples would.
        epsilon: Clips π/π_old on reused samples.
    """

    policy: LanguageModel
    accelerator: Accelerator
    chunk_samples: int
    epsilon: float
    model: nn.Module

    def __post_init__(self) -> None:
        # The default scale suits a mean over tokens. On our sums it overflows, and the first updates are skipped.
        scaler = self.accelerator.scaler
        if scaler is not None and scaler.is_enabled() and scaler.get_scale() == 2**16:
            scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0**8})

    def backward(self, batch: Update, fresh: bool, samples: float | None = None, centring: float = 0.0) -> Progress:
        """Add the gradient of −Σ advantage·log π − Σ soft target·log π(option), per sample.

        Args:
            batch: This process's samples.
            fresh: The weights are those that gave `batch.log_pi`.
            samples: The number to average over, if processes hold unequal shares.
            centring: See `LanguageModel.differentiate`.
        """
        policy, useful = self.policy, batch.advantages.any(1).cpu()
        if not batch.options.shape[2] and not useful.all():  # As where a prompt's samples are all wrong.
            useful[0] |= not useful.any()  # The optimizer still needs a gradient, and other processes a pass.
            batch, samples = batch[useful], samples or len(batch)
        # A retry starts from no gradient, and other processes would not take part in it.
        alone, weights = self.accelerator.distributed_type == "NO", parameters_of(self.model)
        if not alone or any(weight.grad is not None for weight in weights):
            return self._backward(batch, fresh, samples, centring)

        def work() -> Progress:
            for weight in weights:
                weight.grad = None
            return self._backward(batch, fresh, samples, centring)

        return policy.memory.retrying(work, policy.pass_bytes(*batch.sequences[:2], backward=True))

    def _backward(self, batch: Update, fresh: bool, samples: float | None, centring: float) -> Progress:
        policy, accelerator = self.policy, self.accelerator
        chunks = policy.chunks(*batch.sequences, self.chunk_samples, backward=True)
        # Sharded models communicate in every pass, so a process with fewer chunks repeats one at no weight.
        passes = max(policy.world.gather(lambda: len(chunks)))
        known = (batch.log_pi, batch.slopes if batch.slopes.shape[2] else None) if fresh else None
        taped = policy.tape.find(*batch.sequences, batch.log_pi) if fresh else None
        soft_targets = (batch.options, batch.soft_targets) if batch.options.shape[2] else None
        # Accelerate divides by its own accumulation count, which here is already in the batch.
        scale = 1 / (samples or len(batch))
        undo = 1 if accelerator.distributed_type == "DEEPSPEED" else accelerator.gradient_accumulation_steps
        keywords = {"scale_wrt_gas": False} if accelerator.distributed_type == "DEEPSPEED" else {}
        sums = torch.zeros(5, device=policy.network.device)
        with policy.differentiable():
            for index in range(passes):
                chunk, weight = chunks[min(index, len(chunks) - 1)], float(index < len(chunks))
                accelerator.sync_gradients = index == passes - 1
                with nullcontext() if accelerator.sync_gradients else accelerator.no_sync(self.model):
                    with policy.tape.replayed(chunk, taped):
                        found = policy.differentiate(chunk, batch.ids, self.model, known, soft_targets, centring)
                    log_pi, soft = found
                    advantage = upload(batch.advantages[chunk.at], log_pi.device)
                    change = log_pi - (log_pi.detach() if fresh else upload(batch.log_pi[chunk.at], log_pi.device))
                    ratio = change.clamp(max=20).exp()
                    plain, clipped = ratio * advantage, ratio.clamp(1 - self.epsilon, 1 + self.epsilon) * advantage
                    loss = -(torch.where(clipped < plain, clipped, plain).sum() + soft) * scale * weight
                    accelerator.backward(loss * undo, **keywords)
                terms = loss, -change.sum(), change.square().sum() / 2, (clipped < plain).sum(), ratio.sum()
                sums += torch.stack([term.detach().to(sums) for term in terms]) * weight
        policy.tape.clear()
        loss_value, *per_token = sums.tolist()
        return Progress(loss_value, *(value / int(batch.lengths.sum()) for value in per_token))

    def skip(self) -> None:
        """Make the next optimizer step do nothing. A gradient scaler refuses one with no gradients at all."""
        if self.accelerator.scaler is not None:
            weight = next(weight for weight in self.model.parameters() if weight.requires_grad)
            self.accelerator.scaler.scale(weight.sum() * math.inf).backward()

    def step(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        """An optimizer step outside `Trainer`'s own. DeepSpeed has already taken it in `backward`."""
        if max_grad_norm:
            self.accelerator.clip_grad_norm_(self.model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()


def minibatches(batch: Update, passes: int, parts: int, *seed: int) -> Iterator[Update]:
    """`parts` random shares of the batch, for each of `passes`."""
    generator = np.random.default_rng(seed)
    for _ in range(passes):
        if parts == 1:
            yield batch
        else:
            yield from (batch[rows] for rows in torch.from_numpy(generator.permutation(len(batch))).tensor_split(parts))
        batch = replace(batch, slopes=batch.slopes[..., :0])
