"""The learning suite: our defaults beside four baselines, on ten tasks. It resumes where it was stopped.

A baseline tries its settings on seed 0, and keeps the one that ends nearest to p. The manual's table shows
every full-size result that is stored, whatever this command was asked to add.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from statistics import fmean

import baselines
from common import kept, make_trainer, stored, write_table
from curves import clock
from learning_tasks import TASKS
from pools import TargetSamples, base_pool
from transformers import set_seed

from disco_trl.ebm.drawing import draw_many
from disco_trl.ebm.proposal import Sampler
from disco_trl.ebm.records import total
from disco_trl.maths.groups import group_mean, index_of

MEASURED, MOST_SEEDS = 2048, 10


@dataclass(frozen=True)
class Method:
    """`tune` takes the place of our trainer's own loop. `needs` is a field that a task must declare.

    `share` is its share of the task's samples, those of the fit included.
    """

    label: str
    tune: Callable | None = None
    fields: dict = field(default_factory=dict)
    needs: str | None = None
    betas: tuple[float, ...] = ()
    share: float = 1.0

    def settings(self, task, rates=None):
        if not (self.tune or self.fields):
            return [{}]
        betas = [{"beta": beta} for beta in self.betas] or [{}]
        return [{"rate": rate, **beta} for rate in task.rates[:rates] for beta in betas]

    def suits(self, task):
        return self.needs is None or self.needs in task.fields


METHODS = {
    "ours": Method("Our defaults"),
    "half": Method("Ours, on half the samples", share=0.5),
    "filtered": Method("Filtered fine-tuning", baselines.filtered),
    "js": Method("Plain JS", fields=baselines.PLAIN_JS),
    "grpo": Method("GRPO, β = 0", baselines.grpo, needs="constraints"),
    "grpo-kl": Method("GRPO", baselines.grpo, needs="constraints", betas=(0.1, 0.3, 1.0)),
    "cgm": Method("CGM-relax", baselines.cgm_relax, needs="moments"),
}


def counted(target):
    """A list that gains the size of each batch that the target scores from now on."""
    sizes, with_scores = [], target.with_scores
    target.with_scores = lambda batch: sizes.append(len(batch)) or with_scores(batch)
    return sizes


def trainer_for(task, samples, **fields):
    task.prepare()
    shape = {"max_completion_length": task.tokens, "eos_token_id": task.stop_ids}
    fields = {"features": task.features(), **shape, **task.fields, **fields}
    return make_trainer(task.model, task.prompts, samples, task.all_weights, **fields)


@cache
def truth(name, scale):
    """Samples of p, from a pool that no method trains on."""
    task = TASKS[name]
    target = trainer_for(task, task.samples).target
    return TargetSamples(target, base_pool(target, task.judged or task.prompts, int(task.pool * scale)), MEASURED)


def outcome(trainer, task, size):
    """The pass rate or each group's moments, and KL(π‖a), on fresh samples of the policy."""
    target, policy = trainer.target, trainer.policy
    prompts = baselines.repeated(policy, task.judged or task.prompts, size)
    drawn = draw_many(target, prompts, Sampler(policy), "outcome", measuring=True)
    group = index_of(map(target.group_of, prompts))[0]
    means = [mean for values in drawn.features.T for mean in group_mean(values, group).tolist()]
    return {"means": means, "kl_pi_a": float((total(drawn.log_q) - total(drawn.log_a)).mean())}


def run(name, method, setting, seed, scale=1.0):
    task, held_out = TASKS[name], truth(name, scale)
    samples = int(((task.samples + task.fit) * method.share - task.fit) * scale)
    rate = {"learning_rate": setting["rate"]} if method.fields and setting else {}
    set_seed(seed)
    trainer = trainer_for(task, samples, seed=seed, **method.fields, **rate)
    sizes, start = counted(trainer.target), clock()
    if method.tune:
        method.tune(trainer, task, samples + int(task.fit * scale), **setting)
    else:
        trainer.train()
    costs = {"seconds": clock() - start, "samples": sum(sizes), "calls": sum(sizes) + trainer.learner.critic.calls}
    distances = {"start": held_out.kl_p_a, "kl_p_pi": held_out.kl(trainer.policy)}
    fresh = MEASURED if "moments" in task.fields else MEASURED // 2
    return costs | distances | outcome(trainer, task, max(int(fresh * scale), 256))


def key(name, method, setting, seed, scale=1.0):
    return "-".join(map(str, ["learning", name, method, *setting.values(), f"x{scale:g}", "seed", seed]))


def best(name, method, seed, scale):
    """Of the settings that have run on this seed, the one that ended nearest to p; and all of those."""
    results = [(own, stored(key(name, method, own, seed, scale))) for own in METHODS[method].settings(TASKS[name])]
    tried = [(setting, result["kl_p_pi"]) for setting, result in results if result]
    return min(tried, key=lambda pair: pair[1], default=[None])[0], [setting for setting, _ in tried]


def measure(name, method, seeds, rates, scale):
    def keep(setting, seed):
        kept(key(name, method, setting, seed, scale), partial(run, name, METHODS[method], setting, seed, scale))

    for setting in METHODS[method].settings(TASKS[name], rates):
        keep(setting, 0)
    for seed in seeds:
        keep(best(name, method, 0, scale)[0], seed)


def row(name, method, scale):
    setting, tried = best(name, method, 0, scale)
    if not tried:
        return None
    runs = [result for seed in range(MOST_SEEDS) if (result := stored(key(name, method, setting, seed, scale)))]
    mean = {figure: fmean(result[figure] for result in runs) for figure in runs[0] if figure != "means"}
    means = map(fmean, zip(*(result["means"] for result in runs), strict=True))
    chosen = ", ".join(f"{word.replace('beta', 'β')} {value:g}" for word, value in setting.items())
    return {
        "Task": name,
        "Start": f"{mean['start']:.2f}",
        "Method": METHODS[method].label,
        "Setting": f"{chosen} (best of {len(tried)})" if setting else "",
        "KL(p‖π), by seed": ", ".join(f"{result['kl_p_pi']:.2f}" for result in runs),
        "Pass rate or moments": ", ".join(f"{value:.2f}" for value in means),
        "KL(π‖a)": f"{mean['kl_pi_a']:.2f}",
        "Samples": f"{mean['samples']:,.0f}",
        "Scorer calls": f"{mean['calls']:,.0f}",
        "Seconds": f"{mean['seconds']:.0f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], choices=range(MOST_SEEDS))
    parser.add_argument("--rates", type=int, default=3, choices=(1, 2, 3), help="How many rates a baseline tries.")
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies budgets and pools. Only 1 is published.")
    options = parser.parse_args()
    for name in options.tasks:
        for method in options.methods:
            if METHODS[method].suits(TASKS[name]):
                measure(name, method, options.seeds, options.rates, options.scale)
    if rows := [found for name in TASKS for method in METHODS if (found := row(name, method, options.scale))]:
        write_table("learning" if options.scale == 1 else None, "learning", rows)


if __name__ == "__main__":
    main()
