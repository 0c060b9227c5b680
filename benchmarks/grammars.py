"""Processor time to estimate log Z under a grammar, beside genlm-control 0.4 (`pip install genlm-control`).

Each sampler makes several independent runs, whose root mean square error is taken about the estimate from all runs of
all samplers. The time to an error of 0.1 is a run's time, times its squared error, over 0.01.
Loading and compiling are left out for both.
"""

import argparse
import asyncio
import time
from functools import partial

import numpy as np
import torch
from common import DISTILGPT2, kept, stored, write_table

PET = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "dog", "horse"]}, "age": {"type": "integer"}},
    "required": ["animal", "age"],
    "additionalProperties": False,
}
# The schema's language for the peer, whose own JsonSchema allows other orders of keys and so has another Z.
_PIECES = [r"\{", '"animal"', ":", '"(cat|dog|horse)"', ",", '"age"', ":", "-?(0|[1-9][0-9]*)", r"\}"]
PET_REGEX = "[ \t\r\n]{0,2}" + "[ \t\r\n]*".join(_PIECES) + "[ \t\r\n]{0,2}"
# The table has each of these that is stored.
SAMPLERS = ["ours:1024", "AWRS:64", "AWRS:256", "eager:64"]
TASKS = {
    "regular expression": ("The nurse said that", {"regex": r" (she|he) (was|is) [a-z]{3,8}\."}, 12),
    "JSON Schema": ('{"animal": "cat", "age": 3}\n{"animal": "dog", "age": 11}\n', {"json_schema": PET}, 20),
}


def timed(run, runs):
    run(runs, 8)  # Builds what is lazy.
    start = time.process_time()
    log_zs = []
    for seed in range(runs):
        log_zs.append(run(seed))
        print(f"log Z {log_zs[-1]:.3f} after {time.process_time() - start:.1f} s", flush=True)
    return {"seconds": (time.process_time() - start) / runs, "log_zs": log_zs}


def ours(task, particles, runs):
    from disco_trl import SMC, Target, scorers

    prompt, grammar, tokens = TASKS[task]
    sampler = SMC(Target(DISTILGPT2, constraints=scorers.Grammar(**grammar), max_completion_length=tokens))
    return timed(lambda seed, size=particles: sampler.diagnose(prompt, size, seed)[0]["log_z"], runs)


def peer(kind, task, particles, runs):
    from genlm.control import AWRS, BoolFSA, PromptedLLM, eager_token_sampler

    prompt, grammar, tokens = TASKS[task]
    lm = PromptedLLM.from_name(DISTILGPT2, backend="hf")
    lm.model.batch_size = particles
    lm.set_prompt_from_str(prompt)
    lm.model.cache_kv(lm.prompt_ids)
    rule = BoolFSA.from_regex(grammar.get("regex", PET_REGEX))
    sampler = AWRS(lm, rule.coerce(lm, f=b"".join)) if kind == "AWRS" else eager_token_sampler(lm, rule)
    loop = asyncio.new_event_loop()

    def run(seed, size=particles):
        torch.manual_seed(seed)
        np.random.seed(seed)
        lm.model.clear_cache()
        lm.model.cache_kv(lm.prompt_ids)
        return float(loop.run_until_complete(sampler.smc(size, 0.5, tokens)).log_ml)

    return timed(run, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samplers", nargs="+", default=SAMPLERS, help="kind:particles")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    parser.add_argument("--runs", type=int, default=12)
    parser.add_argument("--page", help="The page of the manual to write the table into.")
    args, rows = parser.parse_args(), []
    for task in args.tasks:
        results = {}
        for kind, particles in (sampler.split(":") for sampler in args.samplers):
            measure = partial(ours if kind == "ours" else partial(peer, kind), task, int(particles), args.runs)
            kept(f"grammar-{task}-{kind}-{particles}", measure)
        for kind, particles in (sampler.split(":") for sampler in dict.fromkeys([*SAMPLERS, *args.samplers])):
            if result := stored(f"grammar-{task}-{kind}-{particles}"):
                results[kind, int(particles)] = result
        pooled = [(log_z, size) for (_, size), result in results.items() for log_z in result["log_zs"]]
        log_zs, sizes = np.array(pooled).T
        best = np.log(np.average(np.exp(log_zs), weights=sizes))
        for (kind, particles), result in results.items():
            error = float(np.sqrt(np.mean((np.array(result["log_zs"]) - best) ** 2)))
            rows.append(
                {
                    "Grammar": f"{task} (log Z {best:.1f})",
                    "Sampler": "`SMC`" if kind == "ours" else f"genlm-control, {kind}",
                    "Particles": particles,
                    "Seconds a run": result["seconds"],
                    "Error in log Z": error,
                    "Seconds to ±0.1": f"{result['seconds'] * error**2 / 0.01:,.0f}",
                }
            )
    write_table(args.page, "grammars", rows)


if __name__ == "__main__":
    main()
