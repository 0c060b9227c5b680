"""A verifier task: given a goal and a start, walk there along the one-way roads of a fixed map, and stop.

No road leads to four of the towns, so a tenth of the prompts have no right answer. The model is trained here, on
random walks of which half are headed by the town where they end.
"""

import random
from itertools import permutations

import torch
from ticket_model import pretrain

TOWNS, REACHED, MOST_STEPS = 40, 36, 6
_random = random.Random(0)
ROADS = [_random.sample([town for town in range(REACHED) if town != start], 4) for start in range(TOWNS)]
PROMPTS = [f"{goal} {start}" for goal, start in _random.sample([*permutations(range(TOWNS), 2)], TOWNS * (TOWNS - 1))]


def arrives(prompts, completion_ids, **columns):
    def right(goal, start, ids):
        walk = [start, *ids[:-1]]
        ended = ids[-1] == TOWNS and walk[-1] == goal
        return ended and all(there in ROADS[here] for here, there in zip(walk, walk[1:], strict=False))

    return [right(*map(int, prompt.split()), ids) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def _walks(batch):
    roads, walk = torch.tensor(ROADS), [torch.randint(TOWNS, (batch,))]
    for _ in range(MOST_STEPS + 1):
        walk.append(roads[walk[-1], torch.randint(4, (batch,))])
    towns, steps, place = torch.stack(walk, 1), torch.randint(3, MOST_STEPS + 1, (batch, 1)), torch.arange(len(walk))
    goal = torch.where(torch.rand(batch, 1) < 0.5, towns.gather(1, steps), torch.randint(TOWNS, (batch, 1)))
    ids = torch.cat([goal, towns.masked_fill(place > steps, TOWNS)], 1)
    return ids, torch.cat([goal, ids[:, 1:].masked_fill(place > steps + 1, -100)], 1)


def train(folder, steps=800, batch=128):
    pretrain(folder, list(map(str, range(TOWNS))), lambda: _walks(batch), steps)
