"""A verifier task: given three letters, write five different letters that include them.

The model is trained here, on strings of five different letters, of which half are headed by three of their own.
"""

import random
from itertools import permutations

import torch
from ticket_model import pretrain

LETTERS, GIVEN, LENGTH = "abcdefghijkl", 3, 5
PROMPTS = [" ".join(letters) for letters in permutations(LETTERS, GIVEN)]
random.Random(0).shuffle(PROMPTS)


def includes(prompts, completions, **columns):
    pairs = ((set(prompt.split()), set(text.split())) for prompt, text in zip(prompts, completions, strict=True))
    return [len(written) == LENGTH and given <= written for given, written in pairs]


def _strings(batch):
    def shuffled(count):
        return torch.rand(batch, count).argsort(1)

    written = shuffled(len(LETTERS))[:, :LENGTH]
    own, other = written.gather(1, shuffled(LENGTH)[:, :GIVEN]), shuffled(len(LETTERS))[:, :GIVEN]
    ids = torch.cat([torch.where(torch.rand(batch, 1) < 0.5, own, other), written], 1)
    return ids, ids


def train(folder, steps=400, batch=128):
    pretrain(folder, LETTERS, lambda: _strings(batch), steps)
