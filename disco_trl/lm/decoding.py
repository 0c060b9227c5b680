"""The decoding loop. It reads no generation config, so the log q that it returns is what drew the sample."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices import upload
from .heads import Head
from .prompts import Ids
from .steppers import Stepper


@dataclass(frozen=True)
class Decoded:
    """Completions, each ending at its first stop token or at the length cap. Padding holds zeros.

    Attributes:
        ids: `(samples, tokens)`.
        lengths: `(samples,)`, counting the stop token.
        log_probs: `(samples, tokens)`.
        slopes: ∂log π/∂state, `(samples, tokens, width)`, if asked for.
    """

    ids: Tensor
    lengths: Tensor
    log_probs: Tensor
    slopes: Tensor | None


def decode(
    stepper: Stepper, head: Head, prompts: list[Ids], uniforms: Tensor, stop_ids: Ids, slopes: bool = False
) -> Decoded:
    """Complete each prompt once. `uniforms`, `(samples, tokens, 2)`, is the only source of randomness."""
    cap, device = uniforms.shape[1], stepper.network.device
    uniforms = upload(uniforms.to(torch.float32 if device.type == "mps" else torch.float64), device)
    stops = upload(torch.tensor(stop_ids, dtype=torch.long), device)
    alive = torch.ones(len(prompts), dtype=torch.bool, device=device)
    lengths = torch.zeros(len(prompts), dtype=torch.long, device=device)
    drawn = []
    try:
        step = stepper.start(prompts, cap)
        for position in range(cap):
            states, node = step
            tokens, log_probs, slope = stepper.sample(head, states, node, uniforms[:, position], slopes)
            tokens, log_probs = tokens.to(device), log_probs.to(device)
            drawn.append((tokens, log_probs, slope))
            lengths += alive
            alive = alive & (tokens[:, None] != stops).all(1)
            if position + 1 == cap or (following := stepper.advance(node, tokens, alive)) is None:
                break
            step = following
    finally:
        stepper.finish()

    def stacked(field: int) -> Tensor:
        values = torch.stack([entry[field] for entry in drawn], 1)  # type: ignore[misc]
        return torch.nn.functional.pad(values, (0, 0) * (values.dim() - 2) + (0, cap - len(drawn)))

    lengths = lengths.cpu()
    ids, log_probs = (stacked(field).cpu().masked_fill(torch.arange(cap) >= lengths[:, None], 0) for field in (0, 1))
    if not log_probs.isfinite().all():
        raise FloatingPointError("The model's logits are not finite. Lower the learning rate, or avoid float16.")
    return Decoded(ids, lengths, log_probs, stacked(2) if slopes else None)
