"""The update, through the trainer's own loss, against gradients found by enumeration."""

import copy
import math

import pytest
import tiny
import torch
from peft import LoraConfig
from tiny import ALL, BOS, HAS, A, B

from disco_trl import scorers
from disco_trl.critics.survey import survey
from disco_trl.ebm.drawing import draw
from disco_trl.ebm.proposal import Sampler
from disco_trl.learning.advantages import GAMMA, jensen_shannon
from disco_trl.learning.partition import Partition
from disco_trl.learning.records import Clock, Update
from disco_trl.lm.model import padded
from disco_trl.maths.credit import log_returns
from disco_trl.maths.divergences import advantages, pseudo_reward

REWARD = scorers.lift(lambda text: text.count("a") - text.count("b"))
EXACT = {
    "kl": lambda p, pi: (p * (p / pi).log()).sum(),
    "reverse_kl": lambda p, pi: (pi * (pi / p).log()).sum(),
    "js": lambda p, pi: (p * (2 * p / (p + pi)).log() + pi * (2 * pi / (p + pi)).log()).sum(),
    "tv": lambda p, pi: (p - pi).abs().sum(),
    "chi2": lambda p, pi: ((p - pi) ** 2 / pi).sum(),
    0.5: lambda p, pi: ((p.sqrt() - pi.sqrt()) ** 2).sum(),
    0.15: lambda p, pi: -(p**0.15 * pi**0.85).sum(),
}


def gradient(network):
    found = torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None]).double()
    network.zero_grad()
    return found


def displaced(folder, **config):
    """A trainer whose policy has moved away from its reference."""
    trainer = tiny.trainer(
        folder, arguments={"reward_funcs": REWARD, **config.pop("arguments", {})}, beta=2.0, **config
    )
    for parameter in trainer.model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    return trainer


def weighted(trainer, batch, weights):
    return Update.of(batch, trainer.policy.score(*batch.sequences), (weights[:, None] * batch.mask).float())


def step_gradients(trainer, samples, steps, learn):
    """Of whole steps that leave the policy where it is. Unless they `learn`, they leave the learner so too."""
    learner, prompts, found = trainer.learner, trainer.policy.encode([""]) * samples, []
    optimizer, state = torch.optim.SGD(trainer.model.parameters(), 0.0), copy.deepcopy(learner.state_dict())
    learner.estimator._power = lambda *_: 1.0  # Advantages stay in their own units, so that sizes count too.
    for step in range(steps):
        with learner.step(learner.draw(prompts, step), Clock(step, steps), optimizer, lambda figures: None) as update:
            trainer.updater.backward(update, fresh=True)
        found.append(gradient(trainer.model))
        if not learn:
            learner.load_state_dict(copy.deepcopy(state))
    return torch.stack(found)


def assert_unbiased(estimates, exact):
    stderr = (estimates.var(0).sum() / len(estimates)).sqrt()
    assert (estimates.mean(0) - exact).norm() < 2 * stderr < 0.1 * exact.norm()


def differentiable(network):
    return torch.stack([tiny.log_prob(network, (BOS,), ids) for ids in ALL]).exp()


@pytest.mark.parametrize("divergence", EXACT)
def test_each_expected_gradient_is_exact_up_to_scale(tmp_path, divergence):
    trainer = displaced(tmp_path)
    batch, log_p = trainer.target.given(None, ALL), trainer.target.log_score(None, ALL).log_softmax(0)
    log_pi = tiny.log_probs(trainer.model)
    weights = log_pi.exp() * pseudo_reward(divergence)(log_p - log_pi)
    trainer.updater.backward(weighted(trainer, batch, weights), fresh=True)
    ours = gradient(trainer.model)
    EXACT[divergence](log_p.exp(), differentiable(trainer.model)).backward()
    assert torch.cosine_similarity(ours, gradient(trainer.model), 0) > 1 - 1e-5


@pytest.mark.parametrize("group", [[0, 0], [0, 1]], ids=["one prompt", "lone samples"])
def test_the_baseline_adds_no_bias_off_policy(group):
    q, pi = torch.randn(2, 5).double().softmax(1)
    rewards, expected = torch.rand(5).double(), torch.zeros(5).double()
    for pair in torch.cartesian_prod(torch.arange(5), torch.arange(5)):
        first = advantages(rewards[pair], (pi / q)[pair], torch.tensor(group))[0]
        expected += q[pair].prod() * first * (torch.eye(5)[pair[0]] - pi)
    torch.testing.assert_close(expected, pi * (rewards - pi @ rewards))


@pytest.mark.parametrize("token_credit", [False, True])
def test_reverse_kl_is_the_gradient_of_the_rlhf_objective(tmp_path, token_credit):
    trainer = displaced(tmp_path, token_credit=token_credit)
    pi, log_a = differentiable(trainer.model), tiny.log_probs(tiny.model())
    (-(pi * (tiny.count(A) - tiny.count(B) - 2.0 * (pi.log() - log_a))).sum()).backward()
    exact = gradient(trainer.model)
    assert_unbiased(step_gradients(trainer, 256, 70, learn=True)[10:], exact / trainer.args.beta)


def expected_js_surrogate(trainer):
    """Its gradient is the default update's expectation, from the formulas, one completion and one token at a time."""
    critic, target, network, base = trainer.learner.critic, trainer.target, trainer.model, tiny.model()
    batch, trust = target.given(None, ALL), critic.trust
    states, every_token = survey(target.reference, batch).states, torch.arange(6).expand(len(ALL), 3, 6)
    values, worths = critic.values(batch, states).exp(), (critic.twist(batch, states, every_token) + critic.level).exp()
    payouts, p, pi = target.score(batch).exp(), target.log_score(None, ALL).softmax(0), differentiable(network)
    of_values = of_twist = 0
    for ids, chance, v, q, payout in zip(ALL, pi.detach(), values, worths, payouts, strict=True):
        inputs = torch.tensor([[BOS, *ids[:-1]]])
        log_pi, a = network(inputs).logits[0].log_softmax(1), base(inputs).logits[0].softmax(1).detach()
        worth_next, retraced = payout, payout
        for t, token in reversed(list(enumerate(ids))):
            own, twisted_value = log_pi[t, token].detach().exp(), a[t] @ q[t]
            twisted = a[t] * q[t] / twisted_value
            g, u, w = a[t, token] / own * worth_next, retraced / q[t, token], twisted[token] / own
            of_values += chance * (g / v[t]).clamp(max=100).log1p() * log_pi[t, token]
            of_twist += chance * (twisted @ log_pi[t] / 2 + ((w * u).log1p() - w.log1p()) * log_pi[t, token])
            worth_next = (1 - GAMMA) * v[t] + GAMMA * g
            retraced = twisted_value * (1 + GAMMA * w.clamp(max=1) * (u - 1))
    js = torch.xlogy(p, 2 * p / (p + pi) + (p == 0)).sum() + (pi * (2 * pi / (p + pi)).log()).sum()
    return (1 - trust.twist) * ((1 - trust.values) * js - trust.values * of_values) - trust.twist * of_twist


@pytest.mark.parametrize("say", [0.0, 0.4, 0.9], ids=["no critic", "three even parts", "as trained"])
def test_the_default_js_step_has_its_exact_expected_gradient(tmp_path, monkeypatch, say):
    """Through the real step, with the critic that training left. With no say, that is the gradient of JS itself."""
    settings = {"features": HAS, "constraints": ["a"], "max_steps": 4, "learning_rate": 0.0, "max_recoveries": None}
    trainer = displaced(tmp_path, **settings)
    trainer.train()
    monkeypatch.setattr(type(trainer.learner.critic), "_say", lambda *_: say)
    assert trainer.divergence == "js" and trainer.learner.critic.trust.twist == say
    expected_js_surrogate(trainer).backward()
    exact = gradient(trainer.model)
    assert_unbiased(step_gradients(trainer, 1024, 12, learn=False), exact)


@pytest.mark.parametrize("allowed", [torch.ones(len(ALL)), tiny.has(A)], ids=["tilted", "constrained"])
def test_the_logged_loss_is_the_jensen_shannon_divergence(allowed):
    q, pi = (tiny.log_probs(tiny.model(seed=seed)).exp() for seed in (0, 1))
    p = q * tiny.count(B).exp() * allowed
    p /= p.sum()
    exact = (torch.xlogy(p, 2 * p / (p + pi)) + torch.xlogy(pi, 2 * pi / (p + pi))).sum() / 2
    batches = torch.multinomial(q, 32 * 2048, replacement=True).view(32, -1)
    found = torch.tensor([jensen_shannon((p / pi).log()[x] + 0.5, (pi / q)[x]) for x in batches])  # Z is off.
    assert abs(found.mean() - exact) < 4 * found.std() / math.sqrt(32) < exact / 10


def test_token_credit_has_its_fixed_point_at_the_target():
    """With the exact critic and π = p, every token of every possible sample has G_t = exp(v_t): no advantage."""
    network = tiny.model()
    score = (tiny.has(A) * (tiny.count(B) * 1.3).exp()).log()
    a, log_target = tiny.log_probs(network).exp(), tiny.log_probs(network) + score

    def mass(weights, prefix):
        return sum(weight for ids, weight in zip(ALL, weights, strict=True) if ids[: len(prefix)] == prefix)

    def per_token(function):
        return torch.tensor([[function(ids, t) if t < len(ids) else 0.0 for t in range(3)] for ids in ALL]).double()

    def conditionals(weights):
        return per_token(lambda ids, t: (mass(weights, ids[: t + 1]) / mass(weights, ids[:t])).log())

    values = per_token(lambda ids, t: (mass(log_target.exp(), ids[:t]) / mass(a, ids[:t])).log())
    lengths, possible = padded(ALL, 3)[1], score.isfinite()
    at_p = log_returns(conditionals(a) - conditionals(log_target.exp()), values, score, lengths, 0.8)
    mask = (torch.arange(3) < lengths[:, None]) & possible[:, None]
    assert (at_p - values)[mask].abs().max() < 1e-5
    # Under any other policy the return is still unbiased for Z, and tokens do differ.
    other = tiny.log_probs(tiny.model(seed=1)).exp()
    away = log_returns(conditionals(a) - conditionals(other), values, score, lengths, 0.8)
    assert (other @ away[:, 0].exp()).item() == pytest.approx(log_target.exp().sum().item(), rel=1e-5)
    assert (away - values)[mask].abs().max() > 0.5


@pytest.mark.parametrize("size", [1, 2, 8])
def test_the_window_removes_the_bias_of_a_small_groups_z(size):
    """E[h(w)] for each completion sets its gradient. The truth is h at the true Z."""
    q, h = tiny.log_probs(tiny.model()).exp(), pseudo_reward("js")
    log_weights, partition, group = 1.5 * tiny.count(B), Partition(), torch.zeros(size, dtype=torch.long)
    true = h(log_weights - (q @ log_weights.exp()).log())
    errors = {"own": [], "window": []}
    for x in torch.multinomial(q, 3000 * size, replacement=True).view(-1, size):
        own = log_weights[x].logsumexp(0) - math.log(size)
        batch = ["prompt"], log_weights[x], group, torch.tensor([-math.inf])
        window = partition.log_z(*batch)
        partition.update(*batch)
        for name, log_z in (("own", own), ("window", window)):
            errors[name].append((h(log_weights[x] - log_z) - true[x]) * (tiny.count(B)[x] - q @ tiny.count(B)))
    signal = q @ (true * (tiny.count(B) - q @ tiny.count(B)))
    own, window = (abs(torch.cat(errors[name][200:]).mean() / signal) for name in errors)
    print(f"Relative bias with {size} per prompt: {own:.1%} alone, {window:.1%} with the window.")
    assert window < min(own / 4, 0.06)


@pytest.mark.parametrize("lora", [False, True])
def test_chunks_and_checkpointing_leave_the_gradient_alone(tmp_path, lora):
    adapter = {"peft_config": LoraConfig(target_modules="all-linear")} if lora else {}
    trainer = displaced(tmp_path, network=tiny.model("llama"), features=HAS, arguments=adapter)
    prompts = trainer.policy.encode(["a", "b c d a"]) * 4
    batch = draw(trainer.target, prompts, Sampler(trainer.policy), 3)
    weights = torch.randn(8)
    pairs = zip(batch.prompts, batch.completion_ids, strict=True)
    (-torch.stack([tiny.log_prob(trainer.model, p.ids, ids) for p, ids in pairs]) @ weights.double() / 8).backward()
    exact, replays = gradient(trainer.model), []
    update = weighted(trainer, batch, weights)
    layer = next(module for name, module in trainer.model.named_modules() if name.endswith("layers.0.mlp"))
    layer.register_forward_pre_hook(lambda *_: replays.append(1))
    for samples, checkpointing in [(8, False), (1, False), (8, True)]:
        if checkpointing:
            trainer.model.gradient_checkpointing_enable()
        trainer.updater.chunk_samples, replays[:] = samples, []
        trainer.updater.backward(update, fresh=True)
        torch.testing.assert_close(gradient(trainer.model), exact, atol=1e-5, rtol=1e-4)
        assert (len(replays) > 1) == (checkpointing or samples == 1)
