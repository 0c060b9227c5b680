"""A model whose next token depends on the last alone, so that true moments follow from a table."""

import itertools

import numpy as np
import tiny
import torch

from disco_trl import Target, scorers

WORDS = ["<s>", "</s>", "a", "b", "c", "low", "high", "?"]
A, B = scorers.Keywords(["a"]), scorers.Keywords(["b"])
COUNT = scorers.Keywords(["a"], count=True)


def model(rate, high=None, b=None):
    """P("a") is `high` after the word "high", and otherwise `rate`. P("b") is `b`, or half of the rest."""
    network = tiny.model(vocab_size=len(WORDS), n_layer=1, n_embd=16, tie_word_embeddings=False)
    table = torch.full((len(WORDS),) * 2, 1e-12, dtype=torch.float64)
    for row, word in zip(table, WORDS, strict=True):
        row[2] = high if word == "high" and high is not None else rate
        row[3] = (1 - row[2]) / 2 if b is None else b
        row[4] = 1 - row[2] - row[3]
    body = network.transformer
    with torch.no_grad():
        for weight in (body.wpe.weight, body.h[0].attn.c_proj.weight, body.h[0].mlp.c_proj.weight):
            weight.zero_()
        network.lm_head.weight.copy_((body.ln_f(body.wte.weight).double().pinverse() @ table.log()).T)
    return network


def settings(length=1):
    return {"processing_class": tiny.tokenizer(WORDS), "max_completion_length": length}


def target(rate, high=None, length=1, b=None, **declared):
    return Target(model(rate, high, b), **settings(length), **{"features": {"a": A}, **declared})


def prompts(count, high=0.0):
    """The first share `high` of them are "high"."""
    return [{"prompt": "high" if i < high * count else "low", "id": i} for i in range(count)]


def counts(rate, length, first=None):
    """The distribution of the number of "a"s, where the first token has the rate `first`."""
    rates, found = [rate if first is None else first, *[rate] * (length - 1)], np.zeros(length + 1)
    for hits in itertools.product((0, 1), repeat=length):
        found[sum(hits)] += np.prod([r if hit else 1 - r for r, hit in zip(rates, hits, strict=True)])
    return found


def tilted(chances, lam):
    weights = chances * np.exp(lam * np.arange(len(chances)))
    return weights / weights.sum()


def moment(lam, rate, high=None, share=0.0, length=1):
    """The mean count of "a" under the target with this λ."""
    low, other = (tilted(counts(rate, length, first), lam) @ np.arange(length + 1) for first in (None, high))
    return (1 - share) * low + share * other
