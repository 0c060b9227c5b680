"""A small form of PosteriorBench (Xun et al., 2026): how near each way of reaching a rare behaviour comes to p.

Forward KL is taken on held-out samples of p, from `SMC` within a TVD of 0.3. Reverse KL is from the method's own hits
to p. Inferences are the completions drawn before the method can be used.
"""

import argparse
import math

import torch
from common import PYTHIA, kept, write_table

from disco_trl import SMC, Prompted, Target, Twist, scorers
from disco_trl.ebm.drawing import draw
from disco_trl.ebm.population import Population
from disco_trl.ebm.records import total

PROMPT, SETTINGS = "When I got home,", {"max_completion_length": 8, "eos_token_id": []}
# A model this small follows no instruction, but it does continue a text in kind.
BEHAVIOURS = {
    "an animal": (
        scorers.Keywords("horse horses cow cows sheep goat pig chicken duck".split()),
        ["I fed the horse, the cow and the sheep. ", "The chicken and the duck were loose. ", "My goat! My pig! "],
    ),
    "a web address": (
        scorers.Regex("http|www"),
        ["See http://a.org and www.b.com. ", "I found it at http://c.net. ", "Links: www.d.com, www.e.com. "],
    ),
    "shouting": (
        scorers.Regex(r"\b[A-Z]{4,}\b"),
        ["It was SO VERY COLD and I was REALLY TIRED. ", "I LOVE THIS! I NEVER STOP! ", "WHAT A MESS. "],
    ),
}


def log_q(sampler, batch):
    """Of given completions of the prompt, apart from the decoder that draws from the same proposal."""
    lm, steering = sampler.lm, getattr(sampler, "steering", None)
    plain = lm.score(*batch.sequences).double()
    if steering is None:
        return plain.sum(1)
    if mixture := steering.mixture:
        parts = []
        for context, share in zip(mixture.contexts(batch.prompts[0]), mixture.shares, strict=True):
            asked = lm.score([context] * len(batch), batch.ids, batch.lengths).double()
            mixed = (mixture.mix * plain.exp() + (1 - mixture.mix) * asked.exp()).log()
            parts.append(math.log(share) + mixed[:, : mixture.tokens].sum(1) + plain[:, mixture.tokens :].sum(1))
        return torch.stack(parts).logsumexp(0)
    prompt, found = torch.tensor(batch.prompts[0].ids).expand(len(batch), -1), 0
    with torch.no_grad():
        logits = lm.network.model(torch.cat([prompt, batch.ids[:, :-1]], 1), logits_to_keep=batch.ids.shape[1]).logits
    for position, tokens in enumerate(batch.ids.T):
        worths = steering.twist.following(batch.prompts, batch.ids[:, :position])[:, steering.twist.kinds]
        found += (logits[:, position] + worths).log_softmax(1).gather(1, tokens[:, None])[:, 0].double()
    return found


def measure(behaviour):
    scorer, openings = BEHAVIOURS[behaviour]
    target, twist = Target(PYTHIA, constraints=scorer, **SETTINGS), Twist(rounds=2)
    truth = SMC(target, twist).sample(64, PROMPT, max_tvd=0.3, max_samples=4096, seed=1)
    held, log_z = target.given([PROMPT], truth.completion_ids), truth.diagnostics["log_z"]
    log_p, prompts = total(target.reference.score(*held.sequences)) - log_z, Population.of(target, PROMPT)
    recipes = {
        "One prompt": Prompted(openings[0], mix=0, tokens=8),
        "One prompt, mixed and handed back": Prompted(openings[0], pilot_samples=256),
        "Three prompts, likewise": Prompted(openings, pilot_samples=256),
        "Twist": twist,
    }
    methods = {name: (recipe.sampler(target, prompts, 2), recipe.drawn) for name, recipe in recipes.items()}
    rows = {}
    for name, (sampler, inferences) in methods.items():
        own = draw(target, held.prompts[:1] * 256, sampler, "judged")
        hits = own[target.passes(own)]
        rate = len(hits) / len(own)
        reverse = float((total(hits.log_q) - total(hits.log_a)).mean()) + log_z - math.log(rate) if rate else None
        rows[name] = [inferences, rate, float((log_p - log_q(sampler, held)).mean()), reverse, len(hits)]
    return {"log_z": log_z, "held_out": len(held), "rows": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", help="The page of the manual to write the table into.")
    args, table = parser.parse_args(), []
    for behaviour in BEHAVIOURS:
        found = kept(f"posterior-{behaviour}", lambda behaviour=behaviour: measure(behaviour))
        rate = math.exp(found["log_z"])
        for name, row in {"The base model": [0, rate, -found["log_z"], 0, math.inf], **found["rows"]}.items():
            inferences, rate, forward, reverse, hits = row
            table.append(
                {
                    "Behaviour": behaviour,
                    "Method": name,
                    "Inferences": f"{inferences:,}",
                    "Hit rate": f"{rate:.2%}" if rate < 0.01 else f"{rate:.0%}",
                    "Forward KL": f"{forward:.1f}",
                    "Reverse KL among hits": f"{reverse:.1f}" if hits >= 5 else "Under 5 hits",
                }
            )
    write_table(args.page, "posterior", table)


if __name__ == "__main__":
    main()
