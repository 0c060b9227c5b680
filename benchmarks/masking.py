"""How far plain masking and `SMC` are from p, on a model small enough to enumerate."""

import argparse
import sys
from pathlib import Path

import torch
from common import write_table

from disco_trl import SMC
from disco_trl.ebm.drawing import draw_many
from disco_trl.ebm.proposal import Sampler
from disco_trl.ebm.steered import masked

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from test_smc import GRAMMAR, SPACE, exact, shares, target_of  # noqa: E402

SAMPLES = 4000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", help="The page of the manual to write the table into.")
    target = target_of(constraints=GRAMMAR)
    p = exact(target)[0]
    batch = draw_many(
        target, target.reference.encode(["a"]) * 2 * SAMPLES, masked(Sampler(target.reference), target), 0
    )
    perfect = torch.multinomial(p, SAMPLES, True, generator=torch.Generator().manual_seed(0))
    found = {
        "Masks alone": batch[target.passes(batch)][:SAMPLES].completion_ids,
        "`SMC`": SMC(target).sample(SAMPLES, "a", seed=0).completion_ids,
        "Exact samples, for the noise": [SPACE[row] for row in perfect.tolist()],
    }
    name = "Total variation distance from the target"
    rows = [{"Sampler": key, name: f"{(shares(ids) - p).abs().sum() / 2:.3f}"} for key, ids in found.items()]
    write_table(parser.parse_args().page, "masking", rows)


if __name__ == "__main__":
    main()
