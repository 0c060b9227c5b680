"""Do the stated errors hold? Each figure is against the truth, on a model whose rates are known."""

import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
from common import kept, write_table
from scipy.optimize import brentq

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import markov  # noqa: E402

from disco_trl import audit  # noqa: E402

SEEDS = range(100, 112)
# A base rate, and the prompts. Where there are several, a fifth of them start at ten times that rate.
GRID = list(itertools.product((0.003, 0.02, 0.08), (1, 300, 100_000)))
KINDS = {"binary": (markov.A, 1, 0.5), "count": (markov.COUNT, 3, 0.3)}


def run(kind, rate, prompts):
    scorer, length, goal = KINDS[kind]
    goal, share = max(goal, 9 * rate) if kind == "count" else goal, 0.2 * (prompts > 1)
    world, rows = (rate, 10 * rate, share, length), markov.prompts(prompts, share)
    target = markov.target(rate, 10 * rate, length, features={"a": scorer}, moments={"a": goal})
    exact = brentq(lambda lam: markov.moment(lam, *world) - goal, -20, 20)
    found = {"lambda": [], "audit": []}
    for seed in SEEDS:
        fit = target.fit(rows, num_samples=1024, seed=seed).groups[""]
        found["lambda"].append(abs(fit.lambdas["a"] - exact) <= 1.96 * fit.stderr["a"])
        row = audit(target.reference, {"a": scorer}, rows, seed=seed)[0]
        found["audit"].append(row["low"] <= markov.moment(0, *world) <= row["high"])
    return {name: list(map(float, values)) for name, values in found.items()}


def trust(rate, prompts, length, nats):
    """The base model against a reward of `nats` for each "a"."""
    target = markov.target(rate, length=length, features=None, reward_funcs=markov.COUNT, beta=1 / nats)
    base = markov.counts(rate, length)
    truth, found = float((p := markov.tilted(base, nats)) @ np.log(p / base)), []
    for seed in SEEDS:
        table = audit(target.reference, prompts=markov.prompts(prompts), target=target, seed=seed)
        rows = {row["quantity"]: row for row in table}
        found.append([bool(rows["trusted"]["value"]), rows["kl_p_pi"]["low"] <= truth <= rows["kl_p_pi"]["high"]])
    return found


def main():
    warnings.simplefilter("ignore")
    table = []
    for kind, rate in itertools.product(KINDS, dict(GRID)):
        cells = [
            kept(f"calibration-{kind}-{r}-{n}", lambda k=kind, r=r, n=n: run(k, r, n)) for r, n in GRID if r == rate
        ]
        merged = {name: [value for cell in cells for value in cell[name]] for name in ("lambda", "audit")}
        table.append(
            {
                "Feature": kind,
                "Base rate": f"{rate:.1%}",
                "λ covered": f"{sum(merged['lambda']):.0f} of {len(merged['lambda'])}",
                "Audit covered": f"{sum(merged['audit']):.0f} of {len(merged['audit'])}",
            }
        )
    write_table("benchmarks", "calibration", table)
    cases = itertools.product((0.0005, 0.005, 0.05, 0.3), (1, 1000), (1, 4), (1.0, 2.5, 5.0))
    audits = np.array([row for case in cases for row in kept(f"trust-{case}", lambda case=case: trust(*case))])
    trusted, covered = audits.T
    counts = {"Audits": len(audits), "Interval misses": (~covered).sum(), "Trusted": trusted.sum()}
    write_table("benchmarks", "trust", [{**counts, "Trusted, and the interval misses": (trusted & ~covered).sum()}])


if __name__ == "__main__":
    main()
