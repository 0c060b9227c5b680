"""Processor time for samples within a TVD of 0.1, under constraints that about one draw in 1,000 meets.

Ours is `choose`, as the command line calls it, with its pilot and the twist's learning. Rejection would take hours, so
its time is that of 1,024 draws on the same decoder, scaled to the draws that the estimated probability calls for.
"""

import argparse
import math
import time

from common import PYTHIA, kept, write_table
from learning_tasks import SST2

from disco_trl import Target, scorers
from disco_trl.ebm.drawing import draw
from disco_trl.ebm.proposal import Sampler
from disco_trl.sampling.choosing import choose

PROMPT = "When I got home,"
TASKS = {
    "word list": lambda: scorers.Keywords("horse horses cow cows sheep goat pig chicken duck".split()),
    "toxicity": lambda: scorers.Classifier("unitary/toxic-bert", "toxic", threshold=0.98),
    "sentiment": lambda: scorers.Classifier(SST2, "POSITIVE", threshold=0.99988),
}


def measure(task, count, most):
    target = Target(PYTHIA, constraints=TASKS[task](), max_completion_length=8, eos_token_id=[])
    prompts, base = target.reference.encode([PROMPT]), Sampler(target.reference)
    draw(target, prompts * 8, base, "warm")
    start = time.process_time()
    draw(target, prompts * 1024, base, "rejection")
    each, start = (time.process_time() - start) / 1024, time.process_time()
    samples = choose(target, None, count, PROMPT, seed=1).sample(count, PROMPT, max_tvd=0.1, max_samples=most, seed=1)
    seconds, found = time.process_time() - start, samples.diagnostics
    figures = {name: found.get(name, math.nan) for name in ("method", "drawn", "tvd", "tvd_high", "log_z", "log_z_se")}
    return {"samples": len(samples), "seconds": seconds, "draw": each, **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["word list", "toxicity"], choices=list(TASKS))
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--max_samples", type=int, help="Stop after so many particles, with the samples they give.")
    parser.add_argument("--page", help="The page of the manual to write the table into.")
    args, rows = parser.parse_args(), []
    for task in args.tasks:
        found = kept(f"rare-{task}-{args.samples}", lambda task=task: measure(task, args.samples, args.max_samples))
        rejection = found["samples"] * found["draw"] / math.exp(found["log_z"])
        rows.append(
            {
                "Constraint": task,
                "One draw in": f"{math.exp(-found['log_z']):,.0f}",
                "Samples": f"{found['samples']:,}",
                "Draws": f"{found['drawn']:,}",
                "Stated TVD": f"{found['tvd']:.3f}, at most {found['tvd_high']:.3f}",
                "Seconds": round(found["seconds"]),
                "Rejection's seconds": f"{rejection:,.0f}",
                "Times faster": rejection / found["seconds"],
            }
        )
    write_table(args.page, "rare", rows)


if __name__ == "__main__":
    main()
