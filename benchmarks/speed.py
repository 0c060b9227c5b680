"""Time us beside the peers, each in a process of its own, and write the tables and the plot of `docs/speed.md`.

NAVER's disco takes part if it is importable, and TRL 1.12's PPO if `--ppo` names a folder that holds it.
"""

import argparse
import importlib.util
import statistics
import sys
from functools import partial

import interfaces
import matplotlib.pyplot as plt
import torch
from common import PYTHIA, kept, save_figure, write_table
from step import SMOL, Case, timed

EVERYONE = ("disco_trl", "disco_trl.ppo", "disco_trl.ppo_loop", "GRPO", "RLOO", "PPO", "disco")
PAIR, WITH_DISCO = ("disco_trl", "GRPO"), ("disco_trl", "GRPO", "disco")
SHORT = {"tokens": 16, "steps": 3}
# The first case is the headline.
CPU = {
    "distilgpt2, 64 × 24 tokens": (Case(), EVERYONE),
    "distilgpt2, JS with the guide, 64 × 24": (Case(divergence="js"), WITH_DISCO),
    "distilgpt2, all weights, 32 × 16": (Case(batch=32, weights="all weights", **SHORT), WITH_DISCO),
    "distilgpt2, mixed prompts, 1 each, 16 × 16": (
        Case(batch=16, group=1, fillers=(0, 60, 9, 27), **SHORT),
        WITH_DISCO,
    ),
    "distilgpt2, 1,000-token prompt, 8 × 16": (Case(batch=8, fillers=(996,), **SHORT), WITH_DISCO),
    "pythia-14m, no prompt, 256 × 16": (Case(PYTHIA, 256, 256, fillers=(), **SHORT), WITH_DISCO),
    "pythia-14m, 8 × 512": (Case(PYTHIA, 8, tokens=512, steps=3), WITH_DISCO),
    "SmolLM2-135M, 32 × 16": (Case(SMOL, 32, **SHORT), WITH_DISCO),
    "SmolLM2-135M, 4-bit, 16 × 16": (Case(SMOL, 16, weights="4-bit", **SHORT), PAIR),
    "t5-small, 32 × 16": (Case("google-t5/t5-small", 32, **SHORT), ("disco_trl", "disco")),
}
GPU = {
    "distilgpt2, no prompt, 256 × 24 tokens": (Case(batch=256, group=256, fillers=(), steps=30), EVERYONE),
    "distilgpt2, 256 × 24": (Case(batch=256, steps=30), WITH_DISCO),
    "distilgpt2, JS with the guide, 256 × 24": (Case(batch=256, steps=30, divergence="js"), WITH_DISCO),
    "1B Llama, 64 × 128": (Case("llama-1b", tokens=128, steps=8), PAIR),
    "1B Llama, 1,000-token prompts, 32 × 16": (Case("llama-1b", 32, tokens=16, fillers=(996,), steps=8), PAIR),
    "7B Llama, 4-bit, 16 × 256": (Case("llama-7b", 16, tokens=256, weights="4-bit", checkpointing=True), PAIR),
    "t5-small, 256 × 24": (Case("google-t5/t5-small", 256, steps=12), ("disco_trl", "disco")),
}


def steps(cases, absent, ppo):
    """Each case's results, by trainer."""
    found = {label: {} for label in cases}
    for label, (case, names) in cases.items():
        for name in (name for name in names if name not in absent):
            try:
                result = kept(f"speed-{label}-{name}", partial(timed, name, case, ppo))
                found[label][name] = {**result, "rate": statistics.median(result["rates"])}
            except RuntimeError as error:
                print(error, file=sys.stderr)
    return found


def speed(result):
    return f"{result['rate']:.3g} ({min(result['rates']):.3g} to {max(result['rates']):.3g})"


def write_steps(found):
    headline, rows = next(iter(found.values())), []
    write_table(
        "speed",
        "trainers",
        [
            {"Trainer": f"`{name}`", "Samples per second": speed(own), "Peak GiB": own["GiB"]}
            | {"Start-up, s": own["start-up"]}
            for name, own in headline.items()
        ],
    )
    for label, results in found.items():
        peers = {name: result for name, result in results.items() if not name.startswith("disco_trl")}
        if peers and "disco_trl" in results:
            name = max(peers, key=lambda name: peers[name]["rate"])
            ours, best = results["disco_trl"], peers[name]
            rows.append(
                {"Case": label, "Our samples per second": speed(ours), "Fastest peer": f"{name}, {speed(best)}"}
                | {"Speed ratio": ours["rate"] / best["rate"], "Memory ratio": ours["GiB"] / best["GiB"]}
                | {"Our time on the rate search": f"{ours['search']:.0%}"}
            )
    write_table("speed", "cases", rows)
    figure, plot = plt.subplots(figsize=(8, 0.35 * len(rows) + 1), layout="constrained")
    plot.bar_label(plot.barh([row["Case"] for row in rows], [row["Speed ratio"] for row in rows]), fmt="%.1f×")
    plot.margins(x=0.1)
    plot.axvline(1, color="grey", linestyle=":")
    plot.set(xlabel="samples per second, over the fastest peer's", ylim=(len(rows) - 0.5, -0.5))
    save_figure(figure, "speed")


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ppo", help="From: pip install --no-deps --target FOLDER trl==1.12.0")
    ppo = parser.parse_args().ppo
    absent = ["PPO"] * (not ppo) + ["disco"] * (not importlib.util.find_spec("disco"))
    write_steps(steps(GPU if gpu else CPU, absent, ppo))
    rows = []
    for name in (name for name in ("disco_trl", "disco") if name not in absent):
        fit = kept(f"speed-fit-{name}", partial(interfaces.solving, name))
        qrs = kept(f"speed-qrs-{name}", partial(interfaces.rejecting, name, 16_384 if gpu else 640))
        rows.append(
            {"Library": f"`{name}`", "Solving for λ, s": fit["seconds"], "Error left in a moment": fit["miss"]}
            | {"Accepted samples per second": qrs["per second"]}
        )
    write_table("speed", "sampling", rows)
    write_table("speed", "growth", kept("speed-growth", interfaces.growth))


if __name__ == "__main__":
    main()
