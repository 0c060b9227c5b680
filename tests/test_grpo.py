"""The GRPO front: its targets by enumeration, its settings, and what public scripts need of it."""

import dataclasses
import inspect
import pickle
import warnings
from dataclasses import dataclass

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from tiny import A, B, C
from transformers import PrinterCallback

from disco_trl import Target
from disco_trl.grpo import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser

QUIET = {"max_completion_length": 3, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
RUN = {"max_steps": 70, "per_device_train_batch_size": 128, "num_generations": 128, "learning_rate": 5e-3}


def has_a(completion_ids, **columns):
    return [float(A in ids) for ids in completion_ids]


def count_b(completion_ids, **columns):
    return [min(ids.count(B), 1) / 2 for ids in completion_ids]


def build(folder, rewards=has_a, rows=({"prompt": "c"},), eval_rows=None, **fields):
    args = GRPOConfig(str(folder), **QUIET | fields)
    trainer = GRPOTrainer(tiny.model(), rewards, args, Dataset.from_list(list(rows)), eval_rows, tiny.tokenizer())
    trainer.remove_callback(PrinterCallback)
    return trainer


def distance(trainer, **declared):
    """KL(p‖π) after training, and before."""
    log_a = tiny.log_probs(tiny.model(), (C,))
    log_p = tiny.exact_target([log_a], **declared)[0]
    trainer.train()
    return tiny.kl(log_p, tiny.log_probs(trainer.model, (C,))), tiny.kl(log_p, log_a)


@pytest.mark.parametrize(
    ("rewards", "fields", "declared"),
    [
        (has_a, {}, {"allowed": tiny.has(A)}),
        ([has_a, count_b], {}, {"allowed": tiny.has(A) * tiny.has(B)}),
        (
            [has_a, count_b],
            {"beta": 0.5, "coverage": GRPOConfig.coverage, "reward_weights": [1, -2]},
            {"bonus": 2 * (tiny.has(A) - tiny.has(B))},
        ),
        (
            has_a,
            {"features": {"b": tiny.HAS["b"]}, "moments": {"b": 0.7}},
            {"allowed": tiny.has(A), "features": [tiny.has(B)], "moments": [0.7]},
        ),
    ],
    ids=["right answers", "the highest sum", "beta above 0", "with a moment"],
)
def test_it_reaches_its_stated_target(tmp_path, rewards, fields, declared):
    """Any coverage has the same target, and a high one gets there in fewer steps."""
    after, before = distance(build(tmp_path, rewards, **RUN, **{"coverage": 1.0} | fields), **declared)
    assert after < 0.05 and after < before / 8


def test_without_coverage_the_right_answers_lose_their_proportions(tmp_path):
    assert distance(build(tmp_path, **RUN | {"max_steps": 40}, coverage=0), allowed=tiny.has(A))[0] > 0.3


def advantages(trainer):
    """One step's samples, and the weight of each."""
    learner, found = trainer.learner, {}
    estimate = learner.estimator.estimate
    learner.estimator.estimate = lambda *given: found.setdefault("estimate", estimate(*given))
    trainer.train()
    return trainer._last_batch, found["estimate"].advantages[:, 0]


def test_none_is_left_out_of_a_sum_and_an_unscored_completion_is_not_pushed(tmp_path):
    def first(completion_ids, task, **columns):
        return [
            None if own != "a" or ids[0] == C else 5.0 + (A in ids)
            for ids, own in zip(completion_ids, task, strict=True)
        ]

    def second(completion_ids, task, **columns):
        return [float(B in ids) if own == "b" else None for ids, own in zip(completion_ids, task, strict=True)]

    rows = [{"prompt": "c", "task": task} for task in "abc"]
    sizes = {"max_steps": 1, "per_device_train_batch_size": 96, "num_generations": 32, "logging_steps": 1}
    trainer = build(tmp_path, [first, second], rows, **sizes, shuffle_dataset=False, eval_samples=96)
    batch, weights = advantages(trainer)
    assert [prompt.columns["task"] for prompt in batch.prompts[::32]] == list("abc")
    unscored = batch.rewards.isnan().all(1)
    assert unscored[:32].any() and unscored[64:].all() and not weights[unscored].any()
    assert weights[:32].abs().sum() > 1 and abs(weights[:32].sum()) < 1e-6
    log = trainer.state.log_history[0]
    assert (
        log["rewards/first/mean"] == pytest.approx(float(batch.rewards[:, 0].nanmean()))
        and log["rewards/first/mean"] > 5
    )
    assert log["reward"] == pytest.approx(float(batch.rewards.nansum(1)[~unscored].mean()))
    assert trainer.evaluate()["eval_reward/first"] > 5

    trainer.save_model()
    loaded = Target.from_pretrained(tmp_path, tiny.model(), scorers={"first": first, "second": second})
    assert loaded.skip_none_rewards and loaded.keeps_best
    with pytest.raises(ValueError, match="beta=0"):
        trainer.sample(1)


def test_logs_are_those_of_trl_on_the_same_completions(tmp_path):
    trainer = build(tmp_path, [has_a, count_b], max_steps=1, logging_steps=1, per_device_train_batch_size=32, beta=0.1)
    trainer.train()
    log, batch = trainer.state.log_history[0], trainer._last_batch
    ended = torch.tensor([ids[-1] == tiny.EOS for ids in batch.completion_ids])
    expected = {
        "rewards/has_a/std": batch.rewards[:, 0].std(),
        "reward_std": batch.rewards.sum(1).std(),
        "completions/clipped_ratio": 1 - ended.double().mean(),
        "completions/mean_terminated_length": batch.lengths[ended].double().mean(),
        "entropy": -batch.log_pi.sum() / batch.lengths.sum(),
        "num_tokens": batch.lengths.sum() + 32,
        "frac_reward_zero_std": 0,
        "kl": 0,
    }
    assert {name: log[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, abs=1e-5)


@pytest.mark.filterwarnings("ignore:With")
def test_evaluation_ranks_checkpoints_by_reward(tmp_path):
    every = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = build(
        tmp_path, eval_rows=["c", "d"], max_steps=2, num_generations_eval=4, load_best_model_at_end=True, **every
    )
    trainer.train()
    logs = [log for log in trainer.state.log_history if "eval_loss" in log]
    assert trainer.state.best_metric == max(log["eval_reward"] for log in logs)
    assert {"eval_rewards/has_a/mean", "eval_pass@4"} <= logs[0].keys() and len(trainer.evaluation.samples) == 8


def test_a_resumed_run_ends_where_the_whole_one_does(tmp_path):
    rows, fields = [{"prompt": word} for word in "abcd"], {"max_steps": 6, "learning_rate": 0.01, "logging_steps": 6}
    whole = build(tmp_path, rows=rows, **fields | {"save_strategy": "steps", "save_steps": 3})
    whole.train()
    resumed = build(tmp_path, rows=rows, **fields)
    resumed.train(tmp_path / "checkpoint-3")
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters(), strict=True))
    assert resumed.learner.solved.prompts == whole.learner.solved.prompts
    assert resumed.state.num_input_tokens_seen == whole.state.num_input_tokens_seen


def test_reused_batches_keep_trls_counts_of_samples_and_updates(tmp_path):
    seen, updates = [], []

    def counting(completion_ids, **columns):
        seen.append(len(completion_ids))
        return has_a(completion_ids)

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 8}
    trainer = build(tmp_path, counting, max_steps=16, num_iterations=2, **sizes)
    trainer.create_optimizer().register_step_post_hook(lambda *given: updates.append(1))
    trainer.train()
    assert seen == [16, 16] and len(updates) == 16


def test_it_has_trls_arguments_fields_and_defaults():
    assert [*inspect.signature(GRPOTrainer.__init__).parameters] == [
        *inspect.signature(trl.GRPOTrainer.__init__).parameters
    ]
    ours = {entry.name: entry.default for entry in dataclasses.fields(GRPOConfig)}
    differing = {entry.name for entry in dataclasses.fields(trl.GRPOConfig) if ours[entry.name] != entry.default}
    harmless = {
        "logging_nan_inf_filter",
        "ddp_find_unused_parameters",
        "remove_unused_columns",
        "num_completions_to_print",
    }
    assert differing <= harmless


def test_unused_settings_are_named_in_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kwargs = {"top_k": 5, "eos_token_id": [A]}
        config = GRPOConfig(
            "unused", **QUIET, loss_type="dr_grpo", top_p=0.9, warmup_ratio=0.1, generation_kwargs=kwargs
        )
    (message,) = (str(each.message) for each in caught if each.category is UserWarning)
    assert message.endswith("unused: top_p, loss_type, generation_kwargs['top_k'].")
    assert config.warmup_steps == 0.1 and config.eos_token_id == [A]


@pytest.mark.parametrize(
    "fields",
    [
        {"sync_ref_model": True, "beta": 0.1},
        {"vllm_structured_outputs_regex": "a"},
        {"generation_kwargs": {"suppress_tokens": [A]}},
        {"max_completion_length": None},
        {"beta": -1.0},
        {"divergence": "js"},
        {"coverage": -0.5},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_setting_is_refused_by_name(tmp_path, fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        build(tmp_path, **fields)


def test_moments_on_a_continuous_reward_need_a_beta(tmp_path):
    def continuous(completion_ids, **columns):
        return [hash(tuple(ids)) % 997 / 997 for ids in completion_ids]

    declared = {"features": {"b": tiny.HAS["b"]}, "moments": {"b": 0.5}, "max_completion_length": 12}
    with pytest.raises(ValueError, match="beta above 0"):
        build(tmp_path, continuous, [{"prompt": "c", "number": n} for n in range(16)], **declared).train()


def test_environments_and_images_are_refused_by_name(tmp_path):
    for name in ("tools", "rollout_func", "environment_factory"):
        with pytest.raises(ValueError, match=name):
            GRPOTrainer("unloaded", has_a, **{name: [print]})
    with pytest.raises(ValueError, match="image"):
        build(tmp_path, rows=[{"prompt": "c", "image": "cat.png"}])


def test_a_script_can_subclass_parse_copy_and_pickle_the_config():
    @dataclass
    class Own(GRPOConfig):
        system_prompt: str | None = None

    flags = "--output_dir x --use_cpu --beta 0.04 --warmup_ratio 0.1 --system_prompt Hi --generation_batch_size 32"
    config, model = TrlParser((Own, ModelConfig)).parse_args_into_dataclasses([*flags.split(), "--torch_dtype=auto"])
    assert (model.dtype, model.torch_dtype, model.trust_remote_code) == ("auto", "auto", False)
    assert (config.beta, config.system_prompt, config.steps_per_generation) == (0.04, "Hi", 4)
    assert dataclasses.replace(config, seed=1).generation_batch_size == 32
    assert pickle.loads(pickle.dumps(GRPOConfig("x", use_cpu=True))).learning_rate == 1e-6
