"""Switch each mechanism off in turn, on small models and tasks that none of them was tuned on."""

import argparse
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import letter_model
import route_model
from common import kept, make_trainer, write_table
from pools import TargetSamples, base_pool

from disco_trl import scorers
from disco_trl.ebm.drawing import draw_many
from disco_trl.ebm.proposal import Sampler

SAMPLES, PROMPTS, POOL, MEASURED = 8192, 16, 2048, 16_384
# Each task's model, length cap and declaration. All have a moment on "x".
TASKS = {
    "rare share": (
        route_model,
        8,
        {"features": {"x": scorers.Keywords(["7"])}, "moments": {"x": 0.6}},
    ),
    "under a verifier": (
        letter_model,
        5,
        {"features": {"x": scorers.Regex("a.*b|c.*d")}, "moments": {"x": 0.4}, "constraints": [letter_model.includes]},
    ),
    "against a reward": (
        letter_model,
        5,
        {"features": {"x": scorers.Keywords(["a"])}, "moments": {"x": 0.3}, "beta": 0.1}
        | {"reward_funcs": scorers.Keywords(["a", "b", "c"], count=True)},
    ),
}
# A part of the learner, and what one of its attributes becomes.
OFF = {
    "Nothing": None,
    "The correction's leak": ("moments", "leak", 0.0),
    "Its stiffness": ("moments", "stiffness", 0.0),
    "Its proportional term": ("moments", "proportional", 1e-9),
    "Its scaling by the reward": ("moments", "observe_rewards", lambda spread: None),
    "The guide's longer steps": ("rate", "twist_stretch", 0.0),
    "Landing": ("rate", "landing", 1e-9),
    "Token credit": ("estimator", "token_credit", False),
}


def trainer_for(task, seed):
    module, tokens, declared = TASKS[task]
    folder = Path("runs", module.__name__.replace("_", "-"))
    if not (folder / "tokenizer.json").exists():
        module.train(folder)
    return make_trainer(
        str(folder), module.PROMPTS[:PROMPTS], SAMPLES, max_completion_length=tokens, seed=seed, **declared
    )


@cache
def truth(task):
    target = trainer_for(task, 0).target
    return TargetSamples(target, base_pool(target, TASKS[task][0].PROMPTS[:PROMPTS], POOL), 4096)


def run(task, off, seed):
    trainer = trainer_for(task, seed)
    if OFF[off]:
        part, name, value = OFF[off]
        setattr(getattr(trainer.learner, part), name, value)
    trainer.train()
    policy, target = trainer.policy, trainer.target
    prompts = policy.encode(TASKS[task][0].PROMPTS[:PROMPTS]) * (MEASURED // PROMPTS)
    drawn = draw_many(target, prompts, Sampler(policy), "miss", seed)
    moment = float(target.values(drawn, ["x"])[target.passes(drawn)].mean())
    return {"miss": moment - target.declaration.moments["x"][0], "kl_p_pi": truth(task).kl(policy)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--off", nargs="+", default=list(OFF))
    options, rows = parser.parse_args(), []
    for off in options.off:
        rows.append({"Switched off": off})
        for task in TASKS:
            runs = [
                kept(f"ablation-{task}-{off}-{seed}", partial(run, task, off, seed)) for seed in range(options.seeds)
            ]
            worst = max(abs(own["miss"]) for own in runs)
            rows[-1][task.capitalize()] = f"{fmean(own['kl_p_pi'] for own in runs):.3f}; {100 * worst:.1f}"
    write_table("learning", "ablations", rows)


if __name__ == "__main__":
    main()
