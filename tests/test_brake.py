"""The brake, against enumeration and in the trainer."""

import pytest
import tiny
import torch

from disco_trl.learning.controllers.brake import Brake

LOG_A = tiny.log_probs(tiny.model())


def factor_after(log_pi, log_q, log_p, batch, batches):
    """With a memory that is long enough to hold every batch."""
    brake = Brake(smoothing=1e-6, floor=0.0)
    for x in torch.multinomial(log_q.exp(), batch * batches, replacement=True).split(batch):
        brake.update((log_pi - LOG_A)[x], (log_pi - log_q)[x].exp(), (log_p - log_q)[x].exp())
    return brake.rate_factor


@pytest.mark.parametrize("proposal", ["policy", "base"])
def test_the_factor_is_the_share_of_the_way_that_led_toward_the_target(proposal):
    torch.manual_seed(0)
    log_p = tiny.exact_target([LOG_A], allowed=tiny.has(tiny.A))[0][0]
    log_pi = (LOG_A + tiny.has(tiny.A) + 0.8 * torch.randn_like(LOG_A)).log_softmax(0)
    exact = (tiny.kl(log_p, LOG_A) - tiny.kl(log_p, log_pi)) / tiny.kl(log_pi, LOG_A)
    log_q = log_pi if proposal == "policy" else LOG_A
    factors = torch.tensor([factor_after(log_pi, log_q, log_p, 256, 20) for _ in range(24)])
    assert 0.1 < exact < 0.9 and abs(factors.mean() - exact) < 4 * factors.std() / len(factors) ** 0.5 < 0.1


def test_a_policy_on_its_way_to_a_rare_target_is_not_braked():
    torch.manual_seed(0)
    rare = (LOG_A.median() == LOG_A).double()
    log_p, log_pi = rare.log(), (LOG_A + rare).log_softmax(0)
    assert 16 * log_pi.exp() @ rare < 0.5 and factor_after(log_pi, log_pi, log_p, 16, 200) == 1


def test_steps_start_short_and_lengthen_with_the_gain():
    brake, factors = Brake(smoothing=1.0), []
    for gain in (0.0, 0.5, 50.0):
        brake.update(torch.tensor([gain, 0.0]).double(), torch.ones(2).double(), torch.tensor([2.0, 0.0]).double())
        factors.append(brake.affordable(steps=100, step_kl=0.1))
    assert factors == pytest.approx([0.1, 0.1**0.5, 1.0])


def test_a_policy_that_has_lost_ground_still_learns():
    brake, ones = Brake(), torch.ones(2)
    brake.update(torch.tensor([1.0, -0.5]), ones, torch.zeros(2))
    assert brake.rate_factor == 1
    brake.update(torch.tensor([1.0, -0.5]), ones, torch.tensor([0.0, 2.0]))
    assert brake.rate_factor == brake.floor > 0


@pytest.mark.parametrize("setting", [{"learning_rate": 1e-3}, {"step_kl": 0.1}, {"constraint_rate": 0.99}, {}], ids=str)
def test_a_chosen_step_or_pass_rate_is_not_braked(tmp_path, setting):
    trainer = tiny.trainer(tmp_path, features=tiny.HAS, constraints=["a"], max_steps=1, logging_steps=1, **setting)
    trainer.train()
    assert ("learning_rate/brake" in trainer.state.log_history[0]) == (not setting)


def test_a_reward_is_not_braked(tmp_path):
    reward = {"reward_funcs": tiny.HAS["a"]}
    trainer = tiny.trainer(tmp_path, arguments=reward, divergence="js", beta=0.5, max_steps=1, logging_steps=1)
    trainer.train()
    assert "learning_rate/brake" not in trainer.state.log_history[0]
