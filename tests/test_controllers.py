"""Each controller alone, in a loop with a made-up policy that answers late and is measured with noise.

Each loop must also fail at ten times the gain, which shows that its test can tell a tuned controller from another.
"""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from disco_trl.learning.controllers.guard import Guard
from disco_trl.learning.controllers.handover import Handover
from disco_trl.learning.controllers.moments import MomentCorrection
from disco_trl.learning.controllers.rate import LearningRate, Move
from disco_trl.learning.controllers.sharpening import Sharpening
from disco_trl.learning.controllers.stopping import Stopping
from disco_trl.learning.records import Clock
from disco_trl.learning.statistics import GroupMeans, Moments
from disco_trl.learning.weights import TrainedWeights

BATCH = 64


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def logit(rate):
    return math.log(rate / (1 - rate))


def measured(rate, low, high, pass_rate=1.0):
    """The statistics of a batch in which a binary feature had this mean."""
    size, mean, low, high = (torch.tensor([value], dtype=torch.float64) for value in (BATCH, rate, low, high))
    means = GroupMeans(size, size, mean[None])
    moments = Moments([""], 1, means, means, low, high, torch.tensor([True]), torch.ones(1))
    return SimpleNamespace(samples=BATCH, moments=moments, pass_rate=pass_rate, reward_spread=0.0)


def steered(correction, start, response, goal=(0.5, 0.5), steps=512, lag=12):
    """The policy's true rate at each step."""
    generator, shift, rates = np.random.default_rng(0), 0.0, []
    for step in range(steps):
        shift += (response * float(correction.nu([""], 1)) - shift) / lag
        rates.append(sigmoid(logit(start) + shift))
        correction.update(measured(generator.binomial(BATCH, rates[-1]) / BATCH, *goal), Clock(step, steps))
    return np.array(rates)


def lands(rates, start, goal=0.5):
    """Without overshooting on the way, or straying once there. Sampling noise is meant to cost about a point."""
    overshoot = ((rates - goal) * np.sign(goal - start)).max()
    return overshoot < 0.03 and math.sqrt(((rates[len(rates) // 2 :] - goal) ** 2).mean()) < 0.015


@pytest.mark.parametrize("response", [0.27, 0.5, 1.0])
@pytest.mark.parametrize("start", [0.3, 0.7])
def test_a_moment_lands_however_weakly_the_policy_responds(start, response):
    assert lands(steered(MomentCorrection(), start, response), start)


@pytest.mark.parametrize("factor", [0.1, 10])
def test_a_moment_does_not_land_at_another_gain(factor):
    assert not lands(steered(MomentCorrection(gain=MomentCorrection.gain * factor), 0.3, 1.0), 0.3)


def test_an_inequality_is_pushed_only_from_its_wrong_side():
    assert lands(steered(MomentCorrection(), 0.3, 1.0, (0.5, math.inf)), 0.3)
    assert steered(MomentCorrection(), 0.75, 1.0, (0.5, math.inf), steps=128) == pytest.approx(0.75)


@pytest.mark.parametrize(("factor", "holds"), [(1, True), (10, False), (0.1, False)])
def test_sharpening_holds_the_pass_rate_just_above_its_goal(factor, holds):
    sharpening, generator = Sharpening(0.95, gain=Sharpening.gain * factor), np.random.default_rng(0)
    felt, rates, steps = 0.0, [], 512
    for step in range(steps):
        felt += (sharpening.level - felt) / 16
        rates.append(sigmoid(logit(0.7) + 3 * felt))
        sharpening.update(generator.binomial(BATCH, rates[-1]) / BATCH, Clock(step, steps))
    assert (min(rates[-64:]) > 0.945 and max(rates) < 0.975) == holds


@pytest.mark.parametrize(("factor", "holds"), [(1, True), (10, False)])
@pytest.mark.parametrize("right_rate", [3e-6, 3e-3])
def test_the_search_holds_steps_near_their_goal_as_the_model_changes(right_rate, factor, holds):
    rate = LearningRate(1e-5, search=True, step_kl=0.1, gain=LearningRate.gain * factor)
    optimizer, generator = torch.optim.SGD([torch.zeros(1)], 1e-5), np.random.default_rng(0)
    felt, lengths = 0.0, []
    for step in range(256):
        pace = rate.pace(optimizer, step, {}, 0.0)
        felt += (pace.rate - felt) / 2  # Momentum.
        lengths.append(0.1 * (felt / right_rate) ** 2 * (1 + step / 32))
        if pace.measured:
            seen = lengths[-1] * generator.lognormal(0, 0.4)
            rate.update(Move(seen, seen, pace.goal(0.0), 0.0))
    assert (np.abs(np.log(np.array(lengths[32:]) / 0.1)).max() < math.log(2.5)) == holds


def test_a_rate_is_given_back_unless_the_schedule_has_moved_on():
    rate, optimizer = LearningRate(0.1, search=False), torch.optim.SGD([torch.zeros(1)], 0.1)
    group = optimizer.param_groups[0]
    rate.back_off()
    with pytest.raises(KeyError), rate.applied(optimizer, rate.pace(optimizer, 0, {"cooling": 0.2}, 0.0)):
        assert group["lr"] == pytest.approx(0.01)
        raise KeyError
    assert group["lr"] == 0.1
    with rate.applied(optimizer, rate.pace(optimizer, 0, {}, 0.0)):
        group["lr"] = 0.07
    assert group["lr"] == 0.07


@pytest.mark.parametrize("noise", [0.1, 3.0])
def test_the_guard_ignores_noise_and_goes_back_to_before_a_slow_divergence(noise):
    layer, generator = torch.nn.Linear(1, 1), np.random.default_rng(0)
    guard = Guard(TrainedWeights(layer), max_recoveries=0)
    for step in range(600):
        risen = max(step - 500, 0) / 2
        layer.bias.data.fill_(risen)
        distance = 5 * math.exp(-step / 50) + risen + generator.normal(0, noise)
        if guard.update(SimpleNamespace(distance=distance, length=8, spare_samples=20, constrained=False), step, 0.0):
            break
    guard.roll_back()
    assert 500 < step < 530 and layer.bias < 2 + noise and guard.stop


def test_the_policy_takes_over_about_when_it_gets_ahead():
    handover, generator = Handover(), np.random.default_rng(0)
    leads = [(step - 50) / 10 + generator.normal(0, 0.5) if step % 3 else math.nan for step in range(100)]
    assert 42 <= [handover.update(lead) for lead in leads].index(True) <= 56


def stop_of(loss, pass_rate=1.0, steps=2000):
    stopping, generator = Stopping(0.03, pass_rate=0.9, converged=0.0025), np.random.default_rng(0)
    for step in range(steps):
        rate = generator.binomial(BATCH, 0.5) / BATCH
        stopping.update(measured(rate, 0.5, 0.5, pass_rate), loss(step) + generator.normal(0, 0.02))
        if stopping.stop:
            return step
    return None


def test_a_run_stops_soon_after_its_loss_levels_off_and_not_on_a_plateau_or_a_slope():
    def falling(step):
        return 0.1 + 0.5 * sigmoid((200 - step) / 20)

    assert 260 < stop_of(falling) < 500
    assert stop_of(lambda step: 0.6 - step / 2000, steps=800) is None
    assert stop_of(falling, pass_rate=0.8, steps=600) is None
