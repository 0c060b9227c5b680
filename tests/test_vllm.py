"""TRL's real vLLM client against a stand-in server. No real engine runs here."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel
from servers import serving

from disco_trl.lm.model import padded, unpadded
from disco_trl.training.vllm import EngineSampler

pytestmark = pytest.mark.usefixtures("short_study")


class Server:
    """Serves the adapter that it was last sent, at a temperature of its own, so q is not the policy."""

    def __init__(self):
        self.lm, self.requests, self.drop_log_probs = None, [], False

    def __call__(self, path, body):
        request = json.loads(body or "{}")
        if path == "/v1/load_lora_adapter":
            network = PeftModel.from_pretrained(tiny.model("llama"), request["lora_path"])
            self.lm = tiny.LanguageModel(network, tiny.tokenizer(), 3, temperature=1.6)
        if path == "/v1/completions":
            self.requests.append(request)
            drawn = self.lm.sample(
                list(map(tuple, request["prompt"])), self.lm.uniforms(len(request["prompt"]), len(self.requests))
            )
            rows = zip(request["prompt"], unpadded(drawn.ids, drawn.lengths), drawn.log_probs.tolist(), strict=True)
            return {"choices": [self.choice(*row) for row in rows]}
        lora = {"lora_config": {"max_lora_rank": 64, "max_loras": 4}, "parallel_config": {"data_parallel_size": 1}}
        return {"data": [{"id": "base"}], "vllm_config": lora}

    @property
    def drawn(self):
        return sum(len(request["prompt"]) for request in self.requests)

    def choice(self, prompt, ids, log_probs):
        top = [{f"token_id:{token}": value} for token, value in zip(ids, log_probs, strict=False)]
        found = {
            "tokens": [f"token_id:{token}" for token in ids],
            "token_logprobs": log_probs[: len(ids)],
            "top_logprobs": top,
        }
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": None if self.drop_log_probs else found}


def test_the_engines_log_probabilities_are_q(tmp_path, monkeypatch):
    for module in ("vllm_client", "vllm_generation"):
        monkeypatch.setattr(f"trl.generation.{module}.is_vllm_available", lambda **_: True)
    server, log_a = Server(), tiny.log_probs(tiny.model("llama"))
    with serving(server) as url:
        settings = {
            "use_vllm": True,
            "vllm_mode": "server",
            "vllm_server_base_url": url,
            "per_device_train_batch_size": 256,
        }
        adapter = {"peft_config": LoraConfig(target_modules="all-linear", lora_dropout=0.0)}
        trainer = tiny.trainer(
            tmp_path,
            tiny.model("llama"),
            None,
            adapter,
            **settings,
            features=tiny.HAS,
            moments={"b": 0.9},
            max_steps=64,
            fit_samples=6000,
        )
        trainer.train()
        log_p = tiny.exact_target([log_a], [tiny.has(tiny.B)], [0.9])[0]
        assert tiny.kl(log_p, tiny.log_probs(trainer.model)) < 0.1 * tiny.kl(log_p, log_a)
        assert trainer.state.log_history[0]["sampling_gap"] > 0.1
        assert server.drawn == 64 * 256 + trainer.fit_samples_drawn
        ratios = trainer.state.log_history[0]
        assert ratios["vllm_ratio/mean"] == pytest.approx(1, abs=0.1) and ratios["vllm_ratio/min"] < 1
        assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["_vllm"]

        def near(found, log_probs, samples):
            share = log_probs.exp() @ tiny.has(tiny.B)
            return abs(found - share) < 4 * (share * (1 - share) / samples).sqrt()

        # Evaluation describes the policy as it is served, and samples still come from the target.
        before, trainer.args.eval_samples = server.drawn, 2048
        found = trainer.evaluate()["eval_moment/b"]
        served = server.lm.score([(tiny.BOS,)] * len(tiny.ALL), *padded(tiny.ALL, 3)).sum(1).double()
        assert server.drawn == before + 2048 and near(found, served, 2048)
        texts = trainer.sample(1000, seed=0).completions
        assert server.drawn > before + 3048 and near(sum("b" in text for text in texts) / 1000, log_p, 1000)

        exact = trainer.learner.draw(trainer.schedule.at(0), 0)
        bounded, figures = replace(trainer._vllm, max_ratio=1.2).bounded(exact)
        before, after = ((each.batch.log_pi - each.batch.log_q).sum(1).exp() for each in (exact, bounded))
        torch.testing.assert_close(after, before.clamp(max=1.2))
        assert 0 < figures["vllm_ratio/truncated"] == (before > 1.2).double().mean()
        sent = server.requests[-1]
        assert (sent["top_k"], sent["top_p"], sent["repetition_penalty"], sent["stop_token_ids"]) == (
            0,
            1,
            1,
            [tiny.EOS],
        )
        server.drop_log_probs = True
        with pytest.raises(ValueError, match="no log-probability"):
            trainer.rehearse()


def test_a_colocated_engines_generator_follows_the_seed_and_the_step():
    engine = SimpleNamespace(mode="colocate", tensor_parallel_size=1)
    sampler = EngineSampler(tiny.LanguageModel(tiny.model(), tiny.tokenizer(), 3), engine=engine)
    draws = [sampler.for_batch(8, *at) and torch.rand(()).item() for at in ((0, 0), (0, 1), (1, 0), (0, 0))]
    assert len(set(draws)) == 3 and draws[0] == draws[3]
