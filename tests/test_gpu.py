"""The paths that only a GPU takes."""

import pytest
import tiny
import torch
from peft import LoraConfig

from disco_trl.lm.model import unpadded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("bf16", [False, None])
@pytest.mark.parametrize("lora", [False, True])
def test_replayed_graphs_follow_the_weights_as_they_train(tmp_path, family, bf16, lora):
    adapter = {"peft_config": LoraConfig(target_modules="all-linear") if lora else None}
    settings = {"features": tiny.HAS, "moments": {"b": 0.8}, "max_steps": 64, "max_completion_length": 12}
    trainer = tiny.trainer(tmp_path, tiny.model(family), ["a", "b c d"], adapter, **settings, use_cpu=False, bf16=bf16)
    trainer.train()
    assert trainer.policy.shortcuts.static and trainer.policy._static.graph is not None
    assert trainer.evaluate()["eval_moment/b"] == pytest.approx(0.8, abs=0.08)
    prompts = [(tiny.A,), (tiny.B, tiny.C, tiny.D)] * 20
    drawn = [lm.sample(prompts, lm.uniforms(40, 0)) for lm in (trainer.policy, trainer.target.reference)]
    for found, network in zip(drawn, (trainer.model.cpu(), tiny.model(family)), strict=True):
        pairs = zip(prompts, unpadded(found.ids, found.lengths), strict=True)
        expected = torch.stack([tiny.log_prob(network, *pair) for pair in pairs])
        assert (found.log_probs.sum(1) - expected).abs().mean() < (1e-3 if bf16 is False else 0.1)
