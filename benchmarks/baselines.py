"""The learning suite's methods. Each tunes the policy of an untrained trainer, at one learning rate."""

import math

import torch
from common import lora
from datasets import Dataset
from pools import fitted_scores, resampled
from transformers import PrinterCallback, get_linear_schedule_with_warmup
from trl import GRPOConfig, GRPOTrainer

from disco_trl.ebm.drawing import draw, draw_many
from disco_trl.ebm.proposal import Sampler
from disco_trl.ebm.records import total
from disco_trl.maths.groups import index_of, members
from disco_trl.maths.importance import normalised

BATCH = 64
# On-policy f-DPG with none of our critics and controllers. Giving a rate turns the search for one off.
PLAIN_JS = {"divergence": "js", "token_credit": False, "warm_start": False, "match_moments": False}
PLAIN_JS |= {"max_recoveries": None, "adam_beta1": 0.9, "adam_beta2": 0.999, "warmup_steps": 0}


def ascend(policy, batches, steps, rate):
    """Adam with linear decay on Σ weight·log π, for each batch and its weights."""
    parameters = [parameter for parameter in policy.network.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, rate)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, steps)
    for batch, weights in batches:
        with policy.differentiable():
            for chunk in policy.chunks(*batch.sequences):
                log_pi = policy.differentiate(chunk, batch.ids, None, None)[0]
                (-log_pi @ weights[:, None].expand(batch.ids.shape)[chunk.at].to(log_pi)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def repeated(policy, prompts, samples):
    encoded = policy.encode(prompts)
    return [prompt for prompt in encoded for _ in range(samples // len(encoded))]


def filtered(trainer, task, samples, rate):
    """Draw from a, fit λ on all of that, and fine-tune on the samples that pass, resampled by p/a."""
    target, policy = trainer.target, trainer.policy
    prompts = repeated(policy, task.prompts, samples)
    pool = draw_many(target, prompts, Sampler(target.reference), "filtered", trainer.args.seed)
    weights = normalised(fitted_scores(target, pool)[0], pool.group)
    kept = resampled(weights, int(weights.count_nonzero()))
    # Where few samples pass, batches are smaller, so that there are still enough steps.
    size = min(max(len(kept) // 32, 1), BATCH // 2)
    parts = [rows for _ in range(task.passes) for rows in kept[torch.randperm(len(kept))].split(size)]
    ascend(policy, ((pool[rows], torch.full(rows.shape, 1 / size)) for rows in parts), len(parts), rate)


def relaxed_weights(gaps, log_ratios, eta):
    """CGM-relax's unbiased gradient of ‖E[φ] − μ‖² + η·KL(π‖a), as each sample's factor on ∇log π.

    `gaps` is φ − μ, `(samples, features)`, and `log_ratios` is log π − log a, `(samples,)`.
    """
    size = len(gaps)
    violation = 2 * (gaps * (gaps.sum(0) - gaps)).sum(1) / (size * (size - 1))
    return violation + eta * (log_ratios - (log_ratios.sum() - log_ratios) / (size - 1)) / size


def cgm_relax(trainer, task, samples, rate, eta=0.1):
    """Each group of prompts has a loss of its own."""
    target, policy, steps = trainer.target, trainer.policy, samples // BATCH
    prompts, goals = repeated(policy, task.prompts, BATCH), torch.from_numpy(target.bounds[0])
    groups = members(index_of(map(target.group_of, prompts))[0])

    def batches():
        for step in range(steps):
            batch = draw(target, prompts, Sampler(policy), "cgm", trainer.args.seed, step)
            gaps, log_ratios = target.values(batch, target.steered) - goals, total(batch.log_q) - total(batch.log_a)
            weights = torch.zeros_like(log_ratios)
            for rows in groups:
                weights[rows] = -relaxed_weights(gaps[rows], log_ratios[rows], eta) / len(groups)
            yield batch, weights

    ascend(policy, batches(), steps, rate)


def grpo(trainer, task, samples, rate, beta=0.0):
    """TRL's trainer, on a copy of the model, with the constraint as its reward."""
    target, groups = trainer.target, BATCH // 8

    def passes(prompts, completion_ids, **columns):
        return target.passes(target.given(prompts, completion_ids)).double().tolist()

    config = GRPOConfig(
        trainer.args.output_dir,
        max_steps=samples // BATCH,
        per_device_train_batch_size=BATCH,
        num_generations=BATCH // groups,
        max_completion_length=task.tokens,
        learning_rate=rate,
        beta=beta,
        seed=trainer.args.seed,
        model_init_kwargs={"dtype": "float32"},
        disable_dropout=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    peer = GRPOTrainer(
        task.model,
        passes,
        config,
        Dataset.from_dict({"prompt": task.prompts * math.ceil(groups / len(task.prompts))}),
        peft_config=None if task.all_weights else lora(),
    )
    peer.remove_callback(PrinterCallback)
    peer.train()
    tuned = peer.model.state_dict()
    trainer.model.load_state_dict({name: tuned[name] for name in trainer.model.state_dict()})
