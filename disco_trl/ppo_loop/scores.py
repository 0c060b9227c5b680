"""What the loop-style config does to β and to the scores."""

import math

import torch
from torch import Tensor

from .config import PPOConfig


class KLController:
    """β, which with `adap_kl_ctrl` is steered until KL(π‖a) is near `target`."""

    def __init__(self, config: PPOConfig) -> None:
        self.config, self.value = config, config.init_kl_coef

    def update(self, kl: float, samples: int) -> None:
        if self.config.adap_kl_ctrl:
            error = min(max(kl / self.config.target - 1, -0.2), 0.2)
            self.value *= max(1 + error * samples / self.config.horizon, 0.5)


class ScoreScaler:
    """Scales by the deviation of all scores so far, then clips."""

    def __init__(self, config: PPOConfig) -> None:
        self.config, self.count, self.mean, self.squares = config, 0, 0.0, 0.0

    @property
    def deviation(self) -> float:
        """The factor by which scaling multiplies β. Until the scores vary, it is 1."""
        return math.sqrt(self.squares / (self.count - 1)) if self.config.use_score_scaling and self.squares else 1.0

    def __call__(self, scores: Tensor, everyone: Tensor) -> Tensor:
        """`everyone` holds the scores of all processes."""
        shift, count = float(everyone.mean()) - self.mean, self.count + len(everyone)
        self.squares += (
            float(everyone.var(correction=0)) * len(everyone) + shift**2 * self.count * len(everyone) / count
        )
        self.mean, self.count = self.mean + shift * len(everyone) / count, count
        if self.config.use_score_scaling:
            scores = (scores - self.mean * self.config.use_score_norm) / self.deviation
        clip = self.config.score_clip
        return scores if clip is None else torch.clamp(scores, -clip, clip)
