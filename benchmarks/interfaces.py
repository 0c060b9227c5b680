"""Time the interfaces other than the trainers: beside disco where it has one, and at two sizes, ten times apart."""

import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch
from common import DISTILGPT2, PYTHIA, lora
from peft import get_peft_model
from tasks import FEMALE
from transformers import AutoTokenizer

from disco_trl import QRS, SMC, Target, audit, scorers
from disco_trl.lm.loading import load_model
from disco_trl.maths.dual import Pool, solve

PROMPT, COMMON = "The doctor said", scorers.Keywords(["the", "a"])
PATTERN = scorers.Grammar(regex=r" (a|the) [a-z]{3,8}\.")
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def solving(name):
    """Four λ on 10,000 samples, after sampling and scoring. `miss` is the largest error left in a moment."""
    features = (np.random.default_rng(0).random((10_000, 4)) < [0.109, 0.015, 0.109, 0.195]).astype(float)
    goals, start = np.array([0.4, 0.4, 0.1, 0.1]), time.perf_counter()
    if name == "disco":
        from disco_peer import constrain

        start = time.perf_counter()
        lambdas = np.array(constrain(list(range(10_000)), features.tolist(), goals.tolist()))
    else:
        lambdas = solve(Pool.of(features, np.zeros(10_000), np.zeros(10_000, int)), goals, goals).lambdas
    took, weights = time.perf_counter() - start, np.exp(features @ lambdas)
    return {"seconds": took, "miss": np.abs(weights @ features / weights.sum() - goals).max()}


def rejecting(name, wanted):
    """One constraint, a proposal near the model, and κ at about the largest weight. Our calibration is timed too."""
    torch.manual_seed(0)
    base, proposal = load_model(DISTILGPT2), get_peft_model(load_model(DISTILGPT2), lora())
    tokenizer, scorer, accepted = AutoTokenizer.from_pretrained(DISTILGPT2), scorers.Keywords(["she", "he"]), []
    if name == "disco":
        from disco_peer import sampler

        peer, start = sampler(base, proposal, tokenizer, 8, scorer.score_text, 1.0), time.perf_counter()
        while len(accepted) < wanted:
            accepted += peer.sample(256, PROMPT)[0]
    else:
        ours, start = QRS(Target(base, constraints=scorer, max_completion_length=8), proposal), time.perf_counter()
        accepted = ours.sample(wanted, PROMPT, acceptance_rate=1.0, seed=0)
    return {"per second": len(accepted) / (time.perf_counter() - start)}


def jobs():
    """What to time, its unit, the smaller size, and a function of the size that does any set-up and returns the job."""
    model, tokenizer = load_model(PYTHIA), AutoTokenizer.from_pretrained(PYTHIA)

    def target(features=1, tokens=4, **settings):
        named = {f"f{k}": scorers.Keywords(["the", "a", f"w{k}"]) for k in range(features)}
        goals = dict.fromkeys(named, 0.5)
        return Target(model, tokenizer, features=named, moments=goals, max_completion_length=tokens, **settings)

    def prompts(count):
        return [f"On day {day}, we saw" for day in range(count)]

    def fit(made, given, samples):
        return partial(made.fit, given, num_samples=samples, max_samples=1)

    def measure(given, samples, tokens=4):
        settings = {"processing_class": tokenizer, "max_completion_length": tokens, "eos_token_id": []}
        return partial(audit, model, {"f": COMMON}, given, num_samples=samples, **settings)

    def sample(count, given):
        sampler = QRS(Target(model, tokenizer, constraints=COMMON, max_completion_length=4))
        return partial(sampler.sample, count, given, seed=0)

    def command(name, *flags):
        flags += "--model_name_or_path", PYTHIA, "--max_completion_length", "4"
        flags += "--features", '{"f": {"type": "keywords", "words": ["the"]}}'
        line = [sys.executable, "-m", "disco_trl", name, *map(str, flags)]
        return partial(subprocess.run, line, check=True, capture_output=True)

    def sample_file(count):
        file = f"{tempfile.mkdtemp()}/rows.csv"
        return command("sample", "--constraints", "f", "--num_completions", count, "--output_file", file)

    def particles(count, given):
        sampler = SMC(Target(model, tokenizer, constraints=PATTERN, max_completion_length=4))
        return partial(sampler.sample, count, given, seed=0)

    def balanced(count, given):
        sampler = QRS(target())
        return partial(sampler.sample, count, given, quota=True, unique=True, seed=0)

    def listed(given):
        declared = {"features": {"face": scorers.Choice(list("123456"))}, "moments": {"face": "uniform"}}
        return partial(Target(model, tokenizer, **declared, moments_by="prompt", max_completion_length=3).fit, given)

    def verified(count):
        settings = {"processing_class": tokenizer, "max_completion_length": 4, "max_pass_k": 8}
        return partial(audit, model, prompts=prompts(count), constraints=COMMON, num_samples=8 * count, **settings)

    yield "`Target.fit`", "samples", 256, lambda n: fit(target(), PROMPT, n)
    yield "`Target.fit`", "features", 20, lambda n: fit(target(n), PROMPT, 512)
    yield "`Target.fit`", "groups", 3, lambda n: fit(target(moments_by="prompt"), prompts(n), 128 * n)
    yield "`QRS.sample`", "completions", 100, lambda n: sample(n, PROMPT)
    yield "`QRS.sample`", "prompts", 2, lambda n: sample(8, prompts(n))
    yield "`audit`", "prompts", 200, lambda n: measure(prompts(n), n)
    yield "`audit`", "new tokens", 50, lambda n: measure(PROMPT, 16, n)
    yield "`disco-trl audit`", "samples", 256, lambda n: command("audit", "--eval_samples", n)
    yield "`disco-trl sample`", "completions", 100, sample_file
    yield "`SMC.sample` under a `Grammar`", "completions", 50, lambda n: particles(n, PROMPT)
    yield "`SMC.sample` under a `Grammar`", "prompts", 2, lambda n: particles(4, prompts(n))
    yield "`quota` with `unique`", "completions", 100, lambda n: balanced(n, PROMPT)
    yield "`quota` with `unique`", "prompts", 50, lambda n: balanced(2, prompts(n))
    yield "`Target.fit` of a `Choice`", "groups", 10, lambda n: listed(prompts(n))
    yield "`audit` with pass@8", "prompts", 20, verified
    built_in = {
        "Keywords": COMMON,
        "Majority": FEMALE,
        "Regex": scorers.Regex(r"\d+"),
        "Length": scorers.Length("words"),
    }
    built_in |= {"Compiles": scorers.Compiles(), "ValidJSON": scorers.ValidJSON()}
    built_in |= {"Grammar": PATTERN, "Choice": scorers.Choice(["yes", "no"]), "Field": scorers.Field("x")}
    built_in["Classifier"] = scorers.Classifier(SST2, "positive")
    for name, scorer in built_in.items():

        def score(count, scorer=scorer):
            texts = [f"x{k} = 'she said the film was {'very ' * (k % 16)}good'" for k in range(count)]
            return partial(scorer, prompts=[""] * count, completions=texts)

        yield f"`{name}`", "texts", 32 if name == "Classifier" else 10_000, score


def growth():
    rows = []
    for interface, unit, size, job in jobs():
        small, large = (seconds(job(n)) for n in (size, 10 * size))
        rows.append({"Interface": interface, "Size": f"{size:,} {unit}", "Seconds": small, "At ten times": large})
    return rows
