"""What users of TRL's trainers expect of this one."""

import copy
import math
import pickle

import pytest
import tiny
import torch
from datasets import Dataset, IterableDataset
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from tiny import ALL, HAS
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from disco_trl import DistributionalTrainer, GDCConfig, UnreachableError, scorers
from disco_trl.lm.model import padded
from disco_trl.scorers.calling import ScorerError

pytestmark = pytest.mark.usefixtures("short_study")

SHORT = {"features": HAS, "moments": {"b": 0.7}, "max_steps": 5, "fit_samples": 256, "learning_rate": 1e-2}


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])


def scores(lm, space=ALL):
    return lm.score([(tiny.BOS,)] * len(space), *padded(space, 3)).sum(1).double()


def test_logs_callbacks_schedule_and_evaluation(tmp_path):
    events = []

    class Spy(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            events.append(state.global_step)

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            events.append("eval_tvd" in metrics)

    settings = {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 4, "warmup_steps": 0}
    trainer = tiny.trainer(tmp_path, arguments={"callbacks": [Spy()]}, **SHORT | settings, constraints=["a"])
    assert trainer.train().global_step == 4 and events == [1, 2, 3, 4, True]
    log = trainer.state.log_history[0]
    names = (
        "moment/b moment/b_goal moment_passing/b constraint_rate kl_p_pi kl_pi_a tvd log_z ess sampling_gap grad_norm"
    )
    assert log.keys() >= set(names.split()) and log["learning_rate"] == pytest.approx(0.75e-2)


@pytest.mark.parametrize("divergence", ["js", "reverse_kl"])
def test_the_console_gets_a_short_line_with_a_loss_that_falls(tmp_path, capsys, divergence):
    settings = {"max_steps": 32, "logging_steps": 8, "max_completion_length": 3, "save_strategy": "no"}
    config = GDCConfig(tmp_path, features=HAS, moments={"b": 0.9}, divergence=divergence, disable_tqdm=True, **settings)
    trainer = DistributionalTrainer(config, tiny.tokenizer(), tiny.model())
    trainer.train()
    lines, logs = capsys.readouterr().out.splitlines()[:4], trainer.state.log_history[:4]
    assert f"'moment/b': '{logs[0]['moment/b']:.3g} (goal 0.9)'" in lines[0] and max(map(len, lines)) < 200
    assert "entropy" in logs[0] and "entropy" not in lines[0]
    assert logs[-1]["loss"] < logs[0]["loss"] / 3


def test_the_rate_is_the_schedules_times_the_logged_factors_and_the_scheduler_is_left_alone(tmp_path):
    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, lr_scheduler, **kwargs):
            seen.append((optimizer.param_groups[0]["lr"], lr_scheduler.get_last_lr()[0]))

    seen, settings = [], {"learning_rate": None, "max_steps": 10, "warmup_steps": 0, "logging_steps": 1}
    trainer = tiny.trainer(tmp_path, arguments={"callbacks": [Spy()]}, **SHORT | settings)
    trainer.train()
    for step, ((used, scheduled), log) in enumerate(zip(seen, trainer.state.log_history, strict=False)):
        factors = math.prod(value for name, value in log.items() if name.startswith("learning_rate/"))
        assert scheduled == pytest.approx(1e-5 * (1 - step / 10))
        assert used == log["learning_rate"] == pytest.approx(scheduled * factors)
    assert log["learning_rate/search"] > 5 and log["learning_rate/landing"] < 0.5


def test_a_second_call_of_train_goes_on_at_the_rate_that_was_found(tmp_path):
    adapter = {"peft_config": lora()}
    trainer = tiny.trainer(
        tmp_path, arguments=adapter, **SHORT | {"learning_rate": None, "max_steps": 16}, logging_steps=1
    )
    peaks = []
    for _ in range(2):
        trainer.train()
        peaks.append(max(entry.get("learning_rate", 0) for entry in trainer.state.log_history))
    assert 1e-4 < peaks[0] / 4 < peaks[1]


@pytest.mark.parametrize("kind", ["all weights", "several"])
def test_the_best_checkpoint_is_the_nearest_to_the_target_and_is_evaluated_afresh(tmp_path, kind):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen[state.global_step] = weights(trainer)
            for parameter in trainer.model.parameters() if state.global_step == 4 else []:
                parameter.data += parameter.requires_grad * torch.randn_like(parameter)

    every = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2, "max_steps": 4}
    trainer, seen = tiny.trainer(tmp_path, ADAPTED[kind](), **SHORT | every, load_best_model_at_end=True), {}
    trainer.add_callback(Spoil())
    trainer.train()
    assert torch.equal(weights(trainer), seen[2]) and trainer.evaluated_at is None


def test_accumulation_gives_the_same_weights(tmp_path):
    found = []
    for batch, accumulation in [(8, 1), (2, 4)]:
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        trainer = tiny.trainer(
            tmp_path, prompts=["a", "b c d"], **SHORT, **sizes, optim="sgd", max_grad_norm=0, warm_start=False
        )
        trainer.train()
        found.append(weights(trainer))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


@pytest.mark.parametrize("streaming", [False, True])
def test_each_prompt_is_seen_once_per_epoch_with_its_columns(tmp_path, streaming):
    seen = []

    def reward(prompts, completions, completion_ids, number, trainer_state, log_metric, **others):
        assert prompts == ["abcd"[n % 4] for n in number] and trainer_state.max_steps == 6
        seen.extend(number), log_metric("mine", 2.0)
        return [0.1 * len(ids) for ids in completion_ids]

    rows = Dataset.from_dict({"prompt": list("abcd") * 3, "number": range(12)})
    length = {"max_steps": 6} if streaming else {"num_train_epochs": 2}
    data = rows.to_iterable_dataset() if streaming else rows
    trainer = tiny.trainer(
        tmp_path,
        None,
        data,
        {"reward_funcs": reward},
        per_device_train_batch_size=8,
        num_generations=2,
        logging_steps=6,
        **length,
    )
    trainer.train()
    assert seen[::2] == seen[1::2] and sorted(seen[:24:2]) == sorted(seen[24::2]) == list(range(12))
    assert trainer.state.log_history[0]["mine"] == 2 and trainer.divergence == "reverse_kl"


def test_a_stream_that_reaches_a_new_group_fits_it(tmp_path, monkeypatch):
    monkeypatch.setattr("disco_trl.ebm.population.STREAM_ROWS", 8)
    stream = IterableDataset.from_generator(lambda: ({"prompt": "a", "kind": n // 16} for n in range(10**6)))
    trainer = tiny.trainer(tmp_path, prompts=stream, **SHORT, moments_by="kind")
    trainer.train()
    assert list(trainer.target.lambdas["b"]) == ["0", "1", "2"]


def test_chat_prompts_reach_scorers_as_chats(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}d"

    def polite(prompts, completions, **columns):
        assert prompts[0][0]["role"] == "user"
        return ["a" in completion[0]["content"] for completion in completions]

    config = GDCConfig(
        tmp_path, constraints=[polite], max_steps=30, max_completion_length=3, save_strategy="no", disable_tqdm=True
    )
    chats = Dataset.from_dict({"prompt": [[{"role": "user", "content": "b"}]]})
    trainer = DistributionalTrainer(config, tokenizer, tiny.model(), train_dataset=chats)
    trainer.train()
    assert tiny.log_probs(trainer.model, (tiny.B, tiny.D)).exp() @ tiny.has(tiny.A) > 0.85
    assert trainer.sample(1).completions[0][0]["role"] == "assistant"


def test_a_batch_where_nothing_passes_warns_and_changes_nothing(tmp_path):
    def only_in_the_fit(completions, **columns):
        return [len(completions) == 256] * len(completions)

    trainer = tiny.trainer(tmp_path, constraints=[only_in_the_fit], max_steps=3, fit_samples=256, token_credit=False)
    before = weights(trainer)
    with pytest.warns(UserWarning, match="No sample in a batch"):
        trainer.train()
    assert torch.equal(weights(trainer), before)
    assert next(iter(trainer.learner.estimator.partition.known.values()))[0] < -3  # The zeros count toward Z.


def test_an_unreachable_moment_stops_the_run_before_any_update(tmp_path):
    trainer = tiny.trainer(tmp_path, **SHORT | {"moments": {"b": 1.2}})
    before = weights(trainer)
    with pytest.raises(UnreachableError):
        trainer.train()
    assert torch.equal(weights(trainer), before)


def test_a_scorer_that_raises_mid_run_leaves_the_policy_and_its_checkpoints(tmp_path):
    def flaky(completions, trainer_state, **columns):
        return [1 / (3 - trainer_state.global_step)] * len(completions)

    trainer = tiny.trainer(
        tmp_path, **SHORT | {"features": {**HAS, "flaky": flaky}}, save_strategy="steps", save_steps=1
    )
    with pytest.raises(ScorerError, match="'flaky' raised ZeroDivisionError on sample 0"):
        trainer.train()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    assert all(map(torch.equal, trainer.model.parameters(), saved.parameters(), strict=True))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"moments": None}, "Nothing is declared"),
        ({"divergence": "reverse_kl", "constraints": ["a"]}, "infinite under a pointwise.*'js'"),
        ({"divergence": "reverse_kl", "moments": {"a": 1}}, "infinite under a pointwise"),
        ({"auto_find_batch_size": True}, "chunk_tokens"),
        ({"num_generations": 7}, "must divide"),
        ({"constraint_rate": 0.9}, "no constraints"),
        ({"temperature": 0}, "temperature=0"),
        ({"max_completion_length": 64}, "room for 0"),
        ({"prompts": []}, "empty"),
        ({"prompts": ["a"] * 3000 + ["a " * 99]}, "99 tokens"),
        ({"max_steps": -1, "num_train_epochs": 2}, "Set max_steps"),
        (
            {"arguments": {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}},
            "scored exactly",
        ),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, **SHORT | settings).fit()


def test_a_config_pickles_without_its_token_or_code_and_copies_with_them(tmp_path):
    config = GDCConfig(
        tmp_path, features={"f": lambda **_: 0, "a": HAS["a"]}, divergence=lambda w: w, hub_token="hf_secret"
    )
    assert b"hf_secret" not in pickle.dumps(config) and "hf_secret" not in config.to_json_string() + str(config)
    assert pickle.loads(pickle.dumps(config)).features == {"f": "<lambda>", "a": HAS["a"].to_dict()}
    assert b"private text" not in pickle.dumps(GDCConfig(tmp_path, moments=["private text"]))
    assert all(callable(c.features["f"]) and c.hub_token == "hf_secret" for c in (config, copy.deepcopy(config)))


def lora(**settings):
    return LoraConfig(**{"r": 2, "target_modules": "all-linear", **settings})


def several():
    network = get_peft_model(tiny.model("llama"), lora(init_lora_weights=False), adapter_name="sft")
    network.add_adapter("second", lora(init_lora_weights=False))
    network.add_adapter("frozen", lora(init_lora_weights=False))
    network.base_model.set_adapter(["sft", "second"])
    return network


ADAPTED = {
    "all weights": tiny.model,
    "fresh": lambda: get_peft_model(tiny.model("llama"), lora()),
    "loaded": lambda: get_peft_model(tiny.model(), lora(init_lora_weights=False)),
    "pissa": lambda: get_peft_model(tiny.model("llama"), lora(init_lora_weights="pissa")),
    "dora": lambda: get_peft_model(tiny.model("llama"), lora(use_dora=True)),
    "biases": lambda: get_peft_model(tiny.model(), lora(bias="all")),
    "modules_to_save": lambda: get_peft_model(tiny.model("llama"), lora(modules_to_save=["lm_head"])),
    "head": lambda: get_peft_model(tiny.model("llama"), lora(target_modules=["lm_head", "q_proj"])),
    "ia3": lambda: get_peft_model(tiny.model("llama"), IA3Config()),
    "several": several,
}


@pytest.mark.parametrize("kind", ADAPTED)
def test_the_reference_stays_the_starting_policy(tmp_path, kind):
    network = ADAPTED[kind]()
    start, flags = tiny.log_probs(network), [p.requires_grad for p in network.parameters()]
    active = copy.copy(getattr(network, "active_adapters", None)) if kind != "all weights" else None
    trainer = tiny.trainer(tmp_path, network, **SHORT)
    trainer.train()
    torch.testing.assert_close(scores(trainer.target.reference), start, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores(trainer.policy), tiny.log_probs(network), atol=1e-4, rtol=0)
    assert (scores(trainer.policy) - start).abs().max() > 0.01 and flags == [
        p.requires_grad for p in network.parameters()
    ]
    assert active is None or network.active_adapters == active


def test_a_named_adapter_or_another_model_as_reference(tmp_path):
    network = several()
    network.set_adapter("frozen")
    frozen = tiny.log_probs(network)
    trainer = tiny.trainer(tmp_path, network, **SHORT, model_adapter_name="sft", ref_adapter_name="frozen")
    trainer.train()
    torch.testing.assert_close(scores(trainer.target.reference), frozen, atol=1e-4, rtol=0)
    assert network.active_adapters == ["sft"] and all(
        ".sft." in n for n, p in network.named_parameters() if p.requires_grad
    )
    other = tiny.trainer(tmp_path, arguments={"ref_model": tiny.model(seed=1)}, **SHORT)
    torch.testing.assert_close(scores(other.target.reference), tiny.log_probs(tiny.model(seed=1)), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="the model itself"):
        tiny.trainer(tmp_path, network, arguments={"ref_model": network}, **SHORT)


@pytest.mark.parametrize("separate", [False, True])
def test_in_half_precision_the_first_log_ratio_is_rounding_and_the_gap_is_logged(tmp_path, separate):
    arguments = {"peft_config": lora(), "ref_model": tiny.model("llama") if separate else None}
    if separate:
        arguments["ref_model"].requires_grad_(False)
    trainer = tiny.trainer(tmp_path, tiny.model("llama"), arguments=arguments, **SHORT, bf16=True, logging_steps=1)
    trainer.train()
    logs = trainer.state.log_history
    assert abs(logs[0]["kl_pi_a"]) < 0.01 and logs[3]["sampling_gap"] < 0.1


QUANTIZED = {
    "8-bit": lambda: BitsAndBytesConfig(load_in_8bit=True),
    "4-bit": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
}


@pytest.fixture(params=[(bits, family) for bits in QUANTIZED for family in ("gpt2", "llama")], ids=str)
def quantized(request, tmp_path):
    bits, family = request.param
    wide = {"n_embd": 64} if family == "gpt2" else {"hidden_size": 64, "head_dim": 16}
    network = tiny.model(family, spread=0.1, **wide)
    for name, parameter in network.named_parameters():
        if "ln_1.weight" in name or "input_layernorm" in name:
            parameter.data[0] = 6  # Activations that cross the 8-bit outlier threshold for some tokens only.
    network.save_pretrained(tmp_path / "base")
    arguments = {"peft_config": lora(r=8), "quantization_config": QUANTIZED[bits]()}
    return tiny.trainer(
        tmp_path,
        str(tmp_path / "base"),
        arguments=arguments,
        **SHORT | {"max_steps": 64, "fit_samples": 4000, "learning_rate": None},
    )


def test_a_quantized_model_learns_scores_alike_in_any_batch_and_exports(quantized, tmp_path):
    quantized.train()
    four_bit = quantized.model.config.quantization_config.load_in_4bit
    assert quantized.policy.exact == quantized.policy.shortcuts.merge == four_bit
    drawn = quantized.policy.sample([(tiny.BOS,)] * 16, quantized.policy.uniforms(16, 0))
    gap = (quantized.policy.score([(tiny.BOS,)] * 16, drawn.ids, drawn.lengths) - drawn.log_probs).abs().max()
    assert gap < (1e-4 if four_bit else 0.1)
    together = scores(quantized.policy)
    assert together.exp() @ tiny.has(tiny.B) == pytest.approx(0.7, abs=0.1)
    alone = torch.cat([scores(quantized.policy, [ids]) for ids in ALL[::20]])
    torch.testing.assert_close(alone, together[::20], atol=1e-4, rtol=0)
    quantized.save_merged(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    # 8-bit layers also round their inputs, which a plain model does not.
    tolerance = 0.05 if quantized.model.config.quantization_config.load_in_8bit else 1e-4
    assert (
        (tiny.log_probs(merged) - together).abs().mean()
        < tolerance
        < (scores(quantized.target.reference) - together).abs().mean() / 10
    )
    assert not any(getattr(module, "support_avx512bf16_for_cpu", False) for module in quantized.model.modules())


def test_rewards_come_as_names_models_and_functions(tmp_path):
    from transformers import AutoModelForSequenceClassification

    judge = tiny.model(auto=AutoModelForSequenceClassification, num_labels=1)
    judge.save_pretrained(tmp_path / "judge"), tiny.tokenizer().save_pretrained(tmp_path / "judge")
    rewards = {
        "reward_funcs": [str(tmp_path / "judge"), judge, scorers.Length()],
        "reward_processing_classes": [None, tiny.tokenizer(), None],
    }
    trainer = tiny.trainer(tmp_path, prompts=["a "], arguments=rewards, reward_weights=[1, 2, 0.5], beta=2.0)
    value = judge(torch.tensor([[tiny.A, tiny.B]])).logits.item()
    expected = tiny.log_probs(tiny.model(), (tiny.A,), [(tiny.B, tiny.EOS)]) + (3 * value + 1) / 2
    torch.testing.assert_close(trainer.target.log_score("a ", ["b"]), expected, atol=1e-4, rtol=0)
