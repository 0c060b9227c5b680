"""NAVER's disco as a peer, where it is importable, with its largest chunks and without anomaly detection."""

import copy
import math
import sys
from types import ModuleType

import torch
from peft import get_peft_model

sys.modules.setdefault("imp", ModuleType("imp"))  # disco imports it without using it, and Python 3.12 has none.
from disco.distributions import LMDistribution  # noqa: E402
from disco.distributions.single_context_distribution import SingleContextDistribution  # noqa: E402
from disco.samplers import QuasiRejectionSampler  # noqa: E402
from disco.scorers.positive_scorer import PositiveScorer  # noqa: E402
from disco.tuners import Tuner  # noqa: E402


def distribution(model, tokenizer, tokens, freeze=True):
    torch.backends.cuda.matmul.allow_tf32 = True
    model = model.to("cuda" if torch.cuda.is_available() else "cpu")
    return LMDistribution(model, tokenizer, freeze=freeze, length=tokens)


def of_text(function):
    return PositiveScorer(lambda sample, context: float(function(sample.text)))


def tune(arguments, reward, beta, case, tick):
    model, tokenizer, adapter = (arguments[name] for name in ("model", "processing_class", "peft_config"))
    base = distribution(copy.deepcopy(model), tokenizer, case.tokens)
    tuner = Tuner(
        distribution(get_peft_model(model, adapter) if adapter else model, tokenizer, case.tokens, freeze=False),
        base * of_text(lambda text: math.exp(reward([text])[0] / beta)),
        context_dataset=list(arguments["train_dataset"]["prompt"]),
        n_gradient_steps=case.steps,
        n_contexts_per_step=case.batch // case.group,
        n_samples_per_context=case.group,
        sampling_size=case.batch,
        scoring_size=case.batch,
    )
    torch.autograd.set_detect_anomaly(False)
    tuner.metric_updated.enroll(lambda name, value: tick() if name == "timing/step" else None)
    tuner.tune()


def constrain(pool, features, moments):
    """Its fit on samples that are given, and whose scores are looked up, so that only the solving takes time."""
    from disco.distributions.base_distribution import BaseDistribution

    class Given(BaseDistribution, PositiveScorer):
        def sample(self, sampling_size, context):
            return pool, torch.zeros(len(pool))

        def log_score(self, samples, context):
            return torch.zeros(len(samples))

    scorers = [PositiveScorer(lambda row, context, k=k: features[row][k]) for k in range(len(moments))]
    target = Given(None).constrain(
        scorers, moments, None, SingleContextDistribution(""), n_samples=len(pool), sampling_size=len(pool)
    )
    return target.scorers[1].coefficients.tolist()


def sampler(base, proposal, tokenizer, tokens, scorer, kappa):
    base, proposal = (distribution(model, tokenizer, tokens) for model in (base, proposal))
    return QuasiRejectionSampler(base * of_text(scorer), proposal, kappa)
