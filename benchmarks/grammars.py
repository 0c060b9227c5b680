"""Processor time to estimate log Z under a grammar, beside genlm-control 0.4 (`pip install genlm-control`).

Each sampler makes several independent runs. Its variance falls with the time spent, so the time to a standard error of
0.1 is a run's time, times the variance of its log Z, over 0.01. Loading and compiling are left out for both.
"""

import argparse
import asyncio
import statistics
import time

import numpy as np
import torch
from common import DISTILGPT2, kept, write_table

PET = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "dog", "horse"]}, "age": {"type": "integer"}},
    "required": ["animal", "age"],
    "additionalProperties": False,
}
TASKS = {
    "regular expression": ("The nurse said that", {"regex": r" (she|he) (was|is) [a-z]{3,8}\."}, 12),
    "JSON Schema": ('{"animal": "cat", "age": 3}\n{"animal": "dog", "age": 11}\n', {"json_schema": PET}, 20),
}


def timed(run, runs):
    run(runs)  # Builds what is lazy.
    start = time.process_time()
    log_zs = [run(seed) for seed in range(runs)]
    return {"seconds": (time.process_time() - start) / runs, "log_zs": log_zs}


def ours(task, particles, runs):
    from disco_trl import SMC, Target, scorers

    prompt, grammar, tokens = TASKS[task]
    sampler = SMC(Target(DISTILGPT2, constraints=scorers.Grammar(**grammar), max_completion_length=tokens))
    return timed(lambda seed: sampler.diagnose(prompt, particles, seed)[0]["log_z"], runs)


def peer(task, kind, particles, runs):
    from genlm.control import AWRS, BoolFSA, JsonSchema, PromptedLLM, eager_token_sampler

    prompt, grammar, tokens = TASKS[task]
    lm = PromptedLLM.from_name(DISTILGPT2, backend="hf")
    lm.model.batch_size = particles
    lm.set_prompt_from_str(prompt)
    lm.model.cache_kv(lm.prompt_ids)
    rule = BoolFSA.from_regex(grammar["regex"]) if "regex" in grammar else JsonSchema(grammar["json_schema"])
    sampler = AWRS(lm, rule.coerce(lm, f=b"".join)) if kind == "AWRS" else eager_token_sampler(lm, rule)
    loop = asyncio.new_event_loop()

    def run(seed):
        torch.manual_seed(seed)
        np.random.seed(seed)
        lm.model.clear_cache()
        lm.model.cache_kv(lm.prompt_ids)
        return float(loop.run_until_complete(sampler.smc(particles, 0.5, tokens)).log_ml)

    return timed(run, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samplers", nargs="+", default=["ours", "AWRS", "eager"])
    parser.add_argument("--particles", type=int, default=64)
    parser.add_argument("--runs", type=int, default=12)
    parser.add_argument("--page", help="The page of the manual to write the table into.")
    args, rows = parser.parse_args(), []
    for task in TASKS:
        for kind in args.samplers:
            sizes = args.particles, args.runs
            measure = (lambda: ours(task, *sizes)) if kind == "ours" else (lambda: peer(task, kind, *sizes))  # noqa: B023
            result = kept(f"grammar-{task}-{kind}-{args.particles}", measure)
            found = [log_z for log_z in result["log_zs"] if np.isfinite(log_z)]
            deviation = statistics.stdev(found) if len(found) > 1 else np.inf
            rows.append(
                {
                    "Grammar": task,
                    "Sampler": "`SMC`" if kind == "ours" else f"genlm-control, {kind}",
                    "Seconds a run": result["seconds"],
                    "Runs that found nothing": args.runs - len(found),
                    "Mean log Z": f"{statistics.fmean(found or [np.nan]):.2f}",
                    "Its deviation": deviation,
                    "Seconds to ±0.1": f"{result['seconds'] * deviation**2 / 0.01:,.0f}",
                }
            )
    write_table(args.page, "grammars", rows)


if __name__ == "__main__":
    main()
