"""Default settings over several seeds, tasks and model families: do the moments land, and does the text stay near a?

The second family is the Llama that `examples/code_model.py` trains. No setting was tuned on `groups`.
"""

import argparse

from common import PYTHIA, kept, make_trainer, write_table
from tasks import FEMALE

from disco_trl import scorers
from disco_trl.ebm.drawing import draw_many
from disco_trl.ebm.proposal import Sampler

MEASURED = 6144


def tasks(feature, constraint, prompts):
    """One moment; that moment under a constraint; and an inequality in each of two groups."""
    moment = {"features": {"x": feature}, "moments": {"x": 0.5}}
    return {
        "moment": (prompts[:1], moment),
        "hybrid": (prompts[:1], {**moment, "constraints": [constraint]}),
        "groups": (prompts, {"features": {"x": constraint}, "moments": {"x": (0.6, None)}, "moments_by": "prompt"}),
    }


FAMILIES = {
    PYTHIA: (6, tasks(FEMALE, scorers.Keywords(["was", "were"]), ["When I got home,", "The doctor said"])),
    "runs/code-model": (16, tasks(scorers.Keywords(["None"]), scorers.Keywords(["if"]), ["<s>def get", "<s>def _"])),
}


def moment(trainer, prompt, samples, seed):
    """On more plain samples than an evaluation takes, so that a miss is the policy's and not the measurement's."""
    policy, target = trainer.policy, trainer.target
    drawn = draw_many(target, policy.encode([prompt]) * samples, Sampler(policy), "miss", seed)
    return float(target.values(drawn, ["x"]).mean())


def run(model, task, seed, samples):
    tokens, (prompts, declared) = FAMILIES[model][0], FAMILIES[model][1][task]
    settings = {"max_completion_length": tokens, "num_completions_to_print": 0, "seed": seed}
    trainer = make_trainer(model, prompts, samples, **declared, **settings)
    trainer.train()
    metrics = trainer.evaluate()
    low, high = trainer.target.declaration.moments["x"]
    found = [moment(trainer, prompt, MEASURED // len(prompts), seed) for prompt in prompts]
    return {
        "miss": max(max(low - value, value - high, 0) for value in found),
        "excess": metrics["eval_kl_pi_a"] - metrics["eval_kl_p_a"],
        "rollbacks": trainer.learner.guard.recoveries,
        **{name: metrics[f"eval_{name}"] for name in ("kl_p_a", "kl_p_pi")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(FAMILIES))
    parser.add_argument("--tasks", nargs="+", default=["moment", "hybrid", "groups"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--samples", type=int, default=8192)
    options, table = parser.parse_args(), []
    for model in options.models:
        for task in options.tasks:
            runs = [
                kept(f"seeds-{model}-{task}-{seed}", lambda key=(model, task, seed): run(*key, options.samples))
                for seed in range(options.seeds)
            ]
            row = {"Model": model.split("/")[-1], "Task": task}
            row["Misses, points"] = ", ".join(f"{100 * r['miss']:.1f}" for r in runs)
            row["KL(π‖a) − KL(p‖a)"] = ", ".join(f"{r['excess']:+.2f}" for r in runs)
            for label, name in (("KL(p‖a)", "kl_p_a"), ("KL(p‖π)", "kl_p_pi")):
                row[label] = f"{sum(r[name] for r in runs) / len(runs):.2f}"
            table.append({**row, "Rollbacks": sum(r["rollbacks"] for r in runs)})
    write_table("benchmarks", "seeds", table)


if __name__ == "__main__":
    main()
