"""Time whole steps on models with random weights, most important first, until the time is up. Needs no network."""

import argparse
import importlib.util
import statistics
import subprocess
import time
from dataclasses import replace

from step import Case, timed

PAIR = ("disco_trl", "GRPO")
WITH_DISCO = PAIR + ("disco",) * bool(importlib.util.find_spec("disco"))
CASES = {
    "GPT-2 82M, 256 × 24 tokens": (Case("gpt2-82m", 256, steps=30), WITH_DISCO),
    "1B Llama, 64 × 128": (Case("llama-1b", tokens=128, steps=6), PAIR),
    "GPT-2 82M, JS with the guide, 256 × 24": (Case("gpt2-82m", 256, steps=30, divergence="js"), PAIR[:1]),
    "7B Llama, 4-bit, 8 × 1,024, in 16 GiB": (
        Case("llama-7b", 8, tokens=1024, weights="4-bit", steps=2, gib=16),
        PAIR[:1],
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=420)
    parser.add_argument("--small", action="store_true", help="Only a cut-down first case, to try this on a CPU")
    options = parser.parse_args()
    cases = {"GPT-2 82M, 8 × 4": (replace(Case("gpt2-82m"), batch=8, tokens=4, steps=2), PAIR)}
    deadline, failed = time.monotonic() + options.seconds, False
    for label, (case, names) in (cases if options.small else CASES).items():
        for name in names:
            try:
                result = timed(name, case, timeout=max(deadline - time.monotonic(), 0))
                found = f"{statistics.median(result['rates']):.4g} samples per second, {result['GiB']:.3g} GiB"
            except subprocess.TimeoutExpired:
                found = "out of time"
            except RuntimeError as error:
                found, failed = str(error), True
            print(f"{label}: {name}: {found}", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
