"""Both PPO fronts."""

import inspect
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import BOS, EOS, HAS, A, B, C, D
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, HfArgumentParser, PrinterCallback
from transformers.integrations import TensorBoardCallback

from disco_trl import ppo, ppo_loop
from disco_trl.lm.model import LanguageModel
from disco_trl.ppo_loop import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead

PURE = {"do_sample": True, "top_k": 0.0, "top_p": 1.0, "min_length": -1, "pad_token_id": EOS, "max_new_tokens": 3}
QUERY = torch.tensor([C, A])


def judge():
    return tiny.model(seed=2, auto=AutoModelForSequenceClassification, num_labels=1)


def trainer_style(folder, tokenizer=None, reward_model=None, **settings):
    settings = {
        "response_length": 3,
        "save_strategy": "no",
        "disable_tqdm": True,
        "num_sample_generations": 0,
        **settings,
    }
    trainer = ppo.PPOTrainer(
        config=ppo.PPOConfig(str(folder), **settings),
        tokenizer=tokenizer or tiny.tokenizer(),
        policy=tiny.model(),
        ref_policy=None,
        reward_model=reward_model or judge(),
        value_model=judge(),
        train_dataset=Dataset.from_dict({"input_ids": [[C, A], [D]] * 8}),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def head_score(ids):
    network = judge()
    return network.score(network.transformer(torch.tensor([ids])).last_hidden_state)[0, -1].item()


@pytest.mark.parametrize(
    ("batch", "steps", "rate"), [(64, 80, 1e-3), pytest.param(1, 600, 1e-4, marks=pytest.mark.slow)]
)
def test_the_trainer_front_reaches_the_rlhf_optimum(tmp_path, batch, steps, rate):
    sizes = {"per_device_train_batch_size": batch, "total_episodes": batch * steps, "num_ppo_epochs": 1 + (batch > 1)}
    trainer = trainer_style(tmp_path, **sizes, learning_rate=rate, kl_coef=0.2, stop_token="eos", logging_steps=steps)
    trainer.train()
    reward = torch.tensor([head_score([C, A, *ids]) for ids in tiny.ALL])
    log_a, log_pi = (tiny.log_probs(network, (C, A), temperature=0.7) for network in (tiny.model(), trainer.model))
    log_p = (log_a + reward / 0.2).log_softmax(0)
    assert tiny.kl(log_pi, log_p) < (0.05 if batch > 1 else 0.2) * tiny.kl(log_a, log_p)
    log = trainer.state.log_history[0]
    assert log["episode"] == batch * steps and trainer.state.global_step == steps
    assert log["objective/rlhf_reward"] == pytest.approx(log["objective/scores"] - 0.2 * log["objective/kl"])


@pytest.mark.parametrize(
    ("pad", "stop", "response", "read", "penalised"),
    [
        ("[PAD]", "eos", [B, EOS], [B, EOS], False),
        ("[PAD]", "eos", [B, B, B], [B, B, B], True),
        ("[PAD]", None, [EOS, B, D], [EOS, B, D], False),
        ("</s>", "eos", [B, EOS], [B], False),
        ("</s>", None, [B, EOS, D], [B], False),
        ("</s>", "eos", [EOS], [], False),
    ],
)
def test_scores_are_read_where_ppo_read_them(tmp_path, pad, stop, response, read, penalised):
    trainer = trainer_style(
        tmp_path, tiny.tokenizer(pad_token=pad), stop_token=stop, missing_eos_penalty=1.5, kl_coef=2.0
    )
    expected = tiny.log_probs(tiny.model(), (C, A), [response], 0.7) + (head_score([C, A, *read]) - 1.5 * penalised) / 2
    torch.testing.assert_close(
        trainer.target.log_score([{"input_ids": [C, A]}], [response]), expected, atol=1e-4, rtol=0
    )


def test_the_update_schedule_is_ppos_and_moments_can_be_added(tmp_path, capsys):
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_mini_batches": 2}
    trainer = trainer_style(tmp_path, **sizes, features=HAS, moments={"b": 0.5}, kl_coef=1.0, num_sample_generations=2)
    trainer.train(), trainer.save_model()
    assert trainer.state.global_step == trainer.args.num_total_batches == 3 * 16 // 8 and "b" in trainer.target.lambdas
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {6 * 4 * 2}
    assert capsys.readouterr().err.count("reward_model") == 2
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id == EOS


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ppo.PPOConfig(kl_coef=0), "positive|β > 0"),
        (lambda: ppo.PPOConfig(gamma=0.99), "gamma=1"),
        (lambda: ppo.PPOConfig(stop_token="eos", stop_token_id=3), "not both"),
        (lambda: ppo.PPOConfig(model_name="gpt2"), "disco_trl.ppo_loop"),
        (lambda: ppo.PPOConfig(per_gpu_train_batch_size=1), "Use per_device_train_batch_size"),
        (lambda: ppo.GDCConfig(logging_dir="logs"), "TENSORBOARD_LOGGING_DIR"),
        (lambda: ppo.PPOConfig(never_a_field=1), "never_a_field"),
        (lambda: ppo.PPOTrainer(ppo_loop.PPOConfig()), "disco_trl.ppo_loop"),
        (lambda: ppo.AutoModelForCausalLMWithValueHead, "disco_trl.ppo_loop"),
        (lambda: ppo_loop.PPOConfig(output_dir="x"), r"disco_trl.ppo\."),
        (lambda: ppo_loop.PPOConfig(kl_penalty="mse"), "another objective"),
        (lambda: ppo_loop.PPOTrainer(ppo.PPOConfig()), r"disco_trl.ppo\."),
    ],
)
def test_refusals_give_the_remedy(make, message):
    with pytest.raises((ValueError, TypeError, ImportError), match=message):
        make()


class Counter(torch.nn.Module):
    """All that PPO asked of a reward model: it counts the token a."""

    base_model_prefix = "trunk"

    def trunk(self, input_ids, attention_mask, position_ids, return_dict, output_hidden_states, use_cache):
        return SimpleNamespace(hidden_states=[((input_ids == A) & attention_mask)[..., None].float()])

    def score(self, states):
        return states.cumsum(1)


def test_a_reward_model_needs_only_a_trunk_and_a_score(tmp_path):
    def rewards(model):
        target = trainer_style(tmp_path, reward_model=model).target
        return target.given([{"input_ids": [C, A]}], [[A, B, A], [B]]).rewards[:, 0].tolist()

    assert rewards(Counter()) == [3, 1]
    adapted = get_peft_model(judge(), LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    expected = [adapted(torch.tensor([ids])).logits.item() for ids in ([C, A, A, B, A], [C, A, B])]
    assert rewards(adapted) == pytest.approx(expected, abs=1e-5)
    for wrong in (len, "a/name", AutoModelForCausalLMWithValueHead(tiny.model())):
        with pytest.raises((TypeError, ValueError), match="reward_funcs"):
            rewards(wrong)


def test_arguments_that_other_libraries_dropped_are_translated(tmp_path):
    line = f"--logging_dir {tmp_path} --warmup_ratio 0.25 --evaluation_strategy steps --no_cuda --overwrite_output_dir"
    (config,) = HfArgumentParser(ppo.PPOConfig).parse_args_into_dataclasses(line.split())
    assert config.get_warmup_steps(8) == 2 and config.eval_strategy == "steps" and config.use_cpu
    callback = object.__new__(TensorBoardCallback)
    config.configure([callback])
    assert callback.logging_dir == str(tmp_path)

    trainer = loop(accelerator_kwargs={"logging_dir": str(tmp_path), "even_batches": False})
    assert trainer.accelerator.logging_dir == str(tmp_path) and not trainer.accelerator.even_batches


@pytest.mark.parametrize("four_bit", [False, True])
def test_the_value_head_loader_takes_the_old_keywords(tmp_path, four_bit):
    tiny.model("llama").save_pretrained(tmp_path)
    old = {"load_in_8bit": False, "load_in_4bit": four_bit, "bnb_4bit_quant_type": "nf4", "use_auth_token": None}
    model = AutoModelForCausalLMWithValueHead.from_pretrained(pretrained_model_name_or_path=tmp_path, **old)
    weight = model.pretrained_model.model.layers[0].mlp.up_proj.weight
    assert getattr(weight, "quant_type", None) == ("nf4" if four_bit else None)


def test_both_configs_parse_and_name_what_is_unused():
    with pytest.warns(UserWarning, match="unused: vf_coef, lam"):
        (config,) = HfArgumentParser(ppo.PPOConfig).parse_args_into_dataclasses(
            "--kl_coef 0.3 --lam 1 --vf_coef 1".split()
        )
    assert "moments" in inspect.signature(ppo.GDCConfig).parameters
    assert config.beta == 0.3 and config.world_size == 1
    (config,) = HfArgumentParser(ppo_loop.PPOConfig).parse_args_into_dataclasses(
        ["--batch_size", "6", "--tracker_kwargs", '{"a": {}}']
    )
    assert (config.mini_batch_size, config.total_ppo_epochs, config.tracker_kwargs) == (6, 3334, {"a": {}})


def loop(family="gpt2", pad="</s>", peft_config=None, dataset=None, **settings):
    wrapper = AutoModelForSeq2SeqLMWithValueHead if family == "t5" else AutoModelForCausalLMWithValueHead
    model = wrapper.from_pretrained(tiny.model(family), peft_config=peft_config)
    config = ppo_loop.PPOConfig(**{"batch_size": 8, "learning_rate": 1e-3, "ppo_epochs": 1, **settings})
    return ppo_loop.PPOTrainer(config, model, None, tiny.tokenizer(pad_token=pad), dataset)


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.pretrained_model.parameters()])


@pytest.mark.parametrize(
    ("family", "batch", "steps", "rate"),
    [("gpt2", 64, 90, 1e-3), ("t5", 64, 120, 5e-3), pytest.param("gpt2", 1, 600, 3e-4, marks=pytest.mark.slow)],
)
def test_the_loop_front_reaches_the_rlhf_optimum(family, batch, steps, rate):
    trainer = loop(family, batch_size=batch, init_kl_coef=0.5, adap_kl_ctrl=False, learning_rate=rate)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LinearLR(trainer.optimizer, 1, 0, steps)
    for _ in range(steps):
        responses = trainer.generate([QUERY] * batch, return_prompt=False, **PURE)
        stats = trainer.step([QUERY] * batch, responses, [5 + (response == B).sum() for response in responses])
    log_a, log_pi = (
        tiny.log_probs(network, (C, A)) for network in (tiny.model(family), trainer.model.pretrained_model)
    )
    log_p = (log_a + tiny.count(B) / 0.5).log_softmax(0)
    assert tiny.kl(log_pi, log_p) < (0.05 if batch > 1 else 0.15) * tiny.kl(log_a, log_p)
    indexed = (
        "objective/kl ppo/returns/mean ppo/policy/advantages_mean ppo/policy/policykl ppo/loss/value time/ppo/total"
    )
    assert all(isinstance(stats[key], float) for key in indexed.split())


def right_padded(ids, width):
    return torch.nn.functional.pad(ids, (0, width - len(ids)), value=EOS)


UNTIDY = {
    "last n tokens": lambda query, output: (query, output[-3:]),
    "whole output": lambda query, output: (query, output),
    "batch dimension": lambda query, output: (query[None], output[None, len(query) :]),
    "plain lists": lambda query, output: (query.tolist(), output[len(query) :].tolist()),
    "padded response": lambda query, output: (query, right_padded(output[len(query) :], 3)),
    "left-padded query": lambda query, output: (right_padded(query.flip(0), 5).flip(0), output[len(query) :]),
    "right-padded query": lambda query, output: (right_padded(query, 5), output[len(query) :]),
}


@pytest.mark.parametrize("habit", UNTIDY)
@pytest.mark.parametrize("elsewhere", [False, True])
def test_untidy_scripts_get_the_tidy_update(habit, elsewhere):
    if habit == "last n tokens" and elsewhere:
        habit = "plain lists"  # Only a record of the generation can show where a slice reaches into its query.
    found, queries = [], [QUERY, torch.tensor([D, B, A, C])] * 16
    for shape in (lambda query, output: (query, output[len(query) :]), UNTIDY[habit]):
        trainer = loop()
        outputs = (loop() if elsewhere else trainer).generate(queries, **PURE)
        assert {len(output) - len(query) for query, output in zip(queries, outputs, strict=True)} == {1, 2, 3}
        trainer.step(*zip(*map(shape, queries, outputs, strict=True), strict=True), np.arange(32) % 5)
        found.append(weights(trainer))
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [1.0, float("nan")]}, "Score 1 is nan"),
        ({"scores": [1.0, None]}, "Score 1 is None"),
        ({"scores": [1.0]}, "equally many"),
        ({"responses": [[A], []]}, "Response 1 has no tokens"),
        ({"responses": [[A], [99]]}, "each below 6"),
        ({"responses": [[A], [A] * 70]}, "room for"),
        ({"response_masks": [[1], [0]]}, "Mask 1"),
    ],
)
def test_a_bad_batch_is_refused_before_any_update(change, message):
    trainer = loop()
    before = weights(trainer)
    with pytest.raises(ValueError, match=message):
        trainer.step(**{"queries": [QUERY] * 2, "responses": [[A], [B]], "scores": [1.0, 0.0], **change})
    assert torch.equal(weights(trainer), before)


def test_a_response_that_lost_its_start_is_named_and_logged(caplog):
    trainer = loop()
    output = trainer.generate(QUERY, **PURE | {"max_new_tokens": 12, "eos_token_id": -1})
    assert output.shape == (1, 14)
    with pytest.raises(ValueError, match="lacks the first 4 tokens"):
        trainer.step([QUERY], [output[0, -8:]], [1.0])
    assert "lacks the first" in caplog.text


@pytest.mark.parametrize("changed", [False, True])
def test_responses_are_scored_again_only_if_the_script_changed_the_model(changed, monkeypatch):
    found, scored, score = [], [], LanguageModel.score
    monkeypatch.setattr(LanguageModel, "score", lambda lm, *batch: scored.append(len(batch[0])) or score(lm, *batch))
    for elsewhere in (False, True):
        trainers = [loop(peft_config=LoraConfig(fan_in_fan_out=True), batch_size=32) for _ in range(2)]
        trainer, queries = trainers[0], [QUERY] * 32
        responses = trainers[elsewhere].generate(queries, lambda: 2, return_prompt=False, **PURE)
        trainer.model.pretrained_model.transformer.ln_f.weight.data *= 1 + changed
        trainer.optimizer = torch.optim.SGD(trainer.optimizer.param_groups[0]["params"], 1.0)
        scored.clear()
        trainer.step(queries, responses, np.arange(32) % 5)
        assert (32 in scored) == (changed or elsewhere)
        found.append(weights(trainer))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_masked_tokens_count_for_nothing():
    found = []
    for last in (A, D):
        trainer = loop(ppo_epochs=2)
        trainer.step([QUERY] * 2, [[B, C, last], [C, C, last]], [1.0, 0.0], [torch.tensor([1, 1, 0])] * 2)
        found.append(weights(trainer))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_sampling_settings_are_honoured_and_reported_once():
    trainer = loop()
    with warnings.catch_warnings(action="error"):
        own, reference = trainer.generate(
            [QUERY] * 8, ppo_loop.LengthSampler(2, 3), generate_ref_response=True, **PURE | {"eos_token_id": 99}
        )
        trainer.step([QUERY] * 8, own, torch.arange(8))
    assert {len(ids) for ids in own + reference} == {4}
    with pytest.warns(UserWarning, match="pure where"):
        best = trainer.generate([QUERY] * 8, return_prompt=False, top_k=1, max_new_tokens=np.int64(2), temperature=0.5)
    assert len({tuple(ids.tolist()) for ids in best}) == 1
    with pytest.warns(UserWarning) as caught:
        stats = [trainer.step([QUERY] * 8, best, torch.arange(8)) for _ in range(2)]
    assert sorted(str(warning.message)[:12] for warning in caught) == ["The sampling", "With top_k a"]
    expected = -tiny.log_prob(trainer.model.pretrained_model, (C, A), best[0].tolist(), 0.5).item()
    assert stats[1]["objective/entropy"] == pytest.approx(expected, abs=0.2)


def test_beta_adapts_and_scores_are_scaled_then_clipped():
    trainer = loop(use_score_scaling=True, use_score_norm=True, score_clip=0.5, horizon=100)
    stats = trainer.step([QUERY] * 3, [[A], [B], [C]], [0.0, 1.0, 11.0])
    deviation = np.std([0, 1, 11], ddof=1)
    assert stats["ppo/mean_scores"] == pytest.approx(np.clip((np.array([0, 1, 11]) - 4) / deviation, -0.5, 0.5).mean())
    assert stats["objective/effective_kl_coef"] == pytest.approx(0.2 * deviation)
    assert trainer.kl_ctl.value == pytest.approx(0.2 * (1 - 0.2 * 3 / 100))


def test_the_dataloader_helpers_and_saved_adapter(tmp_path):
    rows = Dataset.from_dict(
        {"input_ids": [[C, A]] * 20, "query": ["c a"] * 20, "review": ["dropped"] * 20}
    ).with_format("torch")
    trainer = loop(peft_config=LoraConfig(target_modules="all-linear"), dataset=rows, gradient_checkpointing=True)
    for batch in trainer.dataloader:
        responses = ppo_loop.respond_to_batch(trainer.model, batch["input_ids"], txt_len=4)
        stats = trainer.step(batch["input_ids"], responses, responses[:, 0].float())
        trainer.log_stats(stats, batch, responses[:, 0].float())
    assert len(trainer.dataloader) == 2 and batch.keys() == {"input_ids", "query"} and responses.shape == (8, 4)
    trainer.save_pretrained(tmp_path)
    logits, _, values = trainer.model(QUERY[None])
    torch.testing.assert_close(PeftModel.from_pretrained(tiny.model(), tmp_path)(QUERY[None]).logits, logits)
    assert values.shape == (1, 2) and not torch.allclose(logits, tiny.model()(QUERY[None]).logits)


def test_shared_layers_are_frozen_and_stored_once():
    model = AutoModelForCausalLMWithValueHead.from_pretrained(tiny.model())
    reference = ppo_loop.create_reference_model(model, num_shared_layers=1)
    ours, theirs = (wrapper.pretrained_model.transformer.h for wrapper in (model, reference))
    assert ours[0].ln_1.weight is theirs[0].ln_1.weight and ours[1].ln_1.weight.requires_grad
    trainer = ppo_loop.PPOTrainer(
        ppo_loop.PPOConfig(batch_size=2, learning_rate=0.01), model, reference, tiny.tokenizer()
    )
    trainer.step([[BOS]] * 2, [[A], [B]], [1, 0])
    assert all(map(torch.equal, reference.pretrained_model.parameters(), tiny.model().parameters(), strict=True))
