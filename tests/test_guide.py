"""The reference's options, the soft targets on them, and the twist, against enumeration."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny import ALL, BOS, HAS, A, B, C, D

from disco_trl import Target, scorers
from disco_trl.critics.base import Rollout, Tilted
from disco_trl.critics.survey import DRAWS, TwistValues, survey, twisted
from disco_trl.critics.token_critic import TokenCritic
from disco_trl.ebm.drawing import draw
from disco_trl.ebm.proposal import Sampler
from disco_trl.ebm.records import Completions
from disco_trl.learning.advantages import unforeseen
from disco_trl.lm.draws import draw_evenly
from disco_trl.lm.model import padded
from disco_trl.lm.network import Shortcuts
from disco_trl.lm.prompts import Prompt
from disco_trl.maths.credit import log_surprises

PROMPT, COMPLETIONS = (BOS, A), [(B, C, D), (B, D), (A,)]
IDS, LENGTHS = padded(COMPLETIONS, 3)


def next_tokens(network, temperature=1.0):
    """Every token's log-probability at each place of the completions, by the model's own forward pass."""
    rows = [network(torch.tensor([[*PROMPT, *ids]])).logits[0, 1:-1] for ids in COMPLETIONS]
    return (torch.cat(rows) / temperature).log_softmax(1)


@pytest.mark.parametrize(("parts", "size"), [(1, 5), (1, 100), (3, 64)])
def test_even_draws_are_unbiased_and_never_off_by_a_whole_draw(parts, size):
    masses = torch.rand(parts, 2, size) ** 8 * (torch.rand(parts, 2, size) < 0.7)
    masses[0, :, 0] += 0.1
    tokens, totals = draw_evenly(masses, torch.ones(400, dtype=torch.long), (torch.arange(400) + 0.5) / 400, 16)
    expected = 16 * masses[:, 1].flatten() / totals[1]
    counts = torch.nn.functional.one_hot(tokens, parts * size).sum(1).float()
    assert (counts - expected).abs().max() < 1 and not counts[:, expected == 0].any()
    torch.testing.assert_close(counts.mean(0), expected, atol=1 / 400 + 1e-4, rtol=0)


@pytest.mark.parametrize(("vocabulary", "watched"), [(4500, [7, 4499, 2048]), (6, [3, 1]), (6, range(6))])
@pytest.mark.parametrize("shortcuts", [True, False])
def test_options_stand_for_the_whole_distribution(vocabulary, watched, shortcuts):
    network, watched = tiny.model(vocab_size=vocabulary, spread=0.5), torch.tensor(watched)
    lm, mask = tiny.language_model(network, temperature=0.8), torch.arange(3) < LENGTHS[:, None]
    if not shortcuts:
        lm.use(Shortcuts())
    found = survey(lm, Completions([Prompt(PROMPT)] * 3, IDS, LENGTHS), (watched, torch.rand(3, 3)))
    exact, options, chances = next_tokens(network, 0.8).exp(), found.options[mask].long(), found.chances[mask]
    torch.testing.assert_close(found.log_a, lm.score([PROMPT] * 3, IDS, LENGTHS), atol=1e-5, rtol=0)
    torch.testing.assert_close(chances[:, : len(watched)], exact[:, watched], atol=0, rtol=1e-3)
    assert (torch.zeros_like(exact).scatter_add(1, options, chances) - exact).cumsum(1).abs().max() < 1.01 / DRAWS


@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma2"], ids=["tied", "with a bias", "soft-capped"])
@pytest.mark.parametrize("tuned", ["all weights", "adapter", "no shortcuts"])
def test_soft_targets_have_the_gradient_of_the_options_log_probabilities(family, tuned):
    network = tiny.model(family)
    if family == "phi":
        network.lm_head.bias.data.normal_()
    if tuned == "adapter":
        network = get_peft_model(network, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    lm, trained = tiny.language_model(network, temperature=0.8), [p for p in network.parameters() if p.requires_grad]
    if tuned == "no shortcuts":
        lm.use(Shortcuts())
    options, soft_targets, mask = torch.randint(6, (3, 3, 4)), torch.rand(3, 3, 4), torch.arange(3) < LENGTHS[:, None]
    exact = (next_tokens(network, 0.8).gather(1, options[mask]) * soft_targets[mask]).sum()
    chunks = lm.chunks([PROMPT] * 3, IDS, LENGTHS)
    found = sum(lm.differentiate(chunk, IDS, None, None, (options, soft_targets))[1] for chunk in chunks)
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each, trained) for each in (found, exact)), atol=1e-3, rtol=1e-3)


class Tree:
    """Every completion, with a, the score, and the exact Q of each token."""

    def __init__(self):
        self.a, self.score = tiny.log_probs(tiny.model()).exp(), 1.3 * tiny.count(B) - 2 * tiny.has(A)
        self.ids, self.lengths = padded(ALL, 3)
        self.mask = torch.arange(3) < self.lengths[:, None]
        self.p = self.a * self.score.exp() / (self.a @ self.score.exp())
        # alike[t, i, j]: completions i and j share their first t tokens.
        self.alike = torch.tensor([[[x[:t] == y[:t] for y in ALL] for x in ALL] for t in range(4)]).double()
        self.q = ((self.alike[1:] @ (self.a * self.score.exp())) / (self.alike[1:] @ self.a)).log().T

    def conditionals(self, weights):
        return (self.alike @ weights).log().T.diff() * self.mask

    def values(self, q):
        return (
            torch.stack([(self.alike[t] @ (self.a * q[:, t].exp())) / (self.alike[t] @ self.a) for t in range(3)])
            .log()
            .T
        )

    def wrong(self, size):
        """A Q whose error is a function of the prefix and the token."""
        errors = torch.randn(len(ALL), 3, generator=torch.Generator().manual_seed(0)).double()
        return self.q + size * errors.gather(0, self.alike[1:].argmax(2).T)


def test_an_exact_guide_is_never_surprised_and_a_wrong_one_is_put_right():
    tree = Tree()
    exact = log_surprises(tree.values(tree.q), tree.q, torch.full_like(tree.q, 0.5), tree.score, tree.lengths)
    assert exact[tree.mask].abs().max() < 1e-6
    # Under the guide's own distribution, with whole traces, e^Q·U averages the true worth of the first token.
    q = tree.wrong(0.5)
    guide = ((tree.conditionals(tree.a) + q - tree.values(q)) * tree.mask).sum(1).exp()
    surprises = log_surprises(tree.values(q), q, torch.full_like(q, 1 - 1e-9), tree.score, tree.lengths)
    worth = (tree.alike[1] @ (guide * (q + surprises)[:, 0].exp())) / (tree.alike[1] @ guide)
    torch.testing.assert_close(worth, tree.q[:, 0].exp(), atol=0, rtol=1e-5)


def test_the_guided_update_rests_at_the_target_and_a_wrong_guide_moves_it_only_in_second_order():
    tree = Tree()
    log_a, log_p = tree.conditionals(tree.a), tree.conditionals(tree.p)

    def update(size):
        """At π = p, the expected gradient for each logit of each prefix; and that of the soft targets alone."""
        q = tree.wrong(size)
        batch = SimpleNamespace(lengths=tree.lengths, mask=tree.mask, log_q=log_p, log_a=log_a, log_pi=log_p)
        soft_targets = (log_a + q - tree.values(q) - log_p).exp() / 2
        for weights in (
            soft_targets + unforeseen(batch, TwistValues(tree.values(q), q), tree.score, 1 - 1e-9),
            soft_targets,
        ):
            flows = [tree.alike[t : t + 2] @ (tree.p * weights[:, t]) for t in range(3)]
            gradient = torch.stack([own - log_p[:, t].exp() * prefix for t, (prefix, own) in enumerate(flows)], 1)
            yield float(gradient[tree.mask].norm())

    assert max(update(0)) < 1e-6
    (small, soft_targets_alone), (large, _) = update(0.02), update(0.08)
    assert small < soft_targets_alone / 20 and large > 10 * small


def twisted_log_probs(critic, target):
    batch = target.given(None, ALL)
    seen = survey(target.reference, batch, (critic.watched(), torch.rand(len(ALL), 3)))
    values = twisted(critic, batch, seen)[1]
    return ((seen.log_a + values.drawn - values.before) * batch.mask).sum(1)


@pytest.mark.parametrize("trained", [True, False], ids=["in training", "with no trainer"])
def test_the_twist_learns_the_targets_next_token_distribution(tmp_path, trained):
    if trained:
        trainer = tiny.trainer(tmp_path, features=HAS, constraints=["a"], max_steps=48, per_device_train_batch_size=128)
        trainer.train()
        target, critic = trainer.target, trainer.learner.critic
    else:
        target = Target(tiny.language_model(tiny.model()), features=HAS, constraints=["a"])
        target.fit()
        pool = draw(target, target.reference.encode([""]) * 4096, Sampler(target.reference))
        critic = TokenCritic(target)
        critic.study(Rollout.of_pool(pool), Tilted(target))
    log_a, log_twisted = tiny.log_probs(tiny.model()), twisted_log_probs(critic, target)
    log_p = tiny.exact_target([log_a], allowed=tiny.has(A))[0]
    assert log_twisted.exp().sum() == pytest.approx(1, abs=1e-4)
    assert tiny.kl(log_p, log_twisted) < 0.15 * tiny.kl(log_p, log_a)
    assert critic.trust.twist > 0.8


def test_a_guide_that_cannot_tell_the_outcome_has_no_say(tmp_path):
    in_order = scorers.lift(lambda text: text.split()[:1] < text.split()[-1:])
    trainer = tiny.trainer(tmp_path, constraints=[in_order], eos_token_id=[], max_completion_length=12, max_steps=24)
    trainer.train()
    assert trainer.learner.critic.trust.twist < 0.2
