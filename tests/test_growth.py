"""Work is counted in tokens through the network, so these tests do not depend on the machine."""

import pytest
import tiny
from datasets import IterableDataset

from disco_trl import Target, scorers

pytestmark = pytest.mark.usefixtures("short_study")


def counted(network):
    tokens = []
    network.get_input_embeddings().register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    return tokens


def test_a_long_prompt_is_run_once_for_its_group():
    network = tiny.model("llama", max_position_embeddings=2048)
    lm, prompts = tiny.language_model(network, 8, stop_ids=[]), [(tiny.A, tiny.B) * 250] * 32
    tokens = counted(network)
    drawn = lm.decode(prompts, lm.uniforms(32, 0), False)  # Without the spot check, which scores a few samples again.
    decoding = sum(tokens)
    lm.score(prompts, drawn.ids, drawn.lengths)
    assert decoding <= 500 + 32 * 7 and sum(tokens) - decoding <= 500 + 32 * 7


def test_finished_rows_and_repeated_completions_cost_nothing():
    network = tiny.model()
    lm = tiny.language_model(network, 40)
    tokens = counted(network)
    drawn = lm.sample([(tiny.BOS,)] * 200, lm.uniforms(200, 0))
    assert sum(tokens) < drawn.lengths.sum() < 200 * 30
    tokens.clear()
    lm.score([(tiny.BOS,)] * 200, drawn.ids[:1].repeat(200, 1), drawn.lengths[:1].repeat(200))
    assert sum(tokens) == drawn.lengths[0]


def test_state_stays_bounded_on_a_stream_of_new_prompts(tmp_path):
    stream = IterableDataset.from_generator(lambda: ({"prompt": "a", "number": n} for n in range(10**9)))
    trainer = tiny.trainer(tmp_path, prompts=stream, constraints=[tiny.HAS["a"]], max_steps=40)
    partition, replay = trainer.learner.estimator.partition, trainer.learner.critic.v.replay
    partition.capacity, replay.capacity = 100, 500
    trainer.train()
    assert len(partition.known) == 100 and len(replay["inputs"]) == 500
    assert not trainer.learner.refit.kept and not trainer.learner.stopping.losses


def test_input_past_a_limit_is_refused_before_sampling():
    settings = {"processing_class": tiny.tokenizer(), "max_completion_length": 3}
    with pytest.raises(ValueError, match="the limit is 1000"):
        Target(tiny.model(), features={str(n): scorers.Length() for n in range(1001)}, **settings)
    target = Target(tiny.model(), features=tiny.HAS, moments={"a": 0.5}, moments_by="number", **settings)
    with pytest.raises(ValueError, match="over 10000 groups"):
        target.fit([{"prompt": "a", "number": n} for n in range(10_001)])
