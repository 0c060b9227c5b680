"""The moment correction, in a loop with a policy whose response to it is known."""

import math

import pytest
import tiny
import torch

from disco_trl import Target
from disco_trl.training.rollout import Rollout
from disco_trl.training.steering import MomentCorrection


@pytest.mark.parametrize("response", [0.27, 0.5, 1.0])
@pytest.mark.parametrize("start", [0.3, 0.7])
def test_a_moment_lands_however_weakly_the_policy_responds(start, response):
    lm = tiny.language_model(tiny.model())
    target = Target(lm, features={"b": tiny.HAS["b"]}, moments={"b": 0.5})
    target.fit(["a"], num_samples=256)
    ids, lengths = torch.tensor([[tiny.A], [tiny.B]] * 32), torch.ones(64, dtype=torch.long)
    batch = Rollout(
        **target.with_scores(Rollout(lm.encode(["a"]) * 64, ids, lengths)).columns(), log_q=torch.zeros(64, 1)
    )
    correction = MomentCorrection(target)
    for step in range(128):
        rate = torch.sigmoid(math.log(start / (1 - start)) + response * correction.nu([""])[0])
        correction.update(batch, 2 * torch.cat([1 - rate, rate]).repeat(32), step, 128)
    assert abs(float(rate) - 0.5) < 0.01
