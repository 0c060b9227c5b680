"""KL(p‖π) against samples and time, beside disco's recipe with all weights and with LoRA.

The recipe is disco's loss and optimizer (JS, Adam, no token credit, no warm start) on our engine. If the library is
importable, the recipe's time is its samples at the library's measured speed. Its fit is free; ours counts, because we
learn from that pool.
"""

import argparse
import importlib.util
import statistics
import time
from functools import partial

import matplotlib.pyplot as plt
import torch
from common import DISTILGPT2, PYTHIA, kept, make_trainer, save_figure, write_table
from pools import TargetSamples, base_pool
from step import Case, timed
from tasks import TASKS
from transformers import TrainerCallback

from disco_trl import scorers

GPU = {"model": DISTILGPT2, "prompt": "", "tokens": 24, "budget": 262_144, "pool": 2_097_152, "tasks": TASKS}
GPU["rates"] = {"all weights": [1.41e-5, 3e-5, 6e-5], "LoRA": [3e-4, 1e-3, 2e-3]}
# On a CPU the tasks start from a prompt, and the keyword is a commoner one.
CPU = {"model": PYTHIA, "prompt": "When I got home,", "tokens": 8, "budget": 32_768, "pool": 65_536}
CPU["rates"] = {"all weights": [4e-6, 7.5e-6, 1.41e-5], "LoRA": [3e-5, 1e-4, 3e-4]}
# So that the best rate lies between the other two.
CPU["other rates"] = {("female", "all weights"): [1.5e-6, 2.5e-6, 4e-6], ("female", "LoRA"): [3e-5, 5.5e-5, 1e-4]}
CPU["tasks"] = {
    "keyword": {"features": {"great": scorers.Keywords(["great"])}, "constraints": ["great"]},
    "female": TASKS["female"],
}
RECIPE = {"per_device_train_batch_size": 256, "token_credit": False, "warm_start": False, "max_recoveries": None}
RECIPE |= {"adam_beta1": 0.9, "adam_beta2": 0.999, "warmup_steps": 0, "fit_samples": 4096}
# Processor seconds on a CPU, so that runs can share a machine.
clock = time.perf_counter if torch.cuda.is_available() else time.process_time


class Trace(TrainerCallback):
    """Records (samples, seconds, KL) eight times, with the clock stopped while it measures."""

    def __init__(self, trainer, truth):
        self.trainer, self.truth, self.points, self.start = trainer, truth, [], clock()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % max(1, state.max_steps // 8) == 0 or state.global_step == state.max_steps:
            seconds = clock() - self.start
            kl = self.truth.kl(self.trainer.policy)
            self.points.append([state.global_step * args.per_device_train_batch_size, seconds, kl])
            self.start = clock() - seconds
            # A rate that is twice as far as it began, halfway through, is not going to be the best.
            control.should_training_stop |= 2 * state.global_step >= state.max_steps and kl > 2 * self.truth.kl_p_a


def run(setup, task, samples, **fields):
    shared = {"max_completion_length": setup["tokens"], "eos_token_id": [], "match_moments": False, "divergence": "js"}
    trainer = make_trainer(setup["model"], [setup["prompt"]], samples, **shared, **setup["tasks"][task], **fields)
    truth = TargetSamples(trainer.target, base_pool(trainer.target, [setup["prompt"]], setup["pool"]))
    trace = Trace(trainer, truth)
    trainer.add_callback(trace)
    trainer.train()
    return {"start": truth.kl_p_a, "fit": trainer.fit_samples_drawn, "points": trace.points}


def peer(setup, task, kind):
    """The run at the rate that ends nearest to p."""
    fields = {**RECIPE, "all_weights": kind != "LoRA", "lr_scheduler_type": "linear" if kind == "LoRA" else "constant"}
    runs = {
        rate: kept(
            f"curves-{setup['model']}-{task}-{kind}-{rate}",
            lambda rate=rate: run(setup, task, setup["budget"], learning_rate=rate, **fields),
        )
        for rate in setup.get("other rates", {}).get((task, kind), setup["rates"][kind])
    }
    rate, best = min(runs.items(), key=lambda item: item[1]["points"][-1][2])
    if not importlib.util.find_spec("disco"):
        return rate, best["points"]
    case = Case(setup["model"], 256, 256, setup["tokens"], (0,) if setup["prompt"] else (), kind)
    speed = statistics.median(kept(f"curves-{setup['model']}-disco-{kind}", partial(timed, "disco", case))["rates"])
    return rate, [[samples, samples / speed, kl] for samples, _, kl in best["points"]]


def ours(setup, task, kind, level):
    """The schedule ends with the run, so each budget is a run of its own. The largest runs only if it is needed."""
    points = []
    for samples in (setup["budget"] // share for share in (16, 8, 4, 2)):
        if len(points) == 3 and points[-1][2] <= level:
            break
        name = f"curves-{setup['model']}-{task}-ours-{kind}-{samples}"
        result = kept(name, partial(run, setup, task, samples, all_weights=kind != "LoRA"))
        points.append([samples + result["fit"], *result["points"][-1][1:]])
    return result["start"], points


def first_at(points, level, axis):
    """Where the curve first reaches `level`, by linear interpolation; None if it never does."""
    for before, point in zip([None, *points], points, strict=False):
        if point[2] <= level:
            share = 1 if before is None else (before[2] - level) / (before[2] - point[2])
            return point[axis] if before is None else before[axis] + share * (point[axis] - before[axis])
    return None


def main():
    setup = GPU if torch.cuda.is_available() else CPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(setup["tasks"]), choices=list(setup["tasks"]))
    tasks, rows = parser.parse_args().tasks, []
    figure, axes = plt.subplots(len(tasks), 2, figsize=(10, 3.2 * len(tasks)), squeeze=False, layout="constrained")
    for task, pair in zip(tasks, axes, strict=True):
        for kind, colour in zip(setup["rates"], ("C0", "C1"), strict=True):
            rate, points = peer(setup, task, kind)
            start, own = ours(setup, task, kind, points[-1][2])
            row = {"Task": task, "Tuned": kind, "Start": start, "Peer's rate": f"{rate:g}", "Peer's end": points[-1][2]}
            row["Ours"] = ", ".join(f"{kl:.3g} at {samples:,}" for samples, _, kl in own)
            for axis, (plot, ratio) in enumerate(zip(pair, ("Fewer samples", "Less time"), strict=True)):
                needed = first_at(own, points[-1][2], axis)
                row[ratio] = f"{points[-1][axis] / needed:.1f}×" if needed else "not reached"
                for name, curve, style in (("disco_trl", own, "o-"), ("disco's recipe", points, ".--")):
                    along, kl = ([point[index] for point in curve] for index in (axis, 2))
                    plot.plot(along, kl, style, color=colour, label=f"{name}, {kind}")
            rows.append(row)
        for plot, label in zip(pair, ("samples", "seconds"), strict=True):
            plot.axhline(start, color="grey", linestyle=":", label="no training")
            plot.set(xscale="log", xlabel=label, ylabel="KL(p‖π), nats", title=task, ylim=(0, None))
            plot.tick_params(which="minor", labelsize=7)
        pair[0].legend(fontsize=8)
    save_figure(figure, "curves")
    write_table("benchmarks", "curves", rows)


if __name__ == "__main__":
    main()
